"""Two products with an activation between them, applied to each row alone."""

from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import array_module
from fastseq.layers.activation import ACTIVATIONS, activation_layer
from fastseq.layers.affine import Activated, Affine, check_affine
from fastseq.layers.base import Layer, Remake, as_rows, offer_remake
from fastseq.layers.chain import Sequential
from fastseq.layers.links import can_pair, fusable_activation
from fastseq.layers.protocol.calling import fusable, result_of, run
from fastseq.layers.sequences import Sequences


class TwoProducts(Layer):
    """`up` and `down` are `Affine` layers. They may be swapped for any others, as may `activation`."""

    uses_cache = True
    up: Any
    activation: Any
    down: Any

    def _hold(self, W1: Array, b1: Array | None, W2: Array, b2: Array | None, activation: Any, halves: int) -> None:
        super().__init__()
        check_affine("W1", W1, "b1", b1, ("D", "F" if halves == 1 else "2 F"))
        if W1.shape[1] % halves:
            raise ValueError(f"W1 has shape {W1.shape}, but needs an even number of columns: the gate's, and the rest")
        check_affine("W2", W2, "b2", b2, (W1.shape[1] // halves, "H"))
        checks.same_device("W2", W2, W1)
        if hasattr(activation, "forward"):
            checks.layer("activation", activation)
        else:
            checks.choice("activation", activation, ACTIVATIONS)
        self.up = Affine(W1, b1)
        self.activation = activation
        self.down = Affine(W2, b2)
        self.train_flg = True

    def _named_activation(self) -> Activation | None:
        """Its name, if the kernels have it."""
        if self.activation in ACTIVATIONS:
            return self.activation
        if hasattr(self.activation, "forward"):
            return fusable_activation(self.activation)
        return checks.choice("activation", self.activation, ACTIVATIONS)  # which refuses it

    def _parts(self) -> list[Any]:
        return [self.up, self.activation, self.down]

    def _call_in_turn(self, middle: Any, x: ArrayLike, seq: Sequences | None) -> Array:
        chain = Sequential(self.up, middle, self.down, train_flg=self.train_flg)
        out = chain.forward(x, seq=seq)
        self._keep(chain, self._parts())
        return out

    def _taped_parts(self) -> list[Any] | None:
        return [self.up, self.down] if self._named_activation() and self._runs_as_ops() else None

    def _runs_as_ops(self) -> bool:
        return True

    def _let_go(self, x: Array, remake: Remake) -> None:
        offer_remake(self.up, x, remake)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        last = self._recall(parts_now=self._parts())
        if isinstance(last, Activated):
            return self.up.backward(self.down._backward_through(dout, last.slopes))
        return last.backward(dout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.up}, {self.activation}, {self.down})"


class FeedForward(TwoProducts):
    """activation(x W1 + b1) W2 + b2, over the last axis of x. W1 is (D, F) and W2 is (F, H). A bias may be None.

    The activation is "relu", "gelu" (with erf), "gelu_tanh" (its usual approximation), "swish", or any layer.
    """

    def __init__(
        self, W1: Array, b1: Array | None, W2: Array, b2: Array | None, activation: Activation | Layer = "relu"
    ) -> None:
        self._hold(W1, b1, W2, b2, activation, halves=1)

    def _runs_as_ops(self) -> bool:
        return can_pair(self.up, self.down)

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., D) -> (..., H): down(activation(up(x)))"""
        name = self._named_activation()
        if name is None or not can_pair(self.up, self.down):
            return self._call_in_turn(self.activation if name is None else activation_layer(name), x, seq)
        hidden = self.up._activated(x, name)
        out = self.down.forward(hidden.y, seq=seq)
        self._keep(hidden, self._parts())
        return out


class GatedFeedForward(TwoProducts):
    """(activation(x Wg + bg) * (x Wu + bu)) W2 + b2, as in Llama. W1 (D, 2 F) is Wg and Wu side by side.

    W2 is (F, H), and a bias may be None. The activations are those of `FeedForward`.
    """

    def __init__(
        self, W1: Array, b1: Array | None, W2: Array, b2: Array | None, activation: Activation | Layer = "swish"
    ) -> None:
        self._hold(W1, b1, W2, b2, activation, halves=2)

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., D) -> (..., H): down(activation(first half of up(x)) * second half of up(x))"""
        name = self._named_activation()
        if name is None:
            return self._call_in_turn(CustomGate(self.activation, self.train_flg), x, seq)
        gate = Gate(name)
        out = self._call_in_turn(gate, x, seq)
        gate.offer_result_to(self.down)
        return out


class Gate(Layer):
    """(..., 2 F) -> (..., F): activation(first half) * second half"""

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        x = _two_halves(x)
        self._keep(x)
        self._result = _gated(x, self.activation)
        return self._result

    def offer_result_to(self, reader: Any) -> None:
        result = vars(self).pop("_result")
        if self._saved is not None:
            offer_remake(reader, result, partial(_gated, self._saved, self.activation))

    @fusable
    def backward(self, dout: Array) -> Array:
        x = self._recall()
        dout = checks.floats("dout", dout, (*x.shape[:-1], x.shape[-1] // 2), x)
        return backend_for(x).gate_backward(as_rows(x), as_rows(dout), self.activation).reshape(x.shape)


def _gated(x: Array, activation: Activation) -> Array:
    rows = backend_for(x).gate(as_rows(x), activation)
    return rows if x.ndim == 2 else rows.reshape(*x.shape[:-1], x.shape[-1] // 2)


class Gating(NamedTuple):
    gate: Array
    values: Array


class CustomGate(Layer):
    """`Gate`, for an activation that the kernels lack."""

    def __init__(self, activation: Any, train_flg: bool) -> None:
        self.activation = activation
        self.train_flg = train_flg

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        x = _two_halves(x)
        first, values = array_module(x).split(x, 2, axis=-1)
        gate = result_of(self.activation, "forward", run(self.activation, first, seq, self.train_flg), first.shape, x)
        self._keep(Gating(gate, values))
        return gate * values

    @fusable
    def backward(self, dout: Array) -> Array:
        last: Gating = self._recall()
        dfirst = result_of(self.activation, "backward", self.activation.backward(dout * last.values), dout.shape, dout)
        return array_module(dout).concatenate([dfirst, dout * last.gate], axis=-1)


def _two_halves(x: ArrayLike) -> Array:
    x = checks.floats("the result of up", x)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"the result of up has shape {x.shape}, but needs an even width")
    return x
