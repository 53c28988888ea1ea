"""The book's optimizers, and AdamW."""

import math
from typing import ClassVar

from fastseq.backends.contract import AdamStep, Array, Descent, MomentumStep, RmsStep, Rule
from fastseq.optim.base import Hyperparams, RuleOptimizer

EPSILON = 1e-7


class SGD(RuleOptimizer):
    """param -= lr * grad"""

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr)

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        return Descent(settings.decay_factor, settings.lr)


class VelocityOptimizer(RuleOptimizer):
    state_names = ("v",)
    _setting_names = ("lr", "momentum")

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        self.lr = lr
        self.momentum = momentum
        self._check_settings()
        self.v: list[Array] | None = None


class Momentum(VelocityOptimizer):
    """v = momentum * v - lr * grad; param += v"""

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        return MomentumStep(settings.decay_factor, settings.lr, self._setting("momentum"), 1.0, 0.0)


class Nesterov(VelocityOptimizer):
    """In the book's form: v = momentum * v - lr * grad; param += momentum^2 * v - (1 + momentum) * lr * grad"""

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        momentum = self._setting("momentum")
        return MomentumStep(settings.decay_factor, settings.lr, momentum, momentum**2, -(1 + momentum) * settings.lr)


class AdaGrad(RuleOptimizer):
    """h += grad^2; param -= lr * grad / (sqrt(h) + 1e-7)"""

    state_names = ("h",)

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr)
        self.h: list[Array] | None = None

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        return RmsStep(settings.decay_factor, settings.lr, 1.0, 1.0, EPSILON)


class RMSprop(RuleOptimizer):
    """h = decay_rate * h + (1 - decay_rate) * grad^2; param -= lr * grad / (sqrt(h) + 1e-7)"""

    state_names = ("h",)
    _setting_names = ("lr", "decay_rate")

    def __init__(self, lr: float = 0.01, decay_rate: float = 0.99) -> None:
        self.lr = lr
        self.decay_rate = decay_rate
        self._check_settings()
        self.h: list[Array] | None = None

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        decay = self._setting("decay_rate")
        return RmsStep(settings.decay_factor, settings.lr, decay, 1 - decay, EPSILON)


class MomentOptimizer(RuleOptimizer):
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
    """The book's Adam: dense, with the bias correction folded into the learning rate and 1e-7 outside the root."""

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        beta1 = self._setting("beta1")
        beta2 = self._setting("beta2")
        lr = settings.lr * math.sqrt(1 - beta2**settings.step) / (1 - beta1**settings.step)
        return AdamStep(settings.decay_factor, lr, beta1, beta2, EPSILON)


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

    def _default_decay(self) -> float:
        return self._setting("weight_decay")

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        beta1 = self._setting("beta1")
        beta2 = self._setting("beta2")
        root = math.sqrt(1 - beta2**settings.step)
        return AdamStep(
            settings.decay_factor,
            settings.lr * root / (1 - beta1**settings.step),
            beta1,
            beta2,
            self._setting("eps") * root,
        )
