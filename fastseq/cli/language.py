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
    load_task,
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


def add_special(parser: Any, source: str, default: str = "plain text") -> None:
    summary = f"read special tokens in {source}, such as </s>, as those tokens or as plain text (default: {default})"
    parser.add_argument("--special", action=argparse.BooleanOptionalAction, help=summary)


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


def add_generate(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a language model or a T5")
    summary = "the text to continue, or for a T5 to answer (default: empty, which starts a new text)"
    parser.add_argument("--prompt", default="", metavar="TEXT", help=summary)
    summary = "keep only the end of a prompt that exceeds the model's context (default: such a prompt is an error)"
    parser.add_argument("--truncate", action="store_const", const=True, help=summary)
    add_prefix(parser)
    add_sampling(parser, DEFAULT_TOKENS, "the prompt", "the model's, or 1; for a T5, greedy")
    parser.set_defaults(action=generate)


def add_sampling(parser: argparse.ArgumentParser, max_tokens: int, source: str, temperature: str) -> None:
    add_special(parser, source)
    group = parser.add_argument_group("sampling")
    summary = f"the maximum number of tokens in an output (default: {max_tokens})"
    group.add_argument("--max-tokens", type=int, default=max_tokens, metavar="N", help=summary)
    summary = f"divide the logits by T; lower is more predictable, and 0 is greedy (default: {temperature})"
    group.add_argument("--temperature", type=float, metavar="T", help=summary)
    summary = "sample only from the K most likely tokens (default: the model's, or no limit)"
    group.add_argument("--top-k", type=int, metavar="K", help=summary)
    summary = "sample only from the most likely tokens whose probabilities add up to P (default: the model's, or 1)"
    group.add_argument("--top-p", type=float, metavar="P", help=summary)
    summary = "a value above 1 makes tokens that have already appeared less likely (default: the model's, or 1)"
    group.add_argument("--repetition-penalty", type=float, metavar="R", help=summary)
    summary = "the random seed, which makes sampling repeatable (default: different each time)"
    group.add_argument("--seed", type=int, metavar="N", help=summary)


def sampling_options(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, "temperature", "top_k", "top_p", "repetition_penalty", "seed", "special", "truncate")


def generate(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    if kind_of(checkpoint) == ENCODER_DECODER:
        if not options.prompt.strip():
            raise ValueError("an encoder-decoder answers a text, so give one with --prompt")
        translator = load_task(Translator, checkpoint, options, prefix=options.prefix)
        pieces = answer_stream(translator, options.prompt, options.max_tokens, **sampling_options(options))
    elif options.prefix is not None:
        raise ValueError("--prefix is for a T5; put that text in --prompt")
    else:
        generator = load_task(TextGenerator, checkpoint, options)
        stream = generator.stream(options.prompt, options.max_tokens, **sampling_options(options))
        pieces = chain([options.prompt], stream)
    with adding_up_notices():
        for piece in chain(pieces, "\n"):
            write(piece)
