"""Reaches every float array that a layer holds, however its parts are nested: weights, their other names, and state."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.protocol.parts import TRANSIENT, all_layers, is_part, members
from fastseq.optim.frozen import is_frozen
from fastseq.optim.ties import find_ties, same_elements

Path = tuple[Any, ...]  # the attribute names, positions and keys that lead to an array


class Link(NamedTuple):
    """Two places that hold the same memory."""

    path: Path
    first: Path
    transposed: bool


def _change(value: Any, path: Path, change: Callable[[Array, Path], Array], seen: set[int]) -> Any:
    if is_array(value):
        return change(value, path) if value.dtype.kind == "f" else value
    if isinstance(value, tuple):
        items = {i: _change(item, (*path, i), change, seen) for i, item in members(value)}
        if all(item is value[i] for i, item in items.items()):
            return value
        return getattr(value, "_make", tuple)(items.values())
    if id(value) in seen:
        return value
    seen.add(id(value))
    holder = vars(value) if is_part(value) else value
    for key, item in list(members(holder) if holder is value else holder.items()):
        if holder is value or key not in TRANSIENT:
            changed = _change(item, (*path, key), change, seen)
            if changed is not item:
                holder[key] = changed
    return value


def arrays_within(root: Any) -> dict[Path, Array]:
    found: dict[Path, Array] = {}
    _change(root, (), lambda array, path: found.setdefault(path, array), set())
    return found


def swap_arrays(root: Any, new_by_id: dict[int, Array]) -> None:
    """Puts each new array in every place that holds the old one with that id."""
    _change(root, (), lambda array, _: new_by_id.get(id(array), array), set())
    for layer in all_layers(root):
        for kind in list(getattr(layer, "_given_lists", ())):
            getattr(layer, kind)  # which brings a list that the caller still holds up to date


def rebind(root: Any, old: Array, new: Array) -> None:
    """Puts `new` wherever `old` is, and its transpose wherever the transpose of `old` is."""
    new_by_id = {id(old): new}
    if old.size and not is_frozen(old):
        for array in arrays_within(root).values():
            if array.shape == old.shape and same_elements(array, old):
                new_by_id[id(array)] = new
            elif array.shape == old.shape[::-1] and same_elements(array.T, old):
                new_by_id[id(array)] = new.T
    swap_arrays(root, new_by_id)


def convert(layer: Any, change: Callable[[Array], Array]) -> None:
    """Puts a changed copy in the place of each float array, and keeps ties. What forward saved is dropped."""
    arrays = [x for x in arrays_within(layer).values() if not is_frozen(x)]
    copies: list[Array] = []  # all are made before the layer is touched, since memory may run out
    for i, tie in enumerate(find_ties(arrays)):
        if tie.first == i:
            copies.append(change(arrays[i]))
        else:
            copies.append(copies[tie.first].T if tie.transposed else copies[tie.first])
    for part in all_layers(layer):
        if hasattr(type(part), "ran_at"):  # one of ours
            for name in TRANSIENT - {"_given_lists", "_inference_lock"}:
                vars(part).pop(name, None)
    swap_arrays(layer, dict(zip(map(id, arrays), copies, strict=True)))


def links_within(root: Any) -> list[Link]:
    """Copying turns a view into an array of its own, and joblib does so to every mention of an array."""
    arrays = {path: x for path, x in arrays_within(root).items() if x.size and not is_frozen(x)}
    paths = list(arrays)
    ties = find_ties(list(arrays.values()))
    return [Link(paths[i], paths[tie.first], tie.transposed) for i, tie in enumerate(ties) if tie.first != i]


def restore_links(root: Any, links: list[Link]) -> None:
    arrays = arrays_within(root)
    new_by_id = {}
    for link in links:
        if link.path in arrays and link.first in arrays:  # a part may leave things out of its copies
            wanted = arrays[link.first].T if link.transposed else arrays[link.first]
            if not same_elements(arrays[link.path], wanted):
                new_by_id[id(arrays[link.path])] = wanted
    if new_by_id:
        swap_arrays(root, new_by_id)
