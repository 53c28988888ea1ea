"""Rows that each have a text and its label."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from fastseq.data.examples import text_field
from fastseq.data.records import Record

TEXT_NAMES = "text", "sentence", "content", "message", "body", "review", "question"
LABEL_NAMES = "label", "labels", "category", "class", "intent", "sentiment", "topic", "target"


class Columns(NamedTuple):
    text: str
    label: str


class Labelled(NamedTuple):
    text: str
    label: str
    place: str


def _likely(names: Sequence[str], usual: Sequence[str]) -> str | None:
    """The first usual name settles it. Any other does only if it has no rival."""
    found = [name for name in names if str(name).lower() == usual[0]] or [x for x in names if str(x).lower() in usual]
    return found[0] if len(found) == 1 else None


def choose_columns(first: Record, text: str | None, label: str | None) -> Columns:
    names = list(first.fields)
    shown = ", ".join(repr(name if len(str(name)) < 40 else f"{name[:37]}...") for name in names)
    for name in text, label:
        if name is not None and name not in names:
            raise first.fault(f"it has no column {name!r}, only {shown}; see --text-column and --label-column")
    text = text or _likely([name for name in names if name != label], TEXT_NAMES)
    label = label or _likely([name for name in names if name != text], LABEL_NAMES)
    others = [name for name in names if name not in (text, label)]
    if len(others) == 1 and (text is None) != (label is None):
        return Columns(text or others[0], label or others[0])
    if text is None or label is None or text == label:
        raise first.fault(
            f"it is not clear which of {shown} is the text and which the label; name them with --text-column and "
            "--label-column. A table's first line must name its columns"
        )
    return Columns(text, label)


def _label_of(record: Record, column: str) -> str:
    value = record.fields.get(column)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int):
        return json.dumps(value)
    if isinstance(value, list | float):
        raise record.fault(f"its {column!r} is a {type(value).__name__}, but a row has one label: a name or an integer")
    if not (label := " ".join(text_field(record, column).split())):  # so that one fits on a line
        raise record.fault(f"its {column!r} is empty")
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", label)  # as pandas writes an integer


def labelled_rows(records: Sequence[Record], columns: Columns) -> list[Labelled]:
    rows = []
    for record in records:
        if not (text := text_field(record, columns.text).strip()):
            raise record.fault(f"its {columns.text!r} is empty")
        rows.append(Labelled(text, _label_of(record, columns.label), record.place))
    return rows


def labels_of(rows: Sequence[Labelled]) -> list[str]:
    """In order, which for numbers is by value."""
    labels = sorted({row.label for row in rows})
    return sorted(labels, key=int) if all(label.removeprefix("-").isdecimal() for label in labels) else labels


def class_ids(rows: Sequence[Labelled], labels: Sequence[str]) -> list[int]:
    """Where no label is a number, a number stands for the class in that place."""
    ids = {} if any(map(str.isdecimal, labels)) else {str(i): i for i in range(len(labels))}
    ids |= {label: i for i, label in enumerate(labels)}
    for row in rows:
        if row.label not in ids:
            known = ", ".join(map(repr, labels[:5])) + (" and others" if len(labels) > 5 else "")
            raise ValueError(f"{row.place}: its label {row.label!r} is not one of the model's, which are {known}")
    return [ids[row.label] for row in rows]
