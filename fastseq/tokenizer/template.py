"""Adds the special tokens that a model expects around a text or a pair, and pads the results into a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array

FIRST_TEXT = 2**32 - 2  # the placeholder id of the first text in a template; the second text is FIRST_TEXT + 1


class Slot(NamedTuple):
    id: int
    type_id: int


class Text(NamedTuple):
    """The tokens of one text. `offsets` and `word_ids` are None unless they were requested."""

    ids: list[int]
    offsets: list[tuple[int, int]] | None = None
    word_ids: list[int] | None = None


class Aligned(NamedTuple):
    ids: Array  # (N, T), as are mask and type_ids
    mask: Array
    type_ids: Array
    offsets: Array  # (N, T, 2): each token's start and end in its text, or in its word; zeros for a special token
    word_ids: Array  # (N, T): the index of each token's word in its text, or -1 for a special token or padding
    text_ids: Array  # (N, T): 0 for the first text and 1 for the second, or -1 for a special token or padding


def slots_of(inner: Any, texts: int) -> list[Slot]:
    """Finds the template's layout by running the tokenizer's post-processor on one-token texts."""
    probes = [inner.encode("", add_special_tokens=False) for _ in range(texts)]
    for i, probe in enumerate(probes):
        probe.truncate(0)
        probe.pad(1, pad_id=FIRST_TEXT + i, pad_type_id=i)
    result = inner.post_process(*probes)
    return list(map(Slot, result.ids, result.type_ids))


def kept_lengths(lengths: Sequence[int], room: int) -> Sequence[int]:
    """Returns the lengths after truncation to `room` tokens. The longer of two texts loses tokens first."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    first = min(first, max(room - second, (room + (first > second)) // 2))
    return [first, room - first]


def build_batch(
    examples: Sequence[Sequence[Text]], slots: list[Slot], room: int, pad_id: int, cut_start: bool
) -> Aligned:
    """Builds a padded batch. Each example has one or two texts, which are truncated to `room` tokens in total."""
    lengths = [kept_lengths([len(text.ids) for text in example], room) for example in examples]
    n_special = sum(slot.id < FIRST_TEXT for slot in slots)
    shape = len(examples), max((n_special + sum(kept) for kept in lengths), default=0)
    ids = np.full(shape, pad_id, np.int64)
    type_ids = np.zeros(shape, np.int64)
    batch = Aligned(ids, np.zeros(shape, bool), type_ids, np.zeros((*shape, 2), np.int64), *np.full((2, *shape), -1))
    for n, example in enumerate(examples):
        end = 0
        for slot in slots:
            side = slot.id - FIRST_TEXT
            place = n, slice(end, end := end + (1 if side < 0 else lengths[n][side]))
            type_ids[place] = slot.type_id
            if side < 0:
                ids[place] = slot.id
            elif count := lengths[n][side]:
                text = example[side]
                kept = slice(-count, None) if cut_start else slice(count)
                ids[place] = text.ids[kept]
                if text.offsets is not None and text.word_ids is not None:
                    batch.offsets[place] = text.offsets[kept]
                    batch.word_ids[place] = text.word_ids[kept]
                    batch.text_ids[place] = side
        batch.mask[n, :end] = True
    return batch
