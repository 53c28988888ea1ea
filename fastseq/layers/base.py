"""`Layer`, the base of every layer and model, and the helpers that layers share."""

import itertools
import math
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.quantized import Quantized
from fastseq.layers.protocol import arrays_within, clock, modes, parts, replacing, weights
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.protocol.weight_lists import WeightOwner
from fastseq.optim.frozen import is_frozen
from fastseq.optim.sparse import plain


class Layer(WeightOwner):
    """A layer or a model: `forward`, `backward`, `params` and `grads`.

    A subclass gives its own weights to `__init__` by name, and keeps other layers in its attributes, alone or in
    lists. `params` has them all, and holds the caller's own arrays. Each `backward` overwrites the matching `grads`.
    """

    uses_cache = False  # whether a forward that takes `seq` is right when given only the newest steps, and `seq.cache`
    ran_at = 0  # a count of all layers' passes at this one's last, or 0
    _saved: Any = None  # what the last forward left for backward
    _parts_ran_at: Iterable[clock.PartRun] = ()  # at the end of that forward
    _needs_steps = False  # whether a forward without `seq` needs (N, T, D)
    _vetted: list[Array] | None = None  # its own params when they were last found usable as they are

    def __init__(self, /, **own_weights: Array | None) -> None:
        """A weight that is None, such as an absent bias, is left out."""
        given = {name: weight for name, weight in own_weights.items() if weight is not None}
        self._weight_names = tuple(given)
        self._own_params = list(given.values())
        if given:
            self._weights()
        self._own_grads = [weights.zeros_like(weight) for weight in given.values()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    # A subclass may use any of the next names for something else, so fastseq itself calls the functions behind them.

    def named_params(self) -> dict[str, Array]:
        """`params` by attribute path, such as "stack.blocks.0.attention.qkv.W"."""
        return weights.named_params(self)

    def named_grads(self) -> dict[str, Array]:
        """`grads` under the same names."""
        return weights.named_grads(self)

    def named_layers(self) -> dict[str, Any]:
        """Every layer below this one, by attribute path."""
        return parts.named_layers(self)

    def trainable(self) -> weights.Trainable:
        """The params and grads that are not frozen, with tied ones merged. Call it after each `backward`."""
        return weights.trainable(self)

    def freeze(self, pattern: str = "*") -> None:
        """The weights whose names match get no gradient, and optimizers leave them alone."""
        weights.set_frozen(self, pattern, True)

    def unfreeze(self, pattern: str = "*") -> None:
        weights.set_frozen(self, pattern, False)

    def is_frozen(self) -> bool:
        """Whether none of its weights trains."""
        return not weights.trains(self)

    def set_training(self, flag: bool) -> None:
        """Sets `train_flg` wherever there is one, all the way down."""
        modes.set_training(self, checks.flag("flag", flag))

    def replace(self, pattern: str, make: Callable[[Any], Any]) -> None:
        """Swaps each layer whose name matches for `make(that layer)`."""
        replacing.replace(self, pattern, make)

    def save_for_backward(self, value: Any = ()) -> None:
        """Ends a `forward`: keeps the value for `saved_for_backward`, except under `no_backward`. None keeps none."""
        held = parts.parts_of(self).values() if value is not None and saves_for_backward() else ()
        self._keep(value, [part for part in held if clock.may_have_run(part, since=self.ran_at)])

    def saved_for_backward(self) -> Any:
        """What the last `forward` saved. It is a RuntimeError if a part has run again, or been swapped, since."""
        saved = self._recall()
        held = set(map(id, parts.parts_of(self).values()))
        for run in self._parts_ran_at:
            self._refuse_stale("backward", clock.ran_again(run) if id(run.part) in held else run.part)
        return saved

    def _keep(self, saved: Any, parts_run: Iterable[Any] | None = None) -> None:
        self.ran_at = clock.tick()
        self._saved = saved if saved is not None and saves_for_backward() else None
        if self._saved is not None and parts_run is not None:
            self._parts_ran_at = clock.runs_of(parts_run)

    def _forget(self) -> None:
        """Frees what the last forward kept."""
        self._keep(None)

    def _taped_parts(self) -> list[Any] | None:
        """The parts that a cached forward calls, if all else in it is what a `Tape` can repeat."""
        return None

    def _let_go(self, x: Array, remake: "Remake") -> None:
        """An offer to a layer that has kept x for backward: it may keep this way of making it again instead."""

    def _recall(self, method: str = "backward", parts_now: Iterable[Any] = ()) -> Any:
        if self._saved is None:
            name = f"{type(self).__name__}.{method}"
            if not self.ran_at:
                raise RuntimeError(f"{name} was called before forward; it needs forward just before it")
            raise RuntimeError(f"{name} needs forward just before it, which must finish, and outside no_backward()")
        if parts_now:
            for part, run in itertools.zip_longest(parts_now, self._parts_ran_at):
                if run is None or part is not run.part:
                    self._refuse_stale(method, run.part if part is None else part)
                elif (culprit := clock.ran_again(run)) is not None:
                    self._refuse_stale(method, culprit)
        return self._saved

    def _refuse_stale(self, method: str, culprit: Any) -> None:
        if culprit is not None:
            raise RuntimeError(
                f"{type(self).__name__}.{method} needs forward just before it, but its {type(culprit).__name__} has "
                "since run again or been swapped; a layer remembers one forward, so it can stand in only one place"
            )

    def _check_weights(self) -> list[Array]:
        for name, weight in zip(self._weight_names, self._own_params, strict=False):
            checks.weight(name, weight)
        return list(self._own_params)

    def _weights(self) -> list[Array]:
        """Its own params, checked, in the first one's float type. Each forward asks, since the list can be edited."""
        params = self._own_params
        vetted = self._vetted
        if vetted and len(vetted) == len(params) and vetted[0] is params[0] and vetted[-1] is params[-1]:  # noqa: SIM102
            if len(params) <= 2 or all(map(is_, vetted, params)):  # most layers are done without that loop
                return vetted
        vetted = self._check_weights()
        self._vetted = vetted if all(map(is_, vetted, params)) else None
        return vetted

    def _gradients(self, own_weights: list[Array], count: int = 0) -> list[Any]:
        """Where to write the gradient of each: None if it is frozen. More Nones, for absent biases, make up `count`."""
        targets: list[Array | None] = []
        for weight in own_weights:
            grad = self._own_grads[len(targets)]
            is_plain = type(grad) is type(weight) is np.ndarray and grad.dtype is weight.dtype
            if not (is_plain and grad.shape == weight.shape and grad.flags.writeable):
                if is_frozen(grad):
                    targets.append(None)
                    continue
                checks.target(f"grads[{len(targets)}]", plain(grad), weight.shape, weight)
            targets.append(grad)
        while len(targets) < count:
            targets.append(None)
        return targets

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in parts.TRANSIENT}
        return state | {"_tied_places": arrays_within.links_within(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if links := vars(self).pop("_tied_places", None):
            arrays_within.restore_links(self, links)

    def __repr__(self) -> str:
        own = [
            " x ".join(map(str, weight.shape)) for weight in vars(self).get("_own_params") or () if self._weight_names
        ]
        held = [f"{name}={type(part).__name__}" for name, part in parts.parts_of(self).items()]
        return f"{type(self).__name__}({', '.join(own + held)})"


def as_weight(name: str, x: Array, shape: checks.Shape, like: Array | None = None) -> Array:
    checks.weight(name, x, shape, like)
    return x if type(x) is Quantized else checks.floats(name, x, like=like)


def as_loss(value: Scalar) -> np.float64:
    """On a GPU it stays an array with no axis, since reading it would mean waiting."""
    return np.float64(value) if isinstance(value, float) else value


def as_rows(x: Array) -> Array:
    """(..., D) -> (R, D)"""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def copied(x: Array) -> Array:
    """In recycled memory, which is faster to fill than that of `x.copy()`."""
    copy = backend_for(x).empty(x.shape, x)
    copy[...] = x
    return copy


class Like(NamedTuple):
    """A result's shape, float type and device, without its memory."""

    shape: tuple[int, ...]
    sample: Array  # empty

    @classmethod
    def of(cls, x: Array) -> "Like":
        return cls(x.shape, backend_for(x).empty((0,), x))

    def checked(self, name: str, value: Any) -> Array:
        return checks.floats(name, value, self.shape, self.sample)


Remake = Callable[[], Array]


def offer_remake(part: Any, x: Array, remake: Remake) -> None:
    """Where weights are frozen, an input that is cheap to make again is not worth its memory."""
    if isinstance(part, Layer) and str(getattr(part.forward, "__module__", "")).startswith("fastseq."):  # x is safe
        part._let_go(x, remake)


class default_attribute:
    """A property that gives way to an attribute of its name, which a subclass may already be setting."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, layer: Any, kind: Any = None) -> Any:
        return self if layer is None else self._compute(layer)


def list_entry(list_name: str, index: int) -> Any:
    """Another name for one of `params` or `grads`. An absent bias reads as None."""

    def read(layer: Layer) -> Array | None:
        arrays = getattr(layer, list_name)
        return arrays[index] if index < len(arrays) else None

    def replace(layer: Layer, value: Array) -> None:
        getattr(layer, list_name)[index] = value

    return property(read, replace)
