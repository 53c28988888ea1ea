"""Puts `LoRA` layers into a model, and folds them back into its weights."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.backends.quantized import Quantized
from fastseq.layers.affine import Affine, ProductLayer
from fastseq.layers.lora import LoRA
from fastseq.layers.protocol.calling import is_stock
from fastseq.layers.protocol.parts import all_layers, named_layers
from fastseq.layers.protocol.replacing import replace_each
from fastseq.layers.protocol.weights import named_params, set_frozen
from fastseq.layers.residual import BranchingChain
from fastseq.optim.ties import untied

LARGEST_RANK = 4096
CODE = 1 << 32  # more than any weight's columns


class Module(NamedTuple):
    """What `transformers` holds as one linear layer."""

    path: str  # of our layer
    columns: range  # of its result
    is_transposed: bool  # kept there as (inputs, outputs), as GPT-2's are


def lora_layers(model: Any) -> dict[str, LoRA]:
    return {path: layer for path, layer in named_layers(model).items() if isinstance(layer, LoRA)}


def without_lora(model: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Its `named_params` or `named_grads` as they were before `add_lora`."""
    adapted = lora_layers(model)
    found = {}
    for name, array in arrays.items():
        path, _, own_name = name.rpartition(".")
        if path not in adapted:
            found[f"{path.removesuffix('.base')}.{own_name}" if path.removesuffix(".base") in adapted else name] = array
    return found


def views_of(model: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Under a checkpoint's names. A model that `transformers` lacks keeps its own, in that style."""
    arrays = {name: np.asarray(x) if type(x) is Quantized else x for name, x in arrays.items()}  # just their shapes
    if hasattr(model, "checkpoint_views"):
        return model.checkpoint_views(arrays)
    return {name[:-1] + "weight" if name.endswith(".W") else name: x.T for name, x in arrays.items()}


def loaded_name(model: Any, name: str) -> str:
    """What `transformers` calls a checkpoint's module or tensor, once it has loaded it."""
    for pattern, replacement in getattr(model, "renamed_on_loading", {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def by_either_name(model: Any, names: Iterable[str]) -> dict[str, str]:
    """From a checkpoint's names, and from their loaded ones, to the former."""
    return {known: name for name in names for known in (name, loaded_name(model, name))}


def modules_of(model: Any) -> dict[str, Module]:
    """Found by sending each column's number through the family's table of names."""
    weights = without_lora(model, named_params(model))
    codes = {
        name: np.broadcast_to(i * CODE + np.arange(weight.shape[-1] if weight.ndim else 1), weight.shape or 1)
        for i, (name, weight) in enumerate(weights.items())
    }
    names = list(weights)
    layers = named_layers(model)
    modules = {}
    for name, view in views_of(model, codes).items():
        position, first = divmod(int(view.flat[0]), CODE)
        path = names[position].removesuffix(".W")
        if isinstance(layers.get(path), Affine | LoRA) and view.ndim == 2:  # PEFT adapts only linear layers
            columns = range(first, int(view[-1, -1]) % CODE + 1)
            modules[name.removesuffix(".weight")] = Module(path, columns, bool(view[0, 0] != view[0, -1]))
    return modules


def _in_blocks(model: Any, modules: Mapping[str, Module]) -> list[str]:
    blocks = [layer for layer in all_layers(model) if isinstance(layer, BranchingChain)]
    inside = {id(part) for block in blocks for part in all_layers(block)}
    layers = named_layers(model)
    return [name for name, module in modules.items() if id(layers[module.path]) in inside]


def _targeted(targets: Sequence[str], names: Mapping[str, str]) -> list[str]:
    if isinstance(targets, str) or not isinstance(targets, Sequence):
        raise TypeError(f"targets must be a list of names, such as ['q_proj', 'v_proj'], not {type(targets).__name__}")
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise ValueError(f"the target {target!r} ends no product's name; they end in {endings}")
    ends = tuple(f".{target}" for target in targets)
    return list(dict.fromkeys(own for name, own in names.items() if f".{name}".endswith(ends)))


def refuse_adapted(model: Any) -> None:
    if lora_layers(model):
        raise ValueError(f"this {type(model).__name__} has LoRA layers already; call merge_lora first")


def adapt(model: Any, modules: Sequence[Module], rank: int, scale: float, dropout: float) -> None:
    """With matrices of zeros, and all else frozen."""
    layers = named_layers(model)
    new = {}
    for path in dict.fromkeys(module.path for module in modules):
        columns = sorted((module.columns for module in modules if module.path == path), key=min)
        W = layers[path].params[0]
        # A is Fortran-ordered, so that its gradient is a product with few rows, and x need not be transposed.
        A = on_device_of(W, np.zeros((len(columns) * rank, len(W)), W.dtype)).T
        B = on_device_of(W, np.zeros((rank, sum(map(len, columns))), W.dtype))
        new[path] = LoRA(layers[path], A, B, scale, dropout, columns=columns)
    set_frozen(model, "*", True)
    replace_each(model, new)


def add_lora(
    model: Any, rank: int = 8, alpha: float = 16, dropout: float = 0.0, *, targets: Sequence[str] | None = None
) -> None:
    """Puts a `LoRA` over every `Affine` of its blocks, and freezes all else. The model's results do not change.

    As in PEFT, each matrix of a checkpoint gets its own pair, the scale is alpha / rank, and `targets` are the ends of
    names, such as "q_proj", that stand in for that choice.
    """
    checks.layer("model", model)
    rank = checks.whole_number("rank", rank, 1, LARGEST_RANK)
    refuse_adapted(model)
    modules = modules_of(model)
    chosen = _in_blocks(model, modules) if targets is None else _targeted(targets, by_either_name(model, modules))
    if not chosen:
        raise ValueError(f"this {type(model).__name__} has no Affine in a block; name some in targets")
    adapt(model, [modules[name] for name in chosen], rank, checks.positive("alpha", alpha) / rank, dropout)
    for layer in lora_layers(model).values():
        bound = len(layer.A) ** -0.5
        layer.A[...] = on_device_of(layer.A, np.random.uniform(-bound, bound, layer.A.shape))


def merge_lora(model: Any) -> None:
    """Adds each `LoRA` into the weight below it, takes it out, and unfreezes the model."""
    checks.layer("model", model)
    adapted = lora_layers(model)
    if not adapted:
        raise ValueError(f"this {type(model).__name__} has no LoRA layer to merge")
    for path, layer in adapted.items():
        if not is_stock(layer.base, ProductLayer) or type(layer.base.params[0]) is Quantized:
            raise TypeError(
                f"the base of {path} has no float matrix to add to; call save_adapter, and load that folder"
            )
    if len(untied([layer.base.params[0] for layer in adapted.values()])) < len(adapted):
        raise ValueError("two of its LoRA layers share the matrix below them, so they cannot be merged")
    vars(model).pop("_origin", None)  # it is no longer that checkpoint
    for layer in adapted.values():
        layer.add_to(layer.base.params[0])
    replace_each(model, {path: layer.base for path, layer in adapted.items()})
    set_frozen(model, "*", False)
