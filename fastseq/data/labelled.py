"""Classification examples, each of which has a text and a label."""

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


def _guess_column(names: Sequence[str], usual: Sequence[str]) -> str | None:
    """Guesses a column. The first of the `usual` names wins; any other wins only if it is the sole match."""
    found = [name for name in names if str(name).lower() == usual[0]] or [x for x in names if str(x).lower() in usual]
    return found[0] if len(found) == 1 else None


def choose_columns(first: Record, text: str | None, label: str | None) -> Columns:
    names = list(first.fields)
    shown = ", ".join(repr(name if len(str(name)) < 40 else f"{name[:37]}...") for name in names)
    for name in text, label:
        if name is not None and name not in names:
            raise first.fault(f"it has no column {name!r}, only {shown}; see --text-column and --label-column")
    text = text or _guess_column([name for name in names if name != label], TEXT_NAMES)
    label = label or _guess_column([name for name in names if name != text], LABEL_NAMES)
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
    # Collapse whitespace, so that a label fits on a line.
    if not (label := " ".join(text_field(record, column).split())):
        raise record.fault(f"its {column!r} is empty")
    return re.sub(r"\A(-?\d+)\.0+\Z", r"\1", label)  # pandas may write the integer 1 as 1.0


def labelled_rows(records: Sequence[Record], columns: Columns) -> list[Labelled]:
    examples = []
    for record in records:
        if not (text := text_field(record, columns.text).strip()):
            raise record.fault(f"its {columns.text!r} is empty")
        examples.append(Labelled(text, _label_of(record, columns.label), record.place))
    return examples


def labels_of(examples: Sequence[Labelled]) -> list[str]:
    """Returns the distinct labels in sorted order, which is numeric if all of them are integers."""
    labels = sorted({example.label for example in examples})
    return sorted(labels, key=int) if all(label.removeprefix("-").isdecimal() for label in labels) else labels


def class_ids(examples: Sequence[Labelled], labels: Sequence[str]) -> list[int]:
    """Returns each example's class id. If no class has a numeric name, a number is read as a class index."""
    ids = {} if any(map(str.isdecimal, labels)) else {str(i): i for i in range(len(labels))}
    ids |= {label: i for i, label in enumerate(labels)}
    for example in examples:
        if example.label not in ids:
            known = ", ".join(map(repr, labels[:5])) + (" and others" if len(labels) > 5 else "")
            raise ValueError(
                f"{example.place}: its label {example.label!r} is not one of the model's, which are {known}"
            )
    return [ids[example.label] for example in examples]
