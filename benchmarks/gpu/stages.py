"""Runs commands one after another, each within its time limit. It needs only the standard library."""

import importlib.util
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE = 3  # seconds in which an interrupted command may print its summary
PASSED, FAILED, TIMED_OUT = "passed", "failed", "ran out of time"


class Stage(NamedTuple):
    name: str
    command: list[str]
    seconds: float  # it also gets the time that the earlier stages did not use
    packages: Sequence[str] = ()  # the modules that it imports


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float = 0.0
    output: str = ""


def run_stage(stage: Stage, deadline: float, environment: Mapping[str, str]) -> Outcome:
    if missing := [name for name in stage.packages if importlib.util.find_spec(name) is None]:
        return Outcome(stage.name, f"lacks {', '.join(missing)}")
    started = time.monotonic()
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(stage.command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            status = PASSED if process.wait(deadline - GRACE - started) == 0 else FAILED
        except subprocess.TimeoutExpired:
            status = TIMED_OUT
            os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C would
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # and any processes that it started
        with suppress(subprocess.TimeoutExpired):  # a process that hangs in the GPU's driver may never end
            process.wait(0.5)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if status == FAILED and process.returncode < 0:
        output += f"\nIt was ended by a signal: {signal.strsignal(-process.returncode)}."
    return Outcome(stage.name, status, time.monotonic() - started, output)


def run_stages(stages: Sequence[Stage], environment: Mapping[str, str]) -> Iterator[Outcome]:
    """However the stages end, they take no longer than the sum of their `seconds`."""
    deadline = time.monotonic()
    for stage in stages:
        deadline += stage.seconds
        yield run_stage(stage, deadline, environment)
