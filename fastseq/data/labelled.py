"""Classification examples, each of which has a text and a label."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastseq.data.records import Record

TEXT_NAMES = "text", "sentence", "content", "message", "body", "review", "question"
LABEL_NAMES = "label", "labels", "category", "class", "intent", "sentiment", "topic", "target"
ID_NAME = re.compile(r"(?i)(.*[ _])?(id|idx|index|no|row)|#|unnamed: \d+")  # never taken for the text or the label
SECOND_TEXTS = "text_pair", "text2", "text_b", "sentence2", "question2", "hypothesis"


class Columns(NamedTuple):
    text: str
    label: str

    def text_of(self, record: Record) -> str:
        for name in SECOND_TEXTS:
            if name != self.text.lower() and record.peek(name):
                raise record.fault(f"it has a {name!r}, but pairs of texts are not supported; join them, or remove it")
        for name in {"weight", "sample_weight"} - {self.text.lower(), self.label.lower()}:
            if record.peek(name) is not None:
                raise record.fault(f"it has a {name!r}, but examples cannot be weighted; remove it, or rename it")
        return record.text(self.text).strip()


def _guess_column(names: Sequence[str], usual: Sequence[str]) -> str | None:
    """Guesses a column. The first of the `usual` names wins; any other wins only if it is the sole match."""
    found = [name for name in names if str(name).lower() == usual[0]] or [x for x in names if str(x).lower() in usual]
    return found[0] if len(found) == 1 else None


def choose_columns(first: Record, text: str | None, label: str | None, trained: Mapping[str, str] = {}) -> Columns:
    """Takes the named columns, or else those that the model was `trained` on, or else guesses them."""
    names = list(first.fields)
    shown = ", ".join(repr(name if len(str(name)) < 40 else f"{name[:37]}...") for name in names)
    for name in text, label:
        if name is not None and first.peek(name) is None:
            raise first.fault(f"it has no column {name!r}, only {shown}; see --text-column and --label-column")
    wanted = text or trained.get("text_column"), label or trained.get("label_column")
    text, label = (first._name(name) if name and first.peek(name) is not None else None for name in wanted)
    text = text or _guess_column([name for name in names if name != label], TEXT_NAMES)
    label = label or _guess_column([name for name in names if name != text], LABEL_NAMES)
    others = [name for name in names if name not in (text, label) and not ID_NAME.fullmatch(str(name))]
    if len(others) == 1 and (text is None) != (label is None):
        return Columns(text or others[0], label or others[0])
    if text is None or label is None or text == label:
        raise first.fault(
            f"it is not clear which of {shown} is the text and which the label; name them with --text-column and "
            "--label-column. A table's first line must name its columns"
        )
    return Columns(text, label)


def label_of(record: Record, column: str) -> str:
    value = record.get(column)
    if isinstance(value, list) or re.fullmatch(r"""\s*\[[\d'"].*]\s*""", str(value)):
        raise record.fault(f"its {column!r} is a list, but an example has one label: a name or an integer")
    # Whitespace is collapsed, so that a label fits on a line. pandas may write the integer 1 as 1.0.
    label = json.dumps(value) if isinstance(value, int | float) else " ".join(record.text(column).split())
    label = re.sub(r"\A(-?\d+)\.0+\Z", r"\1", label)
    if re.fullmatch(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\de[-+]\d+|NaN|Infinity)", label):
        raise record.fault(f"its {column!r} is {label}, but must be a name or an integer; regression is unsupported")
    return label


def sorted_labels(found: Iterable[str]) -> list[str]:
    """Returns the distinct labels in order, which is numeric if all of them are integers."""
    labels = sorted(set(found))
    return sorted(labels, key=int) if all(label.removeprefix("-").isdecimal() for label in labels) else labels


def class_ids(records: Iterable[Record], column: str, labels: Sequence[str]) -> list[int]:
    """Returns each record's class id. A number stands for a class only if that class has no name but LABEL_number."""
    ids = {str(i): i for i, label in enumerate(labels) if label == f"LABEL_{i}"}
    ids |= {label: i for i, label in enumerate(labels)}
    found = []
    for record in records:
        if (label := label_of(record, column)) not in ids:
            known = ", ".join(map(repr, labels[:5])) + (" and others" if len(labels) > 5 else "")
            raise record.fault(f"its label {label!r} is not one of the model's, which are {known}")
        found.append(ids[label])
    return found
