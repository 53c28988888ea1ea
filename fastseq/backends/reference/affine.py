from fastseq.backends.contract import Array


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    return x @ W if b is None else x @ W + b


def affine_backward(x: Array, W: Array, dy: Array, dW: Array, db: Array | None) -> Array:
    dW[...] = x.T @ dy
    if db is not None:
        db[...] = dy.sum(axis=0)
    return dy @ W.T
