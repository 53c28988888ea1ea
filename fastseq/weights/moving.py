"""Moves an array, or a whole model with its ties, between the host and a GPU."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from fastseq import checks
from fastseq.backends import devices
from fastseq.backends.contract import Array
from fastseq.layers.base import Layer
from fastseq.layers.protocol.arrays_within import arrays_within, swap_arrays
from fastseq.layers.protocol.parts import TRANSIENT, all_layers
from fastseq.optim.frozen import is_frozen
from fastseq.optim.ties import find_ties

Device = Literal["cpu", "cuda"]


def convert(layer: Any, change: Callable[[Array], Array]) -> None:
    """Puts a changed copy in the place of each float array, and keeps ties. What forward saved is dropped."""
    arrays = [x for x in arrays_within(layer).values() if not is_frozen(x)]
    copies: list[Array] = []  # all are made before the layer is touched, since memory may run out
    for i, tie in enumerate(find_ties(arrays)):
        if tie.first == i:
            copies.append(change(arrays[i]))
        else:
            copies.append(copies[tie.first].T if tie.transposed else copies[tie.first])
    for part in all_layers(layer):
        if isinstance(part, Layer):
            for name in TRANSIENT - {"_given_lists", "_inference_lock"}:
                vars(part).pop(name, None)
    swap_arrays(layer, dict(zip(map(id, arrays), copies, strict=True)))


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
    return _moved(x, devices.usable_cupy().asarray)


def mover(device: Device) -> Callable[[Any], Any]:
    """For a model that is yet to be made on the host. A missing GPU is reported now, before that work."""
    if checks.choice("device", device, get_args(Device)) == "cpu":
        return lambda model: model
    devices.usable_cupy()
    return to_gpu
