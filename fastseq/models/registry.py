"""Which family loads each `model_type` of a checkpoint."""

from typing import Any, TypeVar

import fastseq as fs
from fastseq import Checkpoint, PretrainedModel
from fastseq.files import StrPath
from fastseq.models.bases.config import OWN_FAMILIES
from fastseq.models.bases.heads import has_sequence_head
from fastseq.models.bases.loading import load_model

ENTRY_POINTS = "fastseq.families"  # the group in which an installed package names a family for a model_type
FAMILIES: dict[str, type[PretrainedModel]] = {}
Family = TypeVar("Family", bound=type[PretrainedModel])


def register_family(family: Family) -> Family:
    """Register a model family, so that `from_pretrained`, the task classes and `finetune` can open it.

    Use it as a class decorator. The class then opens each of the `model_types` of its config, in place of any class
    that was registered for that type before.

    Parameters
    ----------
    family : type
        A subclass of `PretrainedModel` that has a `config_class`.

    Returns
    -------
    type
        The same class.

    Notes
    -----
    The ``fastseq`` command finds a family through an entry point in the group ``fastseq.families``, whose name is the
    ``model_type``. See :doc:`/docs/pretrained`.
    """
    is_family = isinstance(family, type) and issubclass(family, PretrainedModel) and hasattr(family, "config_class")
    if not is_family or isinstance(family.config_class.model_types, str) or not family.config_class.model_types:
        raise TypeError("a family must be a PretrainedModel whose config_class has a list of model_types")
    FAMILIES.update(dict.fromkeys(family.config_class.model_types, family))
    return family


# A built-in family needs only its exports: a model and its config, such as `Llama` and `LlamaConfig`.
for config_name in dir(fs):
    built_in = config_name.endswith("Config") and getattr(fs, config_name.removesuffix("Config"), None)
    if isinstance(built_in, type) and issubclass(built_in, PretrainedModel):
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


def family_of(checkpoint: Checkpoint, wants_head: bool = False) -> Any:
    """Return the checkpoint's family, or refuse an unknown one with a list of those that are known."""
    name = checkpoint.config.get("family" if checkpoint._is_own else "model_type")
    if (family := family_named(name)) is None or (name in OWN_FAMILIES.values() and not checkpoint._is_own):
        known = ", ".join(FAMILIES)
        raise ValueError(f"{checkpoint.name} has the architecture {name!r}, which is not supported; these are: {known}")
    classifier = getattr(family, "classifier_class", None)
    return classifier if classifier is not None and (wants_head or has_sequence_head(checkpoint)) else family


def from_pretrained(
    name_or_folder: StrPath,
    *,
    head: str | None = None,
    n_classes: int | None = None,
    weights: Any = None,
    revision: str | None = None,
) -> Any:
    """Load a model of any family from a folder or the Hugging Face Hub.

    The checkpoint's ``model_type`` decides the class. The folder of a LoRA adapter gives its base model, with the
    adapter merged. :doc:`/docs/pretrained` lists the checkpoints that are supported. Downloading needs the ``hub``
    extra.

    Parameters
    ----------
    name_or_folder : str or path
        A local folder, or the name of a model on the Hugging Face Hub. A folder takes precedence.
    head : str, optional
        The head of an encoder: ``"masked"``, ``"sequence"``, ``"token"`` or ``"none"`` for text, and ``"image"`` or
        ``"none"`` for a `ViT`. The default is the checkpoint's own. Any other head starts with random weights.
    n_classes : int, optional
        The number of classes. If it differs from the checkpoint's, the head starts with random weights. For a text
        encoder that has no classes yet, it implies ``head="sequence"``.
    weights : {"float32", "bfloat16", "int8", "int4"}, optional
        The format of the large matrices in memory. The default is float32, or the format of a quantised folder. In any
        other format they are frozen. They are rounded as they are read, so only one is held in floats at a time. (A
        float folder that only fastseq opens is read whole first.) "int8" and "int4" give the result of `quantize`,
        with any adapter merged first. "bfloat16" changes no value of a checkpoint that is stored so, and keeps an
        adapter as `LoRA` layers.
    revision : str, optional
        A branch, a tag or a commit on the Hub.

    Returns
    -------
    BaseModel
        An instance of the family's class, such as `Llama` or `Bert`.

    Raises
    ------
    ValueError
        If the checkpoint is damaged, would not fit in memory, or uses a feature that fastseq does not support.
    OSError
        If its files cannot be found or downloaded.

    See Also
    --------
    Tokenizer.from_pretrained : Load the tokenizer that goes with the model.
    """
    checkpoint = Checkpoint(name_or_folder, revision=revision, weights=weights)
    family = family_of(checkpoint, wants_head=head is not None or n_classes is not None)
    return load_model(family, checkpoint, head, n_classes)
