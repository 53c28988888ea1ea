"""The `finetune` command, and the commands that use its output: `chat` and `classify`."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from fastseq.cli import media
from fastseq.cli.language import add_sampling, add_special, sampling_options
from fastseq.cli.options import (
    FileErrors,
    OneFile,
    add_encoding,
    add_model,
    add_prefix,
    add_revision,
    add_run,
    checkpoint_of,
    given,
    input_lines,
    training_run,
    tsv_line,
    write,
)
from fastseq.data.records import parallel_records
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import ENCODER_DECODER, IMAGE_CLASSIFIER, kind_of
from fastseq.tasks.classification.classifier import Classifier
from fastseq.tasks.finetuning.finetune import finetune
from fastseq.tasks.finetuning.settings import METHODS
from fastseq.tasks.language.chat import DEFAULT_TOKENS, Chat
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.vision.classifier import ImageClassifier
from fastseq.training.report import tell
from fastseq.weights.quantizing import WEIGHT_KINDS

# The flags that override settings, grouped by the settings' section.
FLAGS = {
    "data": ["max_length", "batch_size", "chat", "special", "text_column", "label_column", "prefix"],
    "model": ["rank", "recompute", "weights"],
    "optimizer": ["lr"],
}
PARALLEL_FILES = {
    "--src": "source texts, one per line, instead of --train",
    "--tgt": "their targets",
    "--valid-src": "validation sources, instead of --valid",
    "--valid-tgt": "their targets",
}


def add_example_options(parser: Any) -> None:
    summary = "put each prompt and completion into the model's chat template"
    parser.add_argument("--chat", action="store_const", const=True, help=summary)
    parser.add_argument("--text-column", metavar="NAME", help="a classifier's text column (default: guessed)")
    parser.add_argument("--label-column", metavar="NAME", help="a classifier's label column (default: guessed)")
    parser.add_argument("--max-length", type=int, metavar="N", help="tokens per example (default: up to 2048)")


def add_finetune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a model")
    formats = (
        "JSONL of messages, of prompt and completion, or of text; for an encoder, JSONL, CSV or TSV of text and label; "
        "for a ViT, a folder with one subfolder of images for each class"
    )
    parser.add_argument("--train", action=OneFile, metavar="F", help=formats)
    parser.add_argument("--valid", action=OneFile, metavar="F", help="validation examples (default: part of --train)")
    for flag, meaning in PARALLEL_FILES.items():
        parser.add_argument(flag, action=OneFile, metavar="F", help=f"for a T5: {meaning}")
    add_prefix(parser)
    parser.add_argument("--method", choices=METHODS, help="(default: full for a text encoder, and lora for the others)")
    parser.add_argument("--rank", type=int, metavar="R", help="the rank of LoRA's matrices (default: 8)")
    parser.add_argument("--lr", type=float, metavar="RATE", help="learning rate (default: by method and model size)")
    parser.add_argument("--max-epochs", type=int, metavar="N", help="passes over the data (default: 3 to 12)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="examples per batch (default: 4 to 32)")
    summary = "gradient checkpointing: recompute each block in backward; slower, but far less memory on long examples"
    parser.add_argument("--recompute", action="store_const", const=True, help=summary)
    parser.add_argument("--weights", choices=WEIGHT_KINDS, help="format of LoRA's frozen base (default: float32)")
    add_example_options(parser)
    add_special(parser, "the examples")
    add_revision(parser)
    add_run(parser)
    parser.set_defaults(action=_finetune)


def _data_option(options: argparse.Namespace, single: str, sources: str, targets: str) -> Any:
    """Returns the data of the `single` file option, or of the `sources` and `targets` options, or None."""
    found = given(options, single, sources, targets)
    if set(found) <= {single}:
        return found.get(single)
    if set(found) != {sources, targets}:
        raise ValueError(f"give either --{single}, or both --{sources} and --{targets}".replace("_", "-"))
    if kind_of(checkpoint_of(options)) != ENCODER_DECODER:
        raise ValueError(f"parallel files are for a T5; give this model its examples with --{single}")
    return parallel_records(found[sources], found[targets], options.encoding)


def _finetune(options: argparse.Namespace) -> None:
    errors = FileErrors()
    with training_run(options, **FLAGS) as run:
        if (train := _data_option(options, "train", "src", "tgt")) is None:
            raise ValueError("give --train, or for a T5 --src and --tgt")
        valid = _data_option(options, "valid", "valid_src", "valid_tgt")
        run |= given(options, "method", "revision", "encoding")
        finetune(options.model, train, valid=valid, on_error=errors.note, **run)
    errors.fail_if_any()


def add_chat(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a model tuned for chat")
    parser.add_argument("--system", metavar="TEXT", help="a first message that tells the model how to behave")
    add_sampling(parser, DEFAULT_TOKENS, "a message")
    add_encoding(parser)
    parser.set_defaults(action=_chat)


def _messages(encoding: str) -> Iterator[str]:
    if not (sys.stdin is not None and sys.stdin.isatty()):
        yield from (line for lines in input_lines(encoding) for line in lines)
        return
    tell("Type a message and press Enter. /new starts a new chat, Ctrl-C stops an answer, and Ctrl-D exits.")
    while True:
        try:
            yield input("> ")
        except EOFError:
            write("\n")
            return


def _chat(options: argparse.Namespace) -> None:
    generator = TextGenerator.load(checkpoint_of(options), options.device)
    chat = Chat(generator, options.system)
    chat.stream("", options.max_tokens, **sampling_options(options))  # validate the options before reading input
    errors = FileErrors()
    for text in _messages(options.encoding):
        if text.strip() == "/new":
            chat = Chat(generator, options.system)
        elif text.strip():
            with adding_up_notices():
                _answer(chat, text, options, errors)
    errors.fail_if_any("messages")


def _answer(chat: Chat, text: str, options: argparse.Namespace, errors: FileErrors) -> None:
    try:
        for piece in chat.stream(text, options.max_tokens, **sampling_options(options)):
            write(piece)
    except ValueError as error:  # the message is refused, and the chat goes on without it
        errors.note(error)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    write("\n")


def add_classify(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a classifier")
    summary = "a file with one text per line (default: standard input); or for a ViT, images or folders of them"
    parser.add_argument("files", nargs="*", metavar="F", help=summary)
    parser.add_argument("--top", type=int, metavar="K", help="labels per input (default: 1, or for regression all)")
    add_encoding(parser)
    parser.set_defaults(action=_classify)


def _classify(options: argparse.Namespace) -> None:
    if kind_of(checkpoint := checkpoint_of(options)) == IMAGE_CLASSIFIER:
        media.classify(ImageClassifier.load(checkpoint, options.device), options)
        return
    classifier = Classifier.load(checkpoint, options.device)
    top = media.top_of(classifier, options)
    with adding_up_notices():
        for lines in input_lines(options.encoding, options.files):
            ranked = iter(classifier.rank([line.strip() for line in lines if line.strip()], top))
            write("".join(tsv_line(*media.label_fields(next(ranked) if line.strip() else [])) for line in lines))
