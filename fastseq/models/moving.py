"""Moves an array, or a whole model with its ties, between the host and a GPU."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from fastseq import checks
from fastseq.backends import devices
from fastseq.backends.contract import Array
from fastseq.layers.base import Layer
from fastseq.models.stack_model import StackModel
from fastseq.optim.gradients import find_ties

Device = Literal["cpu", "cuda"]


def _is_part(value: Any) -> bool:
    """Layers and models, whoever wrote them."""
    return (
        hasattr(value, "__dict__") and not callable(value) and (hasattr(value, "params") or hasattr(value, "forward"))
    )


def _change_arrays(value: Any, change: Callable[[Array], Array], seen: set[int]) -> Any:
    """Every float array within reach, in place wherever its holder allows."""
    if devices.is_array(value):
        return change(value) if value.dtype.kind == "f" else value
    if isinstance(value, tuple):
        parts = [_change_arrays(part, change, seen) for part in value]
        return (
            getattr(value, "_make", tuple)(parts)
            if any(a is not b for a, b in zip(parts, value, strict=True))
            else value
        )
    if id(value) in seen or not (isinstance(value, list | dict) or _is_part(value)):
        return value
    seen.add(id(value))
    if isinstance(value, Layer | StackModel):
        vars(value).update(value.__getstate__())  # which leaves out what forward saved
    holder: Any = value if isinstance(value, list | dict) else vars(value)
    for key in range(len(holder)) if isinstance(holder, list) else list(holder):
        holder[key] = _change_arrays(holder[key], change, seen)
    return value


def _moved(x: Any, move: Callable[[Any], Array]) -> Any:
    if not hasattr(x, "params"):
        return move(x)
    arrays: list[Array] = []
    _change_arrays(x, lambda array: arrays.append(array) or array, set())  # type: ignore[func-returns-value]
    copies: list[Array] = []  # all are made before the model is touched, since memory may run out
    for i, (first, transposed) in enumerate(find_ties(arrays)):
        copies.append(move(arrays[i]) if first == i else copies[first].T if transposed else copies[first])
    by_id = dict(zip(map(id, arrays), copies, strict=True))
    return _change_arrays(x, lambda array: by_id[id(array)], set())


def to_cpu(x: Any) -> Any:
    """An array as a NumPy array, or itself if it is one. A layer or a model is moved in place, and returned."""
    return _moved(x, devices.to_cpu)


def to_gpu(x: Any) -> Any:
    """An array as a CuPy array, or itself if it is one. A layer or a model is moved in place, and returned."""
    return _moved(x, devices.usable_cupy().asarray)


def mover(device: Device) -> Callable[[Any], Any]:
    """For a model that is yet to be made on the host. A missing GPU is reported now, before that work."""
    if checks.choice("device", device, get_args(Device)) == "cpu":
        return lambda model: model
    devices.usable_cupy()
    return to_gpu
