"""`Classifier`, and what it shares with the other tasks that label or embed their inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Ragged, cuts, in_chunks
from fastseq.data.labelled import choose_columns, class_ids
from fastseq.data.lines import checked_lines
from fastseq.data.records import Rows, read_records
from fastseq.generation.decoding import LONGEST
from fastseq.io.source import source_of
from fastseq.layers.modes import inferring
from fastseq.models.bases.heads import count_classes
from fastseq.notices import UNKNOWN_TEXT, adding_up_notices, notify
from fastseq.tasks.base import ENCODER, Task
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import as_text

TOKENS_PER_BATCH = 2048
LINES_AT_ONCE = 1000


class Prediction(NamedTuple):
    label: str
    probability: float  # or, from a regression head, the value


class ClassScore(NamedTuple):
    loss: float
    accuracy: float
    macro_f1: float  # the mean F1 over the labels that occur as a true or a predicted label
    rows: int

    def __str__(self) -> str:
        scores = f"accuracy {self.accuracy:.2%}, macro F1 {self.macro_f1:.2%}"
        return f"loss {as_text(self.loss, 4)}, {scores}, over {self.rows:,} examples"


def length_limit(model: Any, tokenizer: Tokenizer, wanted: int | None = None) -> int:
    stated = wanted or int(min(tokenizer._config.get("model_max_length") or LONGEST, LONGEST))
    return min(checks.whole_number("max_length", stated, 2), model.max_len or LONGEST)


def encode_sequences(tokenizer: Tokenizer, lines: list[str], max_length: int, places: Sequence[str] = ()) -> Ragged:
    """Tokenise the lines with the tokenizer's template, and report truncated lines and unknown tokens."""

    def sequences() -> Iterator[list[int]]:
        for i, (ids, is_truncated) in enumerate(tokenizer._truncated(lines, max_length)):
            notify(is_truncated, "text", f"truncated to {max_length:,} tokens", places[i] if places else "")
            notify(tokenizer._unknown_id in ids, "text", UNKNOWN_TEXT, places[i] if places else "")
            yield ids

    with adding_up_notices():
        return Ragged("lines", sequences())


def run_in_batches(model: Any, run: Callable[[Array], Array], sequences: Ragged, width: int) -> Array:
    """Calls `run` on padded batches of sequences of similar length. Returns (N, width), in the original order."""
    order = np.argsort(sequences.lengths, kind="stable")
    results = np.empty((len(order), width), np.float32)
    with inferring(model):
        for cut in cuts(sequences.lengths[order], TOKENS_PER_BATCH):
            results[order[cut]] = run(sequences.padded(order[cut]))
    return checked_finite(results)


def checked_finite(outputs: Array) -> Array:
    if not np.isfinite(outputs).all():
        raise FloatingPointError("the model's outputs contain NaN or inf")
    return outputs


def sequence_logits(model: Any, sequences: Ragged) -> Array:
    return run_in_batches(model, lambda ids: to_cpu(model.predict(ids, ids >= 0)), sequences, count_classes(model) or 0)


def log_softmax(logits: Array) -> Array:
    """Converts logits (N, classes) to log-probabilities in float64."""
    shifted = checked_finite(logits).astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class LabellingTask(Task):
    """A model with a classification head, or a regression head whose values replace the probabilities."""

    @property
    def labels(self) -> list[str]:
        """The names of the classes, in order. A model without names has ``LABEL_0``, ``LABEL_1`` and so on."""
        return self._model.labels or [f"LABEL_{i}" for i in range(count_classes(self._model) or 0)]

    @property
    def is_regression(self) -> bool:
        """Whether the model has a regression head, whose values are returned in place of probabilities."""
        return source_of(self._model).config.get("problem_type") == "regression"

    def _check_head(self, head: str) -> None:
        found = getattr(self._model, "head", None)
        if found == "token":
            raise ValueError("this model labels each token, which Classifier does not support; use its predict")
        if found != head:
            raise ValueError(f"this {type(self._model).__name__} has no classification head; `finetune` trains one")
        if len(self.labels) < 2 and not self.is_regression:
            raise ValueError("this model gives one score, as a reranker does, which is not supported; use its predict")

    def _outputs(self, logits: Array) -> Array:
        return checked_finite(logits) if self.is_regression else np.exp(log_softmax(logits))

    def _ranked(self, outputs: Array, top: int) -> list[list[Prediction]]:
        labels = self.labels
        best = (np.argsort(-row, kind="stable")[:top].tolist() for row in outputs)
        return [[Prediction(labels[i], float(row[i])) for i in ids] for row, ids in zip(outputs, best, strict=True)]

    def _score(self, parts: Iterable[tuple[Array, list[int]]]) -> ClassScore:
        """Each part has logits (N, classes), and the N true classes."""
        if self.is_regression:
            raise ValueError("this model has a regression head, which evaluate does not support")
        loss = 0.0
        hits, occurrences = np.zeros((2, len(self.labels)), np.int64)
        for logits, true in parts:
            predicted = logits.argmax(axis=1)
            loss -= float(log_softmax(logits)[np.arange(len(true)), true].sum())
            np.add.at(hits, predicted[predicted == true], 1)
            np.add.at(occurrences, np.r_[predicted, true], 1)
        if not (count := int(occurrences.sum()) // 2):
            raise ValueError("none of the examples can be read")
        f1 = 2 * hits[occurrences > 0] / occurrences[occurrences > 0]
        return ClassScore(loss / count, float(hits.sum() / count), float(f1.mean()), count)


class Classifier(LabellingTask):
    """Label texts with an encoder that has a classification head.

    Open one with `Classifier.load`, or train one with `finetune`. See :doc:`/docs/finetuning`.

    Parameters
    ----------
    model : EncoderModel
        An encoder with ``head="sequence"``, such as a `Bert`. It needs at least two classes, or a regression head.
    tokenizer : Tokenizer

    Attributes
    ----------
    model : EncoderModel
    tokenizer : Tokenizer
    max_length : int
        Longer texts are truncated to this many tokens, with a `TextWarning`. It is the tokenizer's or the model's
        limit, or the length that `finetune` used.

    See Also
    --------
    ImageClassifier : The same for images.
    """

    _kind = ENCODER

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer)
        self._check_head("sequence")
        self.max_length = length_limit(model, tokenizer)

    def _stage(self, staging: Path, **config: object) -> None:
        super()._stage(staging, model_max_length=self.max_length)

    def _logits(self, lines: list[str], places: Sequence[str] = ()) -> Array:
        return sequence_logits(self._model, encode_sequences(self.tokenizer, lines, self.max_length, places))

    def probabilities(self, lines: Iterable[str]) -> Array:
        """Return the probabilities for N texts, of shape (N, classes), in the order of `labels`."""
        return self._outputs(self._logits(checked_lines("lines", lines)))

    def rank(self, lines: Iterable[str], top: int) -> list[list[Prediction]]:
        """Return a list of the `top` most likely labels for each text, best first.

        Each entry is a named tuple ``(label, probability)``.
        """
        top = checks.whole_number("top", top, 1)
        chunks = in_chunks(checked_lines("lines", lines), LINES_AT_ONCE)
        with adding_up_notices():
            return [best for chunk in chunks for best in self._ranked(self.probabilities(chunk), top)]

    def classify(self, lines: Iterable[str]) -> list[Prediction]:
        """Return the most likely label of each text, as a list of named tuples ``(label, probability)``."""
        return [best for (best,) in self.rank(lines, 1)]

    def evaluate(
        self, rows: Rows, encoding: str = "utf-8", *, text_column: str | None = None, label_column: str | None = None
    ) -> ClassScore:
        """Measure the loss, accuracy and macro F1 on labelled examples. A regression model is not supported.

        Parameters
        ----------
        rows : str, path or iterable of dict
            The examples, in a format that `finetune` reads. Every label must be one of `labels`.
        encoding : str, default "utf-8"
            The encoding of the file.
        text_column, label_column : str, optional
            The columns to read. By default, they are those used in fine-tuning, or are guessed from their names.

        Returns
        -------
        named tuple
            It has the mean `loss`, the `accuracy`, the `macro_f1` and the number of examples, `rows`. Accuracy and F1
            range from 0 to 1. F1 is averaged over the labels that occur as a true or a predicted label.
        """

        def parts() -> Iterator[tuple[Array, list[int]]]:
            columns = None
            for records in in_chunks(read_records(rows, encoding), LINES_AT_ONCE):
                columns = columns or choose_columns(records[0], text_column, label_column, self._saved.get("data", {}))
                true = class_ids(records, columns.label, self.labels)
                yield self._logits(list(map(columns.text_of, records)), [record.place for record in records]), true

        with adding_up_notices():
            return self._score(parts())
