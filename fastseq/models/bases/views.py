"""Our layers' arrays, under the names and in the shapes that a checkpoint gives them."""

from collections.abc import Mapping, Sequence

from fastseq.models.bases.hints import Array


def layer_views(arrays: Mapping[str, Array], names: Mapping[str, str]) -> dict[str, Array]:
    """Of norms, and of products, whose matrices they keep as (outputs, inputs). `names` goes from theirs to ours."""
    views = {}
    for theirs, ours in names.items():
        is_norm = f"{ours}.gamma" in arrays
        views[f"{theirs}.weight"] = arrays[f"{ours}.gamma"] if is_norm else arrays[f"{ours}.W"].T
        views[f"{theirs}.bias"] = arrays[f"{ours}.beta" if is_norm else f"{ours}.b"]
    return views


def joined_views(arrays: Mapping[str, Array], ours: str, theirs: Sequence[str]) -> dict[str, Array]:
    """Of a product that is several of theirs, of one width, side by side."""
    W = arrays[f"{ours}.W"]
    width = W.shape[1] // len(theirs)
    views = {}
    for i, name in enumerate(theirs):
        columns = slice(i * width, (i + 1) * width)
        views[f"{name}.weight"] = W[:, columns].T
        if f"{ours}.b" in arrays:
            views[f"{name}.bias"] = arrays[f"{ours}.b"][columns]
    return views


def kernel_view(W: Array, *window: int) -> Array:
    """A convolution's (cells * C, F) -> (F, C, *window)"""
    return W.reshape(*window, -1, W.shape[1]).transpose(-1, -2, *range(len(window)))
