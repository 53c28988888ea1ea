"""Fine-tuning an encoder to tag words. Only the first token of each word counts in the loss."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from fastseq.data.batches import Batch
from fastseq.data.examples import Example, ExampleMaker, padded
from fastseq.data.labelled import (
    Classes,
)
from fastseq.data.records import Record
from fastseq.data.tags import OUTSIDE, PREFIXED, kind_of_tag, tag_columns
from fastseq.io.checkpoint import Checkpoint
from fastseq.notices import count_of, notify
from fastseq.tasks.finetuning.heads import (
    ENCODER_DATA,
    EncoderJob,
    limited,
)
from fastseq.tasks.tagging import Tagger
from fastseq.training.validation import Metrics

WORDS_SHOWN = 60


class TaggerJob(EncoderJob):
    data_defaults = ENCODER_DATA | {"tag_names": None}
    unit = "words"
    task: Tagger

    def _tags(self, checkpoint: Checkpoint) -> list[str]:
        """A checkpoint that has all the tags keeps its own list, and so its head."""
        first_use: dict[str, Record] = {}
        for record in (record for records in self.records.values() for record in records):
            for tag in self.columns.read(record, self.data.tag_names)[1]:
                first_use.setdefault(tag, record)
        if len(first_use) < 2:
            raise ValueError(f"the examples have {count_of(len(first_use), 'tag')}, but a tagger needs at least two")
        bare = [tag for tag in first_use if tag != OUTSIDE and not PREFIXED.fullmatch(tag)]
        if bare and any(map(PREFIXED.fullmatch, first_use)):
            raise first_use[bare[0]].fault(f"its tag {bare[0]!r} is not O, and lacks a prefix such as B- or I-")
        if {"B", "I"} <= set(first_use):
            raise first_use["B"].fault("its tags B and I name no kind of span; write them as B-term and I-term, say")
        known = checkpoint.config.get("id2label") or {}
        if checkpoint._adapter is None and set(first_use) <= set(known.values()):
            return [known[key] for key in sorted(known, key=int)]
        read = (self.columns.read(record, self.data.tag_names)[1] for record in self.records["train"])
        taught = {kind_of_tag(tag) for tags in read for tag in tags}
        for tag in first_use if checkpoint._adapter is None else ():
            if kind_of_tag(tag) not in taught:
                raise first_use[tag].fault(f"its tag {tag!r} is of a kind that no training example has")
        return limited(sorted(first_use, key=lambda tag: (tag != OUTSIDE, tag[2:], tag)), self.columns.tags)

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        self.columns = tag_columns(self.records["train"][0], self.data.text_column, self.data.label_column)
        self.data.text_column, self.data.label_column = self.columns
        self.task = Tagger(*self.open_head(checkpoint, "token", self._tags(checkpoint)))
        self.task.max_length = self.choose_max_length(self.task.max_length)
        return self

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        records = list(records)
        classes = Classes(self.task.labels)
        read = [self.columns.read(record, self.data.tag_names) for record in records]
        sentences = self.task._sentences([words for words, _ in read], [record.place for record in records])
        groups = []
        for record, (_, tags), (windows, words) in zip(records, read, sentences, strict=True):
            notify(not windows, "example", "left out for having no words", record.place)
            if windows:
                targets = np.array([classes.id_of(record, tags[i]) for i in words])
                ends = np.cumsum([window.loss_mask.sum() for window in windows])
                parts = zip(windows, np.split(targets, ends[:-1]), strict=True)
                groups.append([window._replace(target=target) for window, target in parts])
        return groups

    def describe(self, examples: Sequence[Example]) -> None:
        labels = self.task.labels
        self.describe_labels(Counter(labels[i] for x in examples for i in np.asarray(x.target).tolist()), "tags")
        self.preview(examples[0])

    def shown(self, example: Example) -> str:
        words = np.split(example.ids, np.flatnonzero(example.loss_mask))[1:]
        decode = self.task.tokenizer.decode
        tagged = zip(words[:WORDS_SHOWN], np.asarray(example.target), strict=False)
        text = " ".join(f"{decode(word).strip()} [[{self.task.labels[i]}]]" for word, i in tagged)
        return text + (" ..." if len(words) > WORDS_SHOWN else "")

    def batch(self, examples: Sequence[Example]) -> Batch:
        ids = padded([example.ids for example in examples], -1)
        is_scored = padded([example.loss_mask for example in examples], 0) > 0
        ts = np.full(ids.shape, -1)
        ts[is_scored] = np.concatenate([np.asarray(example.target) for example in examples])
        return Batch((ids, ts, ids >= 0), int(is_scored.sum()))

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        true = [np.asarray(example.target).tolist() for example in valid]
        words = [list(range(len(tags))) for tags in true]
        return {
            "span F1": lambda _: self.task._score(zip(true, words, self.task._log_probabilities(valid), strict=True)).f1
        }
