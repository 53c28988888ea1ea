import math
from collections.abc import Sequence
from typing import Any, ClassVar

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, report_bad_ids
from fastseq.optim.gradients import check_lengths

EPSILON = 1e-7
_LIMITS: dict[str, dict[str, Any]] = {
    "lr": {},
    "momentum": {"low": 0},
    "decay_rate": {"low": 0, "high": 1},
    "weight_decay": {"low": 0},
    "eps": {"low": 1e-30},
    "beta1": {"low": 0, "high": 1, "below_high": True},
    "beta2": {"low": 0, "high": 1, "below_high": True},
}


def checked_pairs(params: Sequence[Array], grads: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Checks everything first, so that a bad gradient cannot leave a model half updated."""
    check_lengths(params, grads)
    pairs = []
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        checks.target(f"params[{i}]", param)
        pairs.append((param, checks.floats(f"grads[{i}]", grad, param.shape, param)))
    if pairs:
        report_bad_ids(params[0])
    return pairs


class Optimizer:
    """`update(params, grads)` changes the params in place. The settings are attributes, free to change between steps.

    Any running state goes by position, so pass the same list to every update.
    """

    lr: float
    _setting_names: ClassVar[tuple[str, ...]] = ("lr",)
    _state_names: ClassVar[tuple[str, ...]] = ()

    def _settings(self) -> list[float]:
        return [checks.number(name, getattr(self, name), **_LIMITS[name]) for name in self._setting_names]

    def _with_state(self, params: Sequence[Array], grads: Sequence[Array]) -> list[tuple[Array, ...]]:
        """(param, grad, *state) for each param. The state starts at zero."""
        pairs, shapes = checked_pairs(params, grads), [param.shape for param in params]
        for name in self._state_names:
            if getattr(self, name) is None:
                setattr(self, name, [array_module(p).zeros_like(p, p.dtype.type) for p in params])
            if [x.shape for x in getattr(self, name)] != shapes:
                kind = type(self).__name__
                raise ValueError(f"params no longer has the shapes that {name} was made for; use a new {kind}")
            if pairs and type(getattr(self, name)[0]) is not type(params[0]):  # the model has been moved
                setattr(self, name, list(map(on_device_of, params, getattr(self, name))))
        states = [getattr(self, name) for name in self._state_names]
        return [(*pair, *(state[i] for state in states)) for i, pair in enumerate(pairs)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in self._setting_names)})"


class SGD(Optimizer):
    """param -= lr * grad"""

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = checks.number("lr", lr)

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        (lr,) = self._settings()
        for param, grad in checked_pairs(params, grads):
            backend_for(param).add_scaled(param, grad, -lr)


class VelocityOptimizer(Optimizer):
    _setting_names, _state_names = ("lr", "momentum"), ("v",)

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        self.lr, self.momentum = lr, momentum
        self._settings()
        self.v: list[Array] | None = None


class Momentum(VelocityOptimizer):
    """v = momentum * v - lr * grad; param += v"""

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr, momentum = self._settings()
        for param, grad, v in self._with_state(params, grads):
            backend_for(param).momentum_step(param, grad, v, lr, momentum, 1.0, 0.0)


class Nesterov(VelocityOptimizer):
    """In the book's form: v = momentum * v - lr * grad; param += momentum^2 * v - (1 + momentum) * lr * grad"""

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr, momentum = self._settings()
        for param, grad, v in self._with_state(params, grads):
            backend_for(param).momentum_step(param, grad, v, lr, momentum, momentum**2, -(1 + momentum) * lr)


class AdaGrad(Optimizer):
    """h += grad^2; param -= lr * grad / (sqrt(h) + 1e-7)"""

    _state_names = ("h",)

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = checks.number("lr", lr)
        self.h: list[Array] | None = None

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        (lr,) = self._settings()
        for param, grad, h in self._with_state(params, grads):
            backend_for(param).rms_step(param, grad, h, lr, 1.0, 1.0, EPSILON)


class RMSprop(Optimizer):
    """h = decay_rate * h + (1 - decay_rate) * grad^2; param -= lr * grad / (sqrt(h) + 1e-7)"""

    _setting_names, _state_names = ("lr", "decay_rate"), ("h",)

    def __init__(self, lr: float = 0.01, decay_rate: float = 0.99) -> None:
        self.lr, self.decay_rate = lr, decay_rate
        self._settings()
        self.h: list[Array] | None = None

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr, decay = self._settings()
        for param, grad, h in self._with_state(params, grads):
            backend_for(param).rms_step(param, grad, h, lr, decay, 1 - decay, EPSILON)


class Adam(Optimizer):
    """Adam as the book has it: dense, with the bias correction folded into the rate and 1e-7 outside the root."""

    _setting_names, _state_names = ("lr", "beta1", "beta2"), ("m", "v")

    def __init__(self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999) -> None:
        self.lr, self.beta1, self.beta2 = lr, beta1, beta2
        self._settings()
        self.iter = 0
        self.m: list[Array] | None = None
        self.v: list[Array] | None = None

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr, beta1, beta2 = self._settings()
        work = self._with_state(params, grads)
        self.iter += 1
        rate = lr * math.sqrt(1 - beta2**self.iter) / (1 - beta1**self.iter)
        for param, grad, m, v in work:
            backend_for(param).adam_step(param, grad, m, v, rate, beta1, beta2, EPSILON)


class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter), and `eps` added after the bias correction.

    Only arrays of two or more axes decay, so biases and norms do not.
    """

    _setting_names, _state_names = ("lr", "beta1", "beta2", "weight_decay", "eps"), ("m", "v")

    def __init__(
        self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, weight_decay: float = 0.01, eps: float = 1e-8
    ) -> None:
        self.lr, self.beta1, self.beta2, self.weight_decay, self.eps = lr, beta1, beta2, weight_decay, eps
        self._settings()
        self.iter = 0
        self.m: list[Array] | None = None
        self.v: list[Array] | None = None

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr, beta1, beta2, weight_decay, eps = self._settings()
        work = self._with_state(params, grads)
        self.iter += 1
        root = math.sqrt(1 - beta2**self.iter)
        rate = lr * root / (1 - beta1**self.iter)
        for param, grad, m, v in work:
            kept = 1 - lr * weight_decay if param.ndim > 1 else 1.0
            backend_for(param).adam_step(param, grad, m, v, rate, beta1, beta2, eps * root, kept)
