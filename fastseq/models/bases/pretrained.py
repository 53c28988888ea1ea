"""The base of the model families that `transformers` also has."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from fastseq.backends.contract import Array
from fastseq.files import StrPath
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.writer import saving
from fastseq.models.bases.config import ModelConfig
from fastseq.models.bases.heads import count_classes, labels_config, labels_in
from fastseq.models.bases.loading import load_model
from fastseq.models.bases.model import Model
from fastseq.models.bases.saving import checked_views, why_not_portable, write_model
from fastseq.weights.quantizing import Weights


class PretrainedModel(Model):
    """A family has a `config_class` and `checkpoint_views`. Its constructor takes the settings and `init_std`."""

    config_class: ClassVar[type[ModelConfig]]
    unneeded_tensors: ClassVar[str] = ""  # a regular expression for those of a checkpoint that may be left unread
    generation: Mapping[str, Any] | None = None  # for a language model: the options of `sample` that suit it
    labels: list[str] | None = None  # for a classifier: the names of its classes
    input_kind = "text"  # or "image", or "audio"
    preprocessing: Mapping[str, Any] | None = None  # for those two: a checkpoint's `preprocessor_config.json`
    # Patterns, and their replacements, by which transformers renames a checkpoint's modules. Adapters have those names.
    renamed_on_loading: Mapping[str, str] = {}

    @classmethod
    def blank(cls, checkpoint: Checkpoint, **settings: Any) -> Self:
        """A model with the checkpoint's settings, or these in their place, whose weights are still to be read."""
        family: Any = cls
        return family(**cls.config_class.from_checkpoint(checkpoint, **settings).settings(), init_std=0)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        """Builds and loads the model. A family with a choice of heads overrides this."""
        if hasattr(cls, "start_decoding") and (head is not None or n_classes is not None):
            raise ValueError(f"head and n_classes are for encoders, but {checkpoint.name} is a language model")
        model: Any = cls.blank(checkpoint)
        own_classes = count_classes(model)
        if head not in (None, getattr(model, "head", None)) or n_classes not in (None, own_classes):
            raise ValueError(f"{cls.__name__} loads only its own head; a choice of heads needs its own from_checkpoint")
        if own_classes is not None:
            model.labels = labels_in(checkpoint, own_classes)
        views = checked_views(model, model.named_params())
        checkpoint.fill(views, ties=model.tied_tensors(), unneeded=cls.unneeded_tensors)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        """Its `config.json`."""
        return self.config.to_json() | labels_config(self.labels, count_classes(self))

    def tied_tensors(self) -> Mapping[str, str]:
        """From the second names that a checkpoint may have for a tensor, to the name in `checkpoint_views`."""
        return {}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Its `named_params` or `named_grads`, under the names and in the shapes of a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} does not define checkpoint_views")

    def unused_tensors(self) -> Mapping[str, Array]:
        """Any that transformers expects, and that are not weights of this model."""
        return {}

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath | Checkpoint,
        head: Any = None,
        n_classes: int | None = None,
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """A checkpoint of this family, by its Hugging Face name or from a folder in that layout.

        An encoder has the checkpoint's head by default, if any. Another head, or `n_classes`, gets fresh weights.
        An adapter's folder gives its base model, with the adapter merged.
        """
        checkpoint: Any = name_or_folder
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint(checkpoint, revision=revision, weights=weights)
        if checkpoint._is_own and checkpoint.config.get("family") not in cls.config_class.model_types:
            raise ValueError(f"{checkpoint.name} is not a {cls.__name__}")
        return load_model(cls, checkpoint, head, n_classes)

    def save_pretrained(self, folder: StrPath, *, generation: Mapping[str, Any] | None = None) -> None:
        """Writes a folder that `transformers` and `from_pretrained` load. `generation` stands in for the model's."""
        if reason := why_not_portable(self):
            raise ValueError(reason)
        with saving(folder) as staging:
            write_model(staging, self, self.generation if generation is None else generation, portable=True)
