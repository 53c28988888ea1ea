"""Replacing the float arrays inside a model (weights, gradients and carried state), while tied weights stay tied."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastseq.backends.compressed import CompressedWeight, is_bfloat16
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.tree import Path, rewrite, swap
from fastseq.optim.frozen import is_frozen
from fastseq.optim.ties import find_ties, same_elements, untied


class TiedPaths(NamedTuple):
    """Two places that share the same memory."""

    path: Path
    first: Path
    transposed: bool


def arrays_in(root: object) -> dict[Path, Array]:
    """Return every float array and compressed weight. Frozen gradients are left out, since they have no values."""
    found: dict[Path, Array] = {}

    def note(value: Array, path: Path) -> Array:
        if (
            (is_array(value) or isinstance(value, CompressedWeight))
            and value.dtype.kind == "f"
            and not is_frozen(value)
        ):
            found[path] = value
        return value

    rewrite(root, note)
    return found


def rebind(root: object, old: list[Array], new: list[Array]) -> None:
    """Put each new array wherever the old one is, and its transpose wherever the old one's transpose is."""
    held = [x for x in arrays_in(root).values() if x.size]
    new_by_id = dict(zip(map(id, old), new, strict=True))
    for array, tie in zip(held, find_ties(old + held)[len(old) :], strict=True):
        if tie.first < len(old):
            new_by_id.setdefault(id(array), new[tie.first].T if tie.transposed else new[tie.first])
    swap(root, new_by_id)


def widen(root: object, params: Sequence[Array]) -> None:
    """Replace those of the params that are in bfloat16 with float32 arrays of the same values. They stay frozen."""
    if old := untied([param for param in params if is_bfloat16(param)]):
        rebind(root, old, [np.ascontiguousarray(param) for param in old])


def convert(root: object, change: Callable[[Array], Array]) -> None:
    """Replace each float array with ``change(array)``. All copies are made first, in case memory runs out."""
    arrays = list(arrays_in(root).values())
    copies: list[Array] = []
    for i, tie in enumerate(find_ties(arrays)):
        if tie.first == i:
            copies.append(change(arrays[i]))
        else:
            copies.append(copies[tie.first].T if tie.transposed else copies[tie.first])
    swap(root, dict(zip(map(id, arrays), copies, strict=True)))


def find_tied_paths(root: object) -> list[TiedPaths]:
    """Return the ties that a copy would lose. Pickle gives each view its own memory, and joblib each reference."""
    arrays = {path: x for path, x in arrays_in(root).items() if x.size}
    paths = list(arrays)
    ties = find_ties(list(arrays.values()))
    return [TiedPaths(paths[i], paths[tie.first], tie.transposed) for i, tie in enumerate(ties) if tie.first != i]


def restore_ties(root: object, ties: list[TiedPaths]) -> None:
    arrays = arrays_in(root)
    new_by_id = {}
    for tie in ties:
        if tie.path in arrays and tie.first in arrays:  # a layer may leave attributes out of its copies
            wanted = arrays[tie.first].T if tie.transposed else arrays[tie.first]
            if not same_elements(arrays[tie.path], wanted):
                new_by_id[id(arrays[tie.path])] = wanted
    swap(root, new_by_id)
