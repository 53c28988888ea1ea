from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import array_module
from fastseq.backends.reference.elementwise import sigmoid


def embedding_forward(W: Array, ids: Array) -> Array:
    return W[ids]


def embedding_backward(ids: Array, dy: Array, dW: Array) -> None:
    dW[...] = 0
    array_module(dW).add.at(dW, ids, dy)


def bag_sums(W: Array, ids: Array, weights: Array) -> Array:
    return (W[ids] * weights[:, :, None]).sum(axis=1)


def bag_dots(W: Array, ids: Array, x: Array) -> Array:
    return (W[ids] * x[:, None]).sum(axis=2)


def bag_scatter(ids: Array, weights: Array, x: Array, dW: Array, accumulate: bool = False) -> None:
    if not accumulate:
        dW[...] = 0
    array_module(dW).add.at(dW, ids, weights[:, :, None] * x[:, None])


def sparse_scatter(ids: Array, weights: Array, x: Array, dW: Array, stale: Array) -> None:
    dW[stale] = 0
    bag_scatter(ids, weights, x, dW, accumulate=True)


def sampled_loss(W: Array, ids: Array, x: Array, positives: int) -> tuple[Scalar, Array]:
    xp = array_module(x)
    signs = xp.where(xp.arange(ids.shape[1]) < positives, -1, 1).astype(x.dtype)
    wrong_logits = signs * bag_dots(W, ids, x)
    return float(xp.logaddexp(0, wrong_logits).sum(dtype=xp.float64)), signs * sigmoid(wrong_logits)
