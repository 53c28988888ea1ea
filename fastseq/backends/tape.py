"""Records the kernel calls that some code makes, with their arrays, so that they can run again without that code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels


class Tape:
    """A recording of kernel calls. The recorded code must compute only through decoding ops or `each_step`."""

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
    """Call a NumPy function from a layer's `forward`, in a way that decoding can replay.

    Decoding records the kernel calls of one step and replays them for the next steps, without running the layers'
    Python code. A layer that sets `replayable` must therefore put its NumPy code in a function, and call it through
    `each_step`. Replay calls the function again at every step, on the same arrays with new contents. At any other time,
    this is an ordinary call. See :doc:`/docs/extending` for a guide.

    Parameters
    ----------
    function : callable
        It returns one array, or None.
    *arguments
        The function's arguments. They must include every array that changes from step to step.

    Returns
    -------
    array or None
        The result of ``function(*arguments)``.

    See Also
    --------
    add : A sum that can be replayed.

    Examples
    --------
    >>> fastseq.each_step(np.square, np.array([2.0, 3.0]))
    array([4., 9.])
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
