"""Moves an array, or a whole model with its ties, between the host and a GPU."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from fastseq import checks
from fastseq.backends import devices
from fastseq.backends.contract import Array
from fastseq.backends.quantized import Quantized
from fastseq.layers.protocol.arrays_within import convert

Device = Literal["cpu", "cuda"]


def _moved(x: Any, move: Callable[[Any], Array]) -> Any:
    if not hasattr(x, "params"):
        return move(x)
    convert(x, move)
    return x


def to_cpu(x: Any) -> Any:
    """An array as a NumPy array, or itself if it is one. A layer or a model is moved in place, and returned."""
    return _moved(x, devices.to_cpu)


def to_gpu(x: Any) -> Any:
    """An array as a CuPy array, or itself if it is one. A layer or a model is moved in place, and returned."""
    if any(isinstance(array, Quantized) for array in getattr(x, "params", [x])):
        raise ValueError("quantised weights run only on the CPU")
    return _moved(x, devices.usable_cupy().asarray)


def mover(device: Device) -> Callable[[Any], Any]:
    """For a model that is yet to be made on the host. A missing GPU is reported now, before that work."""
    if checks.choice("device", device, get_args(Device)) == "cpu":
        return lambda model: model
    devices.usable_cupy()
    return to_gpu
