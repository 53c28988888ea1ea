"""Replaces a model's large matrices with compressed ones."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import BITS, Arena, CompressedWeight, Format, Kind, is_bfloat16, is_quantized_weight
from fastseq.backends.contract import Array
from fastseq.files import StrPath
from fastseq.layers.arrays import rebind
from fastseq.layers.base import discard_forward, set_frozen
from fastseq.layers.token_table import TokenTable
from fastseq.layers.tree import layers_in, walk
from fastseq.layers.weight_lists import weights_of
from fastseq.optim.ties import find_ties
from fastseq.weights.comparing import checksum
from fastseq.weights.lora import lora_layers, merge_lora
from fastseq.weights.roles import inner_layers, vocabulary_layers
from fastseq.weights.rounding import compressed

Weights = Literal["float32", "bfloat16", "int8", "int4"]
WEIGHT_KINDS: tuple[Weights, ...] = get_args(Weights)
# These include the scales, and the embeddings in int8.
BYTES_PER_WEIGHT: dict[Weights, float] = {"float32": 4, "bfloat16": 2, "int8": 1.1, "int4": 0.8}


def is_quantized(model: Any) -> bool:
    return any(map(is_quantized_weight, model.params))


def large_layers(model: object, kind: Format) -> dict[str, Format]:
    """Maps the path of each layer to compress to its format. Embeddings and the output layer never get int4."""
    # The largest come first, so that their floats are gone before the others' codes take memory.
    found: dict[str, Format] = dict.fromkeys(vocabulary_layers(model), "int8" if kind == "int4" else kind)
    return found | dict.fromkeys(inner_layers(model), kind)


def put_in_place(model: Any, old: list[Array], new: list[Array]) -> None:
    """Each new matrix takes the place of an old one, and is frozen."""
    discard_forward(*layers_in(model))  # what they saved would keep the floats alive
    rebind(model, old, new)
    names = {weight.name for weight in weights_of(model) if isinstance(weight.param, CompressedWeight)}
    set_frozen(model, names, True)


def compress_in_turn(model: Any, kind: Format, values_of: Callable[[str, Array], Array]) -> None:
    """`values_of(path, W)` gives each matrix's values just in time, so that only one need be held in floats."""
    layers = walk(model)
    kinds = large_layers(model, kind)
    old = [layers[path].params[0] for path in kinds]
    # The rows of an embedding are the columns of its codes.
    is_table = [isinstance(layers[path], TokenTable) for path in kinds]
    lines = 0
    for path, W, transposed in zip(kinds, old, is_table, strict=True):
        depth, width = W.T.shape if transposed else W.shape
        lines += Arena.lines_for(depth, width, BITS[kinds[path]])
    arena = Arena(lines)
    new: list[Any] = []
    for path, W, transposed in zip(kinds, old, is_table, strict=True):
        values = values_of(path, W)
        matrix = compressed(f"{path}.W", values.T if transposed else values, kinds[path], arena)
        new.append(matrix.T if transposed else matrix)
        new[-1].float_checksum = checksum(values)
        del values
    put_in_place(model, old, new)


def quantize(model: Any, kind: Kind) -> None:
    """Round a model's large matrices to 8-bit or 4-bit integers, in place.

    Each linear layer's matrix and each `TokenTable` becomes a `CompressedWeight`, which is frozen permanently. Any LoRA
    adapters are merged first. See :doc:`/docs/running` for a guide.

    Parameters
    ----------
    model : Layer
        Any model with float32 or bfloat16 weights on the CPU.
    kind : {"int8", "int4"}
        With its scales, a weight takes 8.5 bits in "int8" and 5 bits in "int4". Embedding matrices and a language
        model's output layer always get "int8", and a tied pair stays one copy.

    Raises
    ------
    ValueError
        If the model is already quantised or has nothing to quantise, or if a matrix contains NaN or inf. Also if two
        layers hold the same matrix: share it through `TiedOutput` or `Reuse` instead.

    See Also
    --------
    from_pretrained : Its `weights` argument quantises a checkpoint while loading it, which takes less memory.

    Notes
    -----
    These stay in float32: heads, convolutions, recurrent layers, norms, biases, position embeddings, and the layers in
    a layer's `kept_layers`. The KV cache is in bfloat16.

    A quantised model runs only on the CPU. Save it with `BaseModel.save_params` to a ``.safetensors`` file, because its
    `save_pretrained` refuses it.

    Examples
    --------
    >>> model = fastseq.Llama(50, d_model=64, n_heads=2, n_layers=1, d_ff=128)
    >>> fastseq.quantize(model, "int4")
    >>> model.named_params()["stack.blocks.0.attention.qkv.W"]
    CompressedWeight(64 x 192, int4)
    """
    checks.layer("model", model)
    compress(model, checks.choice("kind", kind, get_args(Kind)))


def compress(model: Any, kind: Format) -> None:
    if is_quantized(model):
        raise ValueError(f"this {type(model).__name__} is quantised already; load its float weights again")
    names = {f"{path}.W" for path in large_layers(model, kind)}
    if not names:
        raise ValueError(f"this {type(model).__name__} has no TokenTable and no linear layer to quantise")
    weights = weights_of(model)
    ties = [tie.first for tie in find_ties([weight.param for weight in weights])]
    for (name, W, *_), tie in zip(weights, ties, strict=True):
        if name not in names:
            continue
        if not (type(W) is np.ndarray or is_bfloat16(W)) or W.dtype != np.float32:
            raise ValueError(f"{name} must be float32, and on the host, to be quantised")
        if ties.count(tie) > 1:
            raise ValueError(f"{name} is tied to another weight; share an embedding by TiedOutput, or a layer by Reuse")
        if not np.isfinite(W).all():
            raise ValueError(f"{name} holds NaN or inf, so it cannot be quantised")
    if lora_layers(model):
        merge_lora(model)
    compress_in_turn(model, kind, lambda path, W: np.asarray(W))


def with_weights(model: Any, weights: Weights | None, name: StrPath) -> None:
    """Compresses a model that was loaded from `name`, if needed. With None, it stays as it was saved."""
    kinds = {param.format for param in model.params if isinstance(param, CompressedWeight)}
    saved = min(kinds, default="float32")
    if weights is not None and saved not in (weights, "float32"):
        raise ValueError(f"{name} holds {saved} weights, but this needs {weights}; use the model that it was made from")
    if weights is not None and weights != "float32" and weights != saved:
        compress(model, weights)
