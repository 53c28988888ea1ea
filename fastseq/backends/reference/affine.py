import numpy as np

from fastseq.backends.compressed import GROUP_DEPTHS, floats_of, is_quantized_weight
from fastseq.backends.contract import Activation, Array, Saved
from fastseq.backends.reference.elementwise import FUNCTIONS

INPUT_GROUP = 32


def _rounded_rows(x: Array, group: int, limits_sums: bool) -> Array:
    """Rounds each group of a row to integers up to 127 times a scale. The integers are chosen in float32."""
    R, D = x.shape
    count = -(-D // group)
    groups = np.pad(x.astype(np.float32), [(0, 0), (0, count * group - D)]).reshape(R, count, group)
    largest = np.abs(groups).max(axis=2, keepdims=True, initial=2.0**-100)
    with np.errstate(invalid="ignore"):  # a group with an infinity or a NaN becomes all NaN
        if limits_sums:  # of the pairs whose products the kernel adds in 16 bits
            for first in 0, 1:
                sums = groups[..., first::4] + groups[..., first + 2 :: 4]
                largest = np.maximum(largest, np.abs(sums).max(axis=2, keepdims=True))
        rounded = np.rint(groups * (127 / largest)).astype(x.dtype) * (largest / 127)
    return rounded.reshape(R, count * group)[:, :D]


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    if is_quantized_weight(W):
        x = _rounded_rows(x, INPUT_GROUP, limits_sums=True)
    W = floats_of(W, x.dtype)
    return x @ W if b is None else x @ W + b


def affine_backward(x: Array, W: Array, dy: Array, dW: Array | None, db: Array | None, slopes: Saved = None) -> Array:
    if dW is not None:
        dW[...] = x.T @ dy
    if db is not None:
        db[...] = dy.sum(axis=0)
    if is_quantized_weight(W):
        dy = _rounded_rows(dy, INPUT_GROUP, limits_sums=True)
        W = _rounded_rows(floats_of(W, dy.dtype), GROUP_DEPTHS[8], limits_sums=False)
    dx = dy @ floats_of(W, dy.dtype).T
    return dx if slopes is None else dx * slopes


def matmul(a: Array, b: Array, out: Array, factor: float, accumulate: bool) -> None:
    out[...] = factor * (a @ b) + (out if accumulate else 0)


def activated_affine(
    x: Array, W: Array, b: Array | None, activation: Activation, for_backward: bool = True
) -> tuple[Array, Saved]:
    activated = FUNCTIONS[activation](affine_forward(x, W, b))
    return activated.value, activated.slope if for_backward else None
