"""Arrays that end at an unreadable page, so that a kernel that runs past one crashes the test."""

import ctypes
import mmap
import os

import numpy as np


def guarded(x, order="C"):
    x = np.asarray(x)
    if os.name != "posix" or x.size == 0:
        return x.copy(order)
    length = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, length + mmap.PAGESIZE)
    guard_page = ctypes.addressof(ctypes.c_char.from_buffer(memory, length))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    result = np.ndarray(x.shape, x.dtype, memory, length - x.nbytes, order=order)
    result[...] = x
    return result
