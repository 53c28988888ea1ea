"""Options and helpers that several commands share."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, get_args

from fastseq.backends.cpu.precision import Precision
from fastseq.data.batches import in_chunks
from fastseq.data.lines import BYTES_AT_ONCE, printable, stream_lines
from fastseq.interrupts import Terminated
from fastseq.io.checkpoint import Checkpoint
from fastseq.training.process_group import launched_comm, open_process_group
from fastseq.training.report import speaker, tell
from fastseq.training.settings import checked_changes, read_settings
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import WEIGHT_KINDS

LINES_AT_ONCE = 2000
FORMULA = re.compile(r"[=@]|[-+](?![\d.]*$)")  # a spreadsheet runs a field that begins like this


class OneFile(argparse.Action):
    """Rejects a repeated file option, where argparse would silently keep the last value."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest) is not None:
            parser.error(f"{flag} takes one file; join several into one first")
        setattr(options, self.dest, value)


def one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return printable(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    return printable(" ".join(str(error).splitlines())) or type(error).__name__


def tsv_line(*names: str, text: str | None = None) -> str:
    """Formats one tab-separated line. Each field stays in its column, and none of the names reads as a formula."""
    fields = [f"'{name}" if FORMULA.match(name) else name for name in names] + ([] if text is None else [text])
    return "\t".join(map(printable, fields)) + "\n"


class FileErrors:
    """Counts the inputs that a command skips. Each error is printed at once, and the command fails at the end."""

    def __init__(self) -> None:
        self._count = 0

    def note(self, error: Exception) -> None:
        self._count += 1
        tell(f"fastseq: error: {one_line(error)}")

    def fail_if_any(self, noun: str = "files") -> None:
        if self._count:
            raise ValueError(f"{self._count:,} of the {noun} {'was' if self._count == 1 else 'were'} left out")


def add_encoding(parser: argparse.ArgumentParser) -> None:
    summary = "input encoding; cp932 reads Shift_JIS (default: utf-8)"
    parser.add_argument("--encoding", default="utf-8", metavar="E", help=summary)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=get_args(Device), default="cpu", help="cuda needs CuPy (default: cpu)")
    add_precision(parser)


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", metavar="R", help="the branch, tag or commit of a Hugging Face model")


def add_model(parser: argparse.ArgumentParser, kind: str) -> None:
    """Adds the arguments of a command that runs a model. `checkpoint_of` opens it."""
    parser.add_argument("model", metavar="MODEL", help=f"a folder, or the Hugging Face name of {kind}")
    summary = "int8 and int4 take less memory, and run faster on the CPU (default: as it was saved)"
    parser.add_argument("--weights", choices=WEIGHT_KINDS, help=summary)
    add_revision(parser)
    add_device(parser)


def checkpoint_of(options: argparse.Namespace) -> Checkpoint:
    return Checkpoint(options.model, revision=options.revision, weights=options.weights)


def add_precision(parser: argparse.ArgumentParser) -> None:
    summary = "precision of large matmuls on the CPU (default: float32, or that of a resumed run)"
    parser.add_argument("--precision", choices=get_args(Precision), help=summary)


def add_presets(parser: argparse.ArgumentParser, presets: Iterable[str], default: str) -> None:
    parser.add_argument("--init", metavar="MODEL", help="a model to start from, with its vocabulary")
    summary = f"the model and its recipe (default: {default}, or finetune with --init)"
    parser.add_argument("--preset", choices=list(presets), help=summary)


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
def training_run(options: argparse.Namespace, **flags: list[str]) -> Iterator[dict[str, Any]]:
    """Yields the training arguments, and prints how the run ended. `flags` override settings, by their section."""
    with open_process_group(comm := launched_comm()) as group:
        flags["training"] = ["max_steps", "max_epochs", "max_minutes", "seed"]
        overrides = {section: given(options, *names) for section, names in flags.items()}
        settings = checked_changes(None if options.config is None else read_settings(options.config), **overrides)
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


def input_lines(encoding: str, paths: Iterable[str] = ()) -> Iterator[list[str]]:
    """Streams the files, or else standard input. It yields the lines that have come, so one line gets its answer."""
    for path in paths or [""]:
        if not path and sys.stdin is None:
            raise OSError("standard input is closed; give the lines there")
        stream: Any
        with open(path, "rb") if path else nullcontext(sys.stdin.buffer) as stream:
            _set_blocking(stream)
            for lines in stream_lines(iter(partial(stream.read1, BYTES_AT_ONCE), b""), encoding, path or "the input"):
                yield from in_chunks(lines, LINES_AT_ONCE)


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
