"""The `evaluate` command."""

import argparse
import math

from fastseq import checks, datasets
from fastseq.cli import translation
from fastseq.cli.finetuning import add_example_options
from fastseq.cli.language import add_special
from fastseq.cli.options import FileErrors, OneFile, add_encoding, add_model, checkpoint_of, given
from fastseq.tasks.base import ENCODER, ENCODER_DECODER, IMAGE_CLASSIFIER, LANGUAGE_MODEL, kind_of
from fastseq.tasks.classification.classifier import Classifier
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.scoring import score_examples
from fastseq.tasks.translation.translator import Translator
from fastseq.tasks.vision.classifier import ImageClassifier

# For each kind of model and of data, the options that apply.
OPTIONS = {
    (LANGUAGE_MODEL, "text"): ["text", "data", "mem_len", "time_size", "special"],
    (LANGUAGE_MODEL, "test"): ["test", "chat", "special", "max_length"],
    (ENCODER_DECODER, "text"): ["src", "tgt", "data", "prefix", "beam", "length_penalty", "tokenize"],
    (ENCODER_DECODER, "test"): ["test", "prefix", "special", "max_length"],
    (ENCODER, "test"): ["test", "text_column", "label_column"],
    (IMAGE_CLASSIFIER, "test"): ["test"],
}


def add_evaluate(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a model")
    parser.add_argument("--data", choices=["multi30k", "ptb"], help="a dataset whose test split replaces the files")
    add_encoding(parser)
    group = parser.add_argument_group("for a translator")
    translation.add_files(group, {"--src": "sources", "--tgt": "reference translations"})
    translation.add_search(group)
    summary = "how BLEU splits words; none for text that is tokenised already (default: by script)"
    group.add_argument("--tokenize", choices=["13a", "char", "intl", "zh", "none"], help=summary)
    group = parser.add_argument_group("for a language model")
    group.add_argument("--text", action=OneFile, metavar="F", help="the text to evaluate on")
    group.add_argument("--mem-len", type=int, metavar="N", help="Transformer-XL memory length (default: as trained)")
    group.add_argument("--time-size", type=int, metavar="N", help="tokens read at a time (default: as trained)")
    add_special(group, "the text")
    group = parser.add_argument_group("for a fine-tuned model")
    group.add_argument("--test", action=OneFile, metavar="F", help="examples or images, as finetune reads them")
    add_example_options(group)
    parser.set_defaults(action=_evaluate)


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
    if kind == IMAGE_CLASSIFIER:
        errors = FileErrors()
        print(ImageClassifier.load(checkpoint, options.device).evaluate(test, on_error=errors.note, progress=True))
        errors.fail_if_any()
    elif kind == ENCODER:
        print(Classifier.load(checkpoint, options.device).evaluate(test, options.encoding, **chosen))
    elif kind == ENCODER_DECODER and data == "test":
        translator = Translator.load(checkpoint, options.device, prefix=options.prefix)
        chosen = translator._saved.get("data", {}) | chosen
        maker = translator._maker(chosen.get("max_length"), chosen.get("special"))
        print(score_examples(translator.model, maker, test, options.encoding))
    elif kind == ENCODER_DECODER:
        ((sources, references),) = translation.corpora(options, ["test"])
        search = options.beam, options.length_penalty, options.tokenize
        print(*translation.load_translator(options).evaluate(sources, references, *search), sep="\n")
    elif data == "test":
        print(TextGenerator.load(checkpoint, options.device).evaluate_rows(test, options.encoding, **chosen))
    else:
        text, encoding = (datasets.ptb("test"), "utf-8") if options.data else (options.text, options.encoding)
        generator = TextGenerator.load(checkpoint, options.device)
        size = chosen.get("time_size", generator.time_size)
        generator.time_size = checks.whole_number("--time-size", size, 1, generator.model.max_len or math.inf)
        print(generator.evaluate(text, encoding, options.mem_len, special=options.special))
