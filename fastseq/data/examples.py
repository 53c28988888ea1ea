"""`Example`, a tokenized training example, and the base of the classes that make them from records."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch
from fastseq.data.records import Record
from fastseq.notices import notify
from fastseq.tokenizer.tokenizer import Tokenizer

# Keys of OpenAI's and TRL's formats that change what is learned, and that fastseq cannot honour.
REFUSED = "completions", "functions", "weight", "kto_tag", "images", "image", "audios", "audio", "videos", "video"
CHOSEN = "chosen", "preferred_output", "chosen_messages"
REJECTED = "rejected", "non_preferred_output", "rejected_messages"
REFUSED_MASKS = "input_ids", "completion_mask", "assistant_masks"


class Example(NamedTuple):
    ids: Array  # (T,)
    loss_mask: Array  # (T,): whether each token counts in the loss. The first never does.
    place: str
    label: str = ""  # for a classifier
    target: Array | None = None  # a regression's values (C,), or a tagger's class of each token that counts
    type_ids: Array | None = None  # (T,), for a pair of texts
    others: tuple["Example", ...] = ()  # a rejected answer, or an anchor's positive and then its negatives
    images: tuple[bytes, ...] = ()  # a digest of each image that fills its image tokens

    @classmethod
    def of(cls, context: Sequence[int], answer: Sequence[int], place: str, label: str = "") -> "Example":
        ids = np.array([*context, *answer], np.int32)
        return cls(ids, np.arange(len(ids)) >= max(len(context), 1), place, label)


class ExampleMaker:
    """Turns records into examples, and examples into batches. `special` is None unless the user has chosen."""

    refused: tuple[str, ...] = REFUSED
    checks_spelling = True
    unspelled = 0  # how many answers were left out for their spelling
    misspelling = ""  # describes one of them

    def __init__(self, tokenizer: Tokenizer, max_length: int, special: bool | None) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.special = special

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        """Returns the examples of each record that is kept, and reports the others."""
        raise NotImplementedError

    def batch(self, examples: Sequence[Example]) -> Batch:
        raise NotImplementedError

    def length(self, example: Example) -> int:
        return len(example.ids) - 1

    def key(self, example: Example) -> bytes:
        """Examples with the same key are never split between training and validation."""
        return example.ids.tobytes()

    def shareable_ids(self, example: Example) -> Array:
        """Returns the start of a language model's input that it may compute once for several examples."""
        return example.ids[:-1]

    def _is_wanted(self, record: Record) -> bool:
        """For a record with an answer. TRL marks a bad answer with a `label` of false."""
        for key in *self.refused, *REFUSED_MASKS:
            if record.get(key) not in (None, "", []):
                raise record.fault(f"its {key!r} would change what is learned, but is not supported; remove it")
        if preferred := record.first_of(CHOSEN + REJECTED):
            advice = "preferences need a language model, a file of their own, and the task 'preference'"
            raise record.fault(f"it has {preferred!r}, but {advice}")
        if (label := str(record.peek("label")).strip().lower()) in ("0", "1", "0.0", "1.0"):
            raise record.fault("its 'label' may mark a bad answer; write it as true or false, or else rename it")
        if label in ("true", "false"):
            record.get("label")
        notify(label == "false", "example", "left out for a 'label' of false", record.place)
        return label != "false"

    def _text(self, record: Record, key: str) -> str:
        text = record.text(key)
        if self.special is None and (token := self.tokenizer._special_token_in(text)):
            raise record.fault(
                f"its {key!r} holds {token}; give --special to read that as the special token, or --no-special as text"
            )
        return text

    def _fits(self, examples: Sequence[Example], loses_text: bool = False) -> bool:
        """Also leaves out an answer that the model could never write."""
        for ids, loss_mask, place, *_ in examples if self.checks_spelling else ():
            if loses_text or self.tokenizer._unknown_id in ids[loss_mask]:
                answer = self.tokenizer._decode_with_special(ids[loss_mask])[:200]
                self.misspelling = f"{place}: the vocabulary cannot spell its answer, and would teach {answer!r}"
                self.unspelled += 1
                notify(1, "example", "left out for an answer that the vocabulary cannot spell", place)
                return False
        fits = max(map(self.length, examples)) <= self.max_length
        cause = f"left out for being longer than {self.max_length:,} tokens (see --max-length)"
        notify(not fits, "example", cause, examples[0].place)
        return fits


class PairMaker(ExampleMaker):
    """For an encoder-decoder. An example's ids are its source and then its target, without the start id."""

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, special: bool | None, prefix: list[int], start_id: int, pad_id: int
    ) -> None:
        super().__init__(tokenizer, max_length, special)
        self._prefix = prefix
        self._start_id = start_id
        self._pad_id = pad_id

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        records = list(filter(self._is_wanted, records))
        prompts, answers = (
            self.tokenizer._encoded([self._text(record, key).strip() for record in records], bool(self.special))
            for key in ("prompt", "completion")
        )
        end = self.tokenizer.end_id
        groups = []
        for record, x, t in zip(records, prompts, answers, strict=True):
            example = Example.of([*self._prefix, *x, end], [*t, end], record.place)
            loses_line_breaks = "\n" in record.text("completion").strip() and "\n" not in self.tokenizer.decode(t)
            groups += [[example]] if self._fits([example], loses_line_breaks) else []
        return groups

    def length(self, example: Example) -> int:
        target = int(np.count_nonzero(example.loss_mask))
        return max(target, len(example.ids) - target)

    def batch(self, examples: Sequence[Example]) -> Batch:
        xs = padded([example.ids[~example.loss_mask] for example in examples], self._pad_id)
        ts = padded([np.r_[self._start_id, example.ids[example.loss_mask]] for example in examples], self._pad_id)
        return Batch((xs, ts), int(np.count_nonzero(ts[:, 1:] != self._pad_id)))


def padded(sequences: Sequence[Array], pad_id: int) -> Array:
    batch = np.full((len(sequences), max(map(len, sequences))), pad_id, np.int64)
    for row, sequence in zip(batch, sequences, strict=True):
        row[: len(sequence)] = sequence
    return batch
