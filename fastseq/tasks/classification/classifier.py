"""`Classifier`, and what it shares with the other tasks that label or embed their inputs."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.reference.loss import log_softmax as reference_log_softmax
from fastseq.data.batches import in_chunks
from fastseq.data.labelled import choose_columns, class_ids, multi_hot, target_values
from fastseq.data.lines import checked_lines, checked_pairs
from fastseq.data.records import Record, Rows, read_records, with_first
from fastseq.io import layout
from fastseq.io.parsing import unsupported
from fastseq.io.source import source_of
from fastseq.layers.activation import sigmoid
from fastseq.models.bases.heads import MULTI_LABEL, REGRESSION, problem_type_of
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import ENCODER, Task
from fastseq.tasks.classification.scores import CorrelationScore, MultiLabelScore
from fastseq.tasks.encoding import (
    LINES_AT_ONCE,
    checked_finite,
    class_names,
    encode_texts,
    length_limit,
    sequence_logits,
)
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import as_text


class Reranked(NamedTuple):
    position: int  # of the document, among those that were given
    score: float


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


def log_softmax(logits: Array) -> Array:
    """Converts logits (N, classes) to log-probabilities in float64."""
    return reference_log_softmax(checked_finite(logits).astype(np.float64))


class LabellingTask(Task):
    """A model with a classification head, or a regression head whose values replace the probabilities."""

    @property
    def labels(self) -> list[str]:
        """The names of the classes, in order. A model without names has ``LABEL_0``, ``LABEL_1`` and so on."""
        return class_names(self._model)

    @property
    def is_regression(self) -> bool:
        """Whether the model has a regression head, whose values are returned in place of probabilities."""
        return problem_type_of(self._model) == REGRESSION

    @property
    def is_multi_label(self) -> bool:
        """Whether an input may have any number of labels, each with a probability of its own."""
        return problem_type_of(self._model) == MULTI_LABEL

    def _check_head(self, head: str) -> None:
        found = getattr(self._model, "head", None)
        if found == "token":
            raise ValueError("this model labels each token, which is for `tag` and Tagger")
        if found != head:
            raise ValueError(f"this {type(self._model).__name__} has no classification head; `finetune` trains one")

    def _outputs(self, logits: Array) -> Array:
        if self.is_regression:
            return checked_finite(logits)
        if self.is_multi_label or logits.shape[1] == 1:
            return sigmoid(checked_finite(logits).astype(np.float64))
        return np.exp(log_softmax(logits))

    def _ranked(self, outputs: Array, top: int) -> list[list[Prediction]]:
        labels = self.labels
        best = (np.argsort(-row, kind="stable")[:top].tolist() for row in outputs)
        return [[Prediction(labels[i], float(row[i])) for i in ids] for row, ids in zip(outputs, best, strict=True)]

    def _score(self, parts: Iterable[tuple[Array, Array | list[int]]]) -> ClassScore:
        """Each part has logits (N, classes), and the N true classes."""
        if self.is_regression or self.is_multi_label or len(self.labels) == 1:
            raise ValueError("this model does not choose one of several classes, so it cannot be evaluated on them")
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


def reranker_activation(model: object) -> str | None:
    """Returns the function that sentence-transformers applies to a model's one logit, if its files name one."""
    source = source_of(model)
    settings = source.pooling.get(layout.PROMPTS, {})
    if settings.get("model_type") == "CrossEncoder" and settings.get("default_prompt_name"):
        raise unsupported("the reranker", "default_prompt_name", settings["default_prompt_name"])
    named = settings.get("activation_fn") or (source.config.get("sentence_transformers") or {}).get("activation_fn")
    named = named or source.config.get("sbert_ce_default_activation_function")
    if named and not str(named).endswith(("Identity", "Sigmoid")):
        raise unsupported("the reranker", "activation_fn", named)
    return named and named.rpartition(".")[2]


class Classifier(LabellingTask):
    """Label or score texts, or pairs of texts, with an encoder that has a classification head.

    Open one with `Classifier.load`, or train one with `finetune`. See :doc:`/docs/finetuning`.

    Parameters
    ----------
    model : EncoderModel
        An encoder with ``head="sequence"``, such as a `Bert`. The head may choose one class, give several labels or
        numbers, or give one score, as a reranker (a cross-encoder) does.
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
        self._activation = reranker_activation(model) if len(self.labels) == 1 else None

    def _stage(self, staging: Path, **config: object) -> None:
        super()._stage(staging, model_max_length=self.max_length)

    @property
    def reads_pairs(self) -> bool:
        """Whether the model is known to need pairs: it was fine-tuned on them, or is a reranker."""
        if (data := self._saved.get("data")) is not None:
            return bool(data.get("pair_column"))
        return self._activation is not None and not self.is_regression

    def _outputs(self, logits: Array) -> Array:
        return checked_finite(logits) if self._activation == "Identity" else super()._outputs(logits)

    def _logits(self, lines: list[str], pairs: list[str] | None, places: Sequence[str] = ()) -> Array:
        if pairs is None and self.reads_pairs:
            raise ValueError("this model reads pairs of texts, but was given single ones")
        if pairs is not None and not self.reads_pairs and "data" in self._saved:
            raise ValueError("this model was fine-tuned on single texts, but was given pairs")
        return sequence_logits(self._model, *encode_texts(self.tokenizer, lines, pairs, self.max_length, places))

    def _in_chunks(self, lines: Iterable[str], pairs: Iterable[str] | None) -> Iterator[Array]:
        """Yields the outputs of some lines at a time, since each may have thousands."""
        seconds = None
        if pairs is not None:
            lines, seconds = checked_pairs(("lines", "pairs"), lines, pairs)
        lines = checked_lines("lines", lines)
        for start in range(0, max(len(lines), 1), LINES_AT_ONCE):
            some = slice(start, start + LINES_AT_ONCE)
            yield self._outputs(self._logits(lines[some], None if seconds is None else seconds[some]))

    def probabilities(self, lines: Iterable[str], pairs: Iterable[str] | None = None) -> Array:
        """Return the probabilities for N texts, of shape (N, classes), in the order of `labels`.

        `pairs` may give the second text of each. A regression model gives its values, and a reranker its scores.
        """
        with adding_up_notices():
            return np.concatenate(list(self._in_chunks(lines, pairs)))

    def rank(self, lines: Iterable[str], top: int, pairs: Iterable[str] | None = None) -> list[list[Prediction]]:
        """Return a list of the `top` most likely labels for each text or pair, best first.

        Each entry is a named tuple ``(label, probability)``.
        """
        top = checks.whole_number("top", top, 1)
        with adding_up_notices():
            return [best for outputs in self._in_chunks(lines, pairs) for best in self._ranked(outputs, top)]

    def classify(self, lines: Iterable[str], pairs: Iterable[str] | None = None) -> list[Prediction]:
        """Return the most likely label of each text or pair, as a list of named tuples ``(label, probability)``."""
        return [best for (best,) in self.rank(lines, 1, pairs)]

    def select(
        self, lines: Iterable[str], pairs: Iterable[str] | None = None, threshold: float = 0.5
    ) -> list[list[Prediction]]:
        """Return, for each text or pair, every label whose probability is above `threshold`, best first.

        Use it with a multi-label model. Each entry is a named tuple ``(label, probability)``.
        """
        threshold = checks.number("threshold", threshold, 0, 1)
        with adding_up_notices():
            rows = (row for outputs in self._in_chunks(lines, pairs) for row in outputs)
            return [self._ranked(row[None], int(np.sum(row > threshold)))[0] for row in rows]

    def rerank(self, query: str, documents: Iterable[str]) -> list[Reranked]:
        """Sort documents by their relevance to a query, best first, with a model that gives one score for a pair.

        Each entry is a named tuple ``(position, score)``, where `position` is the document's index in `documents`.
        """
        if len(self.labels) > 1:
            raise ValueError(
                f"reranking needs a model that gives one score, but this one has {len(self.labels)} labels"
            )
        documents = checked_lines("documents", documents)
        scores = self.probabilities(checked_lines("query", [query]) * len(documents), documents)[:, 0]
        return [Reranked(i, float(scores[i])) for i in np.argsort(-scores, kind="stable").tolist()]

    def _targets(self, records: Sequence[Record], column: str) -> Array:
        """Returns class ids (N,), or numbers (N, classes)."""
        labels = self.labels
        if self.is_regression or (len(labels) == 1 and not self.is_multi_label):
            return target_values(records, column, len(labels), are_probabilities=not self.is_regression)
        if self.is_multi_label:
            return multi_hot(records, column, labels)
        return np.array(class_ids(records, column, labels))

    def _measured(self, parts: Iterable[tuple[Array, Array]]) -> ClassScore | MultiLabelScore | CorrelationScore:
        """Each part has logits, and their `_targets`."""
        if not (self.is_regression or self.is_multi_label or len(self.labels) == 1):
            return self._score(parts)
        logits, targets = map(np.concatenate, zip(*parts, strict=True))
        if self.is_multi_label:
            return MultiLabelScore.of(logits, targets)
        return CorrelationScore.of(logits, targets, self.is_regression)

    def evaluate(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        text_column: str | None = None,
        label_column: str | None = None,
        pair_column: str | None = None,
    ) -> ClassScore | MultiLabelScore | CorrelationScore:
        """Measure the loss on labelled examples, with the usual measures for the model's head.

        Parameters
        ----------
        rows : str, path or iterable of dict
            The examples, in a format that `finetune` reads. Every label must be one of `labels`.
        encoding : str, default "utf-8"
            The encoding of the file.
        text_column, label_column, pair_column : str, optional
            The columns to read. By default, they are those used in fine-tuning, or are guessed from their names.

        Returns
        -------
        named tuple
            It has the mean `loss` and the number of examples, `rows`. For classes, it has the `accuracy` and the
            `macro_f1`, from 0 to 1. F1 is averaged over the labels that occur as a true or a predicted label. A
            multi-label model also has `micro_f1`, and its `accuracy` needs all of an example's labels to be right. A
            regression model or a reranker has the `pearson` and `spearman` correlations instead.
        """
        first, all_records = with_first(read_records(rows, encoding))
        columns = choose_columns(first, text_column, label_column, self._saved.get("data", {}), pair_column)

        def parts() -> Iterator[tuple[Array, Array]]:
            for records in in_chunks(all_records, LINES_AT_ONCE):
                targets = self._targets(records, columns.label)
                texts = list(map(columns.text_of, records))
                yield self._logits(texts, columns.pairs_of(records), [record.place for record in records]), targets

        with adding_up_notices():
            return self._measured(parts())
