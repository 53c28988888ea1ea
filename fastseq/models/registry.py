"""Which family loads each `model_type` of a checkpoint."""

from typing import Any

from fastseq import Checkpoint, PretrainedModel
from fastseq.models.bases.hints import StrPath
from fastseq.models.bert import Bert
from fastseq.models.detr.model import DETR
from fastseq.models.gpt import GPT
from fastseq.models.llama import Llama
from fastseq.models.t5 import T5
from fastseq.models.vit import ViT
from fastseq.models.whisper import Whisper
from fastseq.models.xlnet import XLNet

FAMILIES: dict[str, type[PretrainedModel]] = {
    "gpt2": GPT,
    "llama": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "bert": Bert,
    "roberta": Bert,
    "xlm-roberta": Bert,
    "distilbert": Bert,
    "xlnet": XLNet,
    "t5": T5,
    "vit": ViT,
    "whisper": Whisper,
    "detr": DETR,
}


def from_pretrained(
    name_or_folder: StrPath,
    *,
    head: str | None = None,
    n_classes: int | None = None,
    weights: Any = None,
    revision: str | None = None,
) -> Any:
    """A checkpoint of any family, by its Hugging Face name or from a folder in that layout.

    An encoder has the checkpoint's head by default, if any. Another head, or `n_classes`, gets fresh weights.
    `weights` may be "int8" or "int4", as for `quantize`.
    """
    checkpoint = Checkpoint(name_or_folder, revision=revision, weights=weights)
    return FAMILIES[checkpoint.model_type(list(FAMILIES))].from_pretrained(checkpoint, head, n_classes)
