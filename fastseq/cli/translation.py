"""`train translation`, `translate` and `evaluate`."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from fastseq import datasets
from fastseq.text.lines import read_parallel, split_lines
from fastseq.translation.settings import PRESETS, read_settings
from fastseq.translation.train import train_translation
from fastseq.translation.translator import DEFAULT_BEAM, Translator

LINES_AT_ONCE = 2000


def _add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", default="utf-8", metavar="E", help="of the input; cp932 reads Shift_JIS (default: utf-8)"
    )


def _add_files(parser: argparse.ArgumentParser, files: dict[str, str], data: str) -> None:
    for flag, meaning in files.items():
        parser.add_argument(flag, metavar="F", help=f"{meaning}, one sentence a line")
    parser.add_argument("--data", choices=["multi30k"], help=f"in place of the files: {data}")
    parser.set_defaults(file_flags=list(files))
    _add_encoding(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a folder that `fastseq train translation` wrote")
    parser.add_argument(
        "--beam", type=int, default=DEFAULT_BEAM, metavar="K", help="1 is greedy (default: %(default)s)"
    )
    parser.add_argument(
        "--length-penalty", type=float, default=1.0, metavar="A", help="higher favours longer output (default: 1)"
    )


def _corpora(options: argparse.Namespace, splits: list[str]) -> list[tuple[list[str], list[str]]]:
    paths = [getattr(options, flag[2:].replace("-", "_")) for flag in options.file_flags]
    if any(paths) if options.data else not all(paths):
        raise ValueError(f"give either --data or all of {', '.join(options.file_flags)}")
    if options.data:
        return [read_parallel(*datasets.multi30k(split)) for split in splits]
    return [read_parallel(*pair, options.encoding) for pair in zip(paths[::2], paths[1::2], strict=True)]


def add_train(parser: argparse.ArgumentParser) -> None:
    files = {
        "--src": "sources",
        "--tgt": "their translations",
        "--valid-src": "held-out sources",
        "--valid-tgt": "their translations",
    }
    _add_files(parser, files, "English to German")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument("--preset", choices=list(PRESETS), help="the model and its recipe (default: laptop)")
    parser.add_argument("--config", metavar="F.toml", help="changes to the preset")
    parser.add_argument("--max-steps", type=int, metavar="N", help="updates to make, in place of the preset's")
    parser.add_argument("--max-minutes", type=float, metavar="M", help="finish sooner if training takes this long")
    parser.add_argument("--seed", type=int, metavar="S", help="(default: 0)")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out")
    parser.set_defaults(action=train)


def train(options: argparse.Namespace) -> None:
    settings: dict[str, Any] = {} if options.config is None else read_settings(options.config)
    flags = {key: value for key in ("max_steps", "max_minutes", "seed") if (value := getattr(options, key)) is not None}
    if isinstance(settings.setdefault("training", {}), dict):
        settings["training"] |= flags
    pairs, held_out = _corpora(options, ["train", "valid"])
    try:
        train_translation(pairs, held_out, options.out, preset=options.preset, settings=settings, resume=options.resume)
    except KeyboardInterrupt:
        print("fastseq: to go on, repeat the command with --resume", file=sys.stderr)
        raise
    print(f"wrote {options.out}", file=sys.stderr)


def add_translate(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    _add_encoding(parser)
    parser.set_defaults(action=translate)


def _input(encoding: str) -> Iterator[list[str]]:
    """Typed lines one by one. Other input is read whole, so a wrong encoding is found before any output."""
    for data in sys.stdin.buffer if sys.stdin.isatty() else [sys.stdin.buffer.read()]:
        lines = split_lines(data, encoding, "the input")
        yield from (lines[start : start + LINES_AT_ONCE] for start in range(0, len(lines), LINES_AT_ONCE))


def translate(options: argparse.Namespace) -> None:
    translator = Translator.load(options.model)
    translator.translate([], options.beam, options.length_penalty)  # checks them before waiting for input
    for lines in _input(options.encoding):
        outputs = translator.translate(lines, options.beam, options.length_penalty)
        sys.stdout.buffer.write("".join(f"{line}\n" for line in outputs).encode())
        sys.stdout.buffer.flush()


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    _add_files(parser, {"--src": "sources", "--tgt": "reference translations"}, "its 2016 test set")
    parser.set_defaults(action=evaluate)


def evaluate(options: argparse.Namespace) -> None:
    translator = Translator.load(options.model)
    ((sources, references),) = _corpora(options, ["test"])
    print(*translator.evaluate(sources, references, options.beam, options.length_penalty), sep="\n")
