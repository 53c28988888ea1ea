# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Turns buffers into pointers, checks their sizes, and calls the C API without the GIL.

The layers raise the errors that users see. The checks here are the last guard before raw memory.
"""

import sys
from _thread import get_ident

cdef object empty, ndarray
from numpy import empty, ndarray

from cpython.buffer cimport (
    PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release,
    PyObject_GetBuffer,
)
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.math cimport isfinite
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset, strchr

from c_api cimport *  # fastseq.h, as declarations.py restates it

fs_init()

MAX_THREADS = FS_MAX_THREADS
IDLE_MEMORY_CAP = FS_IDLE_MEMORY_CAP
ATTENTION_STATS = FS_ATTENTION_STATS
CLASS_TILE = FS_CLASS_TILE
KEY_TILE = FS_KEY_TILE
MOST_RANKED = FS_MOST_RANKED

cdef int64_t calls_made = 0
cdef char NATIVE_ORDER = c"<" if sys.byteorder == "little" else c">"


def instruction_sets():
    names = []
    while fs_isa_name(len(names)):
        names.append(fs_isa_name(len(names)).decode())
    return names


def select_instruction_set(str name):
    fs_select_isa(instruction_sets().index(name))


def instruction_set():
    return fs_current_isa().decode()


def has_bf16():
    return fs_has_bf16()


def use_bf16(bint wanted):
    fs_want_bf16(wanted)


def uses_bf16():
    return fs_uses_bf16()


def set_threads(int threads):
    if not 1 <= threads <= FS_MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {FS_MAX_THREADS}")
    fs_set_threads(threads)


def get_threads():
    return fs_get_threads()


def set_cache_bytes(int64_t size):
    fs_set_cache_bytes(size)


def idle_memory():
    return fs_idle_memory()


def call_count():
    """Returns the number of kernel calls so far, so that tests can tell that the compiled path ran."""
    return calls_made


cdef dict tapes = {}  # for each thread, the list of calls that it has made, each a function and its arguments


def swap_tape(list calls):
    """Records this thread's decoding kernel calls in `calls`, or stops if it is None. Returns the previous list."""
    if not tapes and calls is None:
        return None
    before = tapes.pop(get_ident(), None)
    if calls is not None:
        tapes[get_ident()] = calls
    return before


cdef class Block:
    """Memory for an array, recycled when the last view of it is freed."""

    cdef void *data
    cdef Py_ssize_t size

    def __cinit__(self, Py_ssize_t size):
        self.data = fs_alloc(size) if size >= 0 else NULL
        if not self.data:
            raise MemoryError(f"cannot allocate {size:,} bytes")
        self.size = size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        fs_free(self.data)


include "binding/buffers.pxi"
include "binding/repeatable.pxi"

# The ops. fastseq.h has the shapes.
include "binding/matmul.pxi"
include "binding/bfloat16.pxi"
include "binding/quantized.pxi"
include "binding/windows.pxi"
include "binding/embedding.pxi"
include "binding/elementwise.pxi"
include "binding/norm.pxi"
include "binding/loss.pxi"
include "binding/recurrence.pxi"
include "binding/rotary.pxi"
include "binding/attention.pxi"
include "binding/update.pxi"
include "binding/sampling.pxi"
include "binding/small.pxi"


def trace(function, log):
    """Calls the function and returns how much of the float64 `log` it filled. No other thread may use the kernels."""
    cdef Call call = Call()
    cdef double *numbers = <double *>call.dense(log, WRITE, b"d", 8, (ANY,))
    fs_begin_trace(numbers, call.shape[0])
    try:
        function()
    finally:
        used = fs_end_trace()
    if used > call.shape[0]:
        raise ValueError(f"the trace needs a log of {used:,} numbers")
    return used
