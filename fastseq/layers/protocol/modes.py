"""How a forward is run: whether it saves for backward, whether dropout falls, and whether it is a repeat."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fastseq.layers.protocol.parts import all_layers
from fastseq.layers.protocol.weight_lists import WeightOwner

_saving = ContextVar("saving", default=True)
saves_for_backward = _saving.get
recomputing = ContextVar("recomputing", default=False)  # while backward runs a block's forward again
is_recomputing = recomputing.get


@contextmanager
def no_backward() -> Iterator[None]:
    """Inside it, and in this thread alone, layers save nothing for `backward`. It is also a decorator."""
    token = _saving.set(False)
    try:
        yield
    finally:
        _saving.reset(token)


def flagged(root: Any) -> list[Any]:
    return [layer for layer in all_layers(root) if _has_flag(layer)]


def _has_flag(layer: Any) -> bool:
    declared = getattr(type(layer), "train_flg", None)
    read_only = isinstance(declared, property) and declared.fset is None
    return hasattr(layer, "train_flg") and not read_only


def set_flags(layers: list[Any], flag: bool) -> None:
    for layer in layers:
        if getattr(layer, "_passes_flag_down", False):  # its parts are in the list in their own right
            vars(layer)["train_flg"] = flag
        else:
            layer.train_flg = flag


def set_training(root: Any, flag: bool) -> None:
    set_flags(flagged(root), flag)


class no_dropout:
    """Inside it, `train_flg` is false all through a layer. Afterwards each part has its own back.

    Threads take turns in it for any one `Layer`, so each finds the flags, and any state, as it left them.
    """

    def __init__(self, layer: Any) -> None:
        self._flagged = flagged(layer)
        self._lock = threading.RLock()
        if isinstance(layer, WeightOwner):
            self._lock = vars(layer).setdefault("_inference_lock", self._lock)
        self._switched_off: list[list[Any]] = []  # for each time that it has been entered

    def __enter__(self) -> None:
        self._lock.acquire()
        training = [layer for layer in self._flagged if layer.train_flg]
        self._switched_off.append(training)
        set_flags(training, False)

    def __exit__(self, *error: object) -> None:
        set_flags(self._switched_off.pop(), True)
        self._lock.release()
