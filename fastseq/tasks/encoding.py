"""Tokenises texts and pairs of texts for an encoder, and runs it on them in batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Ragged, cuts
from fastseq.data.labelled import unnamed_labels
from fastseq.generation.decoding import LONGEST
from fastseq.layers.modes import inferring
from fastseq.models.bases.heads import count_classes
from fastseq.notices import UNKNOWN_TEXT, adding_up_notices, notify
from fastseq.tokenizer.template import FIRST_TEXT, Text, build_batch
from fastseq.tokenizer.tokenizer import Tokenizer

TOKENS_PER_BATCH = 2048
LINES_AT_ONCE = 1000


def length_limit(model: Any, tokenizer: Tokenizer, wanted: int | None = None) -> int:
    stated = wanted or int(min(tokenizer._config.get("model_max_length") or LONGEST, LONGEST))
    return min(checks.whole_number("max_length", stated, 2), model.max_len or LONGEST)


def class_names(model: Any) -> list[str]:
    return model.labels or unnamed_labels(count_classes(model) or 0)


def _report(tokenizer: Tokenizer, ids: list[int], is_truncated: bool, max_length: int, place: str) -> None:
    notify(is_truncated, "text", f"truncated to {max_length:,} tokens", place)
    notify(tokenizer._unknown_id in ids, "text", UNKNOWN_TEXT, place)


def encode_sequences(tokenizer: Tokenizer, lines: list[str], max_length: int, places: Sequence[str] = ()) -> Ragged:
    """Tokenise the lines with the tokenizer's template, and report truncated lines and unknown tokens."""

    def sequences() -> Iterator[list[int]]:
        for i, (ids, is_truncated) in enumerate(tokenizer._truncated(lines, max_length)):
            _report(tokenizer, ids, is_truncated, max_length, places[i] if places else "")
            yield ids

    with adding_up_notices():
        return Ragged("lines", sequences())


def special_ids_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer's template puts before a single text, and those that it puts after it."""
    slots = [slot.id for slot in tokenizer._slots(1)]
    place = slots.index(FIRST_TEXT)
    return slots[:place], slots[place + 1 :]


def _bare_texts(tokenizer: Tokenizer, lines: list[str], max_length: int) -> Iterator[Text]:
    """Yields each line's tokens, without special ones. Only as much of a huge line is read as could matter."""
    before, after = special_ids_around(tokenizer)
    for ids, _ in tokenizer._truncated(lines, 4 * max_length):
        yield Text(ids[len(before) : len(ids) - len(after)])


def encode_texts(
    tokenizer: Tokenizer, lines: list[str], pairs: list[str] | None, max_length: int, places: Sequence[str] = ()
) -> tuple[Ragged, Ragged | None]:
    """Returns the ids, and for pairs their segments. The longer text of a pair is truncated first."""
    if pairs is None:
        return encode_sequences(tokenizer, lines, max_length, places), None
    slots = tokenizer._slots(2)
    room = checks.whole_number("max_length", max_length, len(slots)) - len(slots) + 2
    cuts_start = tokenizer._config.get("truncation_side") == "left"
    sides = zip(_bare_texts(tokenizer, lines, max_length), _bare_texts(tokenizer, pairs, max_length), strict=True)
    sequences = []
    segments = []
    with adding_up_notices():
        for i, texts in enumerate(sides):
            built = build_batch([texts], slots, room, 0, cuts_start)
            sequences.append(built.ids[0].tolist())
            segments.append(built.type_ids[0].tolist())
            is_truncated = sum(len(text.ids) for text in texts) > room
            _report(tokenizer, sequences[-1], is_truncated, max_length, places[i] if places else "")
    return Ragged("lines", sequences), Ragged("segments", segments)


def encode_with_each(
    tokenizer: Tokenizer, lines: list[str], seconds: list[str], max_length: int, places: Sequence[str] = ()
) -> tuple[Ragged, Ragged]:
    """Returns the ids and segments of each line paired with each of `seconds` in turn. Only the line is truncated."""
    slots = tokenizer._slots(2)
    room = max_length - len(slots) + 2
    others = list(_bare_texts(tokenizer, seconds, max_length))
    longest = max(len(other.ids) for other in others)
    if longest >= room:
        raise ValueError(f"a label's sentence leaves no room for a text, since the model reads {max_length:,} tokens")
    notify(sum(tokenizer._unknown_id in other.ids for other in others), "label", UNKNOWN_TEXT)
    cuts_start = tokenizer._config.get("truncation_side") == "left"
    sequences = []
    segments = []
    with adding_up_notices():
        for i, (ids, *_) in enumerate(_bare_texts(tokenizer, lines, max_length)):
            _report(tokenizer, ids, len(ids) + longest > room, max_length, places[i] if places else "")
            for other in others:
                count = room - len(other.ids)
                built = build_batch([[Text(ids[-count:] if cuts_start else ids[:count]), other]], slots, room, 0, False)
                sequences.append(built.ids[0].tolist())
                segments.append(built.type_ids[0].tolist())
    return Ragged("lines", sequences), Ragged("segments", segments)


def batches_by_length(sequences: Ragged) -> list[Array]:
    """Returns the indices of the sequences in each batch."""
    order = np.argsort(sequences.lengths, kind="stable")
    return [order[cut] for cut in cuts(sequences.lengths[order], TOKENS_PER_BATCH)]


def run_in_batches(model: Any, run: Callable[[Array], Array], sequences: Ragged, width: int) -> Array:
    """Calls `run` on the indices of batches of sequences of similar length. Returns (N, width), in their order."""
    results = np.empty((len(sequences.lengths), width), np.float32)
    with inferring(model):
        for indices in batches_by_length(sequences):
            results[indices] = run(indices)
    return checked_finite(results)


def checked_finite(outputs: Array) -> Array:
    if not np.isfinite(outputs).all():
        raise FloatingPointError("the model's outputs contain NaN or inf")
    return outputs


def sequence_logits(model: Any, sequences: Ragged, segments: Ragged | None = None) -> Array:
    def logits(indices: Array) -> Array:
        ids = sequences.padded(indices)
        type_ids = [] if segments is None else [segments.padded(indices, 0)]
        return to_cpu(model.predict(ids, ids >= 0, *type_ids))

    return run_in_batches(model, logits, sequences, count_classes(model) or 0)
