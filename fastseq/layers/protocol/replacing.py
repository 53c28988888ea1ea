"""Swaps parts for others, in every place that holds them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastseq import checks
from fastseq.layers.protocol.parts import TRANSIENT, all_layers, is_part, matching, members, named_layers
from fastseq.layers.protocol.weight_lists import Kind, gathered, own_list

KINDS: tuple[Kind, ...] = "params", "grads"


def replace(root: Any, pattern: str, make: Callable[[Any], Any]) -> None:
    """Nothing changes unless every call of `make` succeeds. What is inside a layer that matches is left alone."""
    if not callable(make):
        raise TypeError(f"make must be a function from the old layer to the new one, not {type(make).__name__}")
    layers = named_layers(root)
    outermost: list[str] = []
    for name in matching(layers, pattern, "layer"):
        if not (outermost and name.startswith(f"{outermost[-1]}.")):
            outermost.append(name)
    holders = _outside(root, layers, outermost)  # before `make` can change what is inside
    new = {}
    for name in outermost:
        new[name] = make(layers[name])
        checks.layer(f"what make gave for {name}", new[name])
    _swap(holders, layers, new)


def replace_each(root: Any, new: Mapping[str, Any]) -> None:
    """By name. None of the old layers holds another."""
    layers = named_layers(root)
    _swap(_outside(root, layers, new), layers, new)


def _outside(root: Any, layers: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    inside = {id(part) for name in names for part in all_layers(layers[name])}
    return [layer for layer in (root, *layers.values()) if id(layer) not in inside]


def _swap(holders: list[Any], layers: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    new_by_id = {id(layers[name]): layer for name, layer in new.items()}
    for holder in holders:
        held = {id(part) for part in all_layers(holder)}
        for name in new:
            if id(layers[name]) in held:
                _mend_lists(holder, layers[name], new_by_id[id(layers[name])])
    for holder in holders:
        for name, value in list(vars(holder).items()):
            if name not in TRANSIENT:
                vars(holder)[name] = _swapped(value, new_by_id)


def _swapped(value: Any, new_by_id: dict[int, Any]) -> Any:
    if is_part(value):
        return new_by_id.get(id(value), value)
    changed = {key: new for key, item in members(value) if (new := _swapped(item, new_by_id)) is not item}
    if changed and isinstance(value, tuple):
        return getattr(value, "_make", tuple)(changed.get(i, item) for i, item in enumerate(value))
    for key, new in changed.items():
        value[key] = new
    return value


def _mend_lists(holder: Any, old: Any, new: Any) -> None:
    """A holder that lists its parts' weights by hand, as the book's models do, now lists the new part's."""
    for kind in KINDS:
        arrays = own_list(holder, kind)
        if not isinstance(arrays, list):
            continue
        before = list(gathered(old, kind).values())
        after = list(gathered(new, kind).values())
        by_hand = getattr(holder, "_assigned_lists", {kind: "whole"}).get(kind)
        if by_hand == "whole" and not before:
            arrays += after
        elif by_hand and before:
            for start in range(len(arrays) - len(before) + 1):
                if all(x is y for x, y in zip(arrays[start:], before, strict=False)):
                    arrays[start : start + len(before)] = after
                    break
