"""Converts any optimizer's state to JSON and named arrays, as far as its attributes hold plain data."""

from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, on_device_of, to_cpu
from fastseq.optim.base import Optimizer

Layout = dict[str, Any]  # maps each attribute to a number, a string, None, or {kind: content} for anything else
MAX_POSITIONS = 1_000_000  # a larger dict key is assumed to be an id(), which is meaningless in another process
_STATELESS = FunctionType | BuiltinFunctionType | ModuleType | np.ufunc | type


class OptimizerState(NamedTuple):
    layout: Layout
    tensors: dict[str, Array]  # keyed by the names used in the layout
    unsaved: list[str]  # the attributes that could not be serialised


class _NotSerializableError(Exception):
    pass


def _memory_id(x: Array) -> int:
    return id(x if getattr(x, "base", None) is None else x.base)


def _is_inner_optimizer(value: Any) -> bool:
    return hasattr(value, "update") and hasattr(value, "__dict__") and not isinstance(value, Mapping | set)


def _is_plain_key(key: Any) -> bool:
    return type(key) is str or (type(key) is int and 0 <= key < MAX_POSITIONS)


def _settings_of(optimizer: Any) -> tuple[str, ...]:
    """Names the hyperparameters, which are not saved. In a custom optimizer they cannot be told from state."""
    return (*optimizer._setting_names, "lr_scales", "weight_decays") if isinstance(optimizer, Optimizer) else ()


class _Capture:
    def __init__(self, weights: Sequence[Array]) -> None:
        self._weights_memory = set(map(_memory_id, weights))
        self._seen: set[int] = set()
        self.tensors: dict[str, Array] = {}
        self.unsaved: list[str] = []

    def attributes(self, optimizer: Any, path: str, skipped: Sequence[str] = ()) -> Layout:
        self._seen.add(id(optimizer))
        slots = [slot for kind in type(optimizer).__mro__ for slot in vars(kind).get("__slots__", ())]
        if slots or not hasattr(optimizer, "__dict__"):
            self.unsaved.append(f"{path}.__slots__")
        layout = {}
        for name, value in getattr(optimizer, "__dict__", {}).items():
            if name in skipped or name in _settings_of(optimizer) or isinstance(value, _STATELESS):
                continue
            tensors: dict[str, Array] = {}
            try:
                if _is_inner_optimizer(value) and id(value) not in self._seen:
                    layout[name] = {"optimizer": self.attributes(value, f"{path}.{name}")}
                else:
                    layout[name] = self._serialize(value, f"{path}.{name}", tensors)
                self.tensors |= tensors
            except (_NotSerializableError, RecursionError):
                self.unsaved.append(f"{path}.{name}")
        return layout

    def _serialize(self, value: Any, path: str, tensors: dict[str, Array]) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if is_array(value) or isinstance(value, np.generic):
            # A model weight is not saved here, because the restored copy would not share the model's memory.
            if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8 or _memory_id(value) in self._weights_memory:
                raise _NotSerializableError
            tensors[path] = value if is_array(value) else np.asarray(value)
            return {"array" if is_array(value) else "scalar": path}
        if type(value) in (list, tuple):
            items = [self._serialize(item, f"{path}.{i}", tensors) for i, item in enumerate(value)]
            return {type(value).__name__: items}
        if type(value) is dict and all(map(_is_plain_key, value)):
            return {"dict": [[key, self._serialize(item, f"{path}.{key!r}", tensors)] for key, item in value.items()]}
        raise _NotSerializableError


def capture(optimizer: Any, weights: Sequence[Array]) -> OptimizerState:
    """Returns the optimizer's state without `lr`. The arrays are the optimizer's own, not copies."""
    found = _Capture(weights)
    layout = found.attributes(optimizer, "optimizer", skipped=["lr"])
    return OptimizerState(layout, found.tensors, found.unsaved)


def holds_arrays(optimizer: Any) -> bool:
    """Returns whether the optimizer has, or may have, per-weight state."""
    state = capture(optimizer, ())
    return bool(state.tensors or state.unsaved)


def _deserialize(serialized: Any, tensors: Mapping[str, Array], like: Array) -> Any:
    if not isinstance(serialized, dict):
        return serialized
    ((kind, content),) = serialized.items()
    if kind == "array":
        array = tensors[content]
        return on_device_of(like, array) if array.dtype.kind == "f" else array
    if kind == "scalar":
        return to_cpu(tensors[content])[()]
    if kind == "dict":
        return {key: _deserialize(item, tensors, like) for key, item in content}
    items = [_deserialize(item, tensors, like) for item in content]
    return tuple(items) if kind == "tuple" else items


def restore(optimizer: Any, layout: Layout, tensors: Mapping[str, Array], like: Array) -> None:
    """Restores a captured state. Float arrays are moved to the device of `like`."""
    for name, serialized in layout.items():
        if not isinstance(serialized, dict) or "optimizer" not in serialized:
            vars(optimizer)[name] = _deserialize(serialized, tensors, like)
        elif _is_inner_optimizer(inner := getattr(optimizer, name, None)):
            restore(inner, serialized["optimizer"], tensors, like)
        else:
            raise ValueError(
                f"its optimizer wrapped another one in {name}, but this {type(optimizer).__name__} does not"
            )
