"""The `fastseq` command: argument parsing and printing."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastseq.backends.cpu.precision import set_precision
from fastseq.backends.cpu.threads import get_num_threads
from fastseq.cli import embedding, evaluation, finetuning, language, media, run, translation
from fastseq.cli.demo import run_demo
from fastseq.cli.options import add_revision, checkpoint_of, one_line
from fastseq.config import show_config
from fastseq.data.lines import printable
from fastseq.interrupts import Terminated, raising_on_termination
from fastseq.notices import TextWarning
from fastseq.tasks.export import export
from fastseq.training.report import tell
from fastseq.version import __version__

# The library raises these for bad input and system failures. They are printed without a traceback.
REPORTED = OSError, ValueError, TypeError, IndexError, OverflowError, ImportError, FloatingPointError, MemoryError


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a model")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
    add_revision(parser)
    parser.set_defaults(action=_export, weights="float32")


def _export(options: argparse.Namespace) -> None:
    export(checkpoint_of(options), options.out)
    tell(f"wrote {options.out}")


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
    parser = argparse.ArgumentParser(
        prog="fastseq", description="Sequence-model layers on compiled kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fastseq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    info = _command(commands, "info", "show the backend, instruction set and threads in use")
    info.set_defaults(action=lambda _: show_config())
    demo = _command(commands, "demo", "train a small Transformer on generated sentences, and translate with it")
    demo.set_defaults(action=lambda _: run_demo())
    run_parser = _command(commands, "run", "run one of the book's scripts, unedited, on fastseq's layers")
    run.add_arguments(run_parser)
    run_parser.set_defaults(parser=run_parser)
    tasks = _command(commands, "train", "train a model on your text").add_subparsers(dest="task", required=True)
    translation.add_train(_command(tasks, "translation", "train a Transformer on parallel text files"))
    language.add_train(_command(tasks, "lm", "train a language model on a text file"))
    translation.add_translate(_command(commands, "translate", "translate standard input, line for line, into UTF-8"))
    language.add_generate(_command(commands, "generate", "continue a prompt, or answer it with a T5"))
    finetuning.add_finetune(
        _command(commands, "finetune", "train a pretrained model on chats, pairs, labels or images")
    )
    finetuning.add_chat(_command(commands, "chat", "talk with a language model, a line at a time"))
    finetuning.add_classify(_command(commands, "classify", "label each line of text, or each image"))
    media.add_detect(_command(commands, "detect", "detect the objects in images, and draw their boxes"))
    media.add_transcribe(_command(commands, "transcribe", "transcribe the speech in audio files"))
    embedding.add_embed(_command(commands, "embed", "embed each line of text with an encoder"))
    evaluation.add_evaluate(_command(commands, "evaluate", "evaluate a translator, a language model or a classifier"))
    _add_export(quantize := _command(commands, "quantize", "write a model in int8 or int4"))
    quantize.add_argument("--weights", choices=["int8", "int4"], required=True)
    _add_export(_command(commands, "export", "write a trained model and its tokenizer for transformers"))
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
        if sys.stdout is None and options.command not in ("train", "finetune", "embed", "quantize", "export"):
            raise OSError("standard output is closed, so the result would be lost")
        with raising_on_termination(), _printing_warnings():
            options.action(options)
        if sys.stdout is not None:
            sys.stdout.flush()  # flush now, while a full disk can still be reported
    except KeyboardInterrupt:
        return 130
    except Terminated as stop:
        return stop.status
    except BrokenPipeError:  # for example, after `| head`
        return 141
    except REPORTED as error:
        tell(f"fastseq: error: {one_line(error)}")
        return 1
    finally:
        _discard_unwritable_output()
    return 0


def _discard_unwritable_output() -> None:
    """Discards output that cannot be flushed. Otherwise Python would fail again at exit and change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
