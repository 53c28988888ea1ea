"""The same values, lying differently in memory."""

import numpy as np


def unaligned(x):
    result = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    result[...] = x
    return result


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


DISGUISES = {
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "half of a wider array": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "reversed first axis": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "explicit byte order": lambda x: x.view(x.dtype.newbyteorder().newbyteorder()),
}
