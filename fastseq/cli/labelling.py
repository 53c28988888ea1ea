"""The commands `classify` and `tag`."""

import argparse
from collections.abc import Iterator

from fastseq.cli import media
from fastseq.cli.options import add_encoding, add_model, checkpoint_of, given, input_lines, load_task, tsv_line, write
from fastseq.io.checkpoint import Checkpoint
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import IMAGE_CLASSIFIER, kind_of
from fastseq.tasks.classification.classifier import Classifier
from fastseq.tasks.classification.zero_shot import TEMPLATE, ZeroShotClassifier
from fastseq.tasks.tagging import Tagger
from fastseq.tasks.vision.classifier import ImageClassifier


def add_classify(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a text classifier, a reranker or a ViT")
    summary = "files with one text per line (default: standard input); for a ViT, images or folders of images"
    parser.add_argument("files", nargs="*", metavar="FILE", help=summary)
    summary = (
        "print the K most likely labels of each input, or with --query the K best lines (default: 1; or all the values "
        "of a regression model, the labels above 0.5 of a multi-label model, or all the lines with --query)"
    )
    parser.add_argument("--top", type=int, metavar="K", help=summary)
    ways = parser.add_mutually_exclusive_group()
    summary = "each line has two texts with a tab between them (default: for a reranker, or a model tuned on pairs)"
    ways.add_argument("--pairs", action="store_const", const=True, help=summary)
    summary = "rerank the lines by their relevance to this text, and print each with its number and score, best first"
    ways.add_argument("--query", metavar="TEXT", help=summary)
    summary = "choose among these labels, with commas between them; needs an NLI model such as facebook/bart-large-mnli"
    ways.add_argument("--labels", action="append", metavar="A,B,C", help=summary)
    summary = f"with --labels, the sentence in which each label replaces {{}} (default: {TEMPLATE!r})"
    parser.add_argument("--template", metavar="TEXT", help=summary)
    summary = "with --labels, judge each label by itself, so that any number of them may apply"
    parser.add_argument("--multi-label", action="store_const", const=True, help=summary)
    add_encoding(parser)
    parser.set_defaults(action=_classify)


def _numbered_lines(options: argparse.Namespace) -> Iterator[list[tuple[int, str]]]:
    """Yields the lines that have come, numbered from 1 through all the files."""
    count = 0
    for lines in input_lines(options.encoding, options.files):
        yield list(enumerate(lines, count + 1))
        count += len(lines)


def _pair(number: int, line: str) -> list[str]:
    texts = [text.strip() for text in line.strip().split("\t")]
    if len(texts) != 2:
        raise ValueError(f"line {number:,} of the input must be a pair: two texts with one tab between them")
    return texts


def _rerank(classifier: Classifier, options: argparse.Namespace) -> None:
    media.top_of(classifier, options)  # these two check the options before any input is read
    classifier.rerank(options.query, [])
    lines = [(number, line.strip()) for some in _numbered_lines(options) for number, line in some if line.strip()]
    for position, score in classifier.rerank(options.query, [line for _, line in lines])[: options.top]:
        number, line = lines[position]
        write(tsv_line(str(number), f"{score:.4f}", text=line))


def _text_classifier(checkpoint: Checkpoint, options: argparse.Namespace) -> Classifier:
    if options.labels is None:
        return load_task(Classifier, checkpoint, options)
    labels = [label.strip() for label in ",".join(options.labels).split(",") if label.strip()]
    return load_task(
        ZeroShotClassifier, checkpoint, options, labels=labels, **given(options, "template", "multi_label")
    )


def _classify(options: argparse.Namespace) -> None:
    if options.labels is None and given(options, "template", "multi_label"):
        raise ValueError("--template and --multi-label go with --labels")
    if kind_of(checkpoint := checkpoint_of(options)) == IMAGE_CLASSIFIER:
        if given(options, "pairs", "query", "labels"):
            raise ValueError(f"--labels, --pairs and --query are for texts, but {options.model} labels images")
        media.classify(load_task(ImageClassifier, checkpoint, options), options)
        return
    classifier = _text_classifier(checkpoint, options)
    if options.query is not None:
        _rerank(classifier, options)
        return
    top = media.top_of(classifier, options)
    with adding_up_notices():
        for lines in _numbered_lines(options):
            texts = [line.strip() for _, line in lines if line.strip()]
            seconds = None
            if options.pairs or classifier.reads_pairs:
                pairs = [_pair(number, line) for number, line in lines if line.strip()]
                texts = [first for first, _ in pairs]
                seconds = [second for _, second in pairs]
            if classifier.is_multi_label and options.top is None:
                found = iter(classifier.select(texts, seconds))
            else:
                found = iter(classifier.rank(texts, top, seconds))
            write("".join(tsv_line(*media.label_fields(next(found) if line.strip() else [])) for _, line in lines))


def add_tag(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a tagger")
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="files with one text per line (default: standard input)"
    )
    add_encoding(parser)
    parser.set_defaults(action=_tag)


def _tag(options: argparse.Namespace) -> None:
    tagger = load_task(Tagger, checkpoint_of(options), options)
    with adding_up_notices():
        for lines in _numbered_lines(options):
            written = []
            for (number, _), spans in zip(lines, tagger.tag([line for _, line in lines]), strict=True):
                for label, text, start, end, probability in spans:
                    written.append(tsv_line(str(number), label, f"{probability:.4f}", str(start), str(end), text=text))
            write("".join(written))
