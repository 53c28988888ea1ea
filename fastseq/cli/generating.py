"""The `generate` command, and the options that it shares with `chat` and `serve`."""

import argparse
import base64
import json
from pathlib import Path

from fastseq import checks
from fastseq.cli.options import (
    FileErrors,
    OneFile,
    add_encoding,
    add_model,
    add_prefix,
    add_special,
    checkpoint_of,
    given,
    load_task,
    write,
)
from fastseq.data.records import read_records
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json, read_json
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import ENCODER_DECODER, kind_of
from fastseq.tasks.language.batch import OPTIONS, complete_records
from fastseq.tasks.language.generator import DEFAULT_TOKENS, TextGenerator
from fastseq.tasks.language.outputs import stream_text
from fastseq.tasks.language.prompter import Prompter
from fastseq.tasks.translation.answering import Answerer
from fastseq.tasks.translation.translator import Translator

DESCRIBE = "Describe this image."


def add_speculation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    summary = "turn off speculative decoding, which speeds up an output that quotes or edits its prompt"
    group.add_argument("--no-speculate", action="store_true", help=summary)
    summary = "a much smaller model with the same vocabulary, which guesses tokens ahead for MODEL to check"
    group.add_argument("--draft", metavar="MODEL", help=summary)


def add_image_size(parser: argparse.ArgumentParser) -> None:
    summary = "resize each image to this longer side; smaller is faster (default: the model's, 2048 for SmolVLM-256M)"
    parser.add_argument("--image-size", type=int, metavar="PIXELS", help=summary)


def load_generator(checkpoint: Checkpoint, options: argparse.Namespace) -> TextGenerator:
    generator = load_task(TextGenerator, checkpoint, options)
    generator.speculate = not options.no_speculate
    if options.image_size is not None:
        generator.image_size = options.image_size
    if options.draft is not None:
        generator.draft = TextGenerator.load(options.draft, options.device, weights=options.weights)
    return generator


def _variable(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f'{value!r} is not JSON, such as false, 3 or "text" with its quotes') from None


def add_sampling(parser: argparse.ArgumentParser, max_tokens: int, source: str, temperature: str) -> None:
    add_special(parser, source)
    add_speculation(parser)
    add_image_size(parser)
    summary = "set a variable of the chat template to a JSON value, as in enable_thinking=false; may be repeated"
    parser.add_argument("--variable", action="append", type=_variable, metavar="NAME=VALUE", help=summary)

    group = parser.add_argument_group("sampling")
    summary = f"the maximum number of tokens in an output (default: {max_tokens})"
    group.add_argument("--max-tokens", type=int, default=max_tokens, metavar="N", help=summary)
    summary = f"divide the logits by T; lower is more predictable, and 0 is greedy (default: {temperature})"
    group.add_argument("--temperature", type=float, metavar="T", help=summary)
    summary = "sample only from the K most likely tokens (default: the model's, or no limit)"
    group.add_argument("--top-k", type=int, metavar="K", help=summary)
    summary = "sample only from the most likely tokens whose probabilities add up to P (default: the model's, or 1)"
    group.add_argument("--top-p", type=float, metavar="P", help=summary)
    summary = "sample only from tokens that are at least P times as likely as the best (default: the model's, or 0)"
    group.add_argument("--min-p", type=float, metavar="P", help=summary)
    summary = "a value above 1 makes tokens that have already appeared less likely (default: the model's, or 1)"
    group.add_argument("--repetition-penalty", type=float, metavar="R", help=summary)
    summary = "subtract X from the logit of each token that has been generated (default: 0)"
    group.add_argument("--presence-penalty", type=float, metavar="X", help=summary)
    summary = "subtract X from a token's logit for each time that it has been generated (default: 0)"
    group.add_argument("--frequency-penalty", type=float, metavar="X", help=summary)
    summary = "never repeat a run of N tokens, including those of the prompt (default: the model's, or no limit)"
    group.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help=summary)
    summary = "the random seed, which makes sampling repeatable (default: different each time)"
    group.add_argument("--seed", type=int, metavar="N", help=summary)

    group = parser.add_argument_group("the form of the output")
    summary = "end the output before this text; may be repeated"
    group.add_argument("--stop", action="append", metavar="TEXT", help=summary)
    summary = "hold the output to JSON that fits the schema in this file"
    group.add_argument("--json-schema", action=OneFile, metavar="FILE", help=summary)
    group.add_argument("--regex", metavar="PATTERN", help="hold the whole output to this regular expression")
    summary = "hold the output to one of these texts"
    group.add_argument("--choices", action="extend", nargs="+", metavar="TEXT", help=summary)


def sampling_options(options: argparse.Namespace) -> Json:
    chosen = given(options, *OPTIONS, "special", "truncate")
    del chosen["max_tokens"]
    if options.json_schema is not None:
        chosen["json_schema"] = read_json(Path(options.json_schema))
    if options.variable:
        chosen["template_variables"] = dict(options.variable)
    return chosen


def add_generate(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a language model or a T5")
    group = parser.add_mutually_exclusive_group()
    summary = "the text to continue, or for a T5 to answer (default: empty, or with --image a request to describe it)"
    group.add_argument("--prompt", default="", metavar="TEXT", help=summary)
    summary = "a JSON Lines or CSV file, in which each example has a prompt or messages; prints JSON Lines"
    group.add_argument("--input", action=OneFile, metavar="FILE", help=summary)
    summary = "an image for a vision-language model, about which --prompt asks; may be repeated"
    parser.add_argument("--image", action="append", metavar="FILE", help=summary)
    summary = "with --input, also give each token's log-probability, and the K most likely alternatives"
    parser.add_argument("--logprobs", type=int, metavar="K", help=summary)
    summary = "keep only the end of a prompt that exceeds the model's context (default: such a prompt is an error)"
    parser.add_argument("--truncate", action="store_const", const=True, help=summary)
    add_prefix(parser)
    add_encoding(parser)
    add_sampling(parser, DEFAULT_TOKENS, "the prompt", "the model's, or 1; for a chat or a T5, greedy")
    parser.set_defaults(action=_generate)


def _prompter(options: argparse.Namespace) -> Prompter:
    checkpoint = checkpoint_of(options)
    if kind_of(checkpoint) != ENCODER_DECODER:
        if options.prefix is not None:
            raise ValueError("--prefix is for a T5; put that text in --prompt")
        return load_generator(checkpoint, options)._prompter()
    if options.draft is not None or options.image_size is not None:
        raise ValueError("--draft and --image-size are for a language model, and not for an encoder-decoder")
    if options.input is None and not options.prompt.strip():
        raise ValueError("an encoder-decoder answers a text, so give one with --prompt")
    return Answerer(load_task(Translator, checkpoint, options, prefix=options.prefix))


def _generate(options: argparse.Namespace) -> None:
    chosen = sampling_options(options)
    if options.image is not None:
        if options.input is not None:
            raise ValueError("--image goes with --prompt; with --input, give each example a field 'images'")
        chosen["images"] = options.image
    if options.input is not None:
        _generate_for_file(options, chosen)
        return
    if options.logprobs is not None:
        raise ValueError("--logprobs is for --input, since --prompt prints only the text")
    prompter = _prompter(options)
    prompt = DESCRIBE if options.image and not options.prompt else options.prompt
    output = prompter.output(prompt, options.max_tokens, chosen)
    with adding_up_notices():
        write("" if isinstance(prompter, Answerer) or options.image else prompt)
        for piece in stream_text(prompter.engine, output):
            write(piece)
        write("\n")


def _as_text(value: object) -> str:
    """For a copied field of a Parquet file that JSON has no type for, such as an image's bytes or a date."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _generate_for_file(options: argparse.Namespace, chosen: Json) -> None:
    records = read_records(options.input, options.encoding)
    prompter = _prompter(options)
    chosen = chosen | {"max_tokens": options.max_tokens, "seed": checks.seed(options.seed)}
    errors = FileErrors()
    with adding_up_notices():
        for result in complete_records(prompter, records, chosen, errors.note):
            line = json.dumps(result, ensure_ascii=False, default=_as_text)
            # Half of a surrogate pair, in a field that is only copied, keeps its JSON escape.
            write(line.encode(errors="backslashreplace").decode() + "\n")
    errors.fail_if_any("examples")
