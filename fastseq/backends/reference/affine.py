from fastseq.backends.contract import Activation, Array, Saved
from fastseq.backends.reference.elementwise import FUNCTIONS


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    return x @ W if b is None else x @ W + b


def affine_backward(x: Array, W: Array, dy: Array, dW: Array | None, db: Array | None, slopes: Saved = None) -> Array:
    if dW is not None:
        dW[...] = x.T @ dy
    if db is not None:
        db[...] = dy.sum(axis=0)
    dx = dy @ W.T
    return dx if slopes is None else dx * slopes


def product(a: Array, b: Array, out: Array, factor: float, accumulate: bool) -> None:
    out[...] = factor * (a @ b) + (out if accumulate else 0)


def activated_affine(
    x: Array, W: Array, b: Array | None, activation: Activation, for_backward: bool = True
) -> tuple[Array, Saved]:
    activated = FUNCTIONS[activation](affine_forward(x, W, b))
    return activated.value, activated.slope if for_backward else None
