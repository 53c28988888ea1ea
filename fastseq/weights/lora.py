"""Adds `LoRA` layers to a model, and merges them back into its weights."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight, is_quantized_weight
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.layers.arrays import widen
from fastseq.layers.base import Layer, set_frozen, swap_layers
from fastseq.layers.declarations import fuses
from fastseq.layers.lora import LoRA
from fastseq.layers.tree import walk
from fastseq.layers.weight_lists import own_lists, weights_of
from fastseq.optim.frozen import is_frozen
from fastseq.optim.ties import find_ties
from fastseq.weights.roles import declared_layers, inner_layers, linear_layers

LARGEST_RANK = 4096
CODE = 1 << 32  # more than any weight's columns


class Module(NamedTuple):
    """The part of a fastseq layer that `transformers` stores as one linear layer."""

    path: str  # of the fastseq layer
    columns: range  # of that layer's output
    is_transposed: bool  # stored there as (inputs, outputs), as GPT-2's are


def lora_layers(model: object) -> dict[str, LoRA]:
    return {path: layer for path, layer in walk(model).items() if isinstance(layer, LoRA)}


def without_lora(model: object, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the model's `named_params` or `named_grads` as they were before `add_lora`."""
    adapted = lora_layers(model)
    found = {}
    for name, array in arrays.items():
        path, _, own_name = name.rpartition(".")
        if path not in adapted:
            found[f"{path.removesuffix('.base')}.{own_name}" if path.removesuffix(".base") in adapted else name] = array
    return found


def views_of(model: Any, arrays: Mapping[str, Array], with_unnamed: bool = True) -> dict[str, Array]:
    """Returns views of the arrays under a checkpoint's names. A weight without one keeps its own name, in that style.

    A compressed weight gives a read-only placeholder of the same shape.
    """
    arrays = {
        name: np.broadcast_to(np.nan, x.shape) if isinstance(x, CompressedWeight) else x for name, x in arrays.items()
    }
    views = {}
    unnamed = dict(enumerate(arrays))
    if hasattr(model, "checkpoint_views"):
        views = model.checkpoint_views(arrays)
        positions = {name: np.broadcast_to(i, arrays[name].shape) for i, name in unnamed.items()}
        for view in model.checkpoint_views(positions).values():
            unnamed.pop(int(view.flat[0]), None)
    return views | {re.sub(r"\.W$", ".weight", name): arrays[name].T for name in unnamed.values() if with_unnamed}


def owners_of(model: Any) -> dict[str, str]:
    """Maps the name of each view to the name that its weight had before `add_lora`."""
    weights = without_lora(model, Layer.named_params(model))
    names = [name for name in weights if not name.startswith("loss_layer.")]
    positions = {name: np.broadcast_to(i, weights[name].shape) for i, name in enumerate(names)}
    return {name: names[view.flat[0]] for name, view in views_of(model, positions).items()}


def loaded_name(model: Any, name: str) -> str:
    """Returns the name that `transformers` gives a checkpoint's module or tensor after loading it."""
    for pattern, replacement in getattr(model, "renamed_on_loading", {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def by_either_name(model: Any, names: Iterable[str]) -> dict[str, str]:
    """Maps each checkpoint name, and the name that it has after loading, to the checkpoint name."""
    return {known: name for name in names for known in (name, loaded_name(model, name))}


def modules_of(model: Any) -> dict[str, Module]:
    """Finds the model's modules by passing each column's number through the family's `checkpoint_views`."""
    weights = without_lora(model, Layer.named_params(model))
    codes = {
        name: np.broadcast_to(i * CODE + np.arange(weight.shape[-1] if weight.ndim else 1), weight.shape or 1)
        for i, (name, weight) in enumerate(weights.items())
    }
    names = list(weights)
    paths = {*linear_layers(model), *lora_layers(model)}
    modules = {}
    for name, view in views_of(model, codes).items():
        position, first = divmod(int(view.flat[0]), CODE)
        path = names[position].removesuffix(".W")
        if path in paths and view.ndim == 2:  # PEFT adapts only linear layers
            columns = range(first, int(view[-1, -1]) % CODE + 1)
            modules[name.removesuffix(".weight")] = Module(path, columns, bool(view[0, 0] != view[0, -1]))
    return modules


def _targeted(targets: Sequence[str], names: Mapping[str, str]) -> list[str]:
    if isinstance(targets, str) or not isinstance(targets, Sequence):
        raise TypeError(f"targets must be a list of names, such as ['q_proj', 'v_proj'], not {type(targets).__name__}")
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise ValueError(f"no linear layer matches the target {target!r}; their names end in {endings}")
    ends = tuple(f".{target}" for target in targets)
    return list(dict.fromkeys(own for name, own in names.items() if f".{name}".endswith(ends)))


def refuse_adapted(model: Any) -> None:
    if lora_layers(model):
        raise ValueError(f"this {type(model).__name__} has LoRA layers already; call merge_lora first")


def _new_heads(model: Any) -> list[str]:
    """Returns the names of the trainable weights in those heads that did not come from a checkpoint."""
    heads = {id(layer) for layer in declared_layers(model, "head_layers").values() if not hasattr(layer, "_is_loaded")}
    return [weight.name for weight in weights_of(model) if id(weight.owner) in heads and not is_frozen(weight.grad)]


def adapt(model: Any, modules: Sequence[Module], rank: int, scale: float, dropout: float) -> None:
    """Adds LoRA layers with matrices of zeros, and freezes everything else except a new head."""
    layers = linear_layers(model)
    new = {}
    for path in dict.fromkeys(module.path for module in modules):
        columns = sorted((module.columns for module in modules if module.path == path), key=min)
        W = layers[path].params[0]
        # A is Fortran-ordered, so that its gradient is a matmul with few rows, and x need not be transposed.
        A = on_device_of(W, np.zeros((len(columns) * rank, len(W)), W.dtype)).T
        B = on_device_of(W, np.zeros((rank, sum(map(len, columns))), W.dtype))
        new[path] = LoRA(layers[path], A, B, scale, dropout, columns=columns)
    still_training = [name for name in _new_heads(model) if name.rpartition(".")[0] not in new]
    Layer.freeze(model)
    set_frozen(model, still_training, False)
    swap_layers(model, [(layer.base, layer) for layer in new.values()])


def add_lora(
    model: Any, rank: int = 8, alpha: float = 16, dropout: float = 0.0, *, targets: Sequence[str] | None = None
) -> None:
    """Add low-rank adapters (LoRA) to a model's linear layers in place, and freeze its other weights.

    Each chosen layer is wrapped in a `LoRA`, which computes::

        y = base(x) + (alpha / rank) * dropout(x) @ A @ B

    A starts with random values and B with zeros, so the model's output does not change until it is trained.

    Parameters
    ----------
    model : Layer
        Any model without LoRA layers. It may be quantised.
    rank : int, default 8
        The number of columns of A and rows of B, up to 4,096.
    alpha : float, default 16
        The adapter's output is scaled by ``alpha / rank``.
    dropout : float, default 0.0
        The dropout ratio of the adapter's input.
    targets : list of str, optional
        The ends of the names of the layers to adapt, such as ``["q_proj", "v_proj"]``. A pretrained family uses its
        checkpoint's names. By default, every linear layer is adapted except the heads, the output layer, convolutions,
        those in a layer's `kept_layers`, and those of a language model's `image_encoder`.

    See Also
    --------
    merge_lora : Folds the adapters into the weights.
    save_adapter : Saves them in the format of PEFT.

    Notes
    -----
    A classification head stays trainable unless it came from a checkpoint. As in PEFT, each matrix of a checkpoint gets
    its own A and B, even where fastseq joins several matrices in one layer.

    Examples
    --------
    >>> model = fastseq.Llama(9, d_model=16, n_heads=2, n_layers=1, d_ff=32)
    >>> fastseq.add_lora(model, rank=2, targets=["o_proj"])
    >>> [W.shape for W in model.trainable().params]
    [(16, 2), (2, 16)]
    """
    checks.layer("model", model)
    rank = checks.whole_number("rank", rank, 1, LARGEST_RANK)
    refuse_adapted(model)
    modules = modules_of(model)
    if targets is None:
        inner = inner_layers(model).keys() - declared_layers(model, "unadapted_layers").keys()
        chosen = [name for name, module in modules.items() if module.path in inner]
    else:
        chosen = _targeted(targets, by_either_name(model, modules))
    if not chosen:
        raise ValueError(f"this {type(model).__name__} has no linear layer to adapt; a head must be named in targets")
    adapt(model, [modules[name] for name in chosen], rank, checks.positive("alpha", alpha) / rank, dropout)
    for layer in lora_layers(model).values():
        bound = len(layer.A) ** -0.5
        layer.A[...] = on_device_of(layer.A, np.random.uniform(-bound, bound, layer.A.shape))


def remove_lora(model: Any) -> None:
    """Takes out each `LoRA` without merging it, and unfreezes the model."""
    swap_layers(model, [(layer, layer.base) for layer in lora_layers(model).values()])
    Layer.unfreeze(model)


def merge_if_possible(model: Any) -> None:
    """LoRA layers over a quantised or a tied matrix stay as they are."""
    with suppress(TypeError, ValueError):  # which it raises before it changes anything
        merge_lora(model)


def merge_lora(model: Any) -> None:
    """Add each `LoRA` adapter into the weight that it adapts, remove the adapters, and unfreeze the model.

    Merge before you generate text, because each adapter costs two extra matmuls. Weights in bfloat16 become float32,
    since rounding the sums would lose much of the adapter.

    Parameters
    ----------
    model : Layer
        A model with LoRA layers. It is changed in place.

    Raises
    ------
    TypeError
        If an adapted layer has no float matrix, as in a quantised model. Use `save_adapter` instead.
    ValueError
        If the model has no LoRA layer, or if another layer shares an adapted matrix.

    Notes
    -----
    The merged model is no longer the checkpoint that it was loaded from. Save it before you save a second adapter,
    which needs it as its base.
    """
    checks.layer("model", model)
    adapted = lora_layers(model)
    if not adapted:
        raise ValueError(f"this {type(model).__name__} has no LoRA layer to merge")
    weights = weights_of(model)
    ties = [tie.first for tie in find_ties([weight.param for weight in weights])]
    tied = {id(weight.param) for weight, tie in zip(weights, ties, strict=True) if ties.count(tie) > 1}
    for path, layer in adapted.items():
        if not fuses(layer.base, "columns") or is_quantized_weight(layer.base.params[0]):
            raise TypeError(f"the base of {path} has no float matrix to add to; call save_adapter, and load that")
        if id(layer.base.params[0]) in tied or not own_lists(layer.base)[0]:
            raise ValueError(f"another layer shares the matrix below {path}, so its LoRA layer cannot be merged")
    widen(model, model.params)
    vars(model).pop("_origin", None)  # it is no longer that checkpoint
    model._is_merged = True  # until it is saved, an adapter would have no base
    for layer in adapted.values():
        layer.add_to(layer.base.params[0])
    remove_lora(model)
