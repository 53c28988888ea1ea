"""The output product fused with its loss."""

from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.affine import affine_forward, weight_gradients
from fastseq.backends.cpu.arrays import dense, is_dense, is_matrix, matrix, new, overwriting_if_given, rows
from fastseq.backends.cpu.embedding import embedding_backward
from fastseq.backends.cpu.quantized import dequantized, multiply_transposed
from fastseq.backends.quantized import Quantized

# Scores are kept for backward up to KEPT_SCORES_BYTES. Past that, both passes go through the rows in
# blocks of BLOCK_BYTES, at the price of one more product.
KEPT_SCORES_BYTES = 256 << 20
BLOCK_BYTES = 128 << 20
SWEPT_SCORES, NARROWEST_BAND = 2 << 20, 2048  # the scores and the classes of one band

# Where moving the scores costs about as much as computing them, and there are tiles enough to share out.
TILED_WIDEST, TILED_FEWEST_CLASSES, TILED_FEWEST_ROWS = 256, 2048, 64


class OutputLoss(NamedTuple):
    """Rows that all count, and what turns them into scores."""

    x: Array
    W: Array
    b: Array | None
    labels: Array
    smoothing: float

    def blocks(self) -> list[slice]:
        total, row_bytes = len(self.x), 4 * self.W.shape[1]
        if total * row_bytes <= KEPT_SCORES_BYTES:
            return [slice(0, total)]
        count = -(-total // max(BLOCK_BYTES // row_bytes, 1))
        size = -(-total // count)
        return [slice(start, start + size) for start in range(0, total, size)]

    def score(self, block: slice) -> "WholeScores | TiledScores":
        part = self._replace(x=self.x[block], labels=self.labels[block])
        (D, V), R = self.W.shape, len(part.x)
        widest = TILED_WIDEST // 2 if kernels.uses_bf16() else TILED_WIDEST  # the tiles stay in float32
        tiled = (
            type(self.W) is not Quantized and 0 < D <= widest and V >= TILED_FEWEST_CLASSES and R >= TILED_FEWEST_ROWS
        )
        return TiledScores(part) if tiled else WholeScores(part)


class WholeScores:
    """Three plain products around a loss that turns the scores into their gradient in place."""

    def __init__(self, p: OutputLoss) -> None:
        self.problem, self.losses, self.dscores = p, np.empty(len(p.x)), affine_forward(p.x, p.W, p.b)
        kernels.loss_in_place(self.dscores, p.labels, p.smoothing, self.losses)

    def backward(self, weight: float, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        if type(W := self.problem.W) is Quantized:
            multiply_transposed(self.dscores, W, dx, None)
            dx *= weight
        else:
            kernels.matmul(self.dscores, W.T, dx, alpha=weight)
        weight_gradients(self.problem.x, self.dscores, dW, db, weight, accumulate)


class TiledScores:
    """Writes the scores once and reads them once; csrc/ops/tiled_loss.c has the method."""

    def __init__(self, p: OutputLoss) -> None:
        shape = -(-p.W.shape[1] // kernels.CLASS_TILE), len(p.x)
        self.problem, self.losses = p, np.empty(len(p.x))
        self.exps, self.factors = new(*shape, kernels.CLASS_TILE), new(*shape)
        kernels.tiled_loss_forward(p, self.exps, self.factors, self.losses)

    def backward(self, weight: float, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        kernels.tiled_loss_backward(self.problem, self.exps, self.factors, weight, accumulate, dx, dW, db)


class SweptScores:
    """For a frozen W with no bias or smoothing. It forms dx as it sweeps over the classes, and so keeps no scores.

    dx is the mean of the classes' weights under the softmax, less the label's. Each band of classes gives that mean
    under its own softmax, and the bands are blended by their shares of the total.
    """

    def __init__(self, p: OutputLoss) -> None:
        R = len(p.x)
        width = max(SWEPT_SCORES // R, NARROWEST_BAND)
        log_total = np.full(R, -np.inf)
        label_scores = np.empty(R)
        log_odds = np.empty(R)  # of a band's total, to its first class
        self.mean = new(*p.x.shape)
        self.mean.fill(0)
        for start in range(0, p.W.shape[1], width):
            band = p.W[:, start : start + width]
            scores = affine_forward(p.x, band, None)
            here = np.flatnonzero((start <= p.labels) & (p.labels < start + width))
            label_scores[here] = scores[here, p.labels[here] - start]
            first_scores = scores[:, 0].copy()
            kernels.loss_in_place(scores, np.zeros(R, np.int64), 0.0, log_odds)  # the softmax, but for that class
            scores[:, 0] = np.exp(-log_odds)
            log_total = np.logaddexp(log_total, first_scores + log_odds)
            change = affine_forward(scores, dequantized(band).T, None)
            change -= self.mean
            change *= np.exp(first_scores + log_odds - log_total).astype(np.float32)[:, None]
            self.mean += change
        self.losses = log_total - label_scores
        self.mean -= p.W.T[p.labels]

    def backward(self, weight: float, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        np.multiply(self.mean, weight, out=dx)


class Scored(NamedTuple):
    problem: OutputLoss
    counted: Array  # (R,), which of the caller's rows it holds
    blocks: list[slice]
    kept: WholeScores | TiledScores | SweptScores | None  # if there is one block


def affine_loss_forward(
    x: Array, W: Array, b: Array | None, labels: Array, smoothing: float, for_dx_alone: bool = False
) -> tuple[Scalar, Saved]:
    counted = labels >= 0
    if not counted.all():  # padding costs no work
        x, labels = x[counted], labels[counted]
    sweeps = for_dx_alone and b is None and not smoothing and len(x) * W.shape[1] > 2 * SWEPT_SCORES
    problem = OutputLoss(
        rows(x), W if type(W) is Quantized else matrix(W), b if b is None else dense(b), labels, smoothing
    )
    kept: WholeScores | TiledScores | SweptScores | None
    if sweeps:
        blocks = [slice(0, len(x))]
        with np.errstate(invalid="ignore"):  # a NaN is for the caller to find in the loss
            kept = SweptScores(problem)
    else:
        blocks = problem.blocks()
        kept = problem.score(blocks[0]) if len(blocks) == 1 else None
    total = sum(float((kept or problem.score(block)).losses.sum()) for block in blocks)
    return total / max(len(labels), 1), Scored(problem, counted, blocks, kept)


def affine_loss_backward(saved: Saved, dloss: float, dW: Array | None, db: Array | None) -> Array:
    problem, counted, blocks, kept = saved
    if isinstance(kept, SweptScores) and dW is not None:  # it has been unfrozen since
        blocks = problem.blocks()
        kept = None
    dx = new(*problem.x.shape)
    with overwriting_if_given(dW, is_matrix) as dW, overwriting_if_given(db, is_dense) as db:
        for block in blocks:
            (kept or problem.score(block)).backward(dloss / max(len(dx), 1), block.start > 0, dx[block], dW, db)
    if len(dx) == len(counted):
        return dx
    spread = new(len(counted), dx.shape[1])
    embedding_backward(np.flatnonzero(counted).astype(np.int64), dx, spread)
    return spread
