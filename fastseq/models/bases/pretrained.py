"""The base of the model families that `transformers` also has."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import address_of, memory_of, to_cpu
from fastseq.backends.pages import paged_zeros
from fastseq.files import StrPath, write_json
from fastseq.io import generation_config, hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.exporting import exporting_to
from fastseq.io.shards import WHOLE, write_tensors
from fastseq.layers.base import Layer
from fastseq.layers.tree import walk
from fastseq.layers.weight_lists import weights_of
from fastseq.models.bases.comparing import refuse_changed, saved_weights
from fastseq.models.bases.config import ModelConfig
from fastseq.models.bases.heads import labels_config, labels_in
from fastseq.models.bases.model import Model
from fastseq.weights.lora import lora_layers, merge_lora, remove_lora
from fastseq.weights.quantizing import Weights, is_quantized, large_layers, quantize_in_turn

# Keys that fastseq has no use for, and that an export writes back unchanged.
CARRIED = "bos_token_id", "pad_token_id"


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
    _carried: Mapping[str, Any] = {}
    _carried_generation: Mapping[str, Any] = {}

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
        own_classes = _count_classes(model)
        if head not in (None, getattr(model, "head", None)) or n_classes not in (None, own_classes):
            raise ValueError(f"{cls.__name__} loads only its own head; a choice of heads needs its own from_checkpoint")
        if own_classes is not None:
            model.labels = labels_in(checkpoint, own_classes)
        views = _checked_views(model, model.named_params())
        checkpoint.fill(views, ties=model.tied_tensors(), unneeded=cls.unneeded_tensors)
        if hasattr(model, "start_decoding"):
            model.generation = checkpoint.generation(model.vocab_size)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        """Its `config.json`."""
        return self.config.to_json() | labels_config(self.labels, _count_classes(self))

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
        adapter = checkpoint._adapter
        if adapter is None:
            model: Any = cls.from_checkpoint(checkpoint, head, n_classes)
            model._origin = checkpoint._files.origin()
        elif head is n_classes is None:
            model = cls.from_checkpoint(checkpoint, adapter.head, adapter.n_classes)
        else:
            raise ValueError(f"{adapter.name} is an adapter, whose head is its own; for another, export it first")
        for weight in weights_of(model):
            if id(memory_of(weight.param)) in checkpoint._filled:
                weight.owner._is_loaded = True  # `add_lora` leaves any other head trainable
        _finish_loading(model, checkpoint)
        ids = {key: checkpoint.config.get(key) for key in CARRIED}
        vocab_size = getattr(model, "vocab_size", 0)
        model._carried = {key: i for key, i in ids.items() if type(i) is int and 0 <= i < vocab_size}
        if model.input_kind in ("image", "audio"):
            model.preprocessing = checkpoint._preprocessing()
        if model.generation is not None:
            model._carried_generation = checkpoint._unread_generation()
        if checkpoint.config.get("problem_type") == "regression" and head is n_classes is None:
            model._carried["problem_type"] = "regression"
        return model

    def save_pretrained(self, folder: StrPath, *, generation: Mapping[str, Any] | None = None) -> None:
        """Writes a folder that `transformers` and `from_pretrained` load. `generation` stands in for the model's."""
        if is_quantized(self):
            raise ValueError("transformers cannot read quantised weights; load the model in float32 to export it")
        if lora_layers(self):
            raise ValueError("a model with LoRA layers is saved by save_adapter, or else after merge_lora")
        family = next(kind for kind in type(self).__mro__ if {"config_class", "checkpoint_config"} & set(vars(kind)))
        refuse_changed(self, family(**self.architecture(), init_std=0), "transformers has no class for")
        arrays = {name: to_cpu(weight) for name, weight in saved_weights(self).items()}
        views = _checked_views(self, arrays) | dict(self.unused_tensors())
        generation = self.generation if generation is None else generation
        rules = generation_config.config_for(generation or {}, getattr(self, "vocab_size", 0))
        special_ids = dict.fromkeys(CARRIED) | dict(self._carried) | {"eos_token_id": rules["eos_token_id"]}
        special_ids = {} if self.input_kind == "image" else special_ids
        config = special_ids | self.checkpoint_config() | {"dtype": "float32", "torch_dtype": "float32"}

        with exporting_to(folder, is_model=True) as path:
            if (path / WHOLE).exists() and not (path / hub.CONFIG).exists():
                raise FileExistsError(
                    f"{path / WHOLE} does not belong to a checkpoint, and would be overwritten; choose another folder"
                )
            write_tensors(path, views)
            if generation is None:
                (path / generation_config.FILE).unlink(missing_ok=True)
            else:
                ids = {key: config.get(key) for key in (*CARRIED, "decoder_start_token_id")}
                whole = ids | dict(self._carried_generation) | rules
                write_json(path / generation_config.FILE, {key: x for key, x in whole.items() if x is not None})
            if self.input_kind in ("image", "audio") and self.preprocessing is None:
                (path / hub.PREPROCESSING).unlink(missing_ok=True)
            elif self.input_kind in ("image", "audio"):
                write_json(path / hub.PREPROCESSING, dict(self.preprocessing or {}))
            write_json(path / hub.CONFIG, config)


def _count_classes(model: Any) -> int | None:
    if getattr(model, "head", None) in ("sequence", "token"):
        return model.output_layer.params[0].shape[-1]
    return getattr(model.config, "n_classes", None)


def _checked_views(model: PretrainedModel, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """A weight without a view would be left out of a save, or stay zero in a load."""
    views = model.checkpoint_views(arrays)
    viewed = {id(memory_of(view)) for view in views.values()}
    for name, array in arrays.items():
        if id(memory_of(array)) not in viewed:
            raise ValueError(f"{type(model).__name__}.checkpoint_views gives no view of {name}; a copy is not a view")
    return views


def _same_view(view: Array, whole: Array, other: Array) -> Array:
    """Of `other`, which is laid out as `whole` is."""
    return np.ndarray(view.shape, view.dtype, other.ravel("K"), address_of(view) - address_of(whole), view.strides)


def _finish_loading(model: Any, checkpoint: Checkpoint) -> None:
    """Merges any adapter. Each large matrix is read, has its part of that added, and is quantised, before the next."""
    kind: Any = checkpoint._weights
    unread = checkpoint._unread
    if unread:
        layers = walk(model)
        large = {id(memory_of(layers[path].params[0])) for path in large_layers(model, kind)}
        checkpoint._read([reading for key in set(unread) - large for reading in unread.pop(key)])
    if checkpoint._adapter is not None:
        checkpoint._adapter.add_to(model, is_its_base=True)
    if kind == "float32":
        if checkpoint._adapter is not None:
            merge_lora(model)
        return
    adapted = lora_layers(model)
    if adapted:
        for replaced in Layer.trainable(model).params:  # the adapter has its own values for these
            unread.pop(id(memory_of(replaced)), None)
        remove_lora(model)

    def values_of(path: str, W: Array) -> Array:
        """They go into pages of their own. The allocator might never give back those of W, once they were written."""
        values = W
        if readings := unread.pop(id(memory_of(W)), None):
            values = paged_zeros(W.shape, W.dtype, "C" if W.flags.c_contiguous else "F")
            checkpoint._read([reading._replace(view=_same_view(reading.view, W, values)) for reading in readings])
        if path in adapted:
            adapted[path].add_to(values)
        return values

    quantize_in_turn(model, kind, values_of)
    for path in set(adapted) - set(large_layers(model, kind)):
        adapted[path].add_to(adapted[path].base.params[0])
