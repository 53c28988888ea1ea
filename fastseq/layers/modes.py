"""The two modes of a forward pass: whether it saves for backward, and whether dropout is on."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fastseq.layers.tree import layers_in

_saving = ContextVar("saving", default=True)
saves_for_backward = _saving.get


@contextmanager
def no_backward() -> Iterator[None]:
    """Stop layers from saving anything for `backward`, which reduces the memory that inference needs.

    Use it as a context manager, or as the decorator ``@fastseq.no_backward()``. It affects only the current thread.
    After a `forward` inside it, `backward` raises a `RuntimeError`, and so does an attention layer's `weights` method.
    It does not switch dropout off. Decoding and validation use it automatically.

    See Also
    --------
    no_dropout : Switch dropout off.

    Examples
    --------
    >>> model = fastseq.Rnnlm(vocab_size=10, wordvec_size=4, hidden_size=4)
    >>> with fastseq.no_backward():
    ...     logits = model.predict(np.array([[1, 2, 3]]))
    >>> logits.shape
    (1, 3, 10)
    """
    token = _saving.set(False)
    try:
        yield
    finally:
        _saving.reset(token)


class SharedTrainFlag:
    """Whether the layer is in training. Assigning to this flag also sets it in every layer inside."""

    def __set__(self, layer: object, flag: bool) -> None:
        set_flags([layer, *layers_with_flag(layer)], flag)


def layers_with_flag(root: object) -> list[Any]:
    found = []
    for layer in layers_in(root):
        declared = getattr(type(layer), "train_flg", None)
        is_read_only = isinstance(declared, property) and declared.fset is None
        if hasattr(layer, "train_flg") and not is_read_only:
            found.append(layer)
    return found


def set_flags(layers: list[Any], flag: bool) -> None:
    """Set the flag of exactly these layers, and not of their children."""
    for layer in layers:
        if type(getattr(type(layer), "train_flg", None)) is SharedTrainFlag:
            vars(layer)["train_flg"] = flag
        else:
            layer.train_flg = flag


# By thread, for each `no_dropout` that it is inside: the lock, and the layers that were switched off.
_entries: dict[int, list[tuple["threading.RLock", list[Any]]]] = {}


class no_dropout:
    """A context manager that switches off dropout in a layer or model.

    It sets `train_flg` to False in the layer and in every layer inside it. On exit, each one gets its previous value
    back. Decoding and validation use it automatically.

    Parameters
    ----------
    layer : Layer
        Any layer or model, including one in the book's style.

    See Also
    --------
    no_backward : Save nothing for the backward pass.

    Notes
    -----
    Only one thread at a time can be in this context for a given `Layer`, and the others wait. So the flags and the
    recurrent state do not change under a thread while it is inside.

    Examples
    --------
    >>> dropout = fastseq.TimeDropout(0.5)
    >>> with fastseq.no_dropout(dropout):
    ...     dropout.forward(np.ones(4))
    array([1., 1., 1., 1.])
    >>> dropout.train_flg
    True
    """

    def __init__(self, layer: object) -> None:
        self._layer = layer
        self._flagged = layers_with_flag(layer)

    def __enter__(self) -> None:
        # Each process has its own lock, since a fork does not copy the thread that may hold the parent's.
        lock = getattr(self._layer, "_thread_locks", {}).setdefault(os.getpid(), threading.RLock())
        lock.acquire()
        training = [layer for layer in self._flagged if layer.train_flg]
        _entries.setdefault(threading.get_ident(), []).append((lock, training))
        set_flags(training, False)

    def __exit__(self, *error: object) -> None:
        lock, switched_off = _entries[threading.get_ident()].pop()
        set_flags(switched_off, True)
        lock.release()


@contextmanager
def inferring(model: object) -> Iterator[None]:
    """Inference mode: dropout is off, and nothing is saved for backward."""
    with no_backward(), no_dropout(model):
        yield


def _restore_flags_after_fork() -> None:
    """Restore the flags that other threads switched off. Those threads do not exist in the child process."""
    for thread in set(_entries) - {threading.get_ident()}:
        for _, switched_off in _entries.pop(thread):
            set_flags(switched_off, True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_flags_after_fork)
