import math
from collections.abc import Sequence

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.optim.gradients import check_lengths


def checked_pairs(params: Sequence[Array], grads: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Checks everything first, so that a bad gradient cannot leave a model half updated."""
    check_lengths(params, grads)
    pairs = []
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        checks.target(f"params[{i}]", param)
        pairs.append((param, checks.floats(f"grads[{i}]", grad, param.shape, param)))
    return pairs


class SGD:
    """param -= lr * grad"""

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = checks.number("lr", lr)

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr = checks.number("lr", self.lr)
        for param, grad in checked_pairs(params, grads):
            backend_for(param).add_scaled(param, grad, -lr)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lr={self.lr})"


class Adam:
    """Adam as the book has it: dense, with the bias correction folded into the rate and 1e-7 outside the root.

    The running averages `m` and `v` go by position, so pass the same list to every update.
    """

    def __init__(self, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999) -> None:
        self.lr, self.beta1, self.beta2 = lr, beta1, beta2
        self._settings()
        self.iter = 0
        self.m: list[Array] | None = None
        self.v: list[Array] | None = None

    def _settings(self) -> tuple[float, float, float]:
        return (
            checks.number("lr", self.lr),
            checks.number("beta1", self.beta1, 0, 1, below_high=True),
            checks.number("beta2", self.beta2, 0, 1, below_high=True),
        )

    def update(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        lr, beta1, beta2 = self._settings()
        pairs = checked_pairs(params, grads)
        if self.m is None or self.v is None:
            self.m, self.v = ([array_module(p).zeros_like(p, p.dtype.type) for p in params] for _ in "mv")
        for name, averages in ("m", self.m), ("v", self.v):
            if [x.shape for x in averages] != [p.shape for p in params]:
                raise ValueError(
                    f"params no longer has the shapes that this Adam's {name} was made for; use a new Adam"
                )

        self.iter += 1
        rate = lr * math.sqrt(1 - beta2**self.iter) / (1 - beta1**self.iter)
        for (param, grad), m, v in zip(pairs, self.m, self.v, strict=True):
            backend_for(param).adam_step(param, grad, m, v, rate, beta1, beta2, 1e-7)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lr={self.lr}, beta1={self.beta1}, beta2={self.beta2})"
