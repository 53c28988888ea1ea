"""`finetune`, and the commands for what it writes: `chat`, `classify`, and `evaluate` on rows."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from fastseq.cli import media
from fastseq.cli.language import add_drawing, add_revision, add_special, drawing_options
from fastseq.cli.options import (
    Faults,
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
from fastseq.tasks.opening import check_reads_text, family_of, is_encoder, is_text_to_text
from fastseq.tasks.translation.answering import score_rows
from fastseq.tasks.translation.translator import Translator
from fastseq.training.report import tell
from fastseq.weights.quantizing import WEIGHT_KINDS

# The flags that stand for settings, by section.
FLAGS = {
    "data": ["max_length", "batch_size", "chat", "special", "text_column", "label_column", "prefix"],
    "model": ["rank", "recompute", "weights"],
    "optimizer": ["lr"],
    "training": ["max_epochs"],
}
PARALLEL_FILES = {
    "--src": "sources, one a line, in place of --train",
    "--tgt": "their targets",
    "--valid-src": "held-out sources, in place of --valid",
    "--valid-tgt": "their targets",
}
ROW_OPTIONS = "test", "chat", "text_column", "label_column", "max_length"


def _add_row_options(parser: Any) -> None:
    summary = "put each prompt and completion into the model's chat template"
    parser.add_argument("--chat", action="store_const", const=True, help=summary)
    parser.add_argument("--text-column", metavar="NAME", help="for a classifier, where it is not clear")
    parser.add_argument("--label-column", metavar="NAME", help="likewise")
    parser.add_argument("--max-length", type=int, metavar="N", help="tokens in a row (default: up to 2048)")


def add_finetune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a model")
    rows = (
        "JSONL of messages, of prompt and completion, or of text; for an encoder, JSONL, CSV or TSV of text and label; "
        "for a ViT, a folder with a folder of pictures for each class"
    )
    parser.add_argument("--train", action=OneFile, metavar="F", help=rows)
    parser.add_argument("--valid", action=OneFile, metavar="F", help="held-out rows (default: some of --train)")
    for flag, meaning in PARALLEL_FILES.items():
        parser.add_argument(flag, action=OneFile, metavar="F", help=f"for a T5: {meaning}")
    add_prefix(parser)
    parser.add_argument("--method", choices=METHODS, help="(default: full for a text encoder, and lora for the others)")
    parser.add_argument("--rank", type=int, metavar="R", help="of LoRA's matrices (default: 8)")
    parser.add_argument("--lr", type=float, metavar="RATE", help="(default: by the method and the model's size)")
    parser.add_argument("--max-epochs", type=int, metavar="N", help="passes over the rows (default: 3 to 12)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="rows in a batch (default: 4 to 32)")
    summary = "run each block again in backward: far less memory for long rows, and more time"
    parser.add_argument("--recompute", action="store_const", const=True, help=summary)
    parser.add_argument("--weights", choices=WEIGHT_KINDS, help="of the frozen base, for LoRA (default: float32)")
    _add_row_options(parser)
    add_special(parser, "the rows")
    add_revision(parser)
    add_run(parser)
    parser.set_defaults(action=_finetune)


def _rows(options: argparse.Namespace, rows: str, sources: str, targets: str) -> Any:
    """From the option of the first name, or the two others; or None."""
    found = given(options, rows, sources, targets)
    if set(found) <= {rows}:
        return found.get(rows)
    if set(found) != {sources, targets}:
        raise ValueError(f"give either --{rows}, or both --{sources} and --{targets}".replace("_", "-"))
    if not is_text_to_text(hub.ModelFiles(options.model, options.revision)):
        raise ValueError(f"parallel files are for a T5; give this model rows, with --{rows}")
    return parallel_records(found[sources], found[targets], options.encoding)


def _finetune(options: argparse.Namespace) -> None:
    faults = Faults()
    with training_run(options) as run:
        for section, names in FLAGS.items():
            if isinstance(run["settings"].setdefault(section, {}), dict):
                run["settings"][section] |= given(options, *names)
        if (train := _rows(options, "train", "src", "tgt")) is None:
            raise ValueError("give --train, or for a T5 --src and --tgt")
        valid = _rows(options, "valid", "valid_src", "valid_tgt")
        run |= given(options, "method", "revision", "encoding")
        finetune(options.model, train, valid=valid, on_error=faults.note, **run)
    faults.fail_if_any()


def add_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a model tuned for chat")
    parser.add_argument("--system", metavar="TEXT", help="a first message that tells the model how to behave")
    add_drawing(parser, DEFAULT_TOKENS, "a message")
    add_encoding(parser)
    parser.set_defaults(action=_chat)


def _messages(encoding: str) -> Iterator[str]:
    if not (sys.stdin is not None and sys.stdin.isatty()):
        yield from (line for lines in input_lines(encoding) for line in lines)
        return
    tell("Type a message and Enter. /new begins again, Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except EOFError:
            write("\n")
            return


def _chat(options: argparse.Namespace) -> None:
    generator = TextGenerator.load(options.model, options.device, revision=options.revision, weights=options.weights)
    chat = Chat(generator, options.system)
    chat.stream("", options.max_tokens, **drawing_options(options))  # checks them before waiting for input
    for text in _messages(options.encoding):
        if text.strip() == "/new":
            chat = Chat(generator, options.system)
        elif text.strip():
            _answer(chat, text, options)


def _answer(chat: Chat, text: str, options: argparse.Namespace) -> None:
    forgotten = chat.forgotten
    try:
        for piece in chat.stream(text, options.max_tokens, **drawing_options(options)):
            write(piece)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    write("\n")
    if chat.forgotten > forgotten:
        tell(f"(the first {chat.forgotten} messages no longer fit the model)")


def add_classify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of a classifier")
    summary = "a file with one text a line (default: standard input); or for a ViT, pictures or folders of them"
    parser.add_argument("files", nargs="*", metavar="F", help=summary)
    parser.add_argument("--top", type=int, default=1, metavar="K", help="labels for each (default: 1)")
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
    classifier.rank([], options.top)  # checks it before waiting for input
    in_files = (read_lines(path, options.encoding) for path in options.files)
    for lines in in_files if any(options.files) else input_lines(options.encoding):
        ranked = iter(classifier.rank([line.strip() for line in lines if line.strip()], options.top))
        rows = (next(ranked) if line.strip() else [] for line in lines)
        write("".join("\t".join(f"{x.label}\t{x.probability:.4f}" for x in row) + "\n" for row in rows))


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a fine-tuned model")
    group.add_argument("--test", action=OneFile, metavar="F", help="rows or pictures, as finetune takes them")
    _add_row_options(group)


def _refuse_others(options: argparse.Namespace, names: list[str]) -> None:
    if others := set(given(options, *ROW_OPTIONS, "special", "prefix")) - {"test", *names}:
        raise ValueError(f"--{min(others).replace('_', '-')} is not for scoring this kind of model")


def evaluate(options: argparse.Namespace) -> None:
    """The rows are read as the model's own run read them, unless the options say otherwise."""
    if not options.test or given(options, "text", "data", "src", "tgt", "mem_len", "time_size", "beam"):
        raise ValueError("a fine-tuned model is scored on --test, with no option for running text or for a translator")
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
        print(score_rows(translator, read_records(options.test, options.encoding), **reading))
    else:
        generator = TextGenerator.load(
            options.model, options.device, revision=options.revision, weights=options.weights
        )
        print(generator.evaluate_rows(options.test, options.encoding, **reading))
