"""Examples for an embedder: an anchor, a text that is like it, and any that are not."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fastseq.data.labelled import Columns, choose_columns
from fastseq.data.records import Record

ANCHOR_NAMES = "anchor", "query", "question"
POSITIVE_NAMES = "positive", "pos", "answer"
NEGATIVE_NAME = re.compile(r"(?i)(hard_)?neg(ative)?s?(_?\d+)?")
GRADES = "label", "score", "weight"


class AnchorColumns(NamedTuple):
    anchor: str
    positive: str

    def texts_of(self, record: Record) -> list[list[str]]:
        """Returns, for each positive, the anchor, that positive and the negatives."""
        if grade := record.first_of(GRADES):
            raise record.fault(
                f"it has a {grade!r}, but an embedder takes every pair as alike; remove it, or rename it"
            )
        names = [name for name in record.fields if NEGATIVE_NAME.fullmatch(str(name)) and record.has(name)]
        negatives = [text for name in names for text in _texts(record, name)]
        if not (positives := _texts(record, self.positive)):
            raise record.fault(f"its {self.positive!r} is empty")
        return [[record.text(self.anchor), positive, *negatives] for positive in positives]


def _texts(record: Record, key: str) -> list[str]:
    """A text may look like a list, as "[1] and [2]" does, so only a list of quoted texts is read as one."""
    value = record.peek(key)
    if record.holds_list(key) and (not isinstance(value, str) or re.match(r"""\s*\[\s*['"\]]""", value)):
        return [record.part(key, item).text(key) for item in record.items(key)]
    return [record.text(key)]


def anchor_columns(first: Record, anchor: str | None = None, positive: str | None = None) -> AnchorColumns | None:
    """Takes the named columns, or else the usual ones. Returns None if the record lacks them."""
    anchor = first.first_of([anchor] if anchor else ANCHOR_NAMES)
    positive = first.first_of([positive] if positive else POSITIVE_NAMES)
    return AnchorColumns(anchor, positive) if anchor and positive else None


def embedding_columns(
    first: Record, text: str | None, label: str | None, pair: str | None, trained: Mapping[str, str] = {}
) -> AnchorColumns | Columns:
    """Returns the columns of anchors and positives, or else those of texts and labels."""
    if label is None:
        as_trained = anchor_columns(first, text or trained.get("text_column"), pair or trained.get("pair_column"))
        if anchors := as_trained or anchor_columns(first, text, pair):
            return anchors
    columns = choose_columns(first, text, label, trained, pair)
    if columns.pair is not None:
        advice = "an embedder needs 'anchor' and 'positive', or single texts with labels"
        raise first.fault(f"it has a pair of texts with a {columns.label!r}, but {advice}")
    return columns
