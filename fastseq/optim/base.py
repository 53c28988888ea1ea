"""`Optimizer`: what every rule of updating shares. It checks, skips what is frozen, and keeps the running state."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from fastseq import checks
from fastseq.backends import backend_for, shared_backend
from fastseq.backends.contract import Array, Rows, Rule, States
from fastseq.backends.devices import array_module, on_device_of, report_bad_ids
from fastseq.optim.frozen import is_frozen
from fastseq.optim.gradients import Selection, are_ready, check_lengths
from fastseq.optim.sparse import rows_of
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


class Chosen(NamedTuple):
    """The weights that are not frozen."""

    params: Sequence[Array]
    grads: Sequence[Array]
    places: Sequence[int]  # in the whole list
    total: int  # its length
    rows: Rows  # of the sparse gradients


class Pace(NamedTuple):
    """Of one weight, in one update."""

    lr: float
    step: int
    kept: float  # the share of it that decay leaves


def _chosen(params: Sequence[Array], grads: Sequence[Array]) -> Chosen:
    count = len(params)
    is_selection = isinstance(params, Selection) and count == len(params.places)  # unless it was added to or cut
    places = params.places if is_selection else range(count)  # type: ignore[attr-defined]
    total = params.total if is_selection else count  # type: ignore[attr-defined]
    if isinstance(params, list) and isinstance(grads, list) and are_ready(params, grads):
        return Chosen(params, grads, places, total, None)

    check_lengths(params, grads)
    params = list(params)
    grads = list(grads)
    if any(map(is_frozen, grads)):  # then so is any other use of such a weight
        ties = find_ties([checks.array("params", param) for param in params])
        frozen = {tie.first: grad for tie, grad in zip(ties, grads, strict=True) if is_frozen(grad)}
        grads = [frozen.get(tie.first, grad) for tie, grad in zip(ties, grads, strict=True)]
    trained = [i for i, grad in enumerate(grads) if not is_frozen(grad)]
    checked = []
    for i in trained:
        checks.target(f"params[{i}]", params[i])
        checked.append(checks.floats(f"grads[{i}]", grads[i], params[i].shape, params[i]))
    if trained:
        report_bad_ids(params[trained[0]])
    rows = [rows_of(grads[i]) for i in trained]
    is_dense = all(own is None for own in rows)
    return Chosen(
        [params[i] for i in trained], checked, [places[i] for i in trained], total, None if is_dense else rows
    )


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
        chosen = _chosen(params, grads)
        scales = None if self.lr_scales is None else self._for_each_weight("lr_scales", chosen.total)
        decays = None if self.weight_decays is None else self._for_each_weight("weight_decays", chosen.total)
        states = self._settled_states(chosen)
        if states is None:
            self._check_state(chosen)

        count = self._count_update()
        if states is None:
            states = [self._state_for(name, chosen, count) for name in self.state_names]
        lr = self._setting("lr")
        if scales or decays or self._updates_missed or self._usual_decay():
            self._update_all(chosen, states, self._paces(chosen, Pace(lr, count, 1.0), scales or {}, decays or {}))
        else:
            self._update_all(chosen, states, [Pace(lr, count, 1.0)] * len(chosen.params))

    def _paces(self, chosen: Chosen, usual: Pace, scales: dict[int, float], decays: dict[int, float]) -> list[Pace]:
        paces = []
        usual_decay = self._usual_decay()
        for place, param in zip(chosen.places, chosen.params, strict=True):
            lr = usual.lr * scales.get(place, 1.0)
            decay = decays.get(place, usual_decay if param.ndim > 1 else 0.0)
            paces.append(Pace(lr, max(usual.step - self._updates_missed.get(place, 0), 1), 1 - lr * decay))
        return paces

    def _update_all(self, chosen: Chosen, states: States, paces: list[Pace]) -> None:
        for i, (param, pace) in enumerate(zip(chosen.params, paces, strict=True)):
            if pace.kept != 1:
                backend_for(param).scale(param, pace.kept)
            self.update_weight(param, chosen.grads[i], [state[i] for state in states], pace.lr, pace.step)

    def _usual_decay(self) -> float:
        """Of the arrays with two or more axes."""
        return 0.0

    def _count_update(self) -> int:
        self._updates += 1
        return self._updates

    def _setting(self, name: str) -> float:
        """As a float. `update` has checked its range."""
        value = getattr(self, name)
        return value if type(value) is float else checks.number(name, value)

    def _check_settings(self) -> None:
        for name in self._setting_names:
            value = getattr(self, name)
            if not (type(value) is float and 1e-30 < value < 1):  # which is within all the limits
                checks.number(name, value, **_LIMITS[name])

    def _for_each_weight(self, name: str, total: int) -> dict[int, float]:
        values = getattr(self, name)
        if isinstance(values, Mapping) or not hasattr(values, "__len__"):
            raise TypeError(f"{name} must be a list with a number for each weight, not {type(values).__name__}")
        if len(values) != total:
            raise ValueError(f"{name} has {len(values)} entries, but there are {total} weights, frozen ones included")
        return {i: checks.number(f"{name}[{i}]", value, 0) for i, value in enumerate(values) if value is not None}

    def _settled_states(self, chosen: Chosen) -> States | None:
        """Its lists as they are, if no weight is frozen and each has its state, as in most updates."""
        states = []
        for name in self.state_names:
            state = getattr(self, name, None)
            if type(state) is not list or len(state) != chosen.total or not are_ready(state, chosen.params):
                return None
            states.append(state)
        return states

    def _check_state(self, chosen: Chosen) -> None:
        for name in self.state_names:
            state = getattr(self, name, None)
            if state is None:
                continue
            if len(state) != chosen.total or any(
                state[place] is not None and state[place].shape != param.shape
                for place, param in zip(chosen.places, chosen.params, strict=True)
            ):
                kind = type(self).__name__
                raise ValueError(f"params no longer has the shapes that {name} was made for; use a new {kind}")

    def _state_for(self, name: str, chosen: Chosen, count: int) -> list[Any]:
        """Brings one list up to date -> the chosen weights' entries. Each starts at zero, and goes if it is frozen."""
        state = getattr(self, name, None)
        is_new = state is None
        if state is None:
            state = [None] * chosen.total
            self._updates_missed = {}
        elif not isinstance(state, list):
            state = list(state)
        params = dict(zip(chosen.places, chosen.params, strict=True))
        for place, kept in enumerate(state):
            param = params.get(place)
            if param is None:
                state[place] = None
            elif kept is None:
                state[place] = _fresh_state(param)
                if not is_new:
                    self._updates_missed = {**self._updates_missed, place: count - 1}
            elif type(kept) is not type(param):  # the model has been moved
                state[place] = on_device_of(param, kept)
        setattr(self, name, state)
        return [state[place] for place in chosen.places]

    def __repr__(self) -> str:
        settings = [f"{name}={getattr(self, name)}" for name in self._setting_names if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(settings)})"


class RuleOptimizer(Optimizer):
    """Its step is one of the backends' rules. So one call does all the weights, unless a subclass steps in."""

    def _backend_rule(self, pace: Pace) -> Rule:
        raise NotImplementedError

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        backend_for(param).update([self._backend_rule(Pace(lr, step, 1.0))], [param], [grad], [[x] for x in state])

    def _update_all(self, chosen: Chosen, states: States, paces: list[Pace]) -> None:
        backend = shared_backend(chosen.params)
        if backend is None or getattr(self.update_weight, "__func__", None) is not RuleOptimizer.update_weight:
            super()._update_all(chosen, states, paces)
        elif paces.count(paces[0]) == len(paces):
            backend.update(
                [self._backend_rule(paces[0])] * len(paces), chosen.params, chosen.grads, states, chosen.rows
            )
        else:
            rules = {pace: self._backend_rule(pace) for pace in set(paces)}
            backend.update([rules[pace] for pace in paces], chosen.params, chosen.grads, states, chosen.rows)
