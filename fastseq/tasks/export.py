"""Exports a trained model to a folder that `transformers` loads, or to a quantised folder."""

from pathlib import Path

from fastseq.files import StrPath
from fastseq.io import hub
from fastseq.models.registry import from_pretrained
from fastseq.models.whisper import Whisper
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.model_kinds import family_of, is_encoder, is_text_to_text, reads_text
from fastseq.tasks.speech.transcriber import Transcriber
from fastseq.tasks.translation.settings import TASK as TRANSLATION
from fastseq.tasks.translation.translator import Translator
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import TOKENIZER
from fastseq.weights.quantizing import Weights


def _check_free(out: StrPath) -> None:
    if any((Path(out) / name).exists() for name in (hub.CONFIG, WEIGHTS, TOKENIZER)):
        raise FileExistsError(f"{out} already holds a model or a tokenizer; remove it, or choose another --out")


def write_quantized(name_or_folder: StrPath, out: StrPath, weights: Weights, revision: str | None = None) -> None:
    _check_free(out)
    files = hub.ModelFiles(name_or_folder, revision)
    if is_encoder(files) or is_text_to_text(files) or not reads_text(files):
        kind = "an encoder" if is_encoder(files) else f"a {family_of(files).__name__}"
        raise ValueError(f"{files.name} is {kind}, which has no fastseq folder format; run it with --weights")
    if files.json(hub.CONFIG).get("task") == TRANSLATION:
        Translator.load(name_or_folder, weights=weights).save(out)
    else:
        TextGenerator.load(name_or_folder, revision=revision, weights=weights).save(out)


def export(folder: StrPath, out: StrPath) -> None:
    """Writes a folder for `transformers`. An adapter is merged into its base model's float weights."""
    _check_free(out)
    files = hub.ModelFiles(folder)
    if files.json(hub.CONFIG).get("task") == TRANSLATION:
        raise ValueError(f"{folder} is a translator, and transformers has no class for its Transformer")
    if family_of(files) is Whisper:
        Transcriber.load(folder).save_pretrained(out)
    elif not reads_text(files):
        from_pretrained(folder).save_pretrained(out)
    elif is_encoder(files):
        tokenizer = Tokenizer.from_pretrained(files)
        from_pretrained(folder).save_pretrained(out)
        tokenizer.save_pretrained(out)
    elif is_text_to_text(files):
        Translator.load(files).save_pretrained(out)
    else:
        TextGenerator.load(folder, weights="float32").save_pretrained(out)
