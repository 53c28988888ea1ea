"""Classification examples, each of which has a text or a pair of texts, and a label, several labels or numbers."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.records import Record

TEXT_NAMES = "text", "sentence", "content", "message", "body", "review", "question"
LABEL_NAMES = "label", "labels", "category", "class", "intent", "sentiment", "topic", "target"
ID_NAME = re.compile(r"(?i)(.*[ _])?(id|idx|index|no|row)|#|unnamed: \d+")  # never taken for the text or the label
# The usual names of a pair's second text, each with that of its first.
SECOND_TEXTS = {"text_pair": "text", "text2": "text1", "text_b": "text_a", "sentence2": "sentence1"}
SECOND_TEXTS |= {"question2": "question1", "hypothesis": "premise"}
# These are second texts only beside that first one.
PASSAGES = {"passage": "query", "document": "query", "sentence_b": "sentence_a", "sentence": "question"}
NUMBER = re.compile(r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)")
FRACTION = re.compile(r"[-+]?(\d*[.,]\d+([eE][-+]?\d+)?|\d[eE][-+]\d+|NaN|Infinity)")


class Columns(NamedTuple):
    text: str
    label: str
    pair: str | None = None

    def text_of(self, record: Record) -> str:
        own = {name.lower() for name in self if name}
        for name in SECOND_TEXTS.keys() - own:
            if record.peek(name):
                raise record.fault(f"it has a {name!r}, but that is not read as the second text of a pair here")
        for name in {"weight", "sample_weight"} - own:
            if record.peek(name) is not None:
                raise record.fault(f"it has a {name!r}, but examples cannot be weighted; remove it, or rename it")
        return record.text(self.text).strip()

    def pairs_of(self, records: Iterable[Record]) -> list[str] | None:
        return None if self.pair is None else [record.text(self.pair).strip() for record in records]


def _guess_column(names: Sequence[str], usual: Sequence[str]) -> str | None:
    """Guesses a column. The first of the `usual` names wins; any other wins only if it is the sole match."""
    found = [name for name in names if str(name).lower() == usual[0]] or [x for x in names if str(x).lower() in usual]
    return found[0] if len(found) == 1 else None


def _guess_pair(first: Record, text: str | None, label: str | None) -> str | None:
    seconds = [*SECOND_TEXTS, *(name for name, before in PASSAGES.items() if text is None and first.has(before))]
    return first.first_of(name for name in seconds if name not in (str(text).lower(), str(label).lower()))


def choose_columns(
    first: Record, text: str | None, label: str | None, trained: Mapping[str, str] = {}, pair: str | None = None
) -> Columns:
    """Takes the named columns, or else those that the model was `trained` on, or else guesses them."""
    shown = ", ".join(repr(name if len(str(name)) < 40 else f"{name[:37]}...") for name in first.fields)
    for name in text, label, pair:
        if name is not None and first.peek(name) is None:
            raise first.fault(f"it has no column {name!r}, only {shown}; see --text-column and --label-column")
    wanted = (
        text or trained.get("text_column"),
        label or trained.get("label_column"),
        pair or trained.get("pair_column"),
    )
    text, label, pair = (first._name(name) if name and first.peek(name) is not None else None for name in wanted)
    if pair := pair or _guess_pair(first, text, label):
        text = text or first.first_of([(SECOND_TEXTS | PASSAGES).get(pair.lower(), "text")])
    names = [name for name in first.fields if name != pair]
    text = text or _guess_column([name for name in names if name != label], TEXT_NAMES)
    label = label or _guess_column([name for name in names if name != text], LABEL_NAMES)
    others = [name for name in names if name not in (text, label) and not ID_NAME.fullmatch(str(name))]
    if len(others) == 1 and (text is None) != (label is None):
        text, label = text or others[0], label or others[0]
    label = label or (text and first.first_of(["score"]))
    if text is None or label is None or len({text, label, pair}) < 3:
        raise first.fault(
            f"it is not clear which of {shown} is the text and which the label; name them with --text-column and "
            "--label-column, and any second text with --pair-column. A table's first line must name its columns"
        )
    return Columns(text, label, pair)


def label_of(record: Record, column: str) -> str:
    value = record.get(column)
    if record.holds_list(column):
        raise record.fault(f"its {column!r} is a list, but this task needs one label: a name or an integer")
    if isinstance(value, float) and not math.isfinite(value):
        raise record.fault(f"its {column!r} is {value}, which is no label")
    # Whitespace is collapsed, so that a label fits on a line. pandas may write the integer 1 as 1.0.
    label = json.dumps(value) if isinstance(value, int | float) else " ".join(record.text(column).split())
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", label)


def _parts(record: Record, column: str) -> list[Record]:
    """Returns a record for each item of a list, or else only this one."""
    return [record.part(column, item) for item in record.items(column)] if record.holds_list(column) else [record]


def has_fraction(record: Record, column: str) -> bool:
    return any(FRACTION.fullmatch(label_of(part, column)) for part in _parts(record, column))


def is_number(record: Record, column: str) -> bool:
    return not record.holds_list(column) and bool(NUMBER.fullmatch(label_of(record, column)))


def labels_of(record: Record, column: str) -> list[str]:
    """Returns an example's several labels, which are a list, or a text with commas, semicolons or bars between them."""
    if isinstance(value := record.get(column), str) and not record.holds_list(column):
        names = re.split("[,;|]", re.sub(r"(?s)\A\s*\[([^][]*)\]\s*\Z", r"\1", value))  # "[a, b]" is a list too
        return [label_of(record.part(column, name), column) for name in names if name.strip()]
    return [label_of(part, column) for part in _parts(record, column)]


def values_of(record: Record, column: str) -> list[float]:
    values = []
    for part in _parts(record, column):
        text = label_of(part, column)
        if not NUMBER.fullmatch(text) or not abs(float(text)) < 1e18:  # whose square still fits in a float32
            advice = (
                "write a finite number with a decimal point, or for labels give --task classification or multi-label"
            )
            raise record.fault(f"its {column!r} is {text!r}, which regression cannot learn; {advice}")
        values.append(float(text))
    return values


def sorted_labels(found: Iterable[str]) -> list[str]:
    """Returns the distinct labels in order, which is numeric if all of them are integers."""
    labels = sorted(set(found))
    return sorted(labels, key=int) if all(label.removeprefix("-").isdecimal() for label in labels) else labels


def unnamed_labels(count: int) -> list[str]:
    return [f"LABEL_{i}" for i in range(count)]


class Classes:
    """Finds a model's classes by name. A number stands for a class only if that has no name but LABEL_number."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self.ids = {str(i): i for i, label in enumerate(labels) if label == f"LABEL_{i}"}
        self.ids |= {label: i for i, label in enumerate(labels)}

    def id_of(self, record: Record, label: str) -> int:
        if label not in self.ids:
            known = ", ".join(map(repr, self.labels[:5])) + (" and others" if len(self.labels) > 5 else "")
            raise record.fault(f"its label {label!r} is not one of the model's, which are {known}")
        return self.ids[label]


def class_ids(records: Iterable[Record], column: str, labels: Sequence[str]) -> list[int]:
    classes = Classes(labels)
    return [classes.id_of(record, label_of(record, column)) for record in records]


def is_multi_hot(found: Sequence[str], count: int) -> bool:
    """Whether these labels are a 0 or a 1 for each of `count` classes."""
    return len(found) == count > 1 and set(found) <= {"0", "1", "false", "true"}


def multi_hot(records: Sequence[Record], column: str, labels: Sequence[str]) -> Array:
    """Returns (N, classes), with a 1 for each label that an example has."""
    classes = Classes(labels)
    targets = np.zeros((len(records), len(labels)), np.float32)
    for target, record in zip(targets, records, strict=True):
        found = labels_of(record, column)
        if is_multi_hot(found, len(labels)) and (len(found) > 2 or not set(found) <= set(labels)):
            target[:] = [flag in ("1", "true") for flag in found]
        else:
            target[[classes.id_of(record, label) for label in found]] = 1
    return targets


def target_values(records: Sequence[Record], column: str, count: int, are_probabilities: bool = False) -> Array:
    """Returns (N, count)."""
    targets = np.zeros((len(records), count), np.float32)
    for target, record in zip(targets, records, strict=True):
        if len(values := values_of(record, column)) != count:
            raise record.fault(f"its {column!r} has {len(values)} numbers, but the model gives {count}")
        if are_probabilities and not 0 <= values[0] <= 1:
            raise record.fault(f"its {column!r} is {values[0]:g}, but a reranker's label must be from 0 to 1")
        target[:] = values
    return targets
