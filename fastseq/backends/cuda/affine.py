"""Matmuls go to cuBLAS through `cupy.dot`, which takes a transposed matrix without copying it."""

import cupy

from fastseq.backends.contract import Activation, Array, Saved
from fastseq.backends.cuda.arrays import changing, dense, is_dense, new
from fastseq.backends.cuda.elementwise import FUNCTIONS, IDENTITY
from fastseq.backends.cuda.launcher import MOST_THREADS, WARP, WORK_PER_THREAD, launch

BAND_ROWS = 64


def dot(a: Array, b: Array, out: Array | None = None) -> Array:
    out = new(len(a), b.shape[1]) if out is None else out
    if is_dense(out):
        cupy.dot(a, b, out=out)
    elif is_dense(out.T):  # a tied weight's gradient
        cupy.dot(b.T, a.T, out=out.T)
    else:
        out[...] = cupy.dot(a, b)
    return out


def matmul(a: Array, b: Array, out: Array, factor: float, accumulate: bool) -> None:
    result = dot(a, b)
    result *= factor
    if accumulate:
        out += result
    else:
        out[...] = result


def column_sums(x: Array, factors: Array | None, out: Array) -> None:
    """A tall x is summed in bands first, since its columns alone are too few to occupy a GPU."""

    def sum_bands(x: Array, factors: Array | None, band: int, sums: Array) -> None:
        blocks = len(sums) * -(-len(out) // WARP)
        launch("column_sums", blocks, MOST_THREADS * WORK_PER_THREAD, *x.shape, band, dense(x), factors, sums)

    if len(x) > 2 * BAND_ROWS:
        sum_bands(x, factors, BAND_ROWS, bands := new(-(-len(x) // BAND_ROWS), len(out)))
        x, factors = bands, None
    with changing(out) as sums:
        sum_bands(x, factors, len(x), sums[None])


def _finished(y: Array, b: Array | None, activation: Activation | None = None, slopes: Array | None = None) -> Array:
    function = IDENTITY if activation is None else FUNCTIONS[activation]
    launch("bias_activate", y.size, y.shape[1], y, dense(b), function, slopes)
    return y


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    return dot(x, W) if b is None else _finished(dot(x, W), b)


def affine_backward(x: Array, W: Array, dy: Array, dW: Array | None, db: Array | None, slopes: Saved = None) -> Array:
    if dW is not None:
        dot(x.T, dy, dW)
    if db is not None:
        column_sums(dy, None, db)
    dx = dot(dy, W.T)
    if slopes is not None:
        dx *= slopes
    return dx


def activated_affine(
    x: Array, W: Array, b: Array | None, activation: Activation, for_backward: bool = True
) -> tuple[Array, Saved]:
    slopes = new(len(x), W.shape[1]) if for_backward else None
    return _finished(dot(x, W), b, activation, slopes), slopes
