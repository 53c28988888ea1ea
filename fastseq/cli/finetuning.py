"""The `finetune` command, and the commands that use its output: `chat`, `classify` and `evaluate --test`."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from fastseq.cli import media
from fastseq.cli.language import add_revision, add_sampling, add_special, sampling_options
from fastseq.cli.options import (
    FileErrors,
    OneFile,
    add_device,
    add_encoding,
    add_prefix,
    add_run,
    add_weights,
    given,
    input_lines,
    training_run,
    write,
)
from fastseq.data.lines import read_lines
from fastseq.data.records import parallel_records, read_records
from fastseq.io import hub
from fastseq.models.vit import ViT
from fastseq.tasks.classification.classifier import Classifier
from fastseq.tasks.finetuning import record
from fastseq.tasks.finetuning.finetune import finetune
from fastseq.tasks.finetuning.settings import METHODS
from fastseq.tasks.language.chat import DEFAULT_TOKENS, Chat
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.model_kinds import check_reads_text, family_of, is_encoder, is_text_to_text
from fastseq.tasks.translation.answering import score_examples
from fastseq.tasks.translation.translator import Translator
from fastseq.training.report import tell
from fastseq.weights.quantizing import WEIGHT_KINDS

# The flags that override settings, grouped by the settings' section.
FLAGS = {
    "data": ["max_length", "batch_size", "chat", "special", "text_column", "label_column", "prefix"],
    "model": ["rank", "recompute", "weights"],
    "optimizer": ["lr"],
    "training": ["max_epochs"],
}
PARALLEL_FILES = {
    "--src": "source texts, one per line, instead of --train",
    "--tgt": "their targets",
    "--valid-src": "validation sources, instead of --valid",
    "--valid-tgt": "their targets",
}
EXAMPLE_OPTIONS = "test", "chat", "text_column", "label_column", "max_length"


def _add_example_options(parser: Any) -> None:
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
    _add_example_options(parser)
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
    if not is_text_to_text(hub.ModelFiles(options.model, options.revision)):
        raise ValueError(f"parallel files are for a T5; give this model its examples with --{single}")
    return parallel_records(found[sources], found[targets], options.encoding)


def _finetune(options: argparse.Namespace) -> None:
    errors = FileErrors()
    with training_run(options) as run:
        for section, names in FLAGS.items():
            if isinstance(run["settings"].setdefault(section, {}), dict):
                run["settings"][section] |= given(options, *names)
        if (train := _data_option(options, "train", "src", "tgt")) is None:
            raise ValueError("give --train, or for a T5 --src and --tgt")
        valid = _data_option(options, "valid", "valid_src", "valid_tgt")
        run |= given(options, "method", "revision", "encoding")
        finetune(options.model, train, valid=valid, on_error=errors.note, **run)
    errors.fail_if_any()


def add_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a model tuned for chat")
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
    generator = TextGenerator.load(options.model, options.device, revision=options.revision, weights=options.weights)
    chat = Chat(generator, options.system)
    chat.stream("", options.max_tokens, **sampling_options(options))  # validate the options before reading input
    for text in _messages(options.encoding):
        if text.strip() == "/new":
            chat = Chat(generator, options.system)
        elif text.strip():
            _answer(chat, text, options)


def _answer(chat: Chat, text: str, options: argparse.Namespace) -> None:
    forgotten = chat.forgotten
    try:
        for piece in chat.stream(text, options.max_tokens, **sampling_options(options)):
            write(piece)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    write("\n")
    if chat.forgotten > forgotten:
        tell(f"(the first {chat.forgotten} messages no longer fit the model)")


def add_classify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a classifier")
    summary = "a file with one text per line (default: standard input); or for a ViT, images or folders of them"
    parser.add_argument("files", nargs="*", metavar="F", help=summary)
    parser.add_argument("--top", type=int, default=1, metavar="K", help="labels to print per input (default: 1)")
    add_revision(parser)
    add_weights(parser)
    add_encoding(parser)
    add_device(parser)
    parser.set_defaults(action=_classify)


def _classify(options: argparse.Namespace) -> None:
    if family_of(hub.ModelFiles(options.model, options.revision)) is ViT:
        media.classify(options)
        return
    classifier = Classifier.load(options.model, options.device, revision=options.revision, weights=options.weights)
    classifier.rank([], options.top)  # validate --top before reading input
    in_files = (read_lines(path, options.encoding) for path in options.files)
    for lines in in_files if any(options.files) else input_lines(options.encoding):
        ranked = iter(classifier.rank([line.strip() for line in lines if line.strip()], options.top))
        results = (next(ranked) if line.strip() else [] for line in lines)
        write("".join("\t".join(f"{x.label}\t{x.probability:.4f}" for x in top) + "\n" for top in results))


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a fine-tuned model")
    group.add_argument(
        "--test", action=OneFile, metavar="F", help="examples or images, in a format that finetune reads"
    )
    _add_example_options(group)


def _refuse_others(options: argparse.Namespace, names: list[str]) -> None:
    if others := set(given(options, *EXAMPLE_OPTIONS, "special", "prefix")) - {"test", *names}:
        raise ValueError(f"--{min(others).replace('_', '-')} is not for evaluating this kind of model")


def evaluate(options: argparse.Namespace) -> None:
    """Reads the examples with the settings of the model's fine-tuning run, unless the options override them."""
    if not options.test or given(options, "text", "data", "src", "tgt", "mem_len", "time_size", "beam"):
        raise ValueError("a fine-tuned model is evaluated on --test, without plain-text or translator options")
    files = hub.ModelFiles(options.model, options.revision)
    if family_of(files) is ViT:
        _refuse_others(options, [])
        media.evaluate(options)
        return
    check_reads_text(files)
    found = files.find(record.FILE)
    trained = record.read(found.parent).get("data", {}) if found else {}
    names = ["text_column", "label_column"] if is_encoder(files) else ["chat", "special", "max_length"]
    names = ["special", "max_length", "prefix"] if is_text_to_text(files) else names
    _refuse_others(options, names)
    reading = {name: trained[name] for name in names if name in trained} | given(options, *names)
    if is_encoder(files):
        found_names = read_records(options.test, options.encoding)[0].fields
        reading = {name: x for name, x in reading.items() if x in found_names} | given(options, *names)
        classifier = Classifier.load(options.model, options.device, revision=options.revision, weights=options.weights)
        print(classifier.evaluate(options.test, options.encoding, **reading))
    elif is_text_to_text(files):
        translator = Translator.load(files, options.device, weights=options.weights, prefix=reading.pop("prefix", None))
        print(score_examples(translator, read_records(options.test, options.encoding), **reading))
    else:
        generator = TextGenerator.load(
            options.model, options.device, revision=options.revision, weights=options.weights
        )
        print(generator.evaluate_rows(options.test, options.encoding, **reading))
