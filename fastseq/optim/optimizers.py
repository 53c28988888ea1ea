"""The book's optimizers, and AdamW."""

import math
from collections.abc import Sequence
from typing import ClassVar

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.optim.base import Optimizer, Pair

EPSILON = 1e-7


class SGD(Optimizer):
    """param -= lr * grad"""

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr)

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        backend_for(param).add_scaled(param, grad, -lr)


class VelocityOptimizer(Optimizer):
    state_names = ("v",)
    _setting_names = ("lr", "momentum")

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        self.lr = lr
        self.momentum = momentum
        self._check_settings()
        self.v: list[Array] | None = None


class Momentum(VelocityOptimizer):
    """v = momentum * v - lr * grad; param += v"""

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        (v,) = state
        backend_for(param).momentum_step(param, grad, v, lr, self._setting("momentum"), 1.0, 0.0)


class Nesterov(VelocityOptimizer):
    """In the book's form: v = momentum * v - lr * grad; param += momentum^2 * v - (1 + momentum) * lr * grad"""

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        (v,) = state
        momentum = self._setting("momentum")
        backend_for(param).momentum_step(param, grad, v, lr, momentum, momentum**2, -(1 + momentum) * lr)


class AdaGrad(Optimizer):
    """h += grad^2; param -= lr * grad / (sqrt(h) + 1e-7)"""

    state_names = ("h",)

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr)
        self.h: list[Array] | None = None

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        (h,) = state
        backend_for(param).rms_step(param, grad, h, lr, 1.0, 1.0, EPSILON)


class RMSprop(Optimizer):
    """h = decay_rate * h + (1 - decay_rate) * grad^2; param -= lr * grad / (sqrt(h) + 1e-7)"""

    state_names = ("h",)
    _setting_names = ("lr", "decay_rate")

    def __init__(self, lr: float = 0.01, decay_rate: float = 0.99) -> None:
        self.lr = lr
        self.decay_rate = decay_rate
        self._check_settings()
        self.h: list[Array] | None = None

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        (h,) = state
        decay = self._setting("decay_rate")
        backend_for(param).rms_step(param, grad, h, lr, decay, 1 - decay, EPSILON)


class MomentOptimizer(Optimizer):
    """Keeps running means of the gradient, `m`, and of its square, `v`. `iter` counts the updates."""

    state_names = ("m", "v")
    _setting_names: ClassVar[tuple[str, ...]] = ("lr", "beta1", "beta2")

    def __init__(self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999) -> None:
        self.lr = lr
        self.beta1 = beta1
        self.beta2 = beta2
        self._check_settings()
        self.iter = 0
        self.m: list[Array] | None = None
        self.v: list[Array] | None = None

    def _count_update(self) -> int:
        self.iter += 1
        return self.iter


class Adam(MomentOptimizer):
    """Adam as the book has it: dense, with the bias correction folded into the rate and 1e-7 outside the root."""

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        m, v = state
        beta1 = self._setting("beta1")
        beta2 = self._setting("beta2")
        rate = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        backend_for(param).adam_step(param, grad, m, v, rate, beta1, beta2, EPSILON)


class AdamW(MomentOptimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter), and `eps` added after the bias correction.

    Only arrays of two or more axes decay, so biases and norms do not.
    """

    _setting_names = ("lr", "beta1", "beta2", "weight_decay", "eps")

    def __init__(
        self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, weight_decay: float = 0.01, eps: float = 1e-8
    ) -> None:
        self.weight_decay = weight_decay
        self.eps = eps
        super().__init__(lr, beta1, beta2)

    def update_weight(self, param: Array, grad: Array, state: Sequence[Array], lr: float, step: int) -> None:
        self._fused_update(Pair(param, grad), state, lr, step, 1.0)

    def _usual_decay(self, param: Array) -> float:
        return self._setting("weight_decay") if param.ndim > 1 else 0.0

    def _decay_and_update(self, pair: Pair, state: Sequence[Array], lr: float, step: int, kept: float) -> None:
        if type(self).update_weight is AdamW.update_weight:  # then one pass over the weight does both
            self._fused_update(pair, state, lr, step, kept)
        else:
            super()._decay_and_update(pair, state, lr, step, kept)

    def _fused_update(self, pair: Pair, state: Sequence[Array], lr: float, step: int, kept: float) -> None:
        m, v = state
        beta1 = self._setting("beta1")
        beta2 = self._setting("beta2")
        root = math.sqrt(1 - beta2**step)
        rate = lr * root / (1 - beta1**step)
        eps = self._setting("eps") * root
        backend_for(pair.param).adam_step(pair.param, pair.grad, m, v, rate, beta1, beta2, eps, kept)
