"""Options and helpers that several commands share."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, get_args

from fastseq.backends.cpu.precision import Precision, set_precision
from fastseq.data.lines import stream_lines
from fastseq.training.interrupts import Terminated
from fastseq.training.process_group import launched_comm, open_process_group
from fastseq.training.report import speaker, tell
from fastseq.training.settings import read_settings
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import WEIGHT_KINDS

LINES_AT_ONCE = 2000
BYTES_AT_ONCE = 1 << 20


class OneFile(argparse.Action):
    """Rejects a repeated file option, where argparse would silently keep the last value."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest) is not None:
            parser.error(f"{flag} takes one file; join several into one first")
        setattr(options, self.dest, value)


def one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(str(error).splitlines()) or type(error).__name__


class FileErrors:
    """Counts the files that a command skips. Each error is printed at once, and the command fails at the end."""

    def __init__(self) -> None:
        self._count = 0

    def note(self, error: Exception) -> None:
        self._count += 1
        tell(f"fastseq: error: {one_line(error)}")

    def fail_if_any(self) -> None:
        if self._count:
            raise ValueError(f"{self._count:,} of the files {'was' if self._count == 1 else 'were'} left out")


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", default="utf-8", metavar="E", help="input encoding; cp932 reads Shift_JIS (default: utf-8)"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=get_args(Device), default="cpu", help="cuda needs CuPy (default: cpu)")
    add_precision(parser)


def add_weights(parser: Any) -> None:
    summary = "int8 and int4 take less memory, and run faster on the CPU (default: as it was saved)"
    parser.add_argument("--weights", choices=WEIGHT_KINDS, help=summary)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        help="precision of large matmuls on the CPU (default: float32, or that of a resumed run)",
    )


def apply_precision(options: argparse.Namespace) -> None:
    with warnings.catch_warnings(record=True, action="always") as caught:
        if wanted := getattr(options, "precision", None):
            set_precision(wanted)
    for warning in caught:
        tell(str(warning.message))


def add_presets(parser: argparse.ArgumentParser, presets: Iterable[str]) -> None:
    parser.add_argument("--init", metavar="MODEL", help="a model to start from, with its vocabulary")
    parser.add_argument(
        "--preset", choices=list(presets), help="the model and its recipe (default: laptop, or finetune with --init)"
    )


def add_run(parser: argparse.ArgumentParser) -> None:
    add_encoding(parser)
    add_device(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument("--config", metavar="F.toml", help="a TOML file that overrides settings")
    parser.add_argument("--max-steps", type=int, metavar="N", help="training steps to run, instead of the default")
    parser.add_argument("--max-minutes", type=float, metavar="M", help="finish sooner if training takes this long")
    parser.add_argument("--seed", type=int, metavar="S", help="(default: 0)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out")


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


@contextmanager
def training_run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields the training arguments for the options that `add_run` added, and prints how the run ended."""
    with open_process_group(comm := launched_comm()) as group:
        settings: dict[str, Any] = {} if options.config is None else read_settings(options.config)
        if isinstance(settings.setdefault("training", {}), dict):
            settings["training"] |= given(options, "max_steps", "max_minutes", "seed")
        say = speaker(group.is_rank_zero)
        try:
            yield given(options, "out", "preset", "init", "resume", "device") | {"settings": settings, "comm": comm}
        except (KeyboardInterrupt, Terminated):
            say("fastseq: to continue, repeat the command with --resume")
            raise
        say(f"wrote {options.out}")


def _set_blocking(stream: Any) -> None:
    """Makes a stream blocking. A parent process may have left it non-blocking, and a pause would look like EOF."""
    with suppress(OSError, AttributeError):  # it is not a file, or this system has no such mode
        os.set_blocking(stream.fileno(), True)


def input_lines(encoding: str) -> Iterator[list[str]]:
    """Yields the complete lines available so far, so that one line gets an answer and long input is still batched."""
    if sys.stdin is None:
        raise OSError("standard input is closed; give the lines there")
    _set_blocking(sys.stdin)
    stream: Any = sys.stdin.buffer
    for lines in stream_lines(iter(partial(stream.read1, BYTES_AT_ONCE), b""), encoding, "the input"):
        yield from (lines[start : start + LINES_AT_ONCE] for start in range(0, len(lines), LINES_AT_ONCE))


def write(text: str) -> None:
    """Writes to standard output in UTF-8, whatever the locale, and flushes it."""
    _set_blocking(sys.stdout)
    data = memoryview(text.encode())
    while data:  # an unbuffered write may be partial
        data = data[sys.stdout.buffer.write(data) :]
    sys.stdout.buffer.flush()


def add_prefix(parser: Any) -> None:
    summary = "for a T5, such as 'translate English to German:' (default: the one that it was fine-tuned with)"
    parser.add_argument("--prefix", metavar="TEXT", help=summary)
