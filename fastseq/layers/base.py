import math
from operator import is_
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import array_module


def _zeros_like(x: Array) -> Array:
    """`zeros` takes no memory until it is written, so a model that only predicts pays nothing for its `grads`."""
    xp = array_module(x)
    return xp.zeros(x.shape, x.dtype.type) if x.flags.c_contiguous else xp.zeros_like(xp.asarray(x), x.dtype.type)


class Layer:
    """`params` holds the caller's own arrays; each `backward` overwrites the matching `grads`."""

    _saved: Any = None  # what the last forward left for backward
    _vetted: list[Array] | None = None  # the params when they were last found usable as they are
    _transient: tuple[str, ...] = "_saved", "_vetted"  # None again in a copy, and after a move

    def __init__(self, *params: Array) -> None:
        self.params = list(params)
        self._weights()
        self.grads: list[Array] = [_zeros_like(p) for p in params]

    def _check_weights(self) -> list[Array]:
        return []

    def _weights(self) -> list[Array]:
        """The params, checked, in the first one's float type. Each forward asks, since the list can be edited."""
        params, weights = self.params, self._vetted
        if weights is None or len(weights) != len(params) or not all(map(is_, weights, params)):
            weights = self._check_weights()
            self._vetted = weights if all(map(is_, weights, params)) else None
        return weights

    def _checked_grads(self, weights: list[Array]) -> list[Array]:
        for i, weight in enumerate(weights):
            checks.target(f"grads[{i}]", self.grads[i], weight.shape, weight)
        return self.grads[: len(weights)]

    def _recall(self, method: str = "backward") -> Any:
        if self._saved is None:
            raise RuntimeError(f"{type(self).__name__}.{method} was called before forward")
        return self._saved

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(self._transient)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(' x '.join(map(str, p.shape)) for p in self.params)})"


def as_weight(name: str, x: Array, shape: checks.Shape, like: Array | None = None) -> Array:
    checks.weight(name, x, shape, like)
    return checks.floats(name, x, like=like)


def as_loss(value: Scalar) -> np.float64:
    """On a GPU it stays an array with no axis, since reading it would mean waiting."""
    return np.float64(value) if isinstance(value, float) else value


def as_rows(x: Array) -> Array:
    """(..., D) -> (R, D)"""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def list_entry(list_name: str, index: int) -> Any:
    """Another name for one of `params` or `grads`, where the book has one."""

    def replace(layer: Layer, value: Array) -> None:
        getattr(layer, list_name)[index] = value

    return property(lambda layer: getattr(layer, list_name)[index], replace)
