"""Defers Ctrl-C and termination signals until the current training step has finished."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The default handler of each deferred signal. Open MPI turns Ctrl-C into SIGTERM.
DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
if hasattr(signal, "SIGHUP"):  # sent when the terminal closes
    DEFAULT_HANDLERS[signal.SIGHUP] = signal.SIG_DFL


class Interrupted(KeyboardInterrupt):
    """Raised on all ranks together, once the checkpoint is saved."""


class Terminated(SystemExit):
    """Like `Interrupted`, for signals other than Ctrl-C. `status` is the shell's exit status for that signal."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def exception_for_signal(number: int) -> BaseException:
    return Interrupted() if number == signal.SIGINT else Terminated(128 + number)


@contextmanager
def deferring_interrupts() -> Iterator[list[int]]:
    """Records signals in the yielded list, so that no update is left half done. A second Ctrl-C raises at once."""
    seen: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    deferred = {
        number: default
        for number, default in DEFAULT_HANDLERS.items()
        if is_main and signal.getsignal(number) is default
    }

    owner = os.getpid()

    def record_signal(number: int, _: object) -> None:
        if os.getpid() != owner:  # this is a forked worker, and its pool must be able to stop it
            signal.signal(number, DEFAULT_HANDLERS[number])
            signal.raise_signal(number)
        seen.append(number)
        if number == signal.SIGINT:
            signal.signal(number, DEFAULT_HANDLERS[number])

    for number in deferred:
        signal.signal(number, record_signal)
    try:
        yield seen
    finally:
        for number, default in deferred.items():
            signal.signal(number, default)
