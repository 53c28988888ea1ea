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
    """Inside it, and in this thread alone, layers save nothing for `backward`. It is also a decorator."""
    token = _saving.set(False)
    try:
        yield
    finally:
        _saving.reset(token)


class SharedTrainFlag:
    """The `train_flg` of a block or a stack. Assigning to it sets the flag of every layer inside too."""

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
    """Sets the flag of exactly these layers."""
    for layer in layers:
        if type(getattr(type(layer), "train_flg", None)) is SharedTrainFlag:
            vars(layer)["train_flg"] = flag
        else:
            layer.train_flg = flag


# By thread, for each `no_dropout` that it is inside: the lock, and the layers that were switched off.
_entries: dict[int, list[tuple["threading.RLock", list[Any]]]] = {}


class no_dropout:
    """Inside it, `train_flg` is false throughout a layer. Afterwards each layer has its own flag back.

    Threads take turns in it for any one `Layer`, so each thread finds the flags, and any state, as it left them.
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
    """The other threads do not exist in the child, so they would never leave their `no_dropout`."""
    for thread in set(_entries) - {threading.get_ident()}:
        for _, switched_off in _entries.pop(thread):
            set_flags(switched_off, True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_flags_after_fork)
