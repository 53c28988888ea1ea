"""Notes the kernel calls that some code makes, with their arrays, so that they can be made again without that code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastseq.backends import backend_for, cpu
from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels


class Tape:
    """The code must compute only by the ops of a decoding step, or else inside `each_time`."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []  # each function, and its arguments

    @staticmethod
    def suits(x: Array) -> bool:
        backend: Any = backend_for(x)
        return backend is cpu

    is_recording = staticmethod(kernels.is_taping)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """In this thread."""
        kernels.swap_tape(self._calls)
        try:
            yield
        finally:
            kernels.swap_tape(None)

    def replay(self) -> None:
        for function, arguments in self._calls:
            function(*arguments)


def each_time(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it. A tape that is being recorded will call it again, and put any result where this one is."""
    calls = kernels.swap_tape(None)
    if calls is None:
        return function(*arguments)
    try:
        result = function(*arguments)
    finally:
        kernels.swap_tape(calls)
    calls.append((function, arguments) if result is None else (_call_into, (result, function, arguments)))
    return result


def _call_into(result: Array, function: Callable[..., Array], arguments: tuple[Any, ...]) -> None:
    result[...] = function(*arguments)
