"""`params` and `grads`. They are gathered from the parts whenever they are read, and edits go back to the parts."""

import weakref
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, ClassVar, Literal

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.protocol.arrays_within import rebind
from fastseq.layers.protocol.parts import all_layers, parts_of
from fastseq.optim.frozen import is_frozen

Kind = Literal["params", "grads"]
_OWN = {"params": "_own_params", "grads": "_own_grads"}


class WeightList(list[Array]):
    """What a layer with parts gives as `params` or `grads`. A slice or a copy of it is a plain list."""

    def __init__(self, owner: "WeightOwner", kind: Kind) -> None:
        self._owner = weakref.ref(owner)  # a circle would keep a deleted model's memory until the next collection
        self._kind = kind

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def _reporting(edit: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: WeightList, *args: Any, **options: Any) -> Any:
        result = edit(self, *args, **options)
        owner = self._owner()
        if owner is not None and owner._given_lists.get(self._kind) is self:
            owner._take_edit(self._kind, list(self))
        return result

    return method


for _edit in "__setitem__ __delitem__ __iadd__ append extend insert pop remove clear reverse sort".split():  # noqa: SIM905
    setattr(WeightList, _edit, _reporting(getattr(list, _edit)))


class WeightOwner:
    """The half of `Layer` that lists weights. It needs no `__init__`, since the book's subclasses call none."""

    _own_params: list[Array]
    _own_grads: list[Array]
    _weight_names: tuple[str, ...] = ()  # of its own weights
    # A list that was assigned may stand for the "whole", as in the book, or be a "start" that the parts add to.
    _assigned_lists: Mapping[Kind, Literal["whole", "start"]] = {}
    _assigned_list_is: ClassVar[Literal["whole", "start"]] = "start"
    _sliced_out: Mapping[Kind, frozenset[str]] = {}  # names, where a selection was assigned
    _appended: Mapping[Kind, list[Array]] = {}  # arrays that were added after the parts', and that no part holds
    _given_lists: Mapping[Kind, WeightList] = {}

    @property
    def params(self) -> list[Array]:
        """Every weight: its own, and then those of the layers in its attributes."""
        return self._read("params")

    @params.setter
    def params(self, arrays: list[Array]) -> None:
        self._assign("params", arrays)

    @property
    def grads(self) -> list[Array]:
        """One for each of `params`. Each `backward` overwrites them."""
        return self._read("grads")

    @grads.setter
    def grads(self, arrays: list[Array]) -> None:
        self._assign("grads", arrays)

    def _read(self, kind: Kind) -> list[Array]:
        own = own_list(self, kind)
        parts = parts_of(self)
        if not isinstance(own, list) or not parts:
            return own
        if kind not in self._given_lists:
            self._given_lists = {**self._given_lists, kind: WeightList(self, kind)}
        view = self._given_lists[kind]
        list.__setitem__(view, slice(None), self._listed(kind, parts))
        return view

    def _listed(self, kind: Kind, parts: dict[str, Any] | None = None) -> list[Array]:
        if kind == "grads" and self._assigned_lists:
            follow_freezing(self)
        if self._assigned_lists.get(kind) == "whole":
            return list(own_list(self, kind))
        arrays: list[Array] = []
        if _gather_unnamed(self, parts or parts_of(self), kind, arrays, set()):
            return arrays
        return list(gathered(self, kind).values())

    def _assign(self, kind: Kind, arrays: list[Array]) -> None:
        if kind in self._given_lists and arrays is self._given_lists[kind]:  # the end of a +=
            return
        stock = _is_built_by_fastseq(self)
        is_edit = stock or kind in self._given_lists
        self._given_lists = {other: view for other, view in self._given_lists.items() if other != kind}
        if isinstance(arrays, WeightList):
            arrays = list(arrays)
        if is_edit and isinstance(arrays, list) and arrays and parts_of(self):
            self._take_edit(kind, arrays)
        else:
            self._keep_list(kind, arrays, "whole" if stock else self._assigned_list_is)

    def _keep_list(self, kind: Kind, arrays: list[Array], stands_for: Literal["whole", "start"]) -> None:
        vars(self)[_OWN[kind]] = arrays
        self._assigned_lists = {**self._assigned_lists, kind: stands_for}
        self._sliced_out = {other: names for other, names in self._sliced_out.items() if other != kind}
        self._appended = {other: arrays for other, arrays in self._appended.items() if other != kind}

    def _take_edit(self, kind: Kind, arrays: list[Array]) -> None:
        """Makes the layer list these arrays. New ones take the places of the old, in every part."""
        before = self._listed(kind)
        if changed := _replaced_places(before, arrays):
            for i in changed:
                checks.weight(f"{kind}[{i}]", arrays[i])
            for i in changed:
                rebind(self, self._listed(kind)[i], arrays[i])
            return
        if self._assigned_lists.get(kind) == "whole":
            own_list(self, kind)[:] = arrays
            return
        if len(arrays) > len(before) and all(array is old for array, old in zip(arrays, before, strict=False)):
            arrays = self._extended(kind, before, arrays[len(before) :])
        self._appended = {**self._appended, kind: []}
        named = gathered(self, kind, with_left_out=True)
        held = set(map(id, named.values()))
        count = len(list(takewhile(lambda array: id(array) in held, arrays)))
        left_out = _unselected(named, arrays[:count])
        mixed = not held.isdisjoint(map(id, arrays[count:]))
        if left_out is None or mixed or not count or self._lists_by_hand(len(arrays) > len(before)):
            self._keep_list(kind, arrays, "whole")
        else:
            self._sliced_out = {**self._sliced_out, kind: left_out}
            self._appended = {**self._appended, kind: arrays[count:]}

    def _lists_by_hand(self, extending: bool) -> bool:
        return extending and self._assigned_list_is == "whole" and not _is_built_by_fastseq(self)

    def _extended(self, kind: Kind, before: list[Array], added: list[Array]) -> list[Array]:
        """`self.params += layer.params` is the book's way to list a part, which has been listed here already."""
        if self._lists_by_hand(True):
            return own_list(self, kind) + added
        kept = list(before)
        for array in added:
            places = [i for i, old in enumerate(kept) if old is array]
            if places:
                del kept[places[-1]]
        return kept + added


def _is_built_by_fastseq(layer: WeightOwner) -> bool:
    """Then its parts were there before any list was assigned."""
    ours = {kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("fastseq.")}
    return bool(ours - {"WeightOwner", "Layer", "BaseModel"})


def _replaced_places(before: list[Array], after: list[Array]) -> list[int]:
    """Where new arrays stand in for old ones. There are none if the edit selects, moves or adds instead."""
    if len(before) != len(after):
        return []
    changed = [i for i, array in enumerate(after) if array is not before[i]]
    listed = set(map(id, before))
    return changed if len(changed) == 1 or not any(id(after[i]) in listed for i in changed) else []


def _unselected(named: dict[str, Array], selection: list[Array]) -> frozenset[str] | None:
    """The names that a selection leaves out, or None if it has other arrays or another order."""
    left_out = set()
    taken = 0
    for name, array in named.items():
        if taken < len(selection) and selection[taken] is array:
            taken += 1
        else:
            left_out.add(name)
    return frozenset(left_out) if taken == len(selection) else None


def gathers_weights(layer: Any) -> bool:
    """False for a layer in the book's style, and for a subclass with a `params` of its own making."""
    return getattr(type(layer), "params", None) is WeightOwner.params


def own_list(layer: Any, kind: Kind) -> Any:
    """The list that the layer itself holds, which may be a whole one."""
    arrays = vars(layer).setdefault(_OWN[kind], []) if gathers_weights(layer) else getattr(layer, kind, None)
    if kind == "grads" and hasattr(layer, "_frozen_grads"):  # its backward may have put new arrays in
        for i, frozen in layer._frozen_grads.items():
            if isinstance(arrays, list) and i < len(arrays):
                arrays[i] = frozen
    return arrays


def follow_freezing(root: Any) -> None:
    """A part that is frozen or unfrozen by itself gets new gradients. Lists that were made by hand take those up."""
    layers = all_layers(root)
    holders_by_part: dict[int, list[Any]] = {}
    for holder in layers:
        if own_list(holder, "params"):
            for part in all_layers(holder)[1:]:
                holders_by_part.setdefault(id(part), []).append(holder)
    for part in reversed(layers[1:]):
        if "_frozen_grads" in vars(part):
            for holder in holders_by_part.get(id(part), ()):
                _take_up(holder, part)


def _take_up(holder: Any, part: Any) -> None:
    params = own_list(holder, "params") or ()
    grads = own_list(holder, "grads")
    in_use = {id(grad) for layer in all_layers(holder)[1:] for grad in own_list(layer, "grads") or ()}
    for param, grad in zip(own_list(part, "params") or (), own_list(part, "grads") or (), strict=False):
        stale = [
            i for i, listed in enumerate(params) if listed is param and i < len(grads) and id(grads[i]) not in in_use
        ]
        if stale and isinstance(grads, list):
            grads[stale[0]] = grad
            vars(holder)["_frozen_grads"] = frozen_places(grads)


def frozen_places(grads: Any) -> dict[int, Array]:
    return {i: grad for i, grad in enumerate(grads or ()) if is_frozen(grad)}


def gathered(root: Any, kind: Kind, with_left_out: bool = False) -> dict[str, Array]:
    """The arrays of `params` or `grads`, by name."""
    found: dict[str, Array] = {}
    _gather(root, kind, with_left_out, "", found, set())
    return found


def _gather_unnamed(layer: Any, parts: dict[str, Any], kind: Kind, found: list[Array], seen: set[int]) -> bool:
    """A short cut, since each training step reads both lists. It gives up, with False, at a list that was edited."""
    attributes = vars(layer)
    if not gathers_weights(layer) or "_assigned_lists" in attributes or "_sliced_out" in attributes:
        return False
    seen.add(id(layer))
    found += own_list(layer, kind) if "_frozen_grads" in attributes else attributes.get(_OWN[kind], ())
    for part in parts.values():
        if id(part) not in seen and not _gather_unnamed(part, parts_of(part), kind, found, seen):
            return False
    return True


def _gather(layer: Any, kind: Kind, with_left_out: bool, prefix: str, found: dict[str, Array], seen: set[int]) -> None:
    seen.add(id(layer))
    own = own_list(layer, kind)
    own = own if isinstance(own, list | tuple) else ()
    ours = gathers_weights(layer)
    stands_for = layer._assigned_lists.get(kind) if ours else "whole"
    below = found if stands_for is None else {}
    if stands_for is None:
        for i, array in enumerate(own):
            found[prefix + _own_name(layer, i)] = array
    for name, part in parts_of(layer).items():
        if id(part) not in seen:
            _gather(part, kind, with_left_out, f"{prefix}{name}.", below, seen)
    if stands_for is not None:
        found.update(_named_as_in_parts(layer, own, below, prefix))
    if stands_for == "start":
        found.update({name: below[name] for name in _unlisted(layer, prefix) if name in below})
    for i, array in enumerate(layer._appended.get(kind, ()) if ours else ()):
        found[f"{prefix}appended.{i}"] = array
    if ours and not with_left_out:
        for name in layer._sliced_out.get(kind, ()):
            found.pop(prefix + name, None)


def _own_name(layer: Any, position: int) -> str:
    names = layer._weight_names if isinstance(layer, WeightOwner) else ()
    if position < len(names):
        return names[position]
    params = own_list(layer, "params")
    param = params[position] if isinstance(params, list | tuple) and position < len(params) else None
    aliases = (name for name, value in vars(layer).items() if value is param and param is not None)
    return next(aliases, f"params.{position}")


def _named_as_in_parts(layer: Any, arrays: Any, below: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Each array of a list that was made by hand takes the name that it has in a part, if it is in one."""
    names: dict[int, list[str]] = {}
    for name, array in below.items():
        names.setdefault(id(array), []).append(name)
    named = {}
    for i, array in enumerate(arrays):
        name = names[id(array)].pop(0) if names.get(id(array)) else prefix + _own_name(layer, i)
        named[f"{prefix}params.{i}" if name in named else name] = array
    return named


def _unlisted(layer: Any, prefix: str) -> list[str]:
    """The names of its parts' weights that its own list lacks."""
    listed = set(map(id, own_list(layer, "params") or ()))
    below: dict[str, Array] = {}
    for name, part in parts_of(layer).items():
        _gather(part, "params", True, f"{prefix}{name}.", below, {id(layer)})
    return [name for name, param in below.items() if id(param) not in listed]
