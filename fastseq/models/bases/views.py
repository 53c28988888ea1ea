"""Views of a model's arrays, with the names and shapes that they have in a checkpoint.

A name that `arrays` lacks is skipped, since a user may have replaced that layer.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fastseq.backends.contract import Array

_TENSOR_NAMES = {"W": "weight", "gamma": "weight", "b": "bias", "beta": "bias"}


def layer_views(arrays: Mapping[str, Array], names: Mapping[str, str]) -> dict[str, Array]:
    """Return views of weights, norms and linear layers under a checkpoint's names.

    Use it to write `PretrainedModel.checkpoint_views`.

    Parameters
    ----------
    arrays : dict of str to array
        The model's ``named_params()`` or ``named_grads()``.
    names : dict of str to str
        Maps a checkpoint's name to the path of a weight or a layer in the model. A path that `arrays` lacks is skipped.

    Returns
    -------
    dict of str to array
        A weight is returned as it is. A layer gives ``NAME.weight`` and any ``NAME.bias``, and its matrix is transposed
        to PyTorch's (outputs, inputs).

    Examples
    --------
    >>> arrays = {"out.W": np.zeros((4, 8)), "out.b": np.zeros(8)}
    >>> {name: view.shape for name, view in fastseq.layer_views(arrays, {"dense": "out"}).items()}
    {'dense.weight': (8, 4), 'dense.bias': (8,)}
    """
    views = {}
    for theirs, ours in names.items():
        if ours in arrays:
            views[theirs] = arrays[ours]
        for own_name, their_name in _TENSOR_NAMES.items():
            if f"{ours}.{own_name}" in arrays:
                views[f"{theirs}.{their_name}"] = arrays[f"{ours}.{own_name}"].T
    return views


def joined_views(
    arrays: Mapping[str, Array], ours: str, theirs: Sequence[str], shares: Sequence[int] | None = None
) -> dict[str, Array]:
    """Return views that split one linear layer of the model into several of a checkpoint.

    For example, fastseq keeps the query, key and value projections side by side in one matrix, and most checkpoints
    keep three.

    Parameters
    ----------
    arrays : dict of str to array
        The model's ``named_params()`` or ``named_grads()``.
    ours : str
        The path of the linear layer in the model.
    theirs : sequence of str
        The checkpoint's names for the parts, in order.
    shares : sequence of int, optional
        The relative widths of the parts. By default they are equal.

    Returns
    -------
    dict of str to array
        ``NAME.weight`` and any ``NAME.bias`` for each part, as from `layer_views`.
    """
    ends = np.cumsum(shares or [1] * len(theirs))
    views: dict[str, Array] = {}
    for suffix, whole in layer_views(arrays, {"": ours}).items():
        parts = np.split(whole, (ends[:-1] * len(whole) // ends[-1]).tolist())
        views |= {name + suffix: part for name, part in zip(theirs, parts, strict=True)}
    return views


def convolution_views(arrays: Mapping[str, Array], theirs: str, ours: str, *window: int) -> dict[str, Array]:
    """Return the views of a convolution's linear layer, whose matrix (cells * C, F) becomes (F, C, *window)."""
    views = layer_views(arrays, {theirs: ours})
    if (W := arrays.get(f"{ours}.W")) is not None:
        views[f"{theirs}.weight"] = W.reshape(*window, -1, W.shape[1]).transpose(-1, -2, *range(len(window)))
    return views


def fairseq_stack_views(arrays: Mapping[str, Array], theirs: str, ours: str, n_layers: int) -> dict[str, Array]:
    """Return the views of an encoder's or a decoder's blocks, under the names that BART and Whisper give them."""
    attentions = {"self_attn": "attention"} | ({"encoder_attn": "cross_attention"} if ours.endswith("decoder") else {})
    parts = {"fc1": "feed_forward.up", "fc2": "feed_forward.down", "final_layer_norm": f"norms.{len(attentions)}"}
    for i, (name, attention) in enumerate(attentions.items()):
        parts |= {f"{name}.out_proj": f"{attention}.out_proj", f"{name}_layer_norm": f"norms.{i}"}
    views: dict[str, Array] = {}
    for i in range(n_layers):
        layer = f"{theirs}.layers.{i}"
        block = f"{ours}.blocks.{i}"
        for name, attention in attentions.items():
            views |= joined_views(arrays, f"{block}.{attention}.qkv", [f"{layer}.{name}.{x}_proj" for x in "qkv"])
        views |= layer_views(arrays, {f"{layer}.{name}": f"{block}.{part}" for name, part in parts.items()})
    return views


def llama_layer_views(
    arrays: Mapping[str, Array], theirs: str, attention: str, feed_forward: str, n_heads: int, n_kv_heads: int
) -> dict[str, Array]:
    """Return the views of a block's attention, with any QK-norm, and its feed-forward layer, under Llama's names."""
    head_norms = {f"{theirs}.self_attn.{x[0]}_norm": f"{attention}.rotary.layers.0.{x}" for x in ("queries", "keys")}
    views = layer_views(arrays, head_norms)
    qkv = [f"{theirs}.self_attn.{x}_proj" for x in "qkv"]
    views |= joined_views(arrays, f"{attention}.qkv", qkv, [n_heads, n_kv_heads, n_kv_heads])
    views |= layer_views(arrays, {f"{theirs}.self_attn.o_proj": f"{attention}.out_proj"})
    views |= joined_views(arrays, f"{feed_forward}.up", [f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj"])
    return views | layer_views(arrays, {f"{theirs}.mlp.down_proj": f"{feed_forward}.down"})
