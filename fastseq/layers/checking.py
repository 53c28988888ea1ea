"""Gradient checking: a layer's `backward` is compared with finite differences of its `forward`, in float64."""

import copy
import inspect
from collections.abc import Iterator
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, to_cpu
from fastseq.layers.arrays import convert
from fastseq.layers.base import Layer, packed_calls
from fastseq.layers.declarations import are_tokenwise, keywords_of
from fastseq.layers.sequences import Sequences
from fastseq.layers.sequential import Sequential
from fastseq.layers.shared_prefixes import SharedPrefixes
from fastseq.layers.tree import layers_in
from fastseq.layers.weight_lists import weights_of
from fastseq.optim.frozen import is_frozen
from fastseq.optim.gradients import remove_duplicate

TOLERANCE = 1e-5  # of a gradient's norm
STEPS = 1e-6, 1e-7, 1e-8  # a smaller one is tried in case the last crossed a kink, such as ReLU's
ROUNDING = 1e-14  # of the outputs, which the difference of two passes cannot resolve


class Claim(NamedTuple):
    """The gradient that backward gives for an array."""

    name: str
    array: Array
    gradient: Any


def check_gradients(layer: Any, *inputs: Any, **options: Any) -> None:
    """Check a layer's `backward` against finite differences of its `forward`.

    It checks the gradients of the float inputs, and of every weight that is not frozen. It works on a float64 copy on
    the CPU, so the layer is not changed. It returns None if the gradients are right.

    Parameters
    ----------
    layer : Layer
        Any layer or model, including one in the book's style.
    *inputs : array
        The positional arguments of `forward`.
    **options
        The keyword arguments of `forward`. You may pass `lengths` (N,) even if `forward` does not take it. The first
        input is then packed, and the layer runs on packed tokens as it would inside a block. With two or more
        sequences, this also detects a layer that mixes tokens from different sequences.

    Raises
    ------
    AssertionError
        If a gradient is wrong. The message names the weight or the input. It is also raised if `forward` changes its
        input or returns NaN or inf, if a layer mixes packed tokens that it should not, or if a hand-made `params` lacks
        the weights of a child.

    See Also
    --------
    check_decoding : Check that a language model decodes consistently.

    Examples
    --------
    >>> class Square(fastseq.Layer):
    ...     def forward(self, x):
    ...         self.save_for_backward(x)
    ...         return x**2
    ...
    ...     def backward(self, dout):
    ...         return dout * self.saved_for_backward()  # the factor of 2 is missing
    >>> fastseq.check_gradients(Square(), np.random.randn(4, 3))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
        ...
    AssertionError: the gradient of input 0 is off: ...
    """
    checks.layer("layer", layer)
    template = copy.deepcopy(layer)
    convert(template, lambda x: to_cpu(x).astype(np.float64))
    arguments = list(map(_in_float64, inputs))
    if _wants_packed(layer, arguments, options):
        seq = Sequences.of(arguments[0], options.pop("lengths", None))
        arguments[0] = seq.pack(arguments[0]).copy()
        options["seq"] = seq
        template = Sequential(template)  # which passes seq on if it is named, and reports the call
    state = np.random.get_state()
    try:
        Check(template, arguments, options).run()
    finally:
        np.random.set_state(state)


def _wants_packed(layer: Any, inputs: list[Any], options: dict[str, Any]) -> bool:
    """Return whether the layer can take this batch only as packed tokens with their `seq`."""
    keywords = keywords_of(layer)
    if not inputs or "seq" in options or "lengths" in keywords:
        return False
    inner = [each for each in layers_in(layer) if "seq" in keywords and hasattr(each, "forward")]
    seqs = [inspect.signature(each.forward).parameters.get("seq") for each in inner]
    needs_seq = any(seq is not None and seq.default is seq.empty for seq in seqs)
    return "lengths" in options or (needs_seq and np.ndim(inputs[0]) == 3)


def _in_float64(value: Any) -> Any:
    if not is_array(value):
        return value
    return to_cpu(value).astype(np.float64) if value.dtype.kind == "f" else to_cpu(value)


def _each(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [] if result is None else [result]


def _twin(layer: Any) -> Any:
    """Return a copy that shares the weights. Each pass gets one, so that no state or RNG state reaches the next."""
    np.random.seed(0)
    shared = [*getattr(layer, "params", ()), *getattr(layer, "grads", ())]
    return copy.deepcopy(layer, {id(array): array for array in shared})


class Check:
    def __init__(self, template: Any, inputs: list[Any], options: dict[str, Any]) -> None:
        self._template = template
        self._inputs = inputs
        self._options = options
        self._random = np.random.default_rng(0)

    def _forward(self, layer: Any) -> list[Array]:
        inputs = [x.copy() if is_array(x) else x for x in self._inputs]
        outputs = _each(layer.forward(*inputs, **self._options))
        if not outputs:
            raise AssertionError(f"{type(layer).__name__}.forward returned None")
        for before, after in zip(self._inputs, inputs, strict=True):
            if is_array(before) and not np.array_equal(before, after, equal_nan=before.dtype.kind == "f"):
                raise AssertionError(f"{type(layer).__name__}.forward changed its input, which others may still need")
        return [np.array(out) for out in outputs]

    def run(self) -> None:
        layer = _twin(self._template)
        context = copy_context()
        calls: list[tuple[Any, Array, Sequences]] = []
        context.run(packed_calls.set, calls)
        outputs = context.run(self._forward, layer)
        if not all(np.isfinite(out).all() for out in outputs):
            raise AssertionError(f"{type(layer).__name__}.forward gave NaN or inf, so it has no gradient to check")
        self._is_loss = len(outputs) == 1 and outputs[0].ndim == 0
        self._douts = [np.ones(()) if self._is_loss else self._random.standard_normal(out.shape) for out in outputs]
        self._noise = ROUNDING * (1 + sum(np.linalg.norm(out.ravel()) for out in outputs))

        self._backward(layer)
        _check_listed(layer)
        names = {id(child): name for name, child in Layer.named_layers(layer).items()}
        for child, x, seq in calls:  # the innermost layers come first
            if id(child) in names and is_array(x) and x.dtype.kind == "f" and x.shape[:-1] == (seq.rows,):
                _check_mixing(names[id(child)], child, x, seq)
        for claim in self._claims():  # from a second pass, which shows a backward that adds to the first
            self._check(claim, outputs)

    def _backward(self, layer: Any) -> list[Any]:
        takes_dout = bool(inspect.signature(layer.backward).parameters)
        return _each(layer.backward(*([1.0] * takes_dout if self._is_loss else [dout.copy() for dout in self._douts])))

    def _claims(self) -> Iterator[Claim]:
        layer = _twin(self._template)
        self._forward(layer)
        returned = self._backward(layer)
        floats = [i for i, x in enumerate(self._inputs) if is_array(x) and x.dtype.kind == "f"]
        if floats and not returned and not self._is_loss and self._options.get("needs_dx", True):
            raise AssertionError(f"{type(layer).__name__}.backward returned None, not the gradient of its input")
        for i, gradient in zip(floats, returned, strict=False):
            yield Claim(f"input {i}", self._inputs[i], gradient)

        names = {id(param): name for name, param in reversed(Layer.named_params(layer).items())}
        merged = remove_duplicate(getattr(layer, "params", []), getattr(layer, "grads", []))
        # From the top down, so that the first to be named is the nearest to the fault.
        for param, grad in reversed(list(zip(*merged, strict=True))):
            if not is_frozen(grad):
                yield Claim(names[id(param)], param, grad.copy())

    def _check(self, claim: Claim, outputs: list[Array]) -> None:
        """Compare along random directions, which reveal an error in any element."""
        if np.shape(claim.gradient) != claim.array.shape:
            raise AssertionError(
                f"{claim.name} has shape {claim.array.shape}, but its gradient has {np.shape(claim.gradient)}"
            )
        for _ in range(2):
            direction = self._random.standard_normal(claim.array.shape)
            claimed = float(np.sum(claim.gradient * direction))
            allowed = TOLERANCE * np.linalg.norm(np.ravel(claim.gradient))
            if not any(abs(self._slope(claim, direction, h) - claimed) <= allowed + self._noise / h for h in STEPS):
                raise AssertionError(
                    f"the gradient of {claim.name} is off: along a random direction backward gives {claimed:.6g}, "
                    f"but forward changes by {self._slope(claim, direction, STEPS[0]):.6g}; {self._hint(outputs)}"
                )

    def _hint(self, outputs: list[Array]) -> str:
        if any(out.dtype == np.float32 for out in outputs):
            return "forward gives float32 from float64, which is too coarse to check"
        return (
            "the fault is there or in a later layer: look for a wrong dx, a += where grads should be overwritten, "
            "a layer that runs twice in one pass, or one that expects (N, T, D) and needs OverTime"
        )

    def _slope(self, claim: Claim, direction: Array, step: float) -> float:
        original = claim.array.copy()
        ends = []
        for sign in 1, -1:
            claim.array[...] = original + sign * step * direction
            ends.append(self._forward(_twin(self._template)))
        claim.array[...] = original
        changes = (np.sum((up - down) * dout) for up, down, dout in zip(*ends, self._douts, strict=True))
        return float(sum(changes)) / (2 * step)


def _check_listed(layer: Any) -> None:
    """Raise if a hand-made `params` lacks a child's weights, which would be neither trained nor saved."""
    listed = {id(weight.param) for weight in weights_of(layer)}
    for name, child in Layer.named_layers(layer).items():
        for param, grad in zip(getattr(child, "params", ()), getattr(child, "grads", ()), strict=False):
            if id(param) not in listed and np.any(grad):
                raise AssertionError(f"the weights of {name} ({type(child).__name__}) are used, but are not in params")


def _check_mixing(name: str, layer: Any, x: Array, seq: Sequences) -> None:
    """Change one token, or one sequence if the layer takes `seq`, and raise if the output of any other changes."""
    is_declared = are_tokenwise(layer)
    takes_seq = "seq" in keywords_of(layer) and not is_declared
    if takes_seq and isinstance(seq, SharedPrefixes):  # its sequences do read one another's tokens
        return
    before = Layer().call(_twin(layer), x.copy(), seq=seq)
    if len(before) != len(x):  # it pools
        return
    count = len(seq.lengths) if takes_seq else len(x)
    for chosen in {0, count // 2, count - 1} if count else ():
        rows = seq.span(chosen) if takes_seq else slice(chosen, chosen + 1)
        nudged = x.copy()
        nudged[rows] += np.random.default_rng(0).standard_normal(x[rows].shape)
        changed = ~np.isclose(Layer().call(_twin(layer), nudged, seq=seq), before, rtol=1e-9, atol=1e-12)
        changed[rows] = False
        if changed.any():
            fault = "mixes tokens, but takes no seq, so it gets all the sequences end to end; wrap it in OverTime"
            if takes_seq:
                fault = "mixes sequences; seq.offsets says where each one starts"
            elif is_declared:
                fault = "mixes tokens, but declares that it is tokenwise"
            raise AssertionError(f"{name} ({type(layer).__name__}) {fault}")
