"""`params` and `grads`: the lists of a layer's own weights and its children's, gathered whenever they are read."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, SupportsIndex

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.arrays import rebind
from fastseq.layers.tree import attributes, children, layers_in, swap
from fastseq.optim.frozen import is_frozen

Kind = Literal["params", "grads"]
tick = itertools.count(1).__next__  # a clock that orders the forward and backward passes of all layers


class Weight(NamedTuple):
    name: str  # its attribute path, such as "stack.blocks.0.attention.qkv.W"
    param: Array
    grad: Array
    owner: Any  # the layer that computes with it
    position: int  # in the owner's own lists


def own_lists(layer: Any) -> tuple[list[Array], list[Array], Sequence[str] | None]:
    """Return a layer's own params, grads and names. The names are None if its lists are made by hand."""
    if type(getattr(type(layer), "params", None)) is WeightListAttribute:
        params, grads, names = layer._own_params, layer._own_grads, layer._weight_names
    elif hasattr(layer, "params"):
        params, grads, names = layer.params or [], getattr(layer, "grads", None) or [], None
    else:
        return [], [], ()
    if names is None:  # its backward may have assigned new arrays over the frozen gradients
        for position, frozen in attributes(layer).get("_frozen_grads", {}).items():
            list.__setitem__(grads, slice(position, position + 1), [frozen])
    return params, grads, names


def weights_of(layer: object, prefix: str = "", seen: dict[int, Any] | None = None) -> list[Weight]:
    """Return a layer's weights in the order of `params`. `seen` collects the layers that were visited."""
    seen = {} if seen is None else seen
    seen[id(layer)] = layer
    params, grads, names = own_lists(layer)
    found = []
    for position, name in enumerate(names or ()):
        found.append(Weight(prefix + name, params[position], grads[position], layer, position))
    for name, child in children(layer).items():
        if id(child) not in seen:
            found += weights_of(child, f"{prefix}{name}.", seen)
    return found if names is not None else _listed_by_hand(layer, prefix, found)


def _is_same_gradient(listed: Array | None, in_child: Array) -> bool:
    """Freezing or unfreezing the child alone replaces its array, and leaves the list above it as it was."""
    return listed is None or listed is in_child or is_frozen(in_child) or getattr(listed, "thawed", None) is in_child


def _listed_by_hand(layer: object, prefix: str, in_children: list[Weight]) -> list[Weight]:
    """Return the weights in a hand-made list. A weight that is listed with a child's gradient belongs to that child.

    The book's time layers make a child for each step on the same weights, but sum the gradients in arrays of their own.
    """
    params, grads, _ = own_lists(layer)
    known: dict[int, list[Weight]] = {}
    for weight in in_children:
        known.setdefault(id(weight.param), []).append(weight)
    aliases = {id(value): name for name, value in reversed(attributes(layer).items())}
    found = []
    for position, param in enumerate(params):
        grad: Any = grads[position] if position < len(grads) else None
        in_child = next((weight for weight in known.get(id(param), ()) if _is_same_gradient(grad, weight.grad)), None)
        if in_child is None:
            name = prefix + aliases.pop(id(param), f"params.{position}")
            found.append(Weight(name, param, grad, layer, position))
        else:
            known[id(param)] = [weight for weight in known[id(param)] if weight is not in_child]
            found.append(in_child)
    return found


def relist(root: object, old: object, new: object) -> None:
    """Update the hand-made lists with the weights of `new`, before it replaces the layer `old`."""
    before = {id(weight.param) for weight in weights_of(old)}
    for holder in layers_in(root):
        params, grads, names = own_lists(holder)
        if names is None and any(layer is old for layer in layers_in(holder)[1:]):
            start = next((i for i, param in enumerate(params) if id(param) in before), len(params))
            rows = [row for row in zip(params, grads, strict=True) if id(row[0]) not in before]
            rows[start:start] = [(weight.param, weight.grad) for weight in weights_of(new)]
            list.__setitem__(params, slice(None), [param for param, _ in rows])
            list.__setitem__(grads, slice(None), [grad for _, grad in rows])
            attributes(holder)["_frozen_grads"] = frozen_positions(grads)


def frozen_positions(grads: Iterable[Array]) -> dict[int, Array]:
    return {position: grad for position, grad in enumerate(grads) if is_frozen(grad)}


def clear_gradients_before(time: int, layers: Iterable[Any]) -> None:
    """Zero the gradients of each layer whose last backward came before that time."""
    for layer in layers:
        if 0 < getattr(layer, "_backward_at", 0) < time and layer._weight_names is not None:
            layer._backward_at = 0
            for grad in layer._own_grads:
                grad.fill(0)


def _refuse(owner: object, kind: Kind) -> NoReturn:
    raise TypeError(
        f"{type(owner).__name__}.{kind} is gathered from its layers, so arrays cannot be added, removed or moved. "
        "To stop weights training, call freeze(pattern). To change a layer, assign it or call replace(pattern, make)"
    )


def _only_by_hand(edit: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "WeightList", *arguments: Any) -> Any:
        if self.owner._weight_names is not None:
            _refuse(self.owner, self.kind)
        result = edit(self, *arguments)
        getattr(self.owner, f"_own_{self.kind}")[:] = self
        return result

    return method


class WeightList(list[Array]):
    """The list that a `Layer` returns as `params` or `grads`. A slice or a copy of it is a plain list."""

    __slots__ = "kind", "owner", "read_at"
    owner: Any
    kind: Kind
    read_at: int

    # A class that keeps its lists by hand, as the book's models do, may change them freely.
    append = _only_by_hand(list.append)
    extend = _only_by_hand(list.extend)
    insert = _only_by_hand(list.insert)
    pop = _only_by_hand(list.pop)
    remove = _only_by_hand(list.remove)
    clear = _only_by_hand(list.clear)
    reverse = _only_by_hand(list.reverse)
    sort = _only_by_hand(list.sort)
    __iadd__ = _only_by_hand(list.__iadd__)
    __imul__ = _only_by_hand(list.__imul__)
    __delitem__ = _only_by_hand(list.__delitem__)

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        """Put the new array wherever the old one is used."""
        if isinstance(index, slice):
            arrays = list(self)
            arrays[index] = value
            setattr(self.owner, self.kind, arrays)
        elif self[index] is None:  # a placeholder, in a list that is kept by hand
            getattr(self.owner, f"_own_{self.kind}")[index] = value
        elif value is not self[index]:
            if self.owner._weight_names is not None and any(value is array for array in self):
                _refuse(self.owner, self.kind)
            _replace_arrays(self.owner, self.kind, {int(index): (self[index], value)})
        super().__setitem__(index, value)

    def refresh(self) -> None:
        """Gather the arrays again. Optimizers call this, since a program may keep one list for all its steps."""
        since = self.read_at
        self.read_at = tick()
        if self.read_at - since > 3:  # no step takes as few ticks as that
            super().__setitem__(slice(None), list.copy(getattr(self.owner, self.kind)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type, tuple[list[Array]]]:
        return list, (list(self),)


class GradientList(WeightList):
    """The `grads` list. It refreshes itself when read, since any loop over it may be a hand-written optimizer step."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Array]:
        self.refresh()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.refresh()
        return super().__getitem__(index)


def _replace_arrays(owner: object, kind: Kind, changes: dict[int, tuple[Array, Array]]) -> None:
    for position, (old, new) in changes.items():
        checks.weight(f"{kind}[{position}]", new)
        if new.shape != old.shape:
            advice = "to change a shape, replace the layer"
            raise ValueError(f"{kind}[{position}] has shape {old.shape}, but the new array has {new.shape}; {advice}")
    if kind == "params":
        rebind(owner, [old for old, _ in changes.values()], [new for _, new in changes.values()])
    else:
        swap(owner, {id(old): new for old, new in changes.values() if not is_frozen(old)})


class WeightListAttribute:
    """A list of the layer's own arrays and then its children's, gathered each time it is read. See `Layer`."""

    def __set_name__(self, owner: type, name: Kind) -> None:
        self.kind = name

    def __get__(self, layer: Any, owner: type) -> list[Array]:
        if layer is None:
            return self  # type: ignore[return-value]
        now = tick()
        layers: dict[int, Any] = {}
        weights = weights_of(layer, "", layers)
        if self.kind == "params":
            arrays = WeightList([weight.param for weight in weights])
        else:
            arrays = GradientList([weight.grad for weight in weights])
            if layer._weight_names is None:  # the two lists may differ in length while they are being built
                list.__setitem__(
                    arrays, slice(min(len(layer._own_grads), len(arrays)), None), layer._own_grads[len(arrays) :]
                )
            # A layer that did not run in the latest pass still has a gradient that an earlier read returned.
            latest_forward = max([getattr(each, "_backward_of", 0) for each in layers.values()])
            clear_gradients_before(min(latest_forward, layer._grads_read_at), layers.values())
            layer._grads_read_at = now
        arrays.owner = layer
        arrays.kind = self.kind
        arrays.read_at = now
        return arrays

    def __set__(self, layer: Any, arrays: Sequence[Array]) -> None:
        if isinstance(arrays, WeightList) and arrays.owner is layer:  # the end of a +=
            return
        arrays = list(arrays or ())
        if layer._weight_names is not None:
            weights = weights_of(layer)
            gathered = [weight.param if self.kind == "params" else weight.grad for weight in weights]
            if layer._weight_names or layer._gathers_weights:
                old_ids = set(map(id, gathered))
                changes = {
                    i: pair for i, pair in enumerate(zip(gathered, arrays, strict=False)) if pair[0] is not pair[1]
                }
                if len(arrays) == len(gathered) and old_ids.isdisjoint(id(new) for _, new in changes.values()):
                    _replace_arrays(layer, self.kind, changes)
                    if changes or layer._weight_names:
                        return
                elif layer._weight_names or (arrays and not old_ids <= set(map(id, arrays))):
                    _refuse(layer, self.kind)
            # From here on the layer keeps its lists by hand.
            layer._own_params = [weight.param for weight in weights]
            layer._own_grads = [weight.grad for weight in weights]
            layer._weight_names = None
        setattr(layer, f"_own_{self.kind}", arrays)
