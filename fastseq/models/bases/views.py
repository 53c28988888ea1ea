"""Our layers' arrays, under the names and in the shapes that a checkpoint gives them.

A name that `arrays` lacks is skipped, since a user may have replaced that layer.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fastseq.backends.contract import Array

_TENSOR_NAMES = {"W": "weight", "gamma": "weight", "b": "bias", "beta": "bias"}


def layer_views(arrays: Mapping[str, Array], names: Mapping[str, str]) -> dict[str, Array]:
    """`names` goes from a checkpoint's names to ours, each of a weight, a norm or a linear layer.

    A weight is given as it is. A layer gives its "weight" and "bias", with a matrix as (outputs, inputs).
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
    """For one linear layer that holds several of theirs side by side. Their widths are equal, or go as `shares`."""
    ends = np.cumsum(shares or [1] * len(theirs))
    views: dict[str, Array] = {}
    for suffix, whole in layer_views(arrays, {"": ours}).items():
        parts = np.split(whole, (ends[:-1] * len(whole) // ends[-1]).tolist())
        views |= {name + suffix: part for name, part in zip(theirs, parts, strict=True)}
    return views


def convolution_views(arrays: Mapping[str, Array], theirs: str, ours: str, *window: int) -> dict[str, Array]:
    """For the linear layer of a convolution, whose matrix (cells C, F) becomes (F, C, *window)."""
    views = layer_views(arrays, {theirs: ours})
    if (W := arrays.get(f"{ours}.W")) is not None:
        views[f"{theirs}.weight"] = W.reshape(*window, -1, W.shape[1]).transpose(-1, -2, *range(len(window)))
    return views
