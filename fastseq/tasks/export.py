"""From a trained folder to one that `transformers` loads."""

from pathlib import Path

from fastseq.files import StrPath
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.translation.settings import TASK as TRANSLATION
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import TOKENIZER
from fastseq.weights import hub


def export(folder: StrPath, out: StrPath) -> None:
    if any((Path(out) / name).exists() for name in (hub.CONFIG, WEIGHTS, TOKENIZER)):
        raise FileExistsError(f"{out} already holds a model or a tokenizer; remove it, or choose another --out")
    if hub.read_json(hub.ModelFiles(folder).get(hub.CONFIG)).get("task") == TRANSLATION:
        raise ValueError(f"{folder} is a translator, and transformers has no class for its Transformer")
    TextGenerator.load(folder).save_pretrained(out)
