"""The output layer's matmul, fused with the cross-entropy loss.

Backward never rounds to int8. Where the model is nearly right, dx is a small difference between large terms.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.affine import affine_forward, weight_gradients
from fastseq.backends.cpu.arrays import dense, is_dense, is_matrix, matrix, new, overwriting, rows
from fastseq.backends.cpu.compressed_matmul import unrounded_input_gradient
from fastseq.backends.cpu.embedding import embedding_backward

# Up to KEPT_LOGITS_BYTES of logits are kept for backward. Beyond that, both passes process the rows in blocks of
# BLOCK_BYTES, which costs one more matmul.
KEPT_LOGITS_BYTES = 256 << 20
BLOCK_BYTES = 128 << 20
SWEPT_LOGITS, NARROWEST_BAND = 2 << 20, 2048  # the number of logits, and the fewest classes, in one band

# Tiling pays where moving the logits costs about as much as computing them, and there are enough tiles for the threads.
TILED_WIDEST, TILED_FEWEST_CLASSES, TILED_FEWEST_ROWS = 256, 2048, 64


class OutputLoss(NamedTuple):
    """The rows that are not ignored, and the weights that map them to logits."""

    x: Array
    W: Array
    b: Array | None
    labels: Array
    smoothing: float
    may_tile: bool = True  # the tiled kernel gives all the rows one weight in backward

    def blocks(self) -> list[slice]:
        total, row_bytes = len(self.x), 4 * self.W.shape[1]
        if total * row_bytes <= KEPT_LOGITS_BYTES:
            return [slice(0, total)]
        count = -(-total // max(BLOCK_BYTES // row_bytes, 1))
        size = -(-total // count)
        return [slice(start, start + size) for start in range(0, total, size)]

    def forward(self, block: slice) -> "WholeLogits | TiledLogits":
        part = self._replace(x=self.x[block], labels=self.labels[block])
        (D, V), R = self.W.shape, len(part.x)
        tiled = (
            self.may_tile
            and not isinstance(self.W, CompressedWeight)
            and 0 < D <= TILED_WIDEST
            and V >= TILED_FEWEST_CLASSES
            and R >= TILED_FEWEST_ROWS
        )
        return TiledLogits(part) if tiled else WholeLogits(part)


class WholeLogits:
    """Runs three plain matmuls, and a loss kernel that overwrites the logits with their gradient."""

    def __init__(self, p: OutputLoss) -> None:
        self.problem, self.losses, self.dlogits = p, np.empty(len(p.x)), affine_forward(p.x, p.W, p.b)
        kernels.loss_in_place(self.dlogits, p.labels, p.smoothing, self.losses)

    def backward(self, weight: float, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        if isinstance(W := self.problem.W, CompressedWeight):
            np.multiply(unrounded_input_gradient(self.dlogits, W), weight, out=dx)
        else:
            kernels.matmul(self.dlogits, W.T, dx, alpha=weight)
        weight_gradients(self.problem.x, self.dlogits, dW, db, weight, accumulate)

    def backward_by_row(self, weights: Array, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        """`weights` (R, 1) scale x and dx, which are far smaller than the logits."""
        self.backward(1.0, accumulate, dx, None, None)
        dx *= weights
        if dW is not None:
            weight_gradients(self.problem.x * weights, self.dlogits, dW, None, 1.0, accumulate)
        if db is not None:
            weight_gradients(weights, self.dlogits, db[None], None, 1.0, accumulate)


class TiledLogits:
    """Writes the logits once and reads them once; csrc/ops/tiled_loss.c describes the method."""

    def __init__(self, p: OutputLoss) -> None:
        shape = -(-p.W.shape[1] // kernels.CLASS_TILE), len(p.x)
        self.problem, self.losses = p, np.empty(len(p.x))
        self.exps, self.factors = new(*shape, kernels.CLASS_TILE), new(*shape)
        kernels.tiled_loss_forward(p, self.exps, self.factors, self.losses)

    def backward(self, weight: float, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        kernels.tiled_loss_backward(self.problem, self.exps, self.factors, weight, accumulate, dx, dW, db)


class SweptLogits:
    """Computes dx while it sweeps over the classes, and keeps no logits. It needs a frozen W, no bias and no smoothing.

    dx is the softmax-weighted mean of the classes' weights, minus the label's weights. Each band of classes gives that
    mean under its own softmax, and the bands are combined in proportion to their probability mass.
    """

    def __init__(self, p: OutputLoss) -> None:
        R = len(p.x)
        width = max(SWEPT_LOGITS // R, NARROWEST_BAND)
        log_total = np.full(R, -np.inf)
        label_logits = np.empty(R)
        log_odds = np.empty(R)  # log(a band's total / its first class's term)
        self.mean = new(*p.x.shape)
        self.mean.fill(0)
        for start in range(0, p.W.shape[1], width):
            band = p.W[:, start : start + width]
            logits = affine_forward(p.x, band, None)
            here = np.flatnonzero((start <= p.labels) & (p.labels < start + width))
            label_logits[here] = logits[here, p.labels[here] - start]
            first_logits = logits[:, 0].copy()
            kernels.loss_in_place(logits, np.zeros(R, np.int64), 0.0, log_odds)  # the softmax, except in column 0
            logits[:, 0] = np.exp(-log_odds)
            log_total = np.logaddexp(log_total, first_logits + log_odds)
            if isinstance(band, CompressedWeight):
                change = unrounded_input_gradient(logits, band)
            else:
                change = affine_forward(logits, band.T, None)
            change -= self.mean
            change *= np.exp(first_logits + log_odds - log_total).astype(np.float32)[:, None]
            self.mean += change
        self.losses = log_total - label_logits
        self.mean -= p.W.T[p.labels]

    def backward(self, weight: float, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        np.multiply(self.mean, weight, out=dx)

    def backward_by_row(self, weights: Array, accumulate: bool, dx: Array, dW: Array | None, db: Array | None) -> None:
        np.multiply(self.mean, weights, out=dx)


class SavedLoss(NamedTuple):
    problem: OutputLoss
    blocks: list[slice]
    kept: WholeLogits | TiledLogits | SweptLogits | None  # None unless there is exactly one block

    def parts(self, dW: Array | None) -> Iterator[tuple[slice, Any]]:
        """Yields each block of rows with its logits, which are computed again unless they were kept."""
        is_stale = isinstance(self.kept, SweptLogits) and dW is not None  # W was unfrozen after forward
        kept = None if is_stale else self.kept
        for block in self.problem.blocks() if is_stale else self.blocks:
            yield block, kept or self.problem.forward(block)


def _forward(problem: OutputLoss, for_dx_alone: bool) -> SavedLoss:
    x, W, b, _, smoothing, _ = problem
    W = W if isinstance(W, CompressedWeight) else matrix(W)
    problem = problem._replace(x=rows(x), W=W, b=b if b is None else dense(b))
    if for_dx_alone and b is None and not smoothing and len(x) * W.shape[1] > 2 * SWEPT_LOGITS:
        with np.errstate(invalid="ignore"):  # the caller will see any NaN in the loss
            return SavedLoss(problem, [slice(0, len(x))], SweptLogits(problem))
    blocks = problem.blocks()
    return SavedLoss(problem, blocks, problem.forward(blocks[0]) if len(blocks) == 1 else None)


def _losses(saved: SavedLoss) -> list[Array]:
    return [(saved.kept or saved.problem.forward(block)).losses for block in saved.blocks]


def affine_log_probs(
    x: Array, W: Array, b: Array | None, labels: Array, for_dx_alone: bool = False
) -> tuple[Array, Saved]:
    saved = _forward(OutputLoss(x, W, b, labels, 0.0, may_tile=False), for_dx_alone)
    return -np.concatenate(_losses(saved)).astype(np.float32), saved


def affine_log_probs_backward(saved: Saved, dlog_probs: Array, dW: Array | None, db: Array | None) -> Array:
    weights = -dlog_probs[:, None]  # of the losses
    dx = new(*saved.problem.x.shape)
    with overwriting(dW, is_matrix) as dW, overwriting(db, is_dense) as db:
        for block, logits in saved.parts(dW):
            logits.backward_by_row(weights[block], block.start > 0, dx[block], dW, db)
            del logits  # or two blocks would be held at once
    return dx


def affine_loss_forward(
    x: Array, W: Array, b: Array | None, labels: Array, smoothing: float, for_dx_alone: bool = False
) -> tuple[Scalar, Saved]:
    counted = labels >= 0
    if not counted.all():  # padded rows are dropped, so they cost no work
        x, labels = x[counted], labels[counted]
    saved = _forward(OutputLoss(x, W, b, labels, smoothing), for_dx_alone)
    total = sum(float(losses.sum()) for losses in _losses(saved))
    return total / max(len(labels), 1), (saved, counted)


def affine_loss_backward(saved: Saved, dloss: float, dW: Array | None, db: Array | None) -> Array:
    saved, counted = saved
    dx = new(*saved.problem.x.shape)
    with overwriting(dW, is_matrix) as dW, overwriting(db, is_dense) as db:
        for block, logits in saved.parts(dW):
            logits.backward(dloss / max(len(dx), 1), block.start > 0, dx[block], dW, db)
            del logits
    if len(dx) == len(counted):
        return dx
    spread = new(len(counted), dx.shape[1])
    embedding_backward(np.flatnonzero(counted).astype(np.int64), dx, spread)
    return spread
