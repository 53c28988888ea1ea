from typing import NamedTuple

import cupy
import numpy as np

from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.cuda.affine import affine_backward, affine_forward
from fastseq.backends.cuda.arrays import dense, dense_ids, new
from fastseq.backends.cuda.launcher import launch

BLOCK_SCORES = 64 << 20  # the fused loss keeps this many for backward, and past that forms them twice, in blocks


def sigmoid(x: Array) -> Array:
    out = new(len(x))
    launch("sigmoid", len(x), dense(x), out)
    return out


def softmax(x: Array) -> Array:
    out = new(*x.shape)
    launch("softmax", *x.shape, dense(x), out)
    return out


def likeliest(scores: Array, count: int) -> tuple[Array, Array]:
    log_probs, ids = new(len(scores), count), cupy.empty((len(scores), count), np.int64)
    launch("likeliest", *scores.shape, count, dense(scores), log_probs, ids)
    return log_probs, ids


def affine_likeliest(x: Array, W: Array, b: Array, count: int) -> tuple[Array, Array]:
    return likeliest(affine_forward(x, W, b), count)


class Rows:
    """What the loss keeps for each row. How many are scored stays on the device, so nothing waits."""

    def __init__(self, labels: Array, smoothing: float) -> None:
        self.labels, self.smoothing, self.counted = dense_ids(labels), smoothing, labels >= 0
        self.stats, self.losses = new(len(labels), 2), cupy.empty(len(labels), np.float64)
        self.count = cupy.maximum(self.counted.sum(dtype=np.int64), 1)

    def score(self, scores: Array, rows: slice = slice(None)) -> None:
        launch(
            "loss_forward",
            *scores.shape,
            scores,
            self.labels[rows],
            self.smoothing,
            self.stats[rows],
            self.losses[rows],
        )

    def mean(self) -> Scalar:
        return self.losses.sum() / self.count

    def gradient(self, scores: Array, dloss: float, rows: slice = slice(None)) -> Array:
        out, saved = new(*scores.shape), (self.labels[rows], self.smoothing, self.stats[rows])
        launch("loss_backward", out.size, out.shape[1], scores, *saved, dloss, self.count, out)
        return out


def loss_forward(scores: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
    scores, rows = dense(scores), Rows(labels, smoothing)
    rows.score(scores)
    return rows.mean(), (scores, rows)


def loss_backward(saved: Saved, dloss: float) -> Array:
    scores, rows = saved
    return rows.gradient(scores, dloss)


class Scored(NamedTuple):
    x: Array
    W: Array
    b: Array | None
    rows: Rows
    blocks: list[slice]
    last_scores: Array  # those of the last block


def affine_loss_forward(
    x: Array, W: Array, b: Array | None, labels: Array, smoothing: float, for_dx_alone: bool = False
) -> tuple[Scalar, Saved]:
    rows, height = Rows(labels, smoothing), max(BLOCK_SCORES // W.shape[1], 1)
    x = cupy.where(rows.counted[:, None], x, np.float32(0))
    blocks = [slice(first, first + height) for first in range(0, max(len(x), 1), height)]
    for block in blocks:
        rows.score(scores := affine_forward(x[block], W, b), block)
    return rows.mean(), Scored(x, W, b, rows, blocks, scores)


def affine_loss_backward(saved: Saved, dloss: float, dW: Array | None, db: Array | None) -> Array:
    x, W, b, rows, (*earlier, last), last_scores = saved
    dxs = [affine_backward(x[last], W, rows.gradient(last_scores, dloss, last), dW, db)]
    for block in reversed(earlier):
        dscores = rows.gradient(affine_forward(x[block], W, b), dloss, block)
        more_W = None if dW is None else new(*W.shape)
        more_b = None if db is None else new(len(db))
        dxs.insert(0, affine_backward(x[block], W, dscores, more_W, more_b))
        if dW is not None:
            dW += more_W
        if db is not None:
            db += more_b
    return cupy.concatenate(dxs) if earlier else dxs[0]
