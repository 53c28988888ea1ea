"""`Optimizer`: what every rule of updating shares. It checks, skips what is frozen, and keeps the running state."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, report_bad_ids
from fastseq.optim.frozen import is_frozen
from fastseq.optim.gradients import Selection, check_lengths
from fastseq.optim.ties import find_ties

_LIMITS: dict[str, dict[str, Any]] = {
    "lr": {},
    "momentum": {"low": 0},
    "decay_rate": {"low": 0, "high": 1},
    "weight_decay": {"low": 0},
    "eps": {"low": 1e-30},
    "beta1": {"low": 0, "high": 1, "below_high": True},
    "beta2": {"low": 0, "high": 1, "below_high": True},
}


class Pair(NamedTuple):
    param: Array
    grad: Array


def _checked_pairs(params: Selection, grads: Sequence[Array]) -> dict[int, Pair]:
    """Those that are not frozen, by their places in the whole list."""
    check_lengths(params, grads)
    if any(map(is_frozen, grads)):  # then so is any other use of such a weight
        ties = find_ties([checks.array("params", param) for param in params])
        frozen = {tie.first: grad for tie, grad in zip(ties, grads, strict=True) if is_frozen(grad)}
        grads = [frozen.get(tie.first, grad) for tie, grad in zip(ties, grads, strict=True)]
    pairs = {}
    for i, (place, param, grad) in enumerate(zip(params.places, params, grads, strict=True)):
        if not is_frozen(grad):
            checks.target(f"params[{i}]", param)
            pairs[place] = Pair(param, checks.floats(f"grads[{i}]", grad, param.shape, param))
    if pairs:
        report_bad_ids(next(iter(pairs.values())).param)
    return pairs


def _fresh_state(param: Array) -> Array:
    """Zeros in the weight's order. A backend's own arrays start at a cache line, so no vector straddles two."""
    if not param.flags.c_contiguous:
        return array_module(param).zeros_like(param, param.dtype.type)
    state = backend_for(param).empty(param.shape, param)
    state.fill(0)
    return state


class Optimizer:
    """`update(params, grads)` changes the params in place. The settings are attributes, free to change between steps.

    A subclass defines `update_weight`, and names its running state in `state_names`. Each of those names becomes an
    attribute: a list with an array for each weight, or None for a frozen one. State goes by position, so pass every
    update the same list, or what `trainable()` picks from it.
    """

    lr: float
    state_names: ClassVar[tuple[str, ...]] = ()
    lr_scales: Sequence[float | None] | None = None  # for each weight, a factor on lr
    weight_decays: Sequence[float | None] | None = None  # for each weight; None leaves it the optimizer's usual one

    _setting_names: ClassVar[tuple[str, ...]] = ("lr",)
    _updates = 0
    _updates_missed: Mapping[int, int] = {}  # by place, for the weights that were unfrozen late

    def __init__(self, lr: float) -> None:
        self.lr = checks.number("lr", lr)

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        """Changes one weight, and its arrays of `state`, in place. `step` counts this weight's updates, from 1."""
        raise NotImplementedError(f"{type(self).__name__} defines neither update_weight nor update")

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        """Everything is checked first, so that a bad gradient cannot leave a model half updated."""
        self._check_settings()
        chosen = Selection.of(params)
        pairs = _checked_pairs(chosen, grads)
        scales = self._for_each_weight("lr_scales", chosen.total)
        decays = self._for_each_weight("weight_decays", chosen.total)
        self._check_state(pairs, chosen.total)

        count = self._count_update()
        states = [self._state_for(name, pairs, chosen.total, count) for name in self.state_names]
        lr = self._setting("lr")
        for place, pair in pairs.items():
            rate = lr * scales.get(place, 1.0)
            decay = decays[place] if place in decays else self._usual_decay(pair.param)
            step = max(count - self._updates_missed.get(place, 0), 1)
            self._decay_and_update(pair, [state[place] for state in states], rate, step, 1 - rate * decay)

    def _decay_and_update(self, pair: Pair, state: Sequence[Array], lr: float, step: int, kept: float) -> None:
        if kept != 1:
            backend_for(pair.param).scale(pair.param, kept)
        self.update_weight(pair.param, pair.grad, state, lr, step)

    def _usual_decay(self, param: Array) -> float:
        return 0.0

    def _count_update(self) -> int:
        self._updates += 1
        return self._updates

    def _setting(self, name: str) -> float:
        """As a float. It is read for every weight, and `update` has checked its range."""
        value = getattr(self, name)
        return value if type(value) is float else checks.number(name, value)

    def _check_settings(self) -> None:
        for name in self._setting_names:
            checks.number(name, getattr(self, name), **_LIMITS[name])

    def _for_each_weight(self, name: str, total: int) -> dict[int, float]:
        values = getattr(self, name)
        if values is None:
            return {}
        if isinstance(values, Mapping) or not hasattr(values, "__len__"):
            raise TypeError(f"{name} must be a list with a number for each weight, not {type(values).__name__}")
        if len(values) != total:
            raise ValueError(f"{name} has {len(values)} entries, but there are {total} weights, frozen ones included")
        return {i: checks.number(f"{name}[{i}]", value, 0) for i, value in enumerate(values) if value is not None}

    def _check_state(self, pairs: Mapping[int, Pair], total: int) -> None:
        for name in self.state_names:
            state = getattr(self, name, None)
            if state is None:
                continue
            if len(state) != total or any(
                state[place] is not None and state[place].shape != pair.param.shape for place, pair in pairs.items()
            ):
                kind = type(self).__name__
                raise ValueError(f"params no longer has the shapes that {name} was made for; use a new {kind}")

    def _state_for(self, name: str, pairs: Mapping[int, Pair], total: int, count: int) -> list[Any]:
        """Brings one list of state up to date: a weight's starts at zero, and goes when the weight is frozen."""
        state = getattr(self, name, None)
        is_new = state is None
        if state is None:
            state = [None] * total
            self._updates_missed = {}
        elif not isinstance(state, list):
            state = list(state)
        for place, kept in enumerate(state):
            if place not in pairs:
                state[place] = None
                continue
            param = pairs[place].param
            if kept is None:
                state[place] = _fresh_state(param)
                if not is_new:
                    self._updates_missed = {**self._updates_missed, place: count - 1}
            elif type(kept) is not type(param):  # the model has been moved
                state[place] = on_device_of(param, kept)
        setattr(self, name, state)
        return state

    def __repr__(self) -> str:
        settings = [f"{name}={getattr(self, name)}" for name in self._setting_names if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(settings)})"
