"""The book's optimizers, and AdamW."""

import math
from typing import ClassVar

from fastseq.backends.contract import AdamStep, Array, Descent, MomentumStep, RmsStep, Rule, States
from fastseq.optim.base import Hyperparams, RuleOptimizer, Trainable

EPSILON = 1e-7


class SGD(RuleOptimizer):
    """Stochastic gradient descent.

    ::

        param -= lr * grad

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.

    Examples
    --------
    >>> W = np.ones(2, np.float32)
    >>> fastseq.SGD(lr=0.5).update([W], [np.array([1, -1], np.float32)])
    >>> W
    array([0.5, 1.5], dtype=float32)
    """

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
    """Stochastic gradient descent with momentum.

    ::

        v = momentum * v - lr * grad
        param += v

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.
    momentum : float, default 0.9
        The fraction of the velocity that carries over to the next step.

    Attributes
    ----------
    v : list of arrays
        The velocity of each weight. It is None before the first update.
    """

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        return MomentumStep(settings.decay_factor, settings.lr, self._setting("momentum"), 1.0, 0.0)


class Nesterov(VelocityOptimizer):
    """Nesterov's accelerated gradient, in the form that the book uses.

    ::

        v = momentum * v - lr * grad
        param += momentum ** 2 * v - (1 + momentum) * lr * grad

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.
    momentum : float, default 0.9
        The fraction of the velocity that carries over to the next step.

    Attributes
    ----------
    v : list of arrays
        The velocity of each weight. It is None before the first update.
    """

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        momentum = self._setting("momentum")
        return MomentumStep(settings.decay_factor, settings.lr, momentum, momentum**2, -(1 + momentum) * settings.lr)


class AdaGrad(RuleOptimizer):
    """AdaGrad, which takes smaller steps for the elements that have had large gradients.

    ::

        h += grad ** 2
        param -= lr * grad / (sqrt(h) + 1e-7)

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.

    Attributes
    ----------
    h : list of arrays
        The sum of each weight's squared gradients. It is None before the first update.
    """

    state_names = ("h",)

    def __init__(self, lr: float = 0.01) -> None:
        super().__init__(lr)
        self.h: list[Array] | None = None

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        return RmsStep(settings.decay_factor, settings.lr, 1.0, 1.0, EPSILON)


class RMSprop(RuleOptimizer):
    """RMSprop, which is `AdaGrad` with a moving average in place of the sum.

    ::

        h = decay_rate * h + (1 - decay_rate) * grad ** 2
        param -= lr * grad / (sqrt(h) + 1e-7)

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.
    decay_rate : float, default 0.99
        The fraction of `h` that carries over to the next step.

    Attributes
    ----------
    h : list of arrays
        The moving average of each weight's squared gradient. It is None before the first update.
    """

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

    def _ready_states(self, active: Trainable) -> States | None:
        if self.m is None:  # as in the book, clearing m restarts both averages
            self.v = None
        return super()._ready_states(active)


class Adam(MomentOptimizer):
    """Adam, in the form that the book uses.

    The bias correction is folded into the learning rate. At update number t::

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad ** 2
        param -= lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + 1e-7)

    Parameters
    ----------
    lr : float, default 0.001
        The learning rate.
    beta1 : float, default 0.9
        The decay rate of `m`.
    beta2 : float, default 0.999
        The decay rate of `v`.

    Attributes
    ----------
    m, v : list of arrays
        The moving averages of each weight's gradient and of its square. They are None before the first update.
    iter : int
        The number of updates so far.

    See Also
    --------
    AdamW : Adam with weight decay, the usual choice for a Transformer.
    use_sparse_updates : Update only the embedding rows that a step has read.
    """

    def _backend_rule(self, settings: Hyperparams) -> Rule:
        beta1 = self._setting("beta1")
        beta2 = self._setting("beta2")
        lr = settings.lr * math.sqrt(1 - beta2**settings.step) / (1 - beta1**settings.step)
        return AdamStep(settings.decay_factor, lr, beta1, beta2, EPSILON)


class AdamW(MomentOptimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter).

    At update number t::

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad ** 2
        param *= 1 - lr * weight_decay
        param -= lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps)

    Parameters
    ----------
    lr : float, default 0.001
        The learning rate.
    beta1 : float, default 0.9
        The decay rate of `m`.
    beta2 : float, default 0.999
        The decay rate of `v`.
    weight_decay : float, default 0.01
        Applies only to arrays with two or more axes, so biases and the weights of norms do not decay.
    eps : float, default 1e-8
        Added to the denominator after the bias correction.

    Attributes
    ----------
    m, v : list of arrays
        The moving averages of each weight's gradient and of its square. They are None before the first update.
    iter : int
        The number of updates so far.

    See Also
    --------
    Muon : Often trains a small Transformer in fewer steps.

    Examples
    --------
    One training step, written by hand:

    >>> model = fastseq.GPT(9, d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=4)
    >>> optimizer = fastseq.AdamW(lr=0.01)
    >>> loss = model.forward([[1, 2, 3]], [[2, 3, 4]])
    >>> _ = model.backward()
    >>> optimizer.update(*model.trainable())
    >>> optimizer.iter
    1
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
