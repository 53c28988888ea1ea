"""The `train lm` and `generate` commands, and `evaluate` for a language model."""

import argparse
import math
from itertools import chain
from typing import Any

from fastseq import checks, datasets
from fastseq.cli.options import (
    OneFile,
    add_device,
    add_prefix,
    add_presets,
    add_run,
    add_weights,
    given,
    training_run,
    write,
)
from fastseq.io import hub
from fastseq.tasks.language.architectures import ARCHITECTURES
from fastseq.tasks.language.generator import DEFAULT_TOKENS, TextGenerator
from fastseq.tasks.language.presets import PRESETS
from fastseq.tasks.language.train import train_lm
from fastseq.tasks.model_kinds import is_text_to_text
from fastseq.tasks.translation.answering import answer_stream
from fastseq.tasks.translation.translator import Translator


def add_special(parser: Any, source: str) -> None:
    summary = f"parse special tokens in {source}, such as <|endoftext|>, instead of treating them as plain text"
    parser.add_argument("--special", action="store_const", const=True, help=summary)


def add_revision(parser: Any) -> None:
    parser.add_argument("--revision", metavar="R", help="the branch, tag or commit of a Hugging Face model")


def add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", action=OneFile, metavar="F", help="a text file of any size")
    parser.add_argument("--valid", action=OneFile, metavar="F", help="validation text (default: the end of --text)")
    parser.add_argument("--data", choices=["ptb", "shakespeare"], help="a built-in dataset to use instead of files")
    parser.add_argument("--arch", choices=list(ARCHITECTURES), help="(default: gpt, or llama with the preset fast)")
    add_special(parser, "the text")
    add_presets(parser, PRESETS)
    add_run(parser)
    parser.set_defaults(action=train)


def train(options: argparse.Namespace) -> None:
    with training_run(options) as run:  # entered first, so that a rank that fails below ends the job
        text, valid, encoding = options.text, options.valid, options.encoding
        if (text or valid) if options.data else not text:
            raise ValueError("give either --data or --text")
        if options.data == "ptb":
            text, valid, encoding = datasets.ptb("train"), datasets.ptb("valid"), "utf-8"
        elif options.data:
            text, encoding = datasets.tiny_shakespeare(), "utf-8"
        if options.special and isinstance(run["settings"].setdefault("text", {}), dict):
            run["settings"]["text"]["special"] = True
        train_lm(text, valid=valid, arch=options.arch, encoding=encoding, **run)


def add_generate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a language model")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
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
    add_revision(parser)
    add_weights(parser)
    add_device(parser)


def sampling_options(options: argparse.Namespace) -> dict[str, Any]:
    return given(options, "temperature", "top_k", "top_p", "repetition_penalty", "seed", "special")


def generate(options: argparse.Namespace) -> None:
    files = hub.ModelFiles(options.model, options.revision)
    if is_text_to_text(files):
        if not options.prompt.strip():
            raise ValueError("a T5 answers a text, so give one with --prompt")
        translator = Translator.load(files, options.device, weights=options.weights, prefix=options.prefix)
        for piece in chain(
            answer_stream(translator, options.prompt, options.max_tokens, **sampling_options(options)), "\n"
        ):
            write(piece)
        return
    if options.prefix is not None:
        raise ValueError("--prefix is for a T5; put that text in --prompt")
    generator = TextGenerator.load(options.model, options.device, revision=options.revision, weights=options.weights)
    pieces = generator.stream(options.prompt, options.max_tokens, **sampling_options(options))
    for piece in chain([options.prompt], pieces, ["\n"]):
        write(piece)


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a language model")
    group.add_argument("--text", action=OneFile, metavar="F", help="the text to evaluate on")
    group.add_argument("--mem-len", type=int, metavar="N", help="Transformer-XL memory length (default: as trained)")
    group.add_argument("--time-size", type=int, metavar="N", help="tokens read at a time (default: as trained)")
    add_special(group, "the text")
    add_revision(group)


def evaluate(options: argparse.Namespace) -> None:
    for_translators = given(options, "src", "tgt", "beam", "length_penalty", "tokenize", "prefix")
    if for_translators or bool(options.text) == bool(options.data):
        raise ValueError(
            "a language model is evaluated on either --text or --data ptb; its options, such as --special, "
            "do not go with a translator's"
        )
    text, encoding = (options.text, options.encoding) if options.text else (datasets.ptb("test"), "utf-8")
    generator = TextGenerator.load(options.model, options.device, revision=options.revision, weights=options.weights)
    if options.time_size is not None:
        longest = generator.model.max_len or math.inf
        generator.time_size = checks.whole_number("--time-size", options.time_size, 1, longest)
    print(generator.evaluate(text, encoding, options.mem_len, special=bool(options.special)))
