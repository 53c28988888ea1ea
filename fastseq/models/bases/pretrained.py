"""The base of the model families that `transformers` also has."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import address_of, memory_of, to_cpu
from fastseq.backends.pages import paged_zeros
from fastseq.files import StrPath, write_json, writing_to
from fastseq.io import adapters, generation_config, hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.shards import WHOLE, write_tensors
from fastseq.layers.protocol.comparing import stock_options, weights_by_path
from fastseq.layers.protocol.parts import named_layers
from fastseq.layers.protocol.replacing import replace_each
from fastseq.layers.protocol.weights import set_frozen, trainable
from fastseq.models.bases.base_model import BaseModel
from fastseq.weights.lora import lora_layers, merge_lora
from fastseq.weights.quantizing import Weights, is_quantized, large_layers, quantize_in_turn

# Keys that fastseq has no use for, and that go out again as they came in.
CARRIED = "bos_token_id", "pad_token_id"


class PretrainedModel(BaseModel):
    """A family defines `architecture`, `from_checkpoint`, `checkpoint_config` and `checkpoint_views`."""

    generation: Mapping[str, Any] | None = None  # for a language model: the options of `sample` that suit it
    input_kind = "text"  # or "image", or "audio"
    preprocessing: Mapping[str, Any] | None = None  # for those two: a checkpoint's `preprocessor_config.json`
    # Patterns, and their replacements, by which transformers renames a checkpoint's modules. Adapters have those names.
    renamed_on_loading: Mapping[str, str] = {}
    _carried: Mapping[str, Any] = {}
    _carried_generation: Mapping[str, Any] = {}

    def architecture(self) -> dict[str, Any]:
        """The constructor's arguments that make a model like this one."""
        raise NotImplementedError

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        raise NotImplementedError

    def checkpoint_config(self) -> dict[str, Any]:
        """Its `config.json`."""
        raise NotImplementedError

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Its `named_params` or `named_grads`, under the names and in the shapes of a checkpoint."""
        raise NotImplementedError

    def unused_tensors(self) -> Mapping[str, Array]:
        """Any that transformers expects, and that are no weights of this model."""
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
            raise ValueError("a model with LoRA layers goes out by save_adapter, or else after merge_lora")
        family = next(kind for kind in type(self).__mro__ if "checkpoint_config" in vars(kind))
        stock_options(self, partial(family, init_std=0), "transformers has no class for")
        arrays = {name: to_cpu(weight) for name, weight in weights_by_path(self).items()}
        views = self.checkpoint_views(arrays) | dict(self.unused_tensors())
        generation = self.generation if generation is None else generation
        rules = generation_config.config_for(generation or {}, getattr(self, "vocab_size", 0))
        marks = dict.fromkeys(CARRIED) | dict(self._carried) | {"eos_token_id": rules["eos_token_id"]}
        marks = {} if self.input_kind == "image" else marks
        config = marks | self.checkpoint_config() | {"dtype": "float32", "torch_dtype": "float32"}

        with exporting_to(folder, is_model=True) as path:
            if (path / WHOLE).exists() and not (path / hub.CONFIG).exists():
                raise FileExistsError(
                    f"{path / WHOLE} is no checkpoint's, and would be overwritten; choose another folder"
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


def _same_view(view: Array, whole: Array, other: Array) -> Array:
    """Of `other`, which is laid out as `whole` is."""
    return np.ndarray(view.shape, view.dtype, other.ravel("K"), address_of(view) - address_of(whole), view.strides)


def _finish_loading(model: Any, checkpoint: Checkpoint) -> None:
    """Merges any adapter. Each large matrix is read, has its part of that added, and is quantised, before the next."""
    kind: Any = checkpoint._weights
    unread = checkpoint._unread
    if unread:
        layers = named_layers(model)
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
        for replaced in trainable(model).params:  # the adapter has its own values for these
            unread.pop(id(memory_of(replaced)), None)
        replace_each(model, {path: layer.base for path, layer in adapted.items()})
        set_frozen(model, "*", False)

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


@contextmanager
def exporting_to(folder: StrPath, is_model: bool = False) -> Iterator[Path]:
    """One of fastseq's own folders, or another program's, has files of the same names, which would be lost."""
    if folder == "":
        raise ValueError("the folder's name is empty")
    folder = Path(folder)
    with writing_to(folder):
        is_a_run = (folder / "checkpoints").is_dir() and (folder / "log.jsonl").exists()
        config = hub.read_json(folder / hub.CONFIG) if (folder / hub.CONFIG).is_file() else {}
        if is_a_run or "format" in config:
            raise FileExistsError(f"{folder} is one of fastseq's own folders, and would be overwritten; choose another")
        if (folder / adapters.CONFIG).exists() and is_model:
            raise FileExistsError(f"{folder} holds an adapter; give the model a folder of its own")
        if config and "model_type" not in config:
            raise FileExistsError(f"{folder / hub.CONFIG} is no checkpoint's, and would be lost; choose another folder")
        yield folder
