"""A loss is a mean, and only its layer knows of how many terms. Whoever joins batches' losses asks here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fastseq.backends.contract import Array

Terms = int | Array  # a count, or labels with -1 where they are ignored
_noted: ContextVar[list[Terms] | None] = ContextVar("noted", default=None)


def note_terms(terms: Terms) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(terms)


@contextmanager
def noting_terms() -> Iterator[list[Terms]]:
    """Gives a list, to which each of our losses adds as it runs."""
    noted: list[Terms] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
