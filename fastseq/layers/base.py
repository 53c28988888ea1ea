from typing import Any

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module


class Layer:
    """`params` holds the caller's own arrays; each `backward` overwrites the matching `grads`."""

    _saved: Any = None  # what the last forward left for backward

    def __init__(self, *params: Array) -> None:
        self.params = list(params)
        self._weights()
        self.grads: list[Array] = [array_module(p).zeros_like(p, p.dtype.type, subok=False) for p in params]

    def _weights(self) -> list[Array]:
        """The params, checked, in the first one's float type. Each forward asks, since the list can be edited."""
        return []

    def _checked_grads(self, shapes: list[tuple[int, ...]], like: Array) -> list[Array]:
        for i, shape in enumerate(shapes):
            checks.target(f"grads[{i}]", self.grads[i], shape, like)
        return self.grads

    def _recall(self, method: str = "backward") -> Any:
        if self._saved is None:
            raise RuntimeError(f"{type(self).__name__}.{method} was called before forward")
        return self._saved

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_saved": None}


def as_weight(name: str, x: Array, shape: checks.Shape, like: Array | None = None) -> Array:
    checks.weight(name, x, shape, like)
    return checks.floats(name, x, like=like)


def as_rows(x: Array) -> Array:
    """(N, T, D) -> (N T, D)"""
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])
