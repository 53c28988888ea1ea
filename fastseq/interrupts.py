"""Turns termination signals into exceptions, so that cleanup runs, or defers them until a step has finished."""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

# Open MPI turns Ctrl-C into SIGTERM. SIGHUP is sent when the terminal closes, and SIGBREAK is Windows' Ctrl-Break.
TERMINATING = {getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)}


class Interrupted(KeyboardInterrupt):
    """Raised on all ranks together, once the checkpoint is saved."""


class Terminated(SystemExit):
    """Like `Interrupted`, for signals other than Ctrl-C. `status` is the shell's exit status for that signal."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def exception_for_signal(number: int) -> BaseException:
    return Interrupted() if number == signal.SIGINT else Terminated(128 + number)


def _terminate(number: int, _: object) -> None:
    raise exception_for_signal(number)


@contextmanager
def _handling(numbers: Collection[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Installs the handler, except where the program or an outer `deferring_interrupts` has its own."""
    is_main = threading.current_thread() is threading.main_thread()
    replaceable = signal.SIG_DFL, signal.default_int_handler, _terminate
    before = {n: signal.signal(n, handler) for n in numbers if is_main and signal.getsignal(n) in replaceable}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def raising_on_termination() -> AbstractContextManager[None]:
    return _handling(TERMINATING, _terminate)


@contextmanager
def deferring_interrupts() -> Iterator[list[int]]:
    """Records signals in the yielded list, so that no update is left half done. A second Ctrl-C raises at once."""
    seen: list[int] = []
    owner = os.getpid()

    def record_signal(number: int, _: object) -> None:
        is_forked = os.getpid() != owner  # a pool must be able to stop its workers
        if is_forked or number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        if is_forked:
            signal.raise_signal(number)
        seen.append(number)

    with _handling({signal.SIGINT, *TERMINATING}, record_signal):
        yield seen


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal takes effect only after the block."""
    with deferring_interrupts() as signals:
        yield
    if signals:
        raise exception_for_signal(signals[0])
