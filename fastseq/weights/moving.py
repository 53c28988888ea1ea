"""Moves an array, or a whole model with its ties, between the host and a GPU."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from fastseq import checks
from fastseq.backends import devices
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.layers.arrays import convert
from fastseq.layers.base import discard_forward
from fastseq.layers.tree import layers_in

Device = Literal["cpu", "cuda"]


def _moved(x: Any, move: Callable[[Any], Array]) -> Any:
    if not hasattr(x, "params"):
        return move(x)
    convert(x, move)
    discard_forward(*layers_in(x))
    return x


def to_cpu(x: Any) -> Any:
    """An array as a NumPy array, or itself if it is one. A layer or a model is moved in place, and returned."""
    return _moved(x, devices.to_cpu)


def to_gpu(x: Any) -> Any:
    """An array as a CuPy array, or itself if it is one. A layer or a model is moved in place, and returned."""
    if any(isinstance(array, CompressedWeight) for array in getattr(x, "params", [x])):
        raise ValueError("quantised weights run only on the CPU")
    return _moved(x, devices.usable_cupy().asarray)


def mover(device: Device) -> Callable[[Any], Any]:
    """Returns the function that moves a model there. A missing GPU is reported now, before the model is built."""
    if checks.choice("device", device, get_args(Device)) == "cpu":
        return lambda model: model
    devices.usable_cupy()
    return to_gpu
