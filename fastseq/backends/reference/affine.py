from fastseq.backends.contract import Array


def affine_forward(x: Array, W: Array, b: Array) -> Array:
    return x @ W + b


def affine_backward(x: Array, W: Array, dy: Array, dW: Array, db: Array) -> Array:
    dW[...] = x.T @ dy
    db[...] = dy.sum(axis=0)
    return dy @ W.T
