"""The `train translation` and `translate` commands."""

import argparse
from typing import Any

from fastseq import datasets
from fastseq.cli.options import (
    OneFile,
    add_encoding,
    add_model,
    add_prefix,
    add_presets,
    add_run,
    checkpoint_of,
    input_lines,
    load_task,
    training_run,
    write,
)
from fastseq.data.lines import read_parallel
from fastseq.models.t5 import T5
from fastseq.notices import adding_up_notices
from fastseq.tasks.translation.presets import PRESETS
from fastseq.tasks.translation.train import TranslationJob, train_translation
from fastseq.tasks.translation.translator import DEFAULT_BEAM, Translator
from fastseq.training.report import tell


def add_files(parser: Any, files: dict[str, str]) -> None:
    for flag, summary in files.items():
        parser.add_argument(flag, action=OneFile, metavar="FILE", help=summary)
    parser.set_defaults(file_flags=list(files))


def add_search(parser: Any) -> None:
    add_prefix(parser)
    summary = f"the beam size; 1 is greedy search (default: the model's, or {DEFAULT_BEAM})"
    parser.add_argument("--beam", type=int, metavar="K", help=summary)
    summary = "a higher value makes beam search prefer longer translations (default: the model's, or 1)"
    parser.add_argument("--length-penalty", type=float, metavar="A", help=summary)


def corpora(options: argparse.Namespace, splits: list[str]) -> list[Any]:
    """Returns (sources, targets) for each split. A split after the first is None if its files are not given."""
    flags = options.file_flags
    paths = [getattr(options, flag[2:].replace("-", "_")) for flag in flags]
    if any(paths) if options.data else not all(paths[:2]):
        raise ValueError(f"give either --data or all of {', '.join(flags[:2])}")
    if any(paths[2:]) and not all(paths[2:]):
        raise ValueError(f"give both of {', '.join(flags[2:])}, or neither")
    if options.data:
        return [read_parallel(*datasets.multi30k(split)) for split in splits]
    pairs = zip(paths[::2], paths[1::2], strict=True)
    return [source and read_parallel(source, target, options.encoding) for source, target in pairs]


def add_train(parser: argparse.ArgumentParser) -> None:
    files = {
        "--src": "the source sentences, one per line",
        "--tgt": "their translations, one per line",
        "--valid-src": (
            "the source sentences for validation (default: a twentieth of the training pairs is held out, up to 1,000)"
        ),
        "--valid-tgt": "their translations",
    }
    add_files(parser, files)
    summary = "download and use a built-in English-German data set instead of files"
    parser.add_argument("--data", choices=["multi30k"], help=summary)
    meanings = (
        "fast and laptop suit tens of thousands of pairs, tiny is for a quick trial, transformer-tiny is a published "
        "Multi30k baseline, base is the original paper's model, and finetune is for --init"
    )
    add_presets(parser, PRESETS, TranslationJob.default_preset, meanings)
    add_run(parser)
    parser.set_defaults(action=train)


def train(options: argparse.Namespace) -> None:
    with training_run(options) as run:
        pairs, held_out = corpora(options, ["train", "valid"])
        train_translation(pairs, held_out, **run)


def add_translate(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a translator, a T5 or a BART")
    add_search(parser)
    add_encoding(parser)
    parser.set_defaults(action=translate)


def load_translator(options: argparse.Namespace) -> Translator:
    translator = load_task(Translator, checkpoint_of(options), options, prefix=options.prefix)
    if isinstance(translator._model, T5) and options.prefix is None and not translator.prefix:
        tell("no --prefix was given; a T5 that knows several tasks needs one, such as 'translate English to German:'")
    return translator


def translate(options: argparse.Namespace) -> None:
    translator = load_translator(options)
    translator.translate([], options.beam, options.length_penalty)  # validate the options before reading input
    with adding_up_notices():
        for lines in input_lines(options.encoding):
            write("".join(f"{line}\n" for line in translator.translate(lines, options.beam, options.length_penalty)))
