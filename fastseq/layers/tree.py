"""A model is a tree: the layers in a layer's attributes, alone or in lists, tuples and dicts, are its children.

These functions also take layers in the book's style, which do not inherit from `Layer`.
"""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any, Protocol

import numpy as np

Path = tuple[object, ...]  # the attribute names, indices and keys that lead to a value

_SCALARS = frozenset({bool, int, float, str, bytes, np.float32, np.float64, np.int32, np.int64})
LEAVES = _SCALARS | {type(None), np.ndarray}  # types that cannot hold a layer


class AnyLayer(Protocol):
    """A `Layer`, or an object in the book's style."""

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def backward(self, *args: Any, **kwargs: Any) -> Any: ...


def is_layer(value: object) -> bool:
    return (hasattr(value, "forward") or hasattr(value, "params")) and not isinstance(value, (type, ModuleType))


def attributes(layer: object) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})


def members(value: object) -> list[tuple[Any, Any]]:
    """Return the keys and items of a list, tuple or dict. A long one of plain data, such as a corpus, is skipped."""
    if not isinstance(value, (list, tuple, dict)):
        return []
    if len(value) >= 100:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        while isinstance(first, list | tuple) and first and not any(map(is_layer, first)):
            first = first[0]
        if type(first) in _SCALARS:
            return []
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def children(layer: object) -> dict[str, AnyLayer]:
    """Return the layer's direct children, under names such as "attention" and "blocks.0"."""
    found: dict[str, AnyLayer] = {}
    for name, value in getattr(layer, "__dict__", {}).copy().items():  # another thread may add an attribute
        if type(value) not in LEAVES:
            _search(name, value, found)
    if found and (order := getattr(layer, "_child_order", None)):
        return {name: found[name] for name in order if name in found} | found
    return found


def _search(name: str, value: Any, found: dict[str, AnyLayer]) -> None:
    if is_layer(value):
        found[name] = value
        return
    for key, item in members(value):
        if type(item) not in LEAVES:
            _search(f"{name}.{key}", item, found)


def walk(root: object) -> dict[str, Any]:
    """Return the root, under the name "", and every layer below it. Each is listed once, before its children."""
    found = {}
    seen = set()
    pending = [("", root)]
    while pending:
        path, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            found[path] = layer
            for name, child in reversed(children(layer).items()):
                pending.append((f"{path}.{name}" if path else name, child))
    return found


def layers_in(*roots: object) -> list[Any]:
    """Return the roots and every layer below them. A root of None is left out."""
    return [layer for root in roots if root is not None for layer in walk(root).values()]


def matches(name: str, pattern: str) -> bool:
    """Return whether a glob matches the name, or a layer that contains it. ``*`` also matches dots."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matching(names: Iterable[str], pattern: str, noun: str) -> list[str]:
    """Return the names that match. A pattern that matches nothing is probably misspelt, so it is an error."""
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string, not {type(pattern).__name__}")
    names = list(names)
    found = [name for name in names if matches(name, pattern)]
    if not found and pattern != "*":
        examples = ", ".join(names[:: 1 + len(names) // 6]) or "none"
        raise ValueError(f"the pattern {pattern!r} matches no {noun}; some of the names are {examples}")
    return found


def matching_layers(root: object, pattern: str) -> dict[str, AnyLayer]:
    """Return the layers below the root that match, except those inside another match."""
    layers = walk(root)
    found: dict[str, AnyLayer] = {}
    for name in matching(filter(None, layers), pattern, "layer"):
        if not (found and name.startswith(f"{next(reversed(found))}.")):
            found[name] = layers[name]
    return found


def rewrite(value: Any, change: Callable[[Any, Path], Any], path: Path = (), seen: set[int] | None = None) -> Any:
    """Replace each value inside a layer, at any depth, with ``change(value, path)``. Replacements are not searched."""
    if type(value) in _SCALARS:
        return value
    if (changed := change(value, path)) is not value:
        return changed
    seen = set() if seen is None else seen
    if isinstance(value, tuple):
        items = [rewrite(item, change, (*path, i), seen) for i, item in members(value)]
        is_same = all(new is old for new, old in zip(items, value, strict=False))
        return value if is_same else getattr(value, "_make", tuple)(items)
    if id(value) in seen:
        return value
    seen.add(id(value))
    holder = value
    entries = members(value)
    if is_layer(value):
        holder = attributes(value)
        entries = list(holder.items())
        for name in "_own_params", "_own_grads":  # a `Layer` keeps these two lists outside its attributes
            rewrite(getattr(value, name, None), change, (*path, name), seen)
    for key, item in entries:
        if (changed := rewrite(item, change, (*path, key), seen)) is not item:
            (list if isinstance(holder, list) else type(holder)).__setitem__(holder, key, changed)
    return value


def swap(root: object, new_by_id: dict[int, Any]) -> None:
    """Put each new array or layer in every place that refers to the old one with that id."""
    rewrite(root, lambda value, path: new_by_id.get(id(value), value))


def settings(layer: object) -> dict[str, object]:
    """Return the layer's public attributes that are numbers, strings, None or tuples of floats."""
    found = {}
    for name, value in attributes(layer).items():
        is_floats = type(value) is tuple and bool(value) and all(type(item) is float for item in value)
        if (value is None or type(value) in _SCALARS or is_floats) and name[0] != "_":
            found[name] = value
    return {name: value for name, value in found.items() if name not in ("train_flg", "ran_at")}
