"""The `fastseq` command: argument parsing and printing."""

import argparse
import errno
import os
import stat
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from fastseq.backends.cpu.precision import set_precision
from fastseq.backends.cpu.threads import get_num_threads
from fastseq.cli import run
from fastseq.cli.commands import COMMANDS, DESCRIPTION, EXAMPLES, Command
from fastseq.cli.options import one_line
from fastseq.data.lines import printable
from fastseq.interrupts import Terminated, raising_on_termination
from fastseq.notices import TextWarning
from fastseq.training.report import tell
from fastseq.version import __version__

# The library raises these for bad input and system failures. They are printed without a traceback.
REPORTED = OSError, ValueError, TypeError, IndexError, OverflowError, ImportError, FloatingPointError, MemoryError
HELP_WIDTH = 78  # columns, as argparse uses on a terminal of 80


def _parser_options(description: str, examples: Sequence[str]) -> dict[str, Any]:
    """Wraps the description here, because the formatter that keeps each example on one line wraps neither."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in description.split("\n\n"))
    return {
        "description": "\n\n".join(textwrap.fill(text, HELP_WIDTH, break_on_hyphens=False) for text in paragraphs),
        "epilog": "\n  ".join(["Example:" if len(examples) == 1 else "Examples:", *examples]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _add_commands(parser: argparse.ArgumentParser, dest: str, commands: Sequence[Command]) -> None:
    subparsers = parser.add_subparsers(title="commands", dest=dest, required=True)
    for command in commands:
        options = _parser_options(command.description, command.examples)
        subparser = subparsers.add_parser(command.name, help=command.summary, **options)
        if command.add_arguments is None:
            _add_commands(subparser, "task", command.subcommands)
        else:
            command.add_arguments(subparser)


def _parsed(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the arguments, and allows options in the middle of a list of files, which argparse does not."""
    options, others = parser.parse_known_args(argv)
    last_option = others.index("--") if "--" in others else len(others)
    if hasattr(options, "files") and not any(word.startswith("-") for word in others[:last_option]):
        options.files += others[:last_option] + others[last_option + 1 :]
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return options


@contextmanager
def _printing_warnings(category: type[Warning] = TextWarning) -> Iterator[None]:
    """Prints each warning as one plain line."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", category)
        warnings.showwarning = lambda message, *_: tell(printable(str(message)))
        yield


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastseq", **_parser_options(DESCRIPTION, EXAMPLES))
    parser.add_argument(
        "--version", action="version", version=f"fastseq {__version__}", help="show the version and exit"
    )
    _add_commands(parser, "command", COMMANDS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parsed(make_parser(), argv)
    with _printing_warnings(Warning):
        if wanted := getattr(options, "precision", None):
            set_precision(wanted)
    if options.command == "run":  # the script handles its own exit, including Ctrl-C
        run.run_script(options, options.parser)
        return 0
    # The tokenizers package has its own thread pool, whose size is set only by this variable.
    os.environ.setdefault("RAYON_NUM_THREADS", str(get_num_threads()))
    try:
        if sys.stdout is None and options.command not in ("train", "finetune", "embed", "quantize", "export", "serve"):
            raise OSError("standard output is closed, so the result would be lost")
        with raising_on_termination(), _printing_warnings(), ExitStack() as options.cleanup:
            options.action(options)
        if sys.stdout is not None:
            sys.stdout.flush()  # flush now, while a full disk can still be reported
    except KeyboardInterrupt:
        return 130
    except Terminated as stop:
        return stop.status
    except REPORTED as error:
        if _is_closed_pipe(error):  # for example, after `| head`
            return 141
        tell(f"fastseq: error: {one_line(error)}")
        return 1
    finally:
        _discard_unwritable_output()
    return 0


def _is_closed_pipe(error: BaseException) -> bool:
    """Windows reports a write to a closed pipe as an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and (error.errno, error.filename) == (errno.EINVAL, None):
        return sys.stdout is not None and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def _discard_unwritable_output() -> None:
    """Discards output that cannot be flushed. Otherwise Python would fail again at exit and change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
