"""The `Optimizer` base class, which validates its inputs, skips frozen weights and keeps the optimizer state."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from fastseq import checks
from fastseq.backends import backend_for, shared_backend
from fastseq.backends.contract import Array, Rows, Rule, States
from fastseq.backends.devices import array_module, on_device_of, report_bad_ids
from fastseq.optim.frozen import is_frozen
from fastseq.optim.gradients import Selection, are_ready, check_lengths, refresh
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


class Trainable(NamedTuple):
    """The weights that are not frozen."""

    params: Sequence[Array]
    grads: Sequence[Array]
    positions: Sequence[int]  # their indices in the full parameter list
    total: int  # the length of the full list
    rows: Rows  # the nonzero rows of each sparse gradient


class Hyperparams(NamedTuple):
    """The hyperparameters of one weight in one update."""

    lr: float
    step: int
    decay_factor: float  # weight decay multiplies the weight by this


def _select_trainable(params: Sequence[Array], grads: Sequence[Array]) -> Trainable:
    refresh(params, grads)
    count = len(params)
    is_selection = isinstance(params, Selection) and count == len(params.positions)  # false if the list was resized
    positions = params.positions if is_selection else range(count)  # type: ignore[attr-defined]
    total = params.total if is_selection else count  # type: ignore[attr-defined]
    if isinstance(params, list) and isinstance(grads, list) and are_ready(params, grads):
        return Trainable(params, grads, positions, total, None)

    check_lengths(params, grads)
    params = list(params)
    grads = list(grads)
    if any(map(is_frozen, grads)):  # a weight that is tied to a frozen one is frozen too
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
    return Trainable(
        [params[i] for i in trained], checked, [positions[i] for i in trained], total, None if is_dense else rows
    )


def _zero_state(param: Array) -> Array:
    """Returns zeros in the weight's memory order. Backend arrays are cache-line aligned, so no vector spans two."""
    if not param.flags.c_contiguous:
        return array_module(param).zeros_like(param, param.dtype.type)
    state = backend_for(param).empty(param.shape, param)
    state.fill(0)
    return state


class Optimizer:
    """Base class of the optimizers, and of update rules that you write yourself.

    A subclass defines `update_weight`, the rule for one weight, and lists the state that the rule needs in
    `state_names`. It inherits the argument checks, the handling of frozen weights, and per-weight learning rates and
    weight decay. For each weight that is not frozen, `update` does this::

        weight_lr = lr * lr_scale
        param *= 1 - weight_lr * weight_decay
        update_weight(param, grad, state, weight_lr, step)

    Parameters
    ----------
    lr : float
        The learning rate.

    Attributes
    ----------
    lr : float
        The learning rate. Like the other hyperparameters, it may be changed between steps.
    state_names : tuple of str
        A class attribute that names the arrays to keep for each weight. The arrays start at zero. Each name becomes an
        attribute of the optimizer: a list with one array for each weight, or None where the weight is frozen.
    lr_scales : list of float or None, default None
        A learning rate multiplier for each weight. An entry of None means 1.
    weight_decays : list of float or None, default None
        A decoupled weight decay for each weight. An entry of None means the optimizer's default, which is 0 except in
        `AdamW` and `Muon`.

    Notes
    -----
    State is matched to weights by position. Pass the same list to every `update`, or else always pass the result of
    `Layer.trainable`. `lr_scales` and `weight_decays` use the same positions. They include the frozen weights, and
    they list a tied weight once if your loop merges ties.

    Freezing a weight drops its state. When the weight is unfrozen, its state starts from zero and its `step` from 1.

    Examples
    --------
    >>> class SignSGD(fastseq.Optimizer):
    ...     def update_weight(self, param, grad, state, lr, step):
    ...         param -= lr * np.sign(grad)
    >>> W = np.zeros(2, np.float32)
    >>> SignSGD(0.5).update([W], [np.array([3, -7], np.float32)])
    >>> W
    array([-0.5,  0.5], dtype=float32)
    """

    lr: float
    state_names: ClassVar[tuple[str, ...]] = ()
    lr_scales: Sequence[float | None] | None = None  # a learning rate multiplier for each weight
    weight_decays: Sequence[float | None] | None = None  # one for each weight; None means the optimizer's default

    _setting_names: ClassVar[tuple[str, ...]] = ("lr",)
    _updates = 0
    _updates_missed: Mapping[int, int] = {}  # keyed by position, for weights that were unfrozen during training

    def __init__(self, lr: float) -> None:
        self.lr = checks.number("lr", lr)

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        """Update one weight and its state in place.

        `update` calls this method after it has applied any weight decay. Define it in a subclass to change the rule.

        Parameters
        ----------
        param : array
            The weight.
        grad : array of the same shape
            Its gradient.
        state : list of arrays of the same shape
            One array for each of `state_names`.
        lr : float
            This weight's learning rate.
        step : int
            The number of this update, counted from 1 for each weight.
        """
        raise NotImplementedError(f"{type(self).__name__} defines neither update_weight nor update")

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        """Update every weight that is not frozen, in place.

        All arguments are checked first, so a gradient of the wrong shape cannot leave a model half updated.

        Parameters
        ----------
        params : list of arrays
            The weights, such as ``model.params``.
        grads : list of arrays
            Their gradients, in the same order and with the same shapes.
        """
        self._check_settings()
        active = _select_trainable(params, grads)
        scales = None if self.lr_scales is None else self._for_each_weight("lr_scales", active.total)
        decays = None if self.weight_decays is None else self._for_each_weight("weight_decays", active.total)
        states = self._ready_states(active)
        if states is None:
            self._check_state(active)

        count = self._count_update()
        if states is None:
            states = [self._state_for(name, active, count) for name in self.state_names]
        if scales or decays or self._updates_missed or self._default_decay():
            self._update_all(active, states, self._hyperparams(active, count, scales or {}, decays or {}))
        else:
            self._update_all(active, states, [Hyperparams(self._setting("lr"), count, 1.0)] * len(active.params))

    def _hyperparams(
        self, active: Trainable, count: int, scales: dict[int, float], decays: dict[int, float]
    ) -> list[Hyperparams]:
        per_weight = []
        base_lr = self._setting("lr")
        default_decay = self._default_decay()
        for position, param in zip(active.positions, active.params, strict=True):
            lr = base_lr * scales.get(position, 1.0)
            decay = decays.get(position, default_decay if param.ndim > 1 else 0.0)
            per_weight.append(Hyperparams(lr, max(count - self._updates_missed.get(position, 0), 1), 1 - lr * decay))
        return per_weight

    def _update_all(self, active: Trainable, states: States, per_weight: list[Hyperparams]) -> None:
        for i, (param, settings) in enumerate(zip(active.params, per_weight, strict=True)):
            if settings.decay_factor != 1:
                backend_for(param).scale(param, settings.decay_factor)
            self.update_weight(param, active.grads[i], [state[i] for state in states], settings.lr, settings.step)

    def _default_decay(self) -> float:
        """Returns the default weight decay, which applies to arrays with two or more axes."""
        return 0.0

    def _count_update(self) -> int:
        self._updates += 1
        return self._updates

    def _setting(self, name: str) -> float:
        """Returns a hyperparameter as a float. `update` has already checked its range."""
        value = getattr(self, name)
        return value if type(value) is float else checks.number(name, value)

    def _check_settings(self) -> None:
        for name in self._setting_names:
            value = getattr(self, name)
            if not (type(value) is float and 1e-30 < value < 1):  # such a float is within every limit
                checks.number(name, value, **_LIMITS[name])

    def _for_each_weight(self, name: str, total: int) -> dict[int, float]:
        values = getattr(self, name)
        if isinstance(values, Mapping) or not hasattr(values, "__len__"):
            raise TypeError(f"{name} must be a list with a number for each weight, not {type(values).__name__}")
        if len(values) != total:
            raise ValueError(f"{name} has {len(values)} entries, but there are {total} weights, frozen ones included")
        return {i: checks.number(f"{name}[{i}]", value, 0) for i, value in enumerate(values) if value is not None}

    def _ready_states(self, active: Trainable) -> States | None:
        """Fast path: returns the state lists unchanged if no weight is frozen and each has its state, or else None."""
        states = []
        for name in self.state_names:
            state = getattr(self, name, None)
            if type(state) is not list or len(state) != active.total or not are_ready(state, active.params):
                return None
            states.append(state)
        return states

    def _check_state(self, active: Trainable) -> None:
        for name in self.state_names:
            state = getattr(self, name, None)
            if state is None:
                continue
            if len(state) != active.total or any(
                state[position] is not None and state[position].shape != param.shape
                for position, param in zip(active.positions, active.params, strict=True)
            ):
                kind = type(self).__name__
                raise ValueError(f"params no longer has the shapes that {name} was made for; use a new {kind}")

    def _state_for(self, name: str, active: Trainable, count: int) -> list[Any]:
        """Returns a state list's entries for the trainable weights. New ones start at zero; frozen ones are dropped."""
        state = getattr(self, name, None)
        is_new = state is None
        if state is None:
            state = [None] * active.total
            self._updates_missed = {}
        elif not isinstance(state, list):
            state = list(state)
        params = dict(zip(active.positions, active.params, strict=True))
        for position, existing in enumerate(state):
            param = params.get(position)
            if param is None:
                state[position] = None
            elif existing is None:
                state[position] = _zero_state(param)
                if not is_new:
                    self._updates_missed = {**self._updates_missed, position: count - 1}
            elif type(existing) is not type(param):  # the model has moved to another device
                state[position] = on_device_of(param, existing)
        setattr(self, name, state)
        return [state[position] for position in active.positions]

    def __repr__(self) -> str:
        settings = [f"{name}={getattr(self, name)}" for name in self._setting_names if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(settings)})"


class RuleOptimizer(Optimizer):
    """An optimizer whose step is a backend rule. One call updates all weights, unless `update_weight` is overridden."""

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        raise NotImplementedError

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        backend_for(param).update(
            [self._backend_rule(Hyperparams(lr, step, 1.0))], [param], [grad], [[x] for x in state]
        )

    def _update_all(self, active: Trainable, states: States, per_weight: list[Hyperparams]) -> None:
        backend = shared_backend(active.params)
        if backend is None or getattr(self.update_weight, "__func__", None) is not RuleOptimizer.update_weight:
            super()._update_all(active, states, per_weight)
            return
        if per_weight.count(per_weight[0]) == len(per_weight):
            rules = [self._backend_rule(per_weight[0])] * len(per_weight)
        else:
            distinct = {settings: self._backend_rule(settings) for settings in set(per_weight)}
            rules = [distinct[settings] for settings in per_weight]
        backend.update(rules, active.params, active.grads, states, active.rows)
