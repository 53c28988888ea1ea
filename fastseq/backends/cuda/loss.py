import cupy
import numpy as np

from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.cuda.affine import affine_backward, affine_forward
from fastseq.backends.cuda.arrays import dense, dense_ids, new
from fastseq.backends.cuda.launcher import launch

BLOCK_LOGITS = 64 << 20  # the fused loss keeps this many for backward, and recomputes any more in blocks


def sigmoid(x: Array) -> Array:
    out = new(len(x))
    launch("sigmoid", len(x), dense(x), out)
    return out


def softmax(x: Array) -> Array:
    out = new(*x.shape)
    launch("softmax", *x.shape, dense(x), out)
    return out


def likeliest(logits: Array, count: int) -> tuple[Array, Array]:
    log_probs, ids = new(len(logits), count), cupy.empty((len(logits), count), np.int64)
    launch("likeliest", *logits.shape, count, dense(logits), log_probs, ids)
    return log_probs, ids


def affine_likeliest(x: Array, W: Array, b: Array, count: int) -> tuple[Array, Array]:
    return likeliest(affine_forward(x, W, b), count)


class RowLosses:
    """The loss's state for each row. The count of labelled rows stays on the device, so the host never waits."""

    def __init__(self, labels: Array, smoothing: float) -> None:
        self.labels, self.smoothing, self.counted = dense_ids(labels), smoothing, labels >= 0
        self.stats, self.losses = new(len(labels), 2), cupy.empty(len(labels), np.float64)
        self.count = cupy.maximum(self.counted.sum(dtype=np.int64), 1)

    def _arguments(self, rows: slice) -> tuple[Array, float, Array]:
        return self.labels[rows], self.smoothing, self.stats[rows]

    def forward(self, logits: Array, rows: slice = slice(None)) -> None:
        launch("loss_forward", *logits.shape, logits, *self._arguments(rows), self.losses[rows])

    def mean(self) -> Scalar:
        return self.losses.sum() / self.count

    def gradient(self, logits: Array, dloss: float, rows: slice = slice(None)) -> Array:
        out = new(*logits.shape)
        launch("loss_backward", out.size, out.shape[1], logits, *self._arguments(rows), dloss, self.count, out)
        return out


def loss_forward(logits: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
    logits, rows = dense(logits), RowLosses(labels, smoothing)
    rows.forward(logits)
    return rows.mean(), (logits, rows)


def loss_backward(saved: Saved, dloss: float) -> Array:
    logits, rows = saved
    return rows.gradient(logits, dloss)


def affine_loss_forward(
    x: Array, W: Array, b: Array | None, labels: Array, smoothing: float, for_dx_alone: bool = False
) -> tuple[Scalar, Saved]:
    rows, height = RowLosses(labels, smoothing), max(BLOCK_LOGITS // W.shape[1], 1)
    x = cupy.where(rows.counted[:, None], x, np.float32(0))
    blocks = [slice(first, first + height) for first in range(0, max(len(x), 1), height)]
    for block in blocks:
        rows.forward(logits := affine_forward(x[block], W, b), block)
    return rows.mean(), (x, W, b, rows, blocks, logits)


def affine_loss_backward(saved: Saved, dloss: float, dW: Array | None, db: Array | None) -> Array:
    x, W, b, rows, (*earlier, last), last_logits = saved
    dxs = [affine_backward(x[last], W, rows.gradient(last_logits, dloss, last), dW, db)]
    for block in reversed(earlier):
        dlogits = rows.gradient(affine_forward(x[block], W, b), dloss, block)
        more_W = None if dW is None else new(*W.shape)
        more_b = None if db is None else new(len(db))
        dxs.insert(0, affine_backward(x[block], W, dlogits, more_W, more_b))
        if dW is not None:
            dW += more_W
        if db is not None:
            db += more_b
    return cupy.concatenate(dxs) if earlier else dxs[0]
