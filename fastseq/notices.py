"""Reports text that was truncated, skipped or not understood. The commands print each report as a plain line."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

UNKNOWN_TEXT = "with characters or words that the model's vocabulary lacks"
# By noun and cause: how many there were so far, and where the first one is.
_totals: ContextVar[dict[tuple[str, str], tuple[int, str]] | None] = ContextVar("totals", default=None)


class TextWarning(UserWarning):
    """A warning that some text did not reach the model, or that an output was cut short.

    The message gives the cause, and the number of texts or examples affected. See :doc:`/docs/conventions` for the
    cases. To make it an error, call ``warnings.simplefilter("error", fastseq.TextWarning)``.
    """


warnings.simplefilter("always", TextWarning, append=True)  # by default Python would show each message only once


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def notify(count: int, noun: str, cause: str, first: str = "") -> None:
    """Warns with a message such as "3 texts truncated to 256 tokens", unless the count is 0."""
    if count and (totals := _totals.get()) is not None:
        earlier, first = totals.get((noun, cause), (0, first))
        totals[noun, cause] = earlier + count, first
    elif count:
        warnings.warn(f"{count_of(count, noun)} {cause}{first and f'; the first is {first}'}", TextWarning, 3)


@contextmanager
def adding_up_notices(shown: bool = True) -> Iterator[None]:
    """For work that is done in parts: each kind of notice is given once, at the end, with its total."""
    totals: dict[tuple[str, str], tuple[int, str]] = {}
    token = _totals.set(totals)
    try:
        yield
    finally:
        _totals.reset(token)
    for (noun, cause), (count, first) in totals.items() if shown else ():
        notify(count, noun, cause, first)
