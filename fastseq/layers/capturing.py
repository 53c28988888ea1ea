"""Recording of the outputs and gradients of named layers, for hidden states and saliency."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.base import packed_calls
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer, matching_layers


@dataclass
class Captured:
    """Copies from a layer's last forward. Packed tokens are unpacked to (N, T, D), with zeros for padding."""

    output: Array
    gradient: Array | None = None  # of the loss with respect to the output, once backward has run
    seq: Sequences | None = None


def _copy(value: Any, seq: Sequences | None) -> Any:
    if isinstance(value, tuple):
        return tuple(_copy(item, seq) for item in value)
    if not is_array(value):
        return value
    is_packed = seq is not None and value.ndim == 2 and len(value) == seq.rows
    return (seq.unpack(value) if seq is not None and is_packed else value).copy()


def _recording_forward(
    forward: Any, layer: object, name: str, captured: dict[str, Captured], *args: Any, **kwargs: Any
) -> Any:
    out = forward(*args, **kwargs)
    # A layer that takes no `seq` has that of the last layer that was given one.
    seq = kwargs.get("seq") or next((seq for _, _, seq in reversed(packed_calls.get() or ())), None)
    # The record is an attribute, so a `Reuse` brings back the one that belongs to its own forward.
    captured[name] = vars(layer)["_captured"] = Captured(_copy(out, seq), None, seq)
    return out


def _recording_backward(backward: Any, layer: object, *args: Any, **kwargs: Any) -> Any:
    if args and (record := vars(layer).get("_captured")) is not None:
        record.gradient = _copy(args[0], record.seq)
    return backward(*args, **kwargs)


@contextmanager
def _tapped(name: str, layer: AnyLayer, captured: dict[str, Captured]) -> Iterator[None]:
    """Patch a layer to record its passes. It then loses its declarations, so neither fusion nor replay can skip it."""
    before = {key: value for key, value in vars(layer).items() if key in ("forward", "backward")}
    # Unlike a closure, a partial follows its layer into a deep copy.
    forward = update_wrapper(partial(_recording_forward, layer.forward, layer, name, captured), layer.forward)
    backward = update_wrapper(partial(_recording_backward, layer.backward, layer), layer.backward)
    vars(layer).update(forward=forward, backward=backward)
    try:
        yield
    finally:
        for key in "forward", "backward", "_captured":
            vars(layer).pop(key, None)
        vars(layer).update(before)


@contextmanager
def capture(model: AnyLayer, pattern: str) -> Iterator[dict[str, Captured]]:
    """Record the outputs of chosen layers and their gradients, in a ``with`` block.

    Use it to read hidden states, or to compute saliency. For gradients, run both `forward` and `backward` inside the
    block. The backward pass then reaches the chosen layers even if they are frozen.

    Parameters
    ----------
    model : Layer
        The model that contains the layers.
    pattern : str
        A name pattern, as described in `Layer`, such as ``"stack.blocks.*"``. If one match is inside another, only the
        outer one is recorded.

    Yields
    ------
    dict of str to record
        A dict that fills as the model runs, with a record under each layer's name. A record has these attributes:

        - ``output`` is a copy of the layer's output.
        - ``gradient`` is a copy of the gradient of the loss with respect to that output. It is None until `backward`.
        - ``seq`` is the `Sequences` of the batch, or None if the layer did not get packed tokens.

        Packed tokens are unpacked to (N, T, D), with zeros for padding. If a layer runs twice, as the embedding of
        `T5` does, the record is of its last run.

    Raises
    ------
    ValueError
        If the pattern matches no layer.

    Examples
    --------
    >>> model = fastseq.GPT(10, d_model=8, n_heads=2, n_layers=2, d_ff=16, max_len=4)
    >>> with fastseq.capture(model, "stack.blocks.*") as blocks:
    ...     loss = model.forward([[1, 2, 3]], [[2, 3, 4]])
    ...     model.backward()
    >>> list(blocks)
    ['stack.blocks.0', 'stack.blocks.1']
    >>> blocks["stack.blocks.1"].output.shape, blocks["stack.blocks.1"].gradient.shape
    ((1, 3, 8), (1, 3, 8))
    """
    captured: dict[str, Captured] = {}
    with ExitStack() as taps:
        taps.callback(packed_calls.reset, packed_calls.set(deque(maxlen=1)))
        for name, layer in matching_layers(model, pattern).items():
            taps.enter_context(_tapped(name, layer, captured))
        yield captured
