"""Moves an array, or a whole model with its ties, between the host and a GPU."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from fastseq import checks
from fastseq.backends import devices
from fastseq.backends.compressed import floats_of, is_quantized_weight
from fastseq.backends.contract import Array
from fastseq.backends.cpu.precision import refuse_bf16_on_gpu
from fastseq.layers.arrays import convert, widen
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
    """Move an array, a layer or a model to the CPU.

    Parameters
    ----------
    x : array, or object with `params`
        A layer or a model is moved in place, as by `to_gpu`.

    Returns
    -------
    NumPy array, layer or model
        The array's values in NumPy. A NumPy array, a layer or a model is returned itself.
    """
    return _moved(x, devices.to_cpu)


def to_gpu(x: Any) -> Any:
    """Move an array, a layer or a model to the GPU.

    A layer runs on the device that holds its weights. See :doc:`/docs/scaling` for a guide.

    Parameters
    ----------
    x : array, or object with `params`
        A layer or a model, including one of your own, is moved in place. All the float arrays in it and in its
        sublayers are moved, and tied weights stay tied. Weights in bfloat16 become float32, and stay frozen.

    Returns
    -------
    CuPy array, layer or model
        The array's values in CuPy. A CuPy array, a layer or a model is returned itself.

    Raises
    ------
    ImportError
        If CuPy is not installed.
    OSError
        If there is no usable GPU.
    ValueError
        If the weights are quantised. These run only on the CPU.

    Notes
    -----
    Arrays that you took from `params` before the move no longer belong to the model. An optimizer's state follows the
    weights at its next update.
    """
    if kinds := {W.format for W in getattr(x, "params", [x]) if is_quantized_weight(W)}:
        raise ValueError(f"{min(kinds)} weights run only on the CPU; use float32 weights on a GPU")
    cupy = devices.usable_cupy()
    if hasattr(x, "params"):
        widen(x, x.params)
    return _moved(floats_of(x, np.float32), cupy.asarray)


def mover(device: Device) -> Callable[[Any], Any]:
    """Returns the function that moves a model there. A missing GPU is reported now, before the model is built."""
    if checks.choice("device", device, get_args(Device)) == "cpu":
        return lambda model: model
    refuse_bf16_on_gpu()
    devices.usable_cupy()
    return to_gpu
