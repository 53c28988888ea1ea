"""`Layer`, the base class of every layer and model."""

import weakref
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers import tree
from fastseq.layers.arrays import find_tied_paths, restore_ties
from fastseq.layers.declarations import drop_outdated_declarations, fuses, keywords_of
from fastseq.layers.modes import layers_with_flag, saves_for_backward, set_flags
from fastseq.layers.tree import AnyLayer
from fastseq.layers.weight_lists import (
    WeightListAttribute,
    clear_gradients_before,
    frozen_positions,
    own_lists,
    relist,
    tick,
    weights_of,
)
from fastseq.optim.frozen import frozen_gradient, is_frozen
from fastseq.optim.gradients import merge_ties, without_frozen
from fastseq.optim.ties import find_ties

if TYPE_CHECKING:
    from fastseq.layers.sequences import Sequences

Remake = Callable[[], Array]  # computes a layer's input again, so that the layer need not keep it for backward
PackedCall = tuple[AnyLayer, Array, "Sequences"]
# For `check_gradients` and `capture`: it collects each layer that is called on packed tokens, with its input.
packed_calls: ContextVar[MutableSequence[PackedCall] | None] = ContextVar("packed_calls", default=None)
LAST_FORWARD = "ran_at", "_saved", "_children_ran_at", "_went_backward", "_lost_a_forward"
OWN_WEIGHTS = "_own_params", "_own_grads", "_weight_names"


class Trainable(NamedTuple):
    params: list[Array]
    grads: list[Array]


class Bookkeeping:
    """It lives in slots, so that `vars(layer)` holds only a layer's settings and children."""

    __slots__ = (
        *LAST_FORWARD, *OWN_WEIGHTS, "_backward_at", "_backward_of", "_grads_read_at", "_thread_locks",
        "__dict__", "__weakref__",
    )  # fmt: skip


class Layer(Bookkeeping):
    """A layer or a model: `forward`, `backward`, `params` and `grads`.

    A subclass gives its own weights to `__init__` by name, and keeps other layers in its attributes, alone or in
    lists. `params` holds all their weights, which are the caller's own arrays. Each `backward` overwrites `grads`.
    """

    params = WeightListAttribute()
    grads = WeightListAttribute()

    uses_cache = False  # whether a `forward` that takes `seq` is right given only the newest tokens and `seq.cache`
    replayable = False  # whether `forward` computes only through other layers, `add` and `each_step`
    fuses: frozenset[str] = frozenset()  # the fused arguments that `forward` and `backward` take
    shares_children = False  # whether other layers may also run its children, as with `Reuse`
    head_layers: tuple[str, ...] = ()  # patterns for its heads, which `add_lora` and `quantize` leave as they are
    kept_layers: tuple[str, ...] = ()  # and for any other layers inside it that they should leave

    _declarations_describe: ClassVar[str] = "forward"
    _gathers_weights: ClassVar[bool] = False  # if so, assigning a list that leaves weights out is refused
    _reads_compressed: ClassVar[bool] = False  # whether its ops take a `CompressedWeight` as it is

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        """The book's subclasses do not call `__init__`, so the bookkeeping starts here."""
        layer = super().__new__(cls)
        layer._start()
        return layer

    def _start(self) -> None:
        self._own_params: list[Array] = []
        self._own_grads: list[Array] = []
        self._weight_names: Sequence[str] | None = ()  # None once the two lists are kept by hand
        self.ran_at = 0  # the time of its last forward, on the clock `tick`
        self._saved: Any = None
        self._children_ran_at: tuple[tuple[Any, int], ...] = ()  # of the layers that ran in that forward
        self._went_backward = False  # since that forward
        self._lost_a_forward = False  # whether that forward overwrote one that had had no backward
        self._backward_at = 0  # the time of its last backward
        self._backward_of = 0  # the time of the forward which that belonged to
        self._grads_read_at = 0
        self._thread_locks: dict[int, object] = {}

    def __init__(self, /, **own_weights: Array | None) -> None:
        """A weight that is None, such as an absent bias, is left out."""
        given = {name: weight for name, weight in own_weights.items() if weight is not None}
        for name, weight in given.items():
            checks.weight(name, weight)
        self._weight_names = tuple(given)
        self._own_params = list(given.values())
        self._own_grads = [_new_gradient(weight) for weight in given.values()]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        drop_outdated_declarations(cls, cls._declarations_describe)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def call(
        self,
        layer: AnyLayer | None,
        x: Any,
        *inputs: object,
        seq: "Sequences | None" = None,
        needs_dx: bool = True,
        remake: Remake | None = None,
        **options: object,
    ) -> Any:
        """`layer.forward(x)`, with those of `seq`, `needs_dx`, `remake` and this layer's `train_flg` that it takes.

        So any layer can stand in for a child, even one written for the book. A layer of None gives x back.
        """
        if layer is None:
            return x
        keywords = keywords_of(layer)
        if "seq" in keywords:
            options["seq"] = seq
        if "needs_dx" in keywords:
            options["needs_dx"] = needs_dx
        if "train_flg" in keywords:
            options.setdefault("train_flg", getattr(self, "train_flg", True))
        if remake is not None and fuses(layer, "remake"):
            options["remake"] = remake
        ran_before = getattr(layer, "ran_at", 0)
        try:
            out = layer.forward(x, *inputs, **options)
        except (ValueError, IndexError) as error:
            if seq is not None and "seq" not in keywords:
                error.add_note(f"{type(layer).__name__} got packed tokens (R, D); for (N, T, D), wrap it in OverTime")
            raise
        if out is None:
            raise TypeError(f"{type(layer).__name__}.forward returned None; does it lack a return?")
        if getattr(layer, "ran_at", 0) == ran_before and hasattr(layer, "__dict__"):  # it does not note the time itself
            layer.ran_at = tick()  # type: ignore[attr-defined]
        if seq is not None and (calls := packed_calls.get()) is not None:
            calls.append((layer, x, seq))
        return out

    def save_for_backward(self, value: object = ()) -> None:
        """Ends a `forward`: keeps the value for `saved_for_backward`, except under `no_backward`.

        A value of None frees what was saved. A `forward` may begin with that, so that its arrays can be reused.
        """
        if self._saved is not None:
            self._lost_a_forward = not self._went_backward
        self._went_backward = False
        self._saved = value if saves_for_backward() else None
        self._children_ran_at = ()
        held = self.__dict__
        if held and self._saved is not None and not tree.LEAVES.issuperset(map(type, held.values())):
            for child in _watched(self).values():
                if (time := getattr(child, "ran_at", 0)) > self.ran_at:
                    self._children_ran_at += ((child, time),)
        self.ran_at = tick()

    def saved_for_backward(self) -> Any:
        """What the last `forward` saved. Call it once in each `backward`. It raises if the gradient would be wrong."""
        if self._saved is None or self._children_ran_at or self._went_backward:
            self._check_last_forward()
        self._went_backward = True
        self._backward_of = self.ran_at
        self._backward_at = tick()
        return self._saved

    def _check_last_forward(self) -> None:
        """It also zeroes the gradients of the children that sat that forward out."""
        name = type(self).__name__
        if self._saved is None and not self.ran_at:
            raise RuntimeError(f"{name}.backward was called before forward; it needs forward just before it")
        if self._saved is None:
            raise RuntimeError(f"{name}.backward needs forward just before it, outside no_backward(), on these weights")
        if self._went_backward and self._lost_a_forward:
            raise RuntimeError(
                f"this {name} ran forward twice and then backward twice, but a layer remembers only one forward. "
                "Give each use its own Reuse, or run a forward that needs no backward under no_backward()"
            )
        idle = _watched(self)
        for child, time in self._children_ran_at:
            if child.ran_at != time or idle.pop(id(child), None) is None:
                raise RuntimeError(
                    f"{name}.backward needs forward just before it, but its {type(child).__name__} has since run "
                    "again or been changed. A layer remembers only one forward; give each use its own Reuse"
                )
        sat_out = [x for x in tree.layers_in(*idle.values()) if isinstance(x, Layer) and x.ran_at < x._backward_at]
        clear_gradients_before(self.ran_at, sat_out)

    def _weights(self) -> list[Array]:
        """Its own params, all in the float type of the first."""
        weights = self._own_params.copy()
        dtype = weights[0].dtype
        for weight in weights:
            if type(weight) is not np.ndarray or weight.dtype is not dtype or not dtype.isnative:
                return [self._converted(i) for i in range(len(weights))]
        return weights

    def _converted(self, position: int) -> Array:
        weight = self._own_params[position]
        if self._reads_compressed and isinstance(weight, CompressedWeight):
            return weight
        name = self._weight_names[position] if self._weight_names else f"params[{position}]"
        return checks.floats(name, weight, like=self._own_params[0])

    def _gradients(self, count: int) -> list[Any]:
        """The `count` arrays that backward writes its own gradients to, with None for a frozen or absent weight."""
        self._backward_at = tick()
        targets: list[Any] = [None] * count
        for i, grad in enumerate(self._own_grads[:count]):
            if type(grad) is type(self._own_params[i]):
                targets[i] = grad
            elif not is_frozen(grad):
                checks.same_device(f"grads[{i}]", grad, self._own_params[i])
                targets[i] = grad
        return targets

    # The next methods only walk the tree, so `Layer.freeze(model)` also works on a model in the book's style.

    def named_params(self) -> dict[str, Array]:
        """`params` by attribute path, such as "stack.blocks.0.attention.qkv.W"."""
        return {weight.name: weight.param for weight in weights_of(self)}

    def named_grads(self) -> dict[str, Array]:
        """`grads` under the same names."""
        return dict(zip(Layer.named_params(self), self.grads, strict=True))

    def named_layers(self) -> dict[str, Any]:
        """Every layer below this one, by attribute path."""
        return {name: layer for name, layer in tree.walk(self).items() if name}

    def trainable(self) -> Trainable:
        """The params and grads that are not frozen, with tied ones merged. Call it after each `backward`."""
        return Trainable(*without_frozen(*merge_ties(self.params, self.grads, clear_merged=True)))

    def freeze(self, pattern: str = "*") -> None:
        """The weights whose names match get no gradient, and optimizers leave them alone."""
        set_frozen(self, tree.matching(Layer.named_params(self), pattern, "weight"), True)

    def unfreeze(self, pattern: str = "*") -> None:
        """The weights whose names match train again, unless they are quantised."""
        set_frozen(self, tree.matching(Layer.named_params(self), pattern, "weight"), False)

    def is_frozen(self) -> bool:
        """Whether none of its weights trains."""
        return all(is_frozen(weight.grad) for weight in weights_of(self))

    def set_training(self, flag: bool) -> None:
        """Sets `train_flg` in every layer that has one."""
        set_flags(layers_with_flag(self), checks.flag("flag", flag))

    def replace(self, pattern: str, make: Callable[[Any], AnyLayer]) -> None:
        """Swaps each layer whose name matches for `make(that layer)`. If a call of `make` fails, none is swapped."""
        if not callable(make):
            raise TypeError(f"make must be a function from the old layer to the new one, not {type(make).__name__}")
        swaps = []
        for name, old in tree.matching_layers(self, pattern).items():
            new = make(old)
            checks.layer(f"what make gave for {name}", new)
            swaps.append((old, new))
        swap_layers(self, swaps)

    def __getstate__(self) -> dict[str, object]:
        """A copy has the weights and their ties, but not what `forward` saved."""
        return vars(self) | {name: getattr(self, name) for name in OWN_WEIGHTS} | {"_ties": find_tied_paths(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start()
        vars(self).update(state)
        for name in OWN_WEIGHTS:
            setattr(self, name, vars(self).pop(name))
        if ties := vars(self).pop("_ties"):
            restore_ties(self, ties)

    def __repr__(self) -> str:
        from fastseq.layers.printing import as_tree

        return as_tree(self)


def _new_gradient(weight: Array) -> Array:
    """Zeros take no memory until they are written, so a model that only predicts pays nothing for its `grads`."""
    if isinstance(weight, CompressedWeight):
        return frozen_gradient(weight.shape, weight.dtype)
    xp = array_module(weight)
    if weight.flags.c_contiguous:
        return xp.zeros(weight.shape, weight.dtype.type)
    return xp.zeros_like(xp.asarray(weight), weight.dtype.type)


def _watched(layer: object, found: dict[int, Any] | None = None) -> dict[int, Any]:
    """Its children, by id. A child that saved nothing cannot check its own children, so those are included too."""
    found = {} if found is None else found
    for child in () if getattr(layer, "shares_children", False) else tree.children(layer).values():
        if id(child) not in found:
            found[id(child)] = child
            if getattr(child, "_saved", None) is None:
                _watched(child, found)
    return found


def _frozen(grad: Array) -> Array:
    """A hand-kept list above the layer may go on holding the old array, so unfreezing brings that one back."""
    frozen: Any = frozen_gradient(grad.shape, grad.dtype)
    frozen.original = weakref.ref(grad) if isinstance(grad, np.ndarray) else lambda: None
    return frozen


def _thawed(frozen: Any, param: Array) -> Array:
    original = frozen.original() if hasattr(frozen, "original") else None
    fits = isinstance(param, np.ndarray) and original is not None and original.dtype == param.dtype
    frozen.thawed = original if fits else _new_gradient(param)
    return frozen.thawed


def set_frozen(root: object, names: Iterable[str], frozen: bool) -> None:
    """For the weights with these names, and for all that are tied to them."""
    weights = weights_of(root)
    ties = find_ties([weight.param for weight in weights])
    names = set(names)
    chosen = {tie.first for weight, tie in zip(weights, ties, strict=True) if weight.name in names}
    new_by_id = {}
    for weight, tie in zip(weights, ties, strict=True):
        if tie.first in chosen and is_frozen(weight.grad) != frozen:
            if frozen and getattr(weight.owner, "_backward_at", None) != 0:
                weight.grad.fill(0)  # a list outside this layer may still hold it
            elif not frozen:
                discard_forward(weight.owner)  # it may have skipped work that the new gradient needs
            new_by_id[id(weight.grad)] = _frozen(weight.grad) if frozen else _thawed(weight.grad, weight.param)
    layers = tree.layers_in(root)
    for layer in layers:
        tree.attributes(layer).pop("_frozen_grads", None)
    tree.swap(root, new_by_id)
    for layer in layers:
        _, grads, own_names = own_lists(layer)
        if own_names is None and (positions := frozen_positions(grads)):
            tree.attributes(layer)["_frozen_grads"] = positions


def discard_forward(*layers: object) -> None:
    """After a change that makes their last forward useless. A backward then raises."""
    for layer in layers:
        if isinstance(layer, Layer) and layer.ran_at:
            Layer.save_for_backward(layer, None)
        elif hasattr(layer, "ran_at") and not isinstance(layer, Layer):
            layer.ran_at = tick()


def swap_layers(root: object, swaps: Sequence[tuple[AnyLayer, AnyLayer]]) -> None:
    """Puts each new layer in every place that holds the old one."""
    if any(own_lists(layer)[2] is None for layer in tree.layers_in(root)):
        for old, new in swaps:
            relist(root, old, new)
    tree.swap(root, {id(old): new for old, new in swaps})


def needs_backward(*layers: AnyLayer | None) -> bool:
    """Whether backward has to reach any of these layers: a weight of theirs trains, or their gradient is captured."""
    for layer in tree.layers_in(*layers):
        if "backward" in tree.attributes(layer) or not all(map(is_frozen, own_lists(layer)[1])):
            return True
    return False


def backward_through(dout: Any, *layers: AnyLayer | None) -> Any:
    """Calls each `backward` in the order given. It skips a layer of None, and stops at a gradient of None."""
    for layer in layers:
        if layer is not None and dout is not None:
            dout = layer.backward(dout)
    return dout
