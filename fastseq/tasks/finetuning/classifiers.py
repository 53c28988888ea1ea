"""Fine-tuning an encoder to give each text, or pair of texts, a label, several labels or numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.data.batches import Batch, Ragged
from fastseq.data.examples import Example, ExampleMaker, padded
from fastseq.data.labelled import (
    NUMBER,
    Columns,
    choose_columns,
    is_multi_hot,
    labels_of,
    sorted_labels,
    unnamed_labels,
    values_of,
)
from fastseq.data.records import Record
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.source import source_of
from fastseq.layers.sigmoid_losses import BinaryCrossEntropy
from fastseq.models.bases.heads import (
    MULTI_LABEL,
    REGRESSION,
    RERANKER_KEYS,
)
from fastseq.tasks.classification.classifier import Classifier, reranker_activation
from fastseq.tasks.encoding import encode_texts, sequence_logits
from fastseq.tasks.finetuning.heads import (
    ENCODER_DATA,
    MAX_LABELS,
    EncoderJob,
    has_new_head,
    is_reranker,
    limited,
    own_labels,
)
from fastseq.training.validation import Metrics


class TextClassifierJob(EncoderJob):
    """One label for each text or pair. The subclasses change the head and its targets."""

    data_defaults = ENCODER_DATA | {"pair_column": None}
    problem: ClassVar[str | None] = None
    measure = "accuracy"  # a field of what `Classifier.evaluate` returns
    task: Classifier

    def labels(self, checkpoint: Checkpoint) -> list[str]:
        labels = self.single_labels(self.columns.label)
        most = len(self.records["train"]) - 1 if len(self.records) == 1 else MAX_LABELS
        return limited(labels, self.columns.label, most)

    def label(self, record: Record, target: Array) -> str:
        return self.task.labels[target]

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        data = self.data
        first = self.records["train"][0]
        self.columns: Columns = choose_columns(first, data.text_column, data.label_column, pair=data.pair_column)
        data.text_column, data.label_column, data.pair_column = self.columns
        self.task = Classifier(*self.open_head(checkpoint, "sequence", self.labels(checkpoint), self.problem))
        self.task.max_length = self.max_length = self.choose_max_length(self.task.max_length)
        return self

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        records = list(records)
        texts = [self.columns.text_of(record) for record in records]
        pairs = self.columns.pairs_of(records)
        targets = self.task._targets(records, self.columns.label)
        places = [record.place for record in records]
        sequences, segments = encode_texts(self.task.tokenizer, texts, pairs, self.max_length, places)
        groups = []
        for i, record in enumerate(records):
            example = Example.of(sequences[i], [], record.place, self.label(record, targets[i]))
            type_ids = None if segments is None else np.array(segments[i], np.int8)
            groups.append([example._replace(target=targets[i], type_ids=type_ids)])
        return groups

    def describe(self, examples: Sequence[Example]) -> None:
        self.describe_labels(Counter(example.label for example in examples))
        self.preview(examples[0])

    def batch(self, examples: Sequence[Example]) -> Batch:
        ids = padded([example.ids for example in examples], -1)
        targets = np.array([example.target for example in examples])
        segments = [padded([np.asarray(x.type_ids) for x in examples], 0)] if self.columns.pair else []
        return Batch((ids, targets, ids >= 0, *segments), len(examples))

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        sequences = Ragged("examples", (example.ids.tolist() for example in valid))
        segments = Ragged("segments", (x.type_ids.tolist() for x in valid if x.type_ids is not None))
        targets = np.array([example.target for example in valid])

        def measure(model: object) -> float:
            logits = sequence_logits(model, sequences, segments if self.columns.pair else None)
            return getattr(self.task._measured([(logits, targets)]), self.measure)

        return {self.measure: measure}


class MultiLabelJob(TextClassifierJob):
    problem = MULTI_LABEL
    measure = "micro_f1"

    def labels(self, checkpoint: Checkpoint) -> list[str]:
        column = self.columns.label
        found = [labels_of(record, column) for record in self.records["train"]]
        if all(is_multi_hot(flags, len(found[0])) for flags in found):
            self.finding += f"; each list has a 0 or a 1 for each of {len(found[0]):,} labels"
            return own_labels(checkpoint, len(found[0]), self.problem) or unnamed_labels(len(found[0]))
        for record, own in zip(self.records["train"], found, strict=True):
            if len(set(own)) < len(own) and all(map(NUMBER.fullmatch, own)) and not is_multi_hot(own, len(found[0])):
                advice = "flags must be 0 or 1, in lists of one length, and for quantities give --task regression"
                raise record.fault(f"its {column!r} repeats a number, so it is no list of classes; {advice}")
        labels = sorted_labels(label for labels in found for label in labels)
        if set(labels) <= {"0", "1"}:
            raise ValueError(f"the column {column!r} needs lists of labels, or lists of 0 and 1 that have one length")
        return limited(labels, column)

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        """A new head starts at each label's frequency. Otherwise, learning that most are rare takes many epochs."""
        super().open(checkpoint)
        counts = self.task._targets(self.records["train"], self.columns.label).sum(axis=0)
        if has_new_head(self.task._model, checkpoint):
            bias = self.task._model.output_layer.params[1]
            bias[...] = np.log((counts + 1) / (len(self.records["train"]) - counts + 1))
        return self

    def label(self, record: Record, target: Array) -> str:
        return ""  # so that holding out examples ignores it

    def shown(self, example: Example) -> str:
        return f"{super().shown(example)} [[{', '.join(self._names(example))}]]"

    def _names(self, example: Example) -> list[str]:
        labels = self.task.labels
        return [labels[i] for i in np.flatnonzero(np.asarray(example.target))]

    def describe(self, examples: Sequence[Example]) -> None:
        self.describe_labels(Counter(name for x in examples for name in self._names(x)) or Counter(self.task.labels))
        self.preview(examples[0])


class ScoringJob(TextClassifierJob):
    """The base of the jobs whose labels are numbers."""

    measure = "spearman"

    def label(self, record: Record, target: Array) -> str:
        return ""

    def shown(self, example: Example) -> str:
        return f"{super().shown(example)} [[{', '.join(f'{value:g}' for value in np.asarray(example.target))}]]"

    def describe(self, examples: Sequence[Example]) -> None:
        values = np.array([example.target for example in examples])
        if values.min() == values.max():
            raise ValueError(f"every example has the label {values.min():g}, so there is nothing to learn")
        self.run.say(f"the labels range from {values.min():g} to {values.max():g}, with a mean of {values.mean():.4g}")
        self.preview(examples[0])


class RerankingJob(ScoringJob):
    """One logit for a pair, with a label from 0 to 1."""

    epochs = 3

    def labels(self, checkpoint: Checkpoint) -> list[str]:
        if self.columns.pair is None:
            raise ValueError("a reranker learns from pairs of texts; name the second one with --pair-column")
        return unnamed_labels(1)

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        super().open(checkpoint)
        model = self.task._model
        model.loss_layer = BinaryCrossEntropy()
        if is_reranker(checkpoint):  # its scores keep their scale, and training must not undo what it knows
            source_of(model).config |= {key: x for key, x in checkpoint.config.items() if key in RERANKER_KEYS}
            self.task._activation = reranker_activation(model)
            self.lr_factor = 0.1
        return self


class RegressionJob(ScoringJob):
    problem = REGRESSION

    def labels(self, checkpoint: Checkpoint) -> list[str]:
        count = len(values_of(self.records["train"][0], self.columns.label))
        usual = [self.columns.label] if count == 1 else unnamed_labels(max(count, 1))
        return own_labels(checkpoint, count, self.problem) or usual

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        """The head trains on standardised labels, since Adam's steps would not suit prices and tiny rates alike."""
        super().open(checkpoint)
        values = self.task._targets(self.records["train"], self.columns.label).astype(np.float64)
        self._mean = values.mean(axis=0)
        spread = values.std(axis=0)
        self._std = np.where(spread > 0, spread, 1)
        if not has_new_head(self.task._model, checkpoint):
            self._rescale_head(1 / self._std, -self._mean / self._std)
        return self

    def _rescale_head(self, factor: Array, shift: Array) -> None:
        """Makes the head give ``factor * y + shift``, where it gave y."""
        W, b = self.task._model.output_layer.params
        W[...] = on_device_of(W, (to_cpu(W) * factor).astype(W.dtype))
        b[...] = on_device_of(b, (to_cpu(b) * factor + shift).astype(b.dtype))

    def batch(self, examples: Sequence[Example]) -> Batch:
        standardised = [((np.asarray(x.target) - self._mean) / self._std).astype(np.float32) for x in examples]
        return super().batch([x._replace(target=target) for x, target in zip(examples, standardised, strict=True)])

    def save(self, staging: Path) -> None:
        head = self.task._model.output_layer.params
        in_training = [param.copy() for param in head]
        try:
            self._rescale_head(self._std, self._mean)
            super().save(staging)
        finally:
            for param, values in zip(head, in_training, strict=True):
                param[...] = values

    def finished_task(self) -> Classifier:
        self._rescale_head(self._std, self._mean)
        return self.task
