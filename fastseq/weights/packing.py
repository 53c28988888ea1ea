"""A context manager that speeds up repeated inference with one model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.cpu.packing import keeping_packed
from fastseq.backends.devices import memory_of
from fastseq.layers.modes import no_backward

_lock = threading.Lock()
_open_contexts: list[list[Array]] = []  # for each, in any thread: the weights, and the arrays that they are views of
_locked: dict[int, Array] = {}  # by id: those that were writeable


def _can_lock(W: Array) -> bool:
    """NumPy refuses to make an array writeable again if its memory is a `bytes`, as after some unpickling."""
    return not isinstance(memory_of(W).base, bytes)


@contextmanager
def _read_only(weights: list[Array]) -> Iterator[None]:
    arrays = [*map(memory_of, weights), *weights]
    with _lock:
        _open_contexts.append(arrays)
        for x in arrays:
            if x.flags.writeable:
                x.flags.writeable = False
                _locked[id(x)] = x
    try:
        yield
    finally:
        with _lock:
            _open_contexts[:] = [others for others in _open_contexts if others is not arrays]
            in_use = {id(memory_of(x)) for others in _open_contexts for x in others}
            for x in list(_locked.values()):  # an owner comes before its views, as NumPy needs
                if id(memory_of(x)) not in in_use:
                    _locked.pop(id(x)).flags.writeable = True


@contextmanager
def packed(model: Any) -> Iterator[None]:
    """Keep a model's matrices in the kernels' memory layout, to speed up repeated inference.

    A matmul first copies its float32 matrix into the order that the kernel reads, unless the input has very few tokens.
    Inside this context manager, each copy is made once and kept. That helps when a step has a handful of tokens, as in
    a beam search or one short sentence. It does not help with a single token.

    Parameters
    ----------
    model : Layer

    Notes
    -----
    The copies take as much memory as the weights, so the commands make them only to classify or detect in eight
    or more images. The context also acts as `no_backward`, and the weights are read-only until it ends. Do not write to
    them through a view that you made earlier, because the copies would not change.

    The copies are used only in the current thread. Quantised matrices and models on a GPU gain nothing.

    Examples
    --------
    >>> model = fastseq.Llama(50, d_model=64, n_heads=2, n_layers=1, d_ff=128)
    >>> with fastseq.packed(model):
    ...     outputs = [fastseq.sample(model, [[i]] * 8, 5) for i in range(3)]
    """
    checks.layer("model", model)
    weights = [W for W in model.params if type(W) is np.ndarray and _can_lock(W)]
    with _read_only(weights), no_backward(), keeping_packed(weights):
        yield
