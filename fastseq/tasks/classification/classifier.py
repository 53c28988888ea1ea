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
from fastseq.generation.decoding import LONGEST
from fastseq.io import hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.registry import family_of
from fastseq.tasks.model_kinds import check_reads_text, is_encoder
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import as_text
from fastseq.training.steps import inferring
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

TOKENS_PER_BATCH = 2048
LINES_AT_ONCE = 500  # lines that are tokenized together, and padded to the longest of them


class Prediction(NamedTuple):
    label: str
    probability: float


class ClassScore(NamedTuple):
    loss: float
    accuracy: float
    macro_f1: float  # the mean F1 over the labels that occur as a true or a predicted label
    rows: int

    def __str__(self) -> str:
        scores = f"accuracy {self.accuracy:.2%}, macro F1 {self.macro_f1:.2%}"
        return f"loss {as_text(self.loss, 4)}, {scores}, over {self.rows:,} rows"


def encode_sequences(tokenizer: Tokenizer, lines: Sequence[str], max_length: int | None) -> Ragged:
    """Tokenizes the lines, and adds the special tokens of the tokenizer's template."""

    def sequences() -> Iterable[list[int]]:
        for start in range(0, len(lines), LINES_AT_ONCE):
            ids, mask, _ = tokenizer.encode_padded(lines[start : start + LINES_AT_ONCE], None, max_length)
            yield from (sequence[real].tolist() for sequence, real in zip(ids, mask, strict=True))

    return Ragged("lines", sequences())


def log_probabilities(model: Any, sequences: Ragged) -> Array:
    """Returns the log-probabilities (N, classes). Sequences of similar length are batched together."""
    order = np.argsort(sequences.lengths, kind="stable")
    logits = np.empty((len(order), model.output_layer.params[0].shape[1]))
    with inferring(model):
        for cut in cuts(sequences.lengths[order], TOKENS_PER_BATCH):
            ids = sequences.padded(order[cut])
            logits[order[cut]] = to_cpu(model.predict(ids, ids >= 0))
    return log_softmax(logits)


def log_softmax(logits: Array) -> Array:
    """Converts logits (N, classes) to log-probabilities."""
    if not np.isfinite(logits).all():
        raise FloatingPointError("the model's logits contain NaN or inf")
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def ranked(probabilities: Array, labels: Sequence[str], top: int) -> list[list[Prediction]]:
    return [
        [Prediction(labels[i], float(probs[i])) for i in np.argsort(-probs, kind="stable")[:top]]
        for probs in probabilities
    ]


def class_score(log_probs: Array, true: Sequence[int]) -> ClassScore:
    count, classes = log_probs.shape
    predicted = log_probs.argmax(axis=1)
    hits = np.bincount(predicted[predicted == true], minlength=classes)
    occurrences = np.bincount(predicted, minlength=classes) + np.bincount(true, minlength=classes)
    f1 = 2 * hits[occurrences > 0] / occurrences[occurrences > 0]
    return ClassScore(
        float(-log_probs[np.arange(count), true].mean()), float(hits.sum() / count), float(f1.mean()), count
    )


class Classifier:
    """An encoder with a "sequence" head, and its `Tokenizer`. Texts are truncated to `max_length` tokens."""

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        if getattr(model, "head", None) != "sequence" or model.output_layer.params[0].shape[1] < 2:
            raise ValueError(
                f"this {type(model).__name__} has no text classification head; `fastseq finetune` trains one"
            )
        self.model = model
        self.tokenizer = tokenizer
        self.max_length = int(min(model.max_len or LONGEST, tokenizer._config.get("model_max_length") or LONGEST))

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Loads a folder that `finetune` wrote, or a checkpoint by its folder or Hugging Face name."""
        move = mover(device)
        files = hub.ModelFiles(name_or_folder, revision)
        check_reads_text(files)
        if not is_encoder(files):
            raise ValueError(f"{files.name} is not an encoder, so it cannot classify texts")
        checkpoint = Checkpoint(files, weights=weights)
        model = family_of(checkpoint).from_pretrained(checkpoint)
        return cls(move(model), Tokenizer.from_pretrained(files))

    @property
    def labels(self) -> list[str]:
        return self.model.labels or [f"LABEL_{i}" for i in range(self.model.output_layer.params[0].shape[1])]

    def _log_probabilities(self, lines: Iterable[str]) -> Array:
        sequences = encode_sequences(self.tokenizer, checked_lines("lines", lines), self.max_length)
        return log_probabilities(self.model, sequences)

    def probabilities(self, lines: Iterable[str]) -> Array:
        """Returns the probabilities (N, classes), with the classes in the order of `labels`."""
        return np.exp(self._log_probabilities(lines))

    def rank(self, lines: Iterable[str], top: int) -> list[list[Prediction]]:
        """Returns the `top` most likely labels of each line, best first."""
        top = checks.whole_number("top", top, 1)
        return ranked(self.probabilities(lines), self.labels, top)

    def classify(self, lines: Iterable[str]) -> list[Prediction]:
        return [best for (best,) in self.rank(lines, 1)]

    def evaluate(
        self, rows: Rows, encoding: str = "utf-8", *, text_column: str | None = None, label_column: str | None = None
    ) -> ClassScore:
        """Evaluates the classifier on a file or on dicts, in the formats that `finetune` takes."""
        records = read_records(rows, encoding)
        labelled = labelled_rows(records, choose_columns(records[0], text_column, label_column))
        true = class_ids(labelled, self.labels)
        return class_score(self._log_probabilities(example.text for example in labelled), true)

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load` and `transformers` open."""
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
