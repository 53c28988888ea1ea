"""Puts quantised matrices in the place of a model's large ones."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.quantized import BITS, Kind, Quantized, Shelf
from fastseq.files import StrPath
from fastseq.layers.affine import Affine
from fastseq.layers.protocol.arrays_within import swap_arrays
from fastseq.layers.protocol.calling import is_stock
from fastseq.layers.protocol.parts import all_layers, named_layers
from fastseq.layers.protocol.weight_lists import frozen_places, own_list
from fastseq.layers.residual import BranchingChain
from fastseq.layers.token_table import TokenTable
from fastseq.optim.frozen import frozen_gradient
from fastseq.optim.ties import find_ties
from fastseq.weights.lora import lora_layers, merge_lora
from fastseq.weights.rounding import quantized

Weights = Literal["float32", "int8", "int4"]
WEIGHT_KINDS: tuple[Weights, ...] = get_args(Weights)
BYTES_A_WEIGHT: dict[Weights, float] = {"float32": 4, "int8": 1.1, "int4": 0.8}  # with scales and tables


def is_quantized(model: Any) -> bool:
    return any(isinstance(param, Quantized) for param in model.params)


def large_layers(model: Any, kind: Kind) -> dict[str, Kind]:
    """By path, the stock layers whose W is quantised, and to what. Those that score or embed words keep 8 bits."""
    blocks = [layer for layer in all_layers(model) if isinstance(layer, BranchingChain)]
    in_blocks = {id(part) for block in blocks for part in all_layers(block)}
    found: dict[str, Kind] = {}
    for path, layer in named_layers(model).items():
        scores_words = path == "output_layer" and hasattr(model, "start_decoding")
        if (is_stock(layer, TokenTable) and path != "types") or (is_stock(layer, Affine) and scores_words):
            found[path] = "int8"
        elif is_stock(layer, Affine) and id(layer) in in_blocks:
            found[path] = kind
    return found


def put_in_place(model: Any, new_by_id: Mapping[int, Array]) -> None:
    """Each new matrix takes the place of the array with that id, and is frozen."""
    holders = [layer for layer in all_layers(model) if any(id(x) in new_by_id for x in own_list(layer, "params") or ())]
    swaps = dict(new_by_id)
    for layer in holders:
        for param, grad in zip(own_list(layer, "params"), own_list(layer, "grads"), strict=True):
            if id(param) in new_by_id:
                swaps[id(grad)] = frozen_gradient(param.shape, np.float32)
        vars(layer)["_frozen_grads"] = {}
    for layer in all_layers(model):
        vars(layer).pop("_vetted", None)  # which would keep the floats alive
        if hasattr(layer, "_forget"):
            layer._forget()
    swap_arrays(model, swaps)
    for layer in holders:
        vars(layer)["_frozen_grads"] = frozen_places(own_list(layer, "grads"))


def _lines_for(layer: Any, kind: Kind) -> int:
    W = layer.params[0]
    depth, width = W.T.shape if isinstance(layer, TokenTable) else W.shape
    return Shelf.lines_for(depth, width, BITS[kind])


def quantize_in_turn(model: Any, kind: Kind, values_of: Callable[[str, Array], Array]) -> None:
    """`values_of(path, W)` gives each matrix's values just before, so that only one need be held in floats."""
    layers = named_layers(model)
    kinds = large_layers(model, kind)
    shelf = Shelf(sum(_lines_for(layers[path], own_kind) for path, own_kind in kinds.items()))
    for path, own_kind in kinds.items():
        layer = layers[path]
        W = layer.params[0]
        values = values_of(path, W)
        is_table = isinstance(layer, TokenTable)
        matrix = quantized(f"{path}.W", values.T if is_table else values, own_kind, shelf)
        del values
        put_in_place(layer, {id(W): matrix.T if is_table else matrix})


def quantize(model: Any, kind: Kind) -> None:
    """Rounds the matrices of its blocks and its words to "int8" or "int4", in place. They are frozen for good.

    Any LoRA layers are merged first.
    """
    checks.layer("model", model)
    checks.choice("kind", kind, get_args(Kind))
    if is_quantized(model):
        raise ValueError(f"this {type(model).__name__} is quantised already; load its float weights again")
    layers = named_layers(model)
    matrices = {path: layers[path].params[0] for path in large_layers(model, kind)}
    if not matrices:
        raise ValueError(f"this {type(model).__name__} has no TokenTable, and no Affine in a block, to quantise")
    listed = [x for layer in all_layers(model) for x in own_list(layer, "params") or ()]
    ties = find_ties([*matrices.values(), *listed])
    for i, (path, W) in enumerate(matrices.items()):
        if type(W) is not np.ndarray or W.dtype != np.float32:
            raise ValueError(f"{path}.W must be float32, and on the host, to be quantised")
        if sum(tie.first == i for tie in ties) > 2:
            raise ValueError(f"{path}.W is tied, or listed by hand, elsewhere; share a table through TiedOutput")
        if not np.isfinite(W).all():
            raise ValueError(f"{path}.W holds NaN or inf, so it cannot be quantised")
    matrices.clear()
    listed.clear()
    if lora_layers(model):
        merge_lora(model)
    quantize_in_turn(model, kind, lambda path, W: W)


def with_weights(model: Any, weights: Weights | None, name: StrPath) -> Any:
    """For a model that was opened from `name`. None leaves it as it was saved."""
    if weights is None:
        return model
    checks.choice("weights", weights, WEIGHT_KINDS)
    kinds = {f"int{param.codes.bits}" for param in model.params if isinstance(param, Quantized)}
    saved = min(kinds, default="float32")
    if saved not in (weights, "float32"):
        raise ValueError(f"{name} holds {saved} weights, but this needs {weights}; use the model that it was made from")
    if weights != "float32" and weights != saved:
        quantize(model, weights)
    return model
