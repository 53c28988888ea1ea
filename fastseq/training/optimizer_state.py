"""Any optimizer's running state, as JSON and named arrays, so far as it lies plainly in its attributes."""

from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, on_device_of, to_cpu
from fastseq.optim.base import Optimizer

Layout = dict[str, Any]  # by attribute: a number, a string, None, or {kind: content} for anything else
MOST_POSITIONS = 1_000_000  # a larger key of a dict is taken for an id(), which means nothing in another process
_STATELESS = FunctionType | BuiltinFunctionType | ModuleType | np.ufunc | type


class OptimizerState(NamedTuple):
    layout: Layout
    tensors: dict[str, Array]  # by the names that the layout gives them
    unsaved: list[str]  # the attributes that are not plain


class _NotPlainError(Exception):
    pass


def _memory_id(x: Array) -> int:
    return id(x if x.base is None else x.base)


def _is_inner_optimizer(value: Any) -> bool:
    return hasattr(value, "update") and hasattr(value, "__dict__") and not isinstance(value, Mapping | set)


def _is_plain_key(key: Any) -> bool:
    return type(key) is str or (type(key) is int and 0 <= key < MOST_POSITIONS)


def _settings_of(optimizer: Any) -> tuple[str, ...]:
    """Those that the caller gives anew. In anyone else's optimizer, a setting cannot be told from state."""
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
                    layout[name] = self._described(value, f"{path}.{name}", tensors)
                self.tensors |= tensors
            except (_NotPlainError, RecursionError):
                self.unsaved.append(f"{path}.{name}")
        return layout

    def _described(self, value: Any, path: str, tensors: dict[str, Array]) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if is_array(value) or isinstance(value, np.generic):
            # A copy of one of the model's own arrays would no longer be the model's.
            if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8 or _memory_id(value) in self._weights_memory:
                raise _NotPlainError
            tensors[path] = value if is_array(value) else np.asarray(value)
            return {"array" if is_array(value) else "scalar": path}
        if type(value) in (list, tuple):
            items = [self._described(item, f"{path}.{i}", tensors) for i, item in enumerate(value)]
            return {type(value).__name__: items}
        if type(value) is dict and all(map(_is_plain_key, value)):
            return {"dict": [[key, self._described(item, f"{path}.{key!r}", tensors)] for key, item in value.items()]}
        raise _NotPlainError


def capture(optimizer: Any, weights: Sequence[Array]) -> OptimizerState:
    """The arrays are the optimizer's own, not copies. `lr` is left out."""
    found = _Capture(weights)
    layout = found.attributes(optimizer, "optimizer", skipped=["lr"])
    return OptimizerState(layout, found.tensors, found.unsaved)


def holds_arrays(optimizer: Any) -> bool:
    """Whether it has, or may have, state for each weight."""
    state = capture(optimizer, ())
    return bool(state.tensors or state.unsaved)


def _rebuilt(described: Any, tensors: Mapping[str, Array], like: Array) -> Any:
    if not isinstance(described, dict):
        return described
    ((kind, content),) = described.items()
    if kind == "array":
        array = tensors[content]
        return on_device_of(like, array) if array.dtype.kind == "f" else array
    if kind == "scalar":
        return to_cpu(tensors[content])[()]
    if kind == "dict":
        return {key: _rebuilt(item, tensors, like) for key, item in content}
    items = [_rebuilt(item, tensors, like) for item in content]
    return tuple(items) if kind == "tuple" else items


def restore(optimizer: Any, layout: Layout, tensors: Mapping[str, Array], like: Array) -> None:
    """Arrays of floats go to the device of `like`."""
    for name, described in layout.items():
        if not isinstance(described, dict) or "optimizer" not in described:
            vars(optimizer)[name] = _rebuilt(described, tensors, like)
        elif _is_inner_optimizer(inner := getattr(optimizer, name, None)):
            restore(inner, described["optimizer"], tensors, like)
        else:
            raise ValueError(f"its optimizer held another in {name}, but this {type(optimizer).__name__} does not")
