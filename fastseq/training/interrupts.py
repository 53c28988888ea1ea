"""Ctrl-C and requests to terminate, held back until a step is whole."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Each signal, and the handler that it has unless the program has set its own. Open MPI makes SIGTERM of Ctrl-C.
USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
if hasattr(signal, "SIGHUP"):  # the terminal has closed
    USUAL[signal.SIGHUP] = signal.SIG_DFL


class Interrupted(KeyboardInterrupt):
    """Raised on all ranks together, once the checkpoint is saved."""


class Terminated(SystemExit):
    """The same for another signal than Ctrl-C. The status is the one that a shell gives for that signal."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def stop_for(number: int) -> BaseException:
    return Interrupted() if number == signal.SIGINT else Terminated(128 + number)


@contextmanager
def deferring_interrupts() -> Iterator[list[int]]:
    """A signal only adds its number to the list, so that no update is left half done. A second Ctrl-C is raised."""
    seen: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    taken = {number: usual for number, usual in USUAL.items() if is_main and signal.getsignal(number) is usual}

    owner = os.getpid()

    def note(number: int, _: object) -> None:
        if os.getpid() != owner:  # a forked worker, which its pool has to be able to stop
            signal.signal(number, USUAL[number])
            signal.raise_signal(number)
        seen.append(number)
        if number == signal.SIGINT:
            signal.signal(number, USUAL[number])

    for number in taken:
        signal.signal(number, note)
    try:
        yield seen
    finally:
        for number, usual in taken.items():
            signal.signal(number, usual)
