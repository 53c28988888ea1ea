"""Options and helpers that several commands share."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar, get_args

from fastseq.backends.cpu.precision import Precision, unless_chosen
from fastseq.data.batches import in_chunks
from fastseq.data.lines import BYTES_AT_ONCE, printable, stream_lines
from fastseq.interrupts import Terminated
from fastseq.io.checkpoint import Checkpoint
from fastseq.tasks.base import Task
from fastseq.training.process_group import launched_comm, open_process_group
from fastseq.training.report import speaker, tell
from fastseq.training.settings import checked_changes, read_settings
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import WEIGHT_KINDS

AnyTask = TypeVar("AnyTask", bound=Task)
LINES_AT_ONCE = 2000
PRESET_STEPS = ", and the preset's warm-up takes at most a fifth of them (default: set by the preset)"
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
    summary = "the encoding of the input text, such as cp932 for Shift_JIS (default: utf-8)"
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help=summary)


def add_device(parser: argparse.ArgumentParser) -> None:
    summary = "where the model runs; cuda needs an NVIDIA GPU and CuPy (default: cpu)"
    parser.add_argument("--device", choices=get_args(Device), default="cpu", help=summary)


def add_revision(parser: argparse.ArgumentParser) -> None:
    summary = "the branch, tag or commit of a model on the Hugging Face Hub (default: its main branch)"
    parser.add_argument("--revision", metavar="REV", help=summary)


def add_model(parser: argparse.ArgumentParser, kind: str) -> None:
    """Adds the arguments of a command that runs a model. `checkpoint_of` and `load_task` open it."""
    parser.add_argument("model", metavar="MODEL", help=f"{kind}: its folder or Hugging Face name")
    summary = (
        "the format to load the weights in; int8 and int4 use less memory and decode faster, and run only on the CPU "
        "(default: the format of a quantised folder or a bfloat16 checkpoint, and otherwise float32)"
    )
    parser.add_argument("--weights", choices=WEIGHT_KINDS, help=summary)
    add_revision(parser)
    add_device(parser)
    default = "bf16 if the processor has it, the checkpoint is in bfloat16, and --weights is not float32"
    add_precision(parser, default)


def checkpoint_of(options: argparse.Namespace) -> Checkpoint:
    return Checkpoint(options.model, revision=options.revision, weights=options.weights)


def load_task(kind: type[AnyTask], checkpoint: Checkpoint, options: argparse.Namespace, **arguments: Any) -> AnyTask:
    """Also turns mixed precision on for the rest of the command, if the checkpoint is stored in bfloat16."""
    task = kind.load(checkpoint, options.device, **arguments)  # this refuses a wrong model before its weights download
    if options.weights != "float32" and checkpoint._is_stored_in_bfloat16:
        _prefer_mixed_precision(options)
    return task


def _prefer_mixed_precision(options: argparse.Namespace) -> None:
    if options.device == "cpu":
        options.cleanup.enter_context(unless_chosen("bf16"))


def add_precision(parser: argparse.ArgumentParser, default: str) -> None:
    summary = (
        "the precision of large matmuls on the CPU; bf16 needs AMD Zen 4 or later, or it warns and uses float32 "
        f"(default: FASTSEQ_PRECISION, or else {default})"
    )
    parser.add_argument("--precision", choices=get_args(Precision), help=summary)


def add_presets(parser: argparse.ArgumentParser, presets: Iterable[str], default: str, meanings: str) -> None:
    summary = (
        "start from this model's weights, sizes and vocabulary; of its settings, only dropout and any label smoothing "
        "can be changed (default: a new model)"
    )
    parser.add_argument("--init", metavar="MODEL", help=summary)
    summary = f"the model size and hyperparameters: {meanings} (default: {default}, or finetune with --init)"
    parser.add_argument("--preset", choices=list(presets), help=summary)


def add_run(parser: argparse.ArgumentParser, steps: str = PRESET_STEPS) -> None:
    """Adds the options that all training commands have. `steps` ends the help of --max-steps."""
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the model, its log and checkpoints")
    summary = "a TOML file of settings, which override the defaults; the other options override this file"
    parser.add_argument("--config", metavar="FILE.toml", help=summary)
    summary = f"the number of training steps; the learning-rate schedule stretches to fit{steps}"
    parser.add_argument("--max-steps", type=int, metavar="N", help=summary)
    summary = (
        "also stop after this many minutes of training; a cosine or linear schedule is shortened to end by then "
        "(default: no limit)"
    )
    parser.add_argument("--max-minutes", type=float, metavar="M", help=summary)
    summary = "the random seed for the initial weights, the batches and dropout (default: 0)"
    parser.add_argument("--seed", type=int, metavar="N", help=summary)
    summary = (
        "continue the run in --out, or start one if it has no checkpoint. The limits on steps, epochs, minutes and "
        "patience may change, but the data and the other settings may not"
    )
    parser.add_argument("--resume", action="store_true", help=summary)
    add_encoding(parser)
    add_device(parser)
    add_precision(parser, "bf16 if the processor has it; a resumed run keeps its own")


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


@contextmanager
def training_run(options: argparse.Namespace, **flags: list[str]) -> Iterator[dict[str, Any]]:
    """Yields the training arguments, and prints how the run ended. `flags` override settings, by their section."""
    with open_process_group(comm := launched_comm()) as group:
        _prefer_mixed_precision(options)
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


def add_special(parser: Any, source: str, default: str = "plain text") -> None:
    summary = f"read special tokens in {source}, such as </s>, as those tokens or as plain text (default: {default})"
    parser.add_argument("--special", action=argparse.BooleanOptionalAction, help=summary)


def add_prefix(parser: Any) -> None:
    summary = (
        "for a T5, the task prefix to put before each input, such as 'translate English to German:'; an empty string "
        "removes it (default: the prefix that the model was fine-tuned with, if any)"
    )
    parser.add_argument("--prefix", metavar="TEXT", help=summary)
