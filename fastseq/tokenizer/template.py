"""The marks that a model expects around a text or a pair, and the arrays of a batch that has them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array

FIRST_TEXT = 2**32 - 2  # stands for the first text among the ids of a template, and one more for the second


class Slot(NamedTuple):
    id: int
    type_id: int


class Text(NamedTuple):
    """The tokens of one text. The last two are None unless they were asked for."""

    ids: list[int]
    offsets: list[tuple[int, int]] | None = None
    word_ids: list[int] | None = None


class Aligned(NamedTuple):
    ids: Array  # (N, T), as are the next two
    mask: Array
    type_ids: Array
    offsets: Array  # (N, T, 2): where each token starts and ends in its text, or in its word; zeros for a mark
    word_ids: Array  # (N, T): its word's position in its text, or -1 for a mark or padding
    text_ids: Array  # (N, T): 0 in a line and 1 in its pair, or -1 likewise


def slots_of(inner: Any, texts: int) -> list[Slot]:
    """Found by running the tokenizer's own template on texts of one token."""
    probes = [inner.encode("", add_special_tokens=False) for _ in range(texts)]
    for i, probe in enumerate(probes):
        probe.truncate(0)
        probe.pad(1, pad_id=FIRST_TEXT + i, pad_type_id=i)
    result = inner.post_process(*probes)
    return list(map(Slot, result.ids, result.type_ids))


def kept_lengths(lengths: Sequence[int], room: int) -> Sequence[int]:
    """The longer of two texts loses tokens first."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    first = min(first, max(room - second, (room + (first > second)) // 2))
    return [first, room - first]


def laid_out(rows: Sequence[Sequence[Text]], slots: list[Slot], room: int, pad_id: int, cut_start: bool) -> Aligned:
    """Each row has one text or two, which may have `room` tokens together."""
    lengths = [kept_lengths([len(text.ids) for text in row], room) for row in rows]
    marks = sum(slot.id < FIRST_TEXT for slot in slots)
    shape = len(rows), max((marks + sum(kept) for kept in lengths), default=0)
    ids = np.full(shape, pad_id, np.int64)
    type_ids = np.zeros(shape, np.int64)
    batch = Aligned(ids, np.zeros(shape, bool), type_ids, np.zeros((*shape, 2), np.int64), *np.full((2, *shape), -1))
    for n, row in enumerate(rows):
        end = 0
        for slot in slots:
            side = slot.id - FIRST_TEXT
            place = n, slice(end, end := end + (1 if side < 0 else lengths[n][side]))
            type_ids[place] = slot.type_id
            if side < 0:
                ids[place] = slot.id
            elif count := lengths[n][side]:
                text = row[side]
                kept = slice(-count, None) if cut_start else slice(count)
                ids[place] = text.ids[kept]
                if text.offsets is not None and text.word_ids is not None:
                    batch.offsets[place] = text.offsets[kept]
                    batch.word_ids[place] = text.word_ids[kept]
                    batch.text_ids[place] = side
        batch.mask[n, :end] = True
    return batch
