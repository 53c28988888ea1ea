"""The measures of a classifier whose outputs are several labels, or numbers."""

from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.layers.regression import MeanSquaredError
from fastseq.layers.sigmoid_losses import BinaryCrossEntropy
from fastseq.training.report import as_text


class MultiLabelScore(NamedTuple):
    loss: float
    accuracy: float  # the fraction of the examples in which every label is right
    micro_f1: float
    macro_f1: float
    rows: int

    @classmethod
    def of(cls, logits: Array, targets: Array) -> "MultiLabelScore":
        """Both are (N, classes). A label is predicted if its probability is above a half."""
        predicted = logits > 0
        true = targets > 0
        hits = np.sum(predicted & true, axis=0)
        occurrences = predicted.sum(axis=0) + true.sum(axis=0)
        f1 = 2 * hits[occurrences > 0] / occurrences[occurrences > 0]
        return cls(
            float(BinaryCrossEntropy().forward(logits, targets)),
            float(np.all(predicted == true, axis=1).mean()),
            float(2 * hits.sum() / max(occurrences.sum(), 1)),
            float(f1.sum() / max(len(f1), 1)),
            len(logits),
        )

    def __str__(self) -> str:
        scores = f"micro F1 {self.micro_f1:.2%}, macro F1 {self.macro_f1:.2%}, exact matches {self.accuracy:.2%}"
        return f"loss {as_text(self.loss, 4)}, {scores}, over {self.rows:,} examples"


def _pearson(x: Array, y: Array) -> float:
    """Returns NaN if either is constant."""
    x = x - x.mean(dtype=np.float64)
    y = y - y.mean(dtype=np.float64)
    spread = np.linalg.norm(x) * np.linalg.norm(y)
    return float(x @ y / spread) if spread else float("nan")


def _ranks(x: Array) -> Array:
    """Equal values share the mean of their ranks."""
    _, positions, counts = np.unique(x, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[positions]


class CorrelationScore(NamedTuple):
    loss: float
    pearson: float
    spearman: float
    rows: int

    @classmethod
    def of(cls, logits: Array, targets: Array, is_regression: bool) -> "CorrelationScore":
        """Both are (N, outputs). The correlations of several outputs are averaged."""
        loss = (MeanSquaredError() if is_regression else BinaryCrossEntropy()).forward(logits, targets)
        outputs = list(zip(logits.T, targets.T, strict=True))
        pearson = np.mean([_pearson(x, y) for x, y in outputs])
        spearman = np.mean([_pearson(_ranks(x), _ranks(y)) for x, y in outputs])
        return cls(float(loss), float(pearson), float(spearman), len(logits))

    def __str__(self) -> str:
        scores = f"Pearson correlation {self.pearson:.4f}, Spearman correlation {self.spearman:.4f}"
        return f"loss {as_text(self.loss, 4)}, {scores}, over {self.rows:,} examples"
