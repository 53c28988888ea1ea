"""What losses report to the code around them: how many terms they average, and auxiliary losses from inside a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from fastseq import checks
from fastseq.backends.contract import Array, Scalar

Terms = int | Array  # a count, or labels with -1 where they are ignored
_noted: ContextVar[list[Terms] | None] = ContextVar("noted", default=None)
_collector: ContextVar["AuxiliaryLosses | None"] = ContextVar("collector", default=None)


def note_terms(terms: Terms) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(terms)


@contextmanager
def noting_terms() -> Iterator[list[Terms]]:
    """Gives a list, to which each built-in loss adds as it runs. `fit` weights its batches by these counts."""
    noted: list[Terms] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


class AuxiliaryLosses:
    """A context around a model's forward pass, whose `total` sums each `AuxiliaryLoss` made inside it.

    The built-in models use one. Unless it is `enabled`, the losses are dropped and their gradient is zero.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.total: Scalar = 0.0
        self.dout = 1.0  # the gradient of the total; a model's backward sets it to its own `dout`

    def __enter__(self) -> Self:
        self._token = _collector.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _collector.reset(self._token)


class AuxiliaryLoss:
    """Adds a number to the model's loss. A layer makes one in `forward`, and saves it for `backward`."""

    def __init__(self, value: float) -> None:
        self._collector = _collector.get()
        if self._collector is not None and self._collector.enabled:
            self._collector.total += checks.number("an auxiliary loss", value)

    def backward(self) -> float:
        """The gradient of the model's loss with respect to that number."""
        if self._collector is None:
            raise RuntimeError(
                "an AuxiliaryLoss was not added to any loss; run forward inside `with fastseq.AuxiliaryLosses() as "
                "extra`, and add extra.total to the loss"
            )
        return self._collector.dout if self._collector.enabled else 0.0
