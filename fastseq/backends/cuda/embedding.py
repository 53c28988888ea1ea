import cupy
import numpy as np

from fastseq.backends.contract import Array, Scalar
from fastseq.backends.cuda.arrays import changing, dense, dense_ids, new
from fastseq.backends.cuda.launcher import launch


def _sums(W: Array, ids: Array, weights: Array | None) -> Array:
    out = new(len(ids), W.shape[1])
    launch("bag_sums", out.size, ids.shape[1], W.shape[1], len(W), dense(W), dense_ids(ids), dense(weights), out)
    return out


def _scatter(ids: Array, weights: Array | None, x: Array, dW: Array, accumulate: bool) -> None:
    (V, D), bags = dW.shape, (dense_ids(ids), dense(weights), dense(x))
    with changing(dW) as target:
        if not accumulate:
            target.fill(0)
        launch("bag_scatter", ids.size * D, ids.shape[1], D, V, target, *bags)


def embedding_forward(W: Array, ids: Array) -> Array:
    return _sums(W, ids[:, None], None)


def embedding_backward(ids: Array, dy: Array, dW: Array) -> None:
    _scatter(ids[:, None], None, dy, dW, False)


def bag_sums(W: Array, ids: Array, weights: Array) -> Array:
    return _sums(W, ids, weights)


def bag_dots(W: Array, ids: Array, x: Array) -> Array:
    dots = new(*ids.shape)
    launch("bag_dots", ids.size, W.shape[1], ids.shape[1], len(W), dense(W), dense_ids(ids), dense(x), dots)
    return dots


def bag_scatter(ids: Array, weights: Array, x: Array, dW: Array, accumulate: bool = False) -> None:
    _scatter(ids, weights, x, dW, accumulate)


def sampled_loss(W: Array, ids: Array, x: Array, positives: int) -> tuple[Scalar, Array]:
    dots, losses = bag_dots(W, ids, x), cupy.empty(ids.size, np.float64)
    launch("sampled_loss", ids.size, ids.shape[1], positives, dots, losses)
    return losses.sum(), dots
