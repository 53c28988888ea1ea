from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Ragged, cuts
from fastseq.data.labelled import choose_columns, class_ids, labelled_rows
from fastseq.data.lines import checked_lines
from fastseq.data.records import Rows, read_records
from fastseq.files import StrPath
from fastseq.io import hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.registry import FAMILIES
from fastseq.tasks.opening import check_reads_text, is_encoder
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import as_text
from fastseq.training.steps import inferring
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

TOKENS_AT_ONCE = 2048
LINES_AT_ONCE = 500  # which are padded to the longest of them while they are encoded


class Prediction(NamedTuple):
    label: str
    probability: float


class ClassScore(NamedTuple):
    loss: float
    accuracy: float
    macro_f1: float  # the mean over the labels that are true or predicted somewhere
    rows: int

    def __str__(self) -> str:
        scores = f"accuracy {self.accuracy:.2%}, macro F1 {self.macro_f1:.2%}"
        return f"loss {as_text(self.loss, 4)}, {scores}, over {self.rows:,} rows"


def encoded_rows(tokenizer: Tokenizer, lines: Sequence[str], max_length: int | None) -> Ragged:
    """With the marks of its template."""

    def rows() -> Iterable[list[int]]:
        for start in range(0, len(lines), LINES_AT_ONCE):
            ids, mask, _ = tokenizer.encode_padded(lines[start : start + LINES_AT_ONCE], None, max_length)
            yield from (row[real].tolist() for row, real in zip(ids, mask, strict=True))

    return Ragged("lines", rows())


def log_probabilities(model: Any, rows: Ragged) -> Array:
    """-> (N, classes). Rows of like length go together."""
    order = np.argsort(rows.lengths, kind="stable")
    scores = np.empty((len(order), model.output_layer.params[0].shape[1]))
    with inferring(model):
        for cut in cuts(rows.lengths[order], TOKENS_AT_ONCE):
            ids = rows.padded(order[cut])
            scores[order[cut]] = to_cpu(model.predict(ids, ids >= 0))
    return normalized(scores)


def normalized(scores: Array) -> Array:
    """(N, classes) -> their log-probabilities"""
    if not np.isfinite(scores).all():
        raise FloatingPointError("the model's scores hold NaN or inf")
    return scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)


def ranked(probabilities: Array, labels: Sequence[str], top: int) -> list[list[Prediction]]:
    return [
        [Prediction(labels[i], float(row[i])) for i in np.argsort(-row, kind="stable")[:top]] for row in probabilities
    ]


def class_score(log_probs: Array, true: Sequence[int]) -> ClassScore:
    count, classes = log_probs.shape
    predicted = log_probs.argmax(axis=1)
    hits = np.bincount(predicted[predicted == true], minlength=classes)
    claims = np.bincount(predicted, minlength=classes) + np.bincount(true, minlength=classes)
    f1 = 2 * hits[claims > 0] / claims[claims > 0]
    return ClassScore(
        float(-log_probs[np.arange(count), true].mean()), float(hits.sum() / count), float(f1.mean()), count
    )


class Classifier:
    """An encoder with a "sequence" head, and its `Tokenizer`. It reads the first `max_length` tokens of a text."""

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        if getattr(model, "head", None) != "sequence" or model.output_layer.params[0].shape[1] < 2:
            raise ValueError(
                f"this {type(model).__name__} has no head that labels a text; `fastseq finetune` trains one"
            )
        self.model = model
        self.tokenizer = tokenizer
        self.max_length = int(min(model.max_len, tokenizer._config.get("model_max_length") or model.max_len))

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Opens what `finetune` wrote, or a checkpoint by its folder or Hugging Face name."""
        move = mover(device)
        files = hub.ModelFiles(name_or_folder, revision)
        check_reads_text(files)
        if not is_encoder(files):
            raise ValueError(f"{files.name} is not an encoder, so it gives no labels")
        checkpoint = Checkpoint(files, weights=weights)
        model = FAMILIES[checkpoint.model_type(list(FAMILIES))].from_pretrained(checkpoint)
        return cls(move(model), Tokenizer.from_pretrained(files))

    @property
    def labels(self) -> list[str]:
        return self.model.labels or [f"LABEL_{i}" for i in range(self.model.output_layer.params[0].shape[1])]

    def _log_probabilities(self, lines: Iterable[str]) -> Array:
        rows = encoded_rows(self.tokenizer, checked_lines("lines", lines), self.max_length)
        return log_probabilities(self.model, rows)

    def probabilities(self, lines: Iterable[str]) -> Array:
        """-> (N, classes), in the order of `labels`"""
        return np.exp(self._log_probabilities(lines))

    def rank(self, lines: Iterable[str], top: int) -> list[list[Prediction]]:
        """For each line, its `top` likeliest labels, best first."""
        top = checks.whole_number("top", top, 1)
        return ranked(self.probabilities(lines), self.labels, top)

    def classify(self, lines: Iterable[str]) -> list[Prediction]:
        return [best for (best,) in self.rank(lines, 1)]

    def evaluate(
        self, rows: Rows, encoding: str = "utf-8", *, text_column: str | None = None, label_column: str | None = None
    ) -> ClassScore:
        """On a file, or on dicts, as `finetune` takes them."""
        records = read_records(rows, encoding)
        labelled = labelled_rows(records, choose_columns(records[0], text_column, label_column))
        true = class_ids(labelled, self.labels)
        return class_score(self._log_probabilities(row.text for row in labelled), true)

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load` and `transformers` open."""
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
