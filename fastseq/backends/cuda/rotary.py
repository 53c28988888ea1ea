"""RoPE reads and writes any strides, so it runs in place on the queries and keys of a wider projection."""

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cuda.arrays import changing, dense, dense_ids
from fastseq.backends.cuda.launcher import launch


def rotate(x: Array, cos_sin: Array, positions: Array, inverse: bool, out: Array) -> None:
    sizes = x.size // 2, x.shape[1] // 2, cos_sin.shape[1] // 2
    with changing(out, out.dtype == np.float32) as target:
        launch("rotate", *sizes, x[None, None], dense(cos_sin), dense_ids(positions), inverse, target[None, None])
