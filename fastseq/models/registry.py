"""Which family loads each `model_type` of a checkpoint."""

from typing import Any, TypeVar

import fastseq as fs
from fastseq import Checkpoint, PretrainedModel
from fastseq.files import StrPath
from fastseq.models.bases.config import OWN_FAMILIES
from fastseq.models.bases.loading import load_model
from fastseq.models.bert.model import Bert
from fastseq.models.detr.model import DETR
from fastseq.models.gpt import GPT
from fastseq.models.llama import Llama
from fastseq.models.t5 import T5
from fastseq.models.vit import ViT
from fastseq.models.whisper import Whisper
from fastseq.models.xlnet import XLNet

ENTRY_POINTS = "fastseq.families"  # the group in which an installed package names a family for a model_type
FAMILIES: dict[str, type[PretrainedModel]] = {}
Family = TypeVar("Family", bound=type[PretrainedModel])


def register_family(family: Family) -> Family:
    """A class decorator. `from_pretrained` and the tasks then open the `model_types` of its config with this class."""
    is_family = isinstance(family, type) and issubclass(family, PretrainedModel) and hasattr(family, "config_class")
    if not is_family or isinstance(family.config_class.model_types, str) or not family.config_class.model_types:
        raise TypeError("a family must be a PretrainedModel whose config_class has a list of model_types")
    FAMILIES.update(dict.fromkeys(family.config_class.model_types, family))
    return family


for built_in in GPT, Llama, Bert, XLNet, T5, ViT, Whisper, DETR:
    register_family(built_in)


def family_named(name: object) -> Any:
    """Returns the class for a `model_type`, or for one of OWN_FAMILIES, or None."""
    for class_name, own_name in OWN_FAMILIES.items():
        if name == own_name:
            return getattr(fs, class_name)
    if str(name) not in FAMILIES:
        from importlib.metadata import entry_points  # it is slow to import

        for entry in entry_points(group=ENTRY_POINTS, name=str(name)):
            register_family(entry.load())
    return FAMILIES.get(str(name))


def family_of(checkpoint: Checkpoint) -> Any:
    """An unknown family is refused, with a list of the known ones."""
    name = checkpoint.config.get("family" if checkpoint._is_own else "model_type")
    if (family := family_named(name)) is None or (name in OWN_FAMILIES.values() and not checkpoint._is_own):
        known = ", ".join(FAMILIES)
        raise ValueError(f"{checkpoint.name} has the architecture {name!r}, which is not supported; these are: {known}")
    return family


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
    return load_model(family_of(checkpoint), checkpoint, head, n_classes)
