"""The `evaluate` command."""

import argparse
import math
from typing import Any

from fastseq import checks, datasets
from fastseq.cli import translation
from fastseq.cli.finetuning import add_example_options
from fastseq.cli.options import (
    FileErrors,
    OneFile,
    add_encoding,
    add_model,
    add_special,
    checkpoint_of,
    given,
    load_task,
)
from fastseq.data.completions import form_of
from fastseq.data.records import read_records, with_first
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json
from fastseq.io.source import source_of
from fastseq.tasks.base import ENCODER, ENCODER_DECODER, IMAGE_CLASSIFIER, LANGUAGE_MODEL, SPEECH, Task, kind_of
from fastseq.tasks.classification.classifier import Classifier
from fastseq.tasks.embedding import Embedder, embedding_options
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.scoring import score_examples
from fastseq.tasks.speech.transcriber import Transcriber
from fastseq.tasks.tagging import Tagger
from fastseq.tasks.translation.translator import Translator
from fastseq.tasks.vision.classifier import ImageClassifier
from fastseq.training.report import tell

# For each kind of model and of data, the options that apply.
OPTIONS = {
    (LANGUAGE_MODEL, "text"): ["text", "data", "mem_len", "time_size", "special"],
    (LANGUAGE_MODEL, "test"): ["test", "chat", "special", "max_length", "reference"],
    (ENCODER_DECODER, "text"): ["src", "tgt", "data", "prefix", "beam", "length_penalty", "tokenize"],
    (ENCODER_DECODER, "test"): ["test", "prefix", "special", "max_length"],
    (ENCODER, "test"): ["test", "text_column", "label_column", "pair_column", "tag_names"],
    (IMAGE_CLASSIFIER, "test"): ["test"],
    (SPEECH, "test"): ["test", "text_column", "language"],
}


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "the model to evaluate")
    summary = (
        "use a built-in data set's test split instead of files: multi30k for a translator, ptb for a language model"
    )
    parser.add_argument("--data", choices=["multi30k", "ptb"], help=summary)
    add_encoding(parser)

    group = parser.add_argument_group("for a translator")
    files = {"--src": "the sentences to translate, one per line", "--tgt": "their reference translations, one per line"}
    translation.add_files(group, files)
    translation.add_search(group)
    summary = (
        "the sacreBLEU tokenizer that BLEU uses; choose none for text that is already tokenised "
        "(default: 13a, or char for scripts without spaces)"
    )
    group.add_argument("--tokenize", choices=["13a", "char", "intl", "zh", "none"], help=summary)

    group = parser.add_argument_group("for a language model")
    group.add_argument("--text", action=OneFile, metavar="FILE", help="the plain text to evaluate on")
    summary = "the memory length of a Transformer-XL, in tokens (default: as in training)"
    group.add_argument("--mem-len", type=int, metavar="N", help=summary)
    summary = (
        "the number of tokens that the model reads at a time; give two models the same value to compare them "
        "(default: as in training, or a pretrained model's context length, up to 2048)"
    )
    group.add_argument("--time-size", type=int, metavar="N", help=summary)
    add_special(group, "the text or the examples", "as in training")

    group = parser.add_argument_group("for a fine-tuned model")
    summary = "a file of examples, or a folder of images, in a format that finetune reads"
    group.add_argument("--test", action=OneFile, metavar="FILE", help=summary)
    add_example_options(group, default="as in fine-tuning")
    summary = "for preferences, the model that DPO started from (default: an adapter's base, if it started there)"
    group.add_argument("--reference", metavar="MODEL", help=summary)
    parser.set_defaults(action=_evaluate)


def _evaluate_encoder(checkpoint: Checkpoint, options: argparse.Namespace, test: str, chosen: Json) -> None:
    """The model's head decides the task. An encoder that has none for classes is an embedder."""
    opened = load_task(Task, checkpoint, options)
    kind: Any = {"token": Tagger, "sequence": Classifier}.get(opened._model.head, Embedder)
    if (other := "pair_column" if kind is Tagger else "tag_names") in chosen:
        raise ValueError(f"--{other.replace('_', '-')} is not for evaluating this {kind.__name__.lower()}")
    settings = embedding_options(source_of(opened._model).pooling, str(options.model)) if kind is Embedder else {}
    print(kind(opened._model, opened.tokenizer, **settings).evaluate(test, options.encoding, **chosen))


def _evaluate_answers(checkpoint: Checkpoint, options: argparse.Namespace, test: str, chosen: Json) -> None:
    first, records = with_first(read_records(test, options.encoding))
    rows: Any = records
    name = chosen.pop("reference", None)
    if form_of(first).task != "preference":
        if name is not None:
            raise ValueError("--reference is for preferences, but these examples have no chosen answer")
        print(load_task(TextGenerator, checkpoint, options).evaluate_rows(rows, **chosen))
        return
    generator = load_task(TextGenerator, checkpoint, options)
    reference = None
    began_at_base = checkpoint._base is not checkpoint._files and not generator._saved.get("reference_has_adapter")
    if name is not None or began_at_base:
        revision = checkpoint._base.revision if name is None else None
        name = name or checkpoint.name
        reference = TextGenerator.load(name, options.device, revision=revision, weights=options.weights)
    tell(f"the reference is {name}" if reference else "give --reference to compare with the model before DPO")
    print(generator.evaluate_preferences(rows, reference=reference, **chosen))


def _evaluate(options: argparse.Namespace) -> None:
    if not given(options, "test", "text", "src", "tgt", "data"):
        raise ValueError("give --test for examples, --text for plain text, --src and --tgt for a translator, or --data")
    kind = kind_of(checkpoint := checkpoint_of(options))
    chosen = given(options, *(name for names in OPTIONS.values() for name in names))
    data = "test" if "test" in chosen else "text"
    if others := [name for name in chosen if name not in OPTIONS.get((kind, data), ())]:
        flag = others[0].replace("_", "-")
        raise ValueError(f"--{flag} is not for evaluating {kind}{' on --test' if data == 'test' else ''}")
    if options.data not in (None, "ptb" if kind == LANGUAGE_MODEL else "multi30k") or (options.data and options.text):
        raise ValueError(f"--data {options.data} is not for {kind}, or comes with files of your own")
    test = chosen.pop("test", None)
    errors = FileErrors()
    if kind == IMAGE_CLASSIFIER:
        print(load_task(ImageClassifier, checkpoint, options).evaluate(test, on_error=errors.note, progress=True))
    elif kind == SPEECH:
        transcriber = load_task(Transcriber, checkpoint, options)
        print(transcriber.evaluate(test, options.encoding, on_error=errors.note, progress=True, **chosen))
    elif kind == ENCODER:
        _evaluate_encoder(checkpoint, options, test, chosen)
    elif kind == ENCODER_DECODER and data == "test":
        translator = load_task(Translator, checkpoint, options, prefix=options.prefix)
        chosen = translator._saved.get("data", {}) | chosen
        maker = translator._maker(chosen.get("max_length"), chosen.get("special"))
        print(score_examples(translator._model, maker, test, options.encoding))
    elif kind == ENCODER_DECODER:
        ((sources, references),) = translation.corpora(options, ["test"])
        search = options.beam, options.length_penalty, options.tokenize
        print(*translation.load_translator(options).evaluate(sources, references, *search), sep="\n")
    elif data == "test":
        _evaluate_answers(checkpoint, options, test, chosen)
    else:
        text, encoding = (datasets.ptb("test"), "utf-8") if options.data else (options.text, options.encoding)
        generator = load_task(TextGenerator, checkpoint, options)
        size = chosen.get("time_size", generator.time_size)
        generator.time_size = checks.whole_number("--time-size", size, 1, generator._model.max_len or math.inf)
        print(generator.evaluate(text, encoding, options.mem_len, special=options.special))
    errors.fail_if_any()
