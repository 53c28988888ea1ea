"""Records the kernel calls that some code makes, with their arrays, so that they can run again without that code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels


class Tape:
    """The code must compute only through the ops of a decoding step, or else inside `each_step`."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., object], tuple[object, ...]]] = []  # each function, and its arguments

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records this thread's calls."""
        kernels.swap_tape(self._calls)
        try:
            yield
        finally:
            kernels.swap_tape(None)

    def replay(self) -> None:
        for function, arguments in self._calls:
            function(*arguments)


def each_step(function: Callable[..., Any], *arguments: object) -> Any:
    """Returns `function(*arguments)`, an array or None. Replay calls it again at every step, on the same arrays.

    A `replayable` layer puts its NumPy code here. The function must take all that changes as its arguments.
    """
    calls = kernels.swap_tape(None)
    if calls is None:
        return function(*arguments)
    try:
        result = function(*arguments)
    finally:
        kernels.swap_tape(calls)
    calls.append((function, arguments) if result is None else (_call_into, (result, function, arguments)))
    return result


def _call_into(result: Array, function: Callable[..., Array], arguments: tuple[object, ...]) -> None:
    result[...] = function(*arguments)
