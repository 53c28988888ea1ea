"""The `train lm` and `generate` commands."""

import argparse
from itertools import chain
from typing import Any

from fastseq import datasets
from fastseq.cli.options import (
    OneFile,
    add_model,
    add_prefix,
    add_presets,
    add_run,
    checkpoint_of,
    given,
    training_run,
    write,
)
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import ENCODER_DECODER, kind_of
from fastseq.tasks.language.generator import DEFAULT_TOKENS, TextGenerator
from fastseq.tasks.language.presets import ARCHITECTURES, PRESETS
from fastseq.tasks.language.train import LanguageModelJob, train_lm
from fastseq.tasks.translation.answering import answer_stream
from fastseq.tasks.translation.translator import Translator


def add_special(parser: Any, source: str) -> None:
    summary = f"parse special tokens in {source}, such as <|endoftext|>, instead of treating them as plain text"
    parser.add_argument("--special", action=argparse.BooleanOptionalAction, help=summary)


def add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", action=OneFile, metavar="F", help="a text file of any size")
    parser.add_argument("--valid", action=OneFile, metavar="F", help="validation text (default: the end of --text)")
    parser.add_argument("--data", choices=["ptb", "shakespeare"], help="a built-in dataset to use instead of files")
    parser.add_argument("--arch", choices=list(ARCHITECTURES), help="(default: gpt, or llama with the preset fast)")
    add_special(parser, "the text")
    add_presets(parser, PRESETS, LanguageModelJob.default_preset)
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


def add_generate(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a language model or a T5")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument("--truncate", action="store_const", const=True, help="keep only the end of a long prompt")
    add_prefix(parser)
    add_sampling(parser, DEFAULT_TOKENS, "the prompt")
    parser.set_defaults(action=generate)


def add_sampling(parser: argparse.ArgumentParser, max_tokens: int, source: str) -> None:
    parser.add_argument("--max-tokens", type=int, default=max_tokens, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's own)")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the top tokens with total probability P")
    parser.add_argument("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    parser.add_argument("--seed", type=int, metavar="S", help="(default: a new text each time)")
    add_special(parser, source)


def sampling_options(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, "temperature", "top_k", "top_p", "repetition_penalty", "seed", "special", "truncate")


def generate(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    if kind_of(checkpoint) == ENCODER_DECODER:
        if not options.prompt.strip():
            raise ValueError("an encoder-decoder answers a text, so give one with --prompt")
        translator = Translator.load(checkpoint, options.device, prefix=options.prefix)
        pieces = answer_stream(translator, options.prompt, options.max_tokens, **sampling_options(options))
    elif options.prefix is not None:
        raise ValueError("--prefix is for a T5; put that text in --prompt")
    else:
        generator = TextGenerator.load(checkpoint, options.device)
        stream = generator.stream(options.prompt, options.max_tokens, **sampling_options(options))
        pieces = chain([options.prompt], stream)
    with adding_up_notices():
        for piece in chain(pieces, "\n"):
            write(piece)
