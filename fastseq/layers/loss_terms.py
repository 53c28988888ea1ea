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
_skips_tokens: ContextVar[bool] = ContextVar("skips_tokens", default=False)


def note_terms(terms: Terms) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(terms)


@contextmanager
def noting_terms() -> Iterator[list[Terms]]:
    """Yield a list to which each built-in loss appends its number of terms. `fit` weights batches by these counts."""
    noted: list[Terms] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


@contextmanager
def skipping_tokens(skips: bool = True) -> Iterator[None]:
    """Surrounds layers that get only some of the batch's tokens, where an `AuxiliaryLoss` would be wrong."""
    token = _skips_tokens.set(skips)
    try:
        yield
    finally:
        _skips_tokens.reset(token)


class AuxiliaryLosses:
    """A context manager that sums every `AuxiliaryLoss` created inside it.

    The built-in Transformer models do this for you: they add the terms in training, and leave them out of the
    validation loss. In any other model, or around `encode`, run the forward pass in this context and add `total` to
    your loss.

    ::

        total = sum(value of each AuxiliaryLoss)

    Parameters
    ----------
    enabled : bool, default True
        If False, the terms are dropped, and their gradient is zero.

    Attributes
    ----------
    total : float
        The sum of the terms so far.
    dout : float
        The gradient of your loss with respect to `total`. It starts as 1. If yours differs, set it before the backward
        pass.

    Examples
    --------
    >>> with fastseq.AuxiliaryLosses() as extra:
    ...     penalty = fastseq.AuxiliaryLoss(0.25)  # usually inside a layer's forward
    >>> extra.total
    0.25
    >>> penalty.backward()
    1.0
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
    """A term that a layer adds to the model's loss, such as a penalty on its activations.

    Create one in the layer's `forward`, and save it. In the layer's `backward`, multiply the gradient of the term by
    the result of `AuxiliaryLoss.backward`. :doc:`/docs/extending` has an example.

    ::

        loss = the model's own loss + value

    Parameters
    ----------
    value : float
        The number to add.

    See Also
    --------
    AuxiliaryLosses : The context manager that collects these terms.
    """

    def __init__(self, value: float) -> None:
        self._collector = _collector.get()
        if self._collector is not None and self._collector.enabled:
            if _skips_tokens.get():
                raise ValueError("a layer that adds an AuxiliaryLoss needs every token, so it must not set tokenwise")
            self._collector.total += checks.number("an auxiliary loss", value)

    def backward(self) -> float:
        """Return the gradient of the model's loss with respect to `value`.

        Returns
        -------
        float
            The `dout` of the `AuxiliaryLosses` that collected the term, or 0 if that was not enabled.

        Raises
        ------
        RuntimeError
            If the term was created outside any `AuxiliaryLosses`, and so was never added to a loss.
        """
        if self._collector is None:
            raise RuntimeError(
                "an AuxiliaryLoss was not added to any loss; run forward inside `with fastseq.AuxiliaryLosses() as "
                "extra`, and add extra.total to the loss"
            )
        return self._collector.dout if self._collector.enabled else 0.0
