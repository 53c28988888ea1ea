"""Finds the layers that a layer holds in its attributes, directly or in lists, tuples and dicts."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import combinations
from types import ModuleType
from typing import Any

import numpy as np

# Attributes that last for a pass, or that can be made again. They hold no part, and no copy or move takes them along.
_OF_A_PASS = frozenset({"_saved", "_saved_call", "_parts_ran_at", "ran_at", "_last_call", "_output_wrote_at"})
TRANSIENT = _OF_A_PASS | {"_vetted", "_cached_table", "_given_lists", "_inference_lock", "_uses", "_began_at"}
_NOT_PARTS = TRANSIENT | {"params", "grads", "_own_params", "_own_grads", "_weight_names", "_appended"}
_DATA = frozenset({bool, int, float, str, bytes, np.float32, np.float64, np.int32, np.int64})
_PLAIN = _DATA | {type(None), np.ndarray}
_layer_kinds: set[type] = set()  # classes that have been seen to define forward, since each step asks about each part


def is_part(value: Any) -> bool:
    """Whether it is a layer or a model, whoever wrote it."""
    if type(value) in _layer_kinds:
        return True
    if not hasattr(value, "__dict__") or isinstance(value, (type, ModuleType)):
        return False
    if hasattr(type(value), "forward"):
        _layer_kinds.add(type(value))
    return hasattr(value, "forward") or hasattr(type(value), "params") or "params" in vars(value)


def is_ours(layer: Any) -> bool:
    return type(layer).__module__.startswith("fastseq.")


def members(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and items of a list, tuple or dict. A vocabulary or a corpus, known by its first item, has none."""
    if not isinstance(value, (list, tuple, dict)) or _holds_data(value):
        return ()
    return value.items() if isinstance(value, dict) else enumerate(value)


def _holds_data(container: Any) -> bool:
    if len(container) < 100:  # soon searched, and it may be a mixture
        return False
    first = next(iter(container.values() if isinstance(container, dict) else container))
    while isinstance(first, list | tuple) and first and not any(map(is_part, first)):
        first = first[0]
    return type(first) in _DATA


def _search(name: str, value: Any, found: dict[str, Any]) -> None:
    if is_part(value):
        found[name] = value
        return
    for key, item in members(value):
        if type(item) not in _PLAIN:
            _search(f"{name}.{key}", item, found)


def parts_of(layer: Any) -> dict[str, Any]:
    """Its own parts, without theirs, under names such as "attention" and "blocks.0"."""
    found: dict[str, Any] = {}
    for name, value in vars(layer).items():
        if name in _NOT_PARTS or type(value) in _PLAIN:
            continue
        if type(value) in _layer_kinds:
            found[name] = value
        else:
            _search(name, value, found)
    if found and getattr(layer, "_is_stock_model", False):  # it never runs another, such as a teacher or its best copy
        found = {name: part for name, part in found.items() if not getattr(part, "_is_stock_model", False)}
    if found and hasattr(layer, "_part_order"):
        return {name: found[name] for name in layer._part_order() if name in found} | found
    return found


def named_layers(root: Any) -> dict[str, Any]:
    """Every layer below the root, once, each before its own parts."""
    found: dict[str, Any] = {}
    _visit(root, "", found, {id(root)})
    return found


def _visit(layer: Any, prefix: str, found: dict[str, Any], seen: set[int]) -> None:
    for name, part in parts_of(layer).items():
        if id(part) not in seen:
            seen.add(id(part))
            found[prefix + name] = part
            _visit(part, f"{prefix}{name}.", found, seen)


def held_twice(root: Any) -> list[Any]:
    """The layers that two holders have, neither of which holds the other."""
    holders: dict[int, list[Any]] = {}
    for layer in all_layers(root):
        for part in parts_of(layer).values():
            found = holders.setdefault(id(part), [])
            if not getattr(layer, "_may_share", False):
                found.append(layer)

    def are_apart(first: Any, second: Any) -> bool:
        return id(first) not in map(id, all_layers(second)) and id(second) not in map(id, all_layers(first))

    layers = named_layers(root).values()
    return [part for part in layers if any(are_apart(*pair) for pair in combinations(holders[id(part)], 2))]


def all_layers(root: Any) -> list[Any]:
    """The root and every layer below it."""
    return [root, *named_layers(root).values()] if hasattr(root, "__dict__") else [root]


def matches(name: str, pattern: str) -> bool:
    """A glob, in which * also passes over dots. The name of a layer stands for all that it holds."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matching(names: Iterable[str], pattern: str, what: str) -> list[str]:
    """Those that match. A pattern that matches nothing is taken for a slip."""
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a string, not {type(pattern).__name__}")
    names = list(names)
    found = [name for name in names if matches(name, pattern)]
    if not found and pattern != "*":
        examples = ", ".join(names[:: 1 + len(names) // 6]) or "none"
        raise ValueError(f"the pattern {pattern!r} matches no {what}; some of the names are {examples}")
    return found
