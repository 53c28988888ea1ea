"""The `train lm` command."""

import argparse

from fastseq import datasets
from fastseq.cli.options import (
    OneFile,
    add_presets,
    add_run,
    add_special,
    training_run,
)
from fastseq.tasks.language.presets import ARCHITECTURES, PRESETS
from fastseq.tasks.language.train import LanguageModelJob, train_lm


def add_train(parser: argparse.ArgumentParser) -> None:
    summary = "the training text: one plain file of any size, and not a pipe"
    parser.add_argument("--text", action=OneFile, metavar="FILE", help=summary)
    summary = "the validation text (default: the last tenth of --text, up to 200,000 tokens)"
    parser.add_argument("--valid", action=OneFile, metavar="FILE", help=summary)
    summary = "download and use a built-in data set instead of files: the Penn Treebank or tiny Shakespeare"
    parser.add_argument("--data", choices=["ptb", "shakespeare"], help=summary)
    summary = (
        "the architecture; xl is Transformer-XL, and lstm is the book's BetterRnnlm "
        "(default: gpt, or llama with --preset fast)"
    )
    parser.add_argument("--arch", choices=list(ARCHITECTURES), help=summary)
    add_special(parser, "the text", "plain text, or as the --init model was trained")
    meanings = (
        "laptop suits a few megabytes of text, char is a small character-level model, fast is one that trains sooner, "
        "word is for tokenised corpora such as the Penn Treebank, and finetune is for --init"
    )
    add_presets(parser, PRESETS, LanguageModelJob.default_preset, meanings)
    add_run(parser)
    parser.set_defaults(action=train)


def train(options: argparse.Namespace) -> None:
    with training_run(options, text=["special"]) as run:  # entered first, so that a rank that fails below ends the job
        text, valid, encoding = options.text, options.valid, options.encoding
        if (text or valid) if options.data else not text:
            raise ValueError("give either --data or --text")
        if options.data == "ptb":
            text, valid, encoding = datasets.ptb("train"), datasets.ptb("valid"), "utf-8"
        elif options.data:
            text, encoding = datasets.tiny_shakespeare(), "utf-8"
        train_lm(text, valid=valid, arch=options.arch, encoding=encoding, **run)
