from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.backends.reference.affine import affine_forward


def softmax(x: Array) -> Array:
    exps = array_module(x).exp(x - x.max(axis=1, keepdims=True))
    return exps / exps.sum(axis=1, keepdims=True)


def likeliest(logits: Array, count: int) -> tuple[Array, Array]:
    xp = array_module(logits)
    ids = xp.argsort(-logits, axis=1, kind="stable")[:, :count].astype(xp.int64)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return xp.take_along_axis(shifted, ids, axis=1) - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True)), ids


def affine_likeliest(x: Array, W: Array, b: Array, count: int) -> tuple[Array, Array]:
    return likeliest(affine_forward(x, W, b), count)
