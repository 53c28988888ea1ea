import numpy as np

from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, has_rows, new, overwriting, rows


def _lookup_arguments(W: Array, ids: Array) -> tuple[Array, Array]:
    """Returns the embedding matrix and the bags of ids (N, K) in the layout that the kernels need."""
    if not isinstance(W, CompressedWeight) and has_rows(W):
        return W, np.ascontiguousarray(ids)
    # Converting only the requested rows is cheaper than converting the whole matrix.
    return dense(W[ids.ravel()]), np.arange(ids.size, dtype=np.int64).reshape(ids.shape)


def embedding_forward(W: Array, ids: Array) -> Array:
    y = new(len(ids), W.shape[1])
    kernels.gather(*_lookup_arguments(W, ids[:, None]), y)
    return y


def embedding_backward(ids: Array, dy: Array, dW: Array) -> None:
    with overwriting(dW) as dW:
        kernels.scatter(dW, np.ascontiguousarray(ids[:, None]), None, rows(dy))


def bag_sums(W: Array, ids: Array, weights: Array) -> Array:
    sums = new(len(ids), W.shape[1])
    kernels.bag_sums(*_lookup_arguments(W, ids), dense(weights), sums)
    return sums


def bag_dots(W: Array, ids: Array, x: Array) -> Array:
    dots = new(*ids.shape)
    kernels.bag_dots(*_lookup_arguments(W, ids), rows(x), dots)
    return dots


def bag_scatter(ids: Array, weights: Array, x: Array, dW: Array, accumulate: bool = False) -> None:
    with overwriting(dW) as target:
        if accumulate and target is not dW:
            target[...] = dW
        kernels.scatter(target, np.ascontiguousarray(ids), dense(weights), rows(x), accumulate)


def sparse_scatter(ids: Array, weights: Array, x: Array, dW: Array, stale: Array) -> None:
    if has_rows(dW):
        kernels.sparse_scatter(dW, np.ascontiguousarray(ids), dense(weights), rows(x), np.ascontiguousarray(stale))
    else:
        bag_scatter(ids, weights, x, dW)


def sampled_loss(W: Array, ids: Array, x: Array, positives: int) -> tuple[Scalar, Array]:
    ddots, losses = new(*ids.shape), np.empty(len(ids))
    kernels.sampled_loss(*_lookup_arguments(W, ids), rows(x), positives, ddots, losses)
    return float(losses.sum()), ddots
