from typing import get_args

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array
from fastseq.layers.base import Layer, as_rows, as_weight

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


class FeedForward(Layer):
    """activation(x W1 + b1) W2 + b2, over the last axis of x. W1 is (D, F) and W2 is (F, H).

    The activation is "relu", "gelu" (with erf), "gelu_tanh" (its usual approximation) or "swish".
    """

    def __init__(self, W1: Array, b1: Array, W2: Array, b2: Array, activation: Activation = "relu") -> None:
        super().__init__(W1, b1, W2, b2)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)

    def _check_weights(self) -> list[Array]:
        W1 = as_weight("W1", self.params[0], ("D", "F"))
        b1 = as_weight("b1", self.params[1], W1.shape[1:], W1)
        W2 = as_weight("W2", self.params[2], (len(b1), "H"), W1)
        return [W1, b1, W2, as_weight("b2", self.params[3], W2.shape[1:], W1)]

    def _forward(self, x: Array) -> Array:
        weights, backend, self._saved = self._weights(), backend_for(x), None
        y, saved = backend.feed_forward(x, weights, checks.choice("activation", self.activation, ACTIVATIONS))
        self._saved = backend, saved, weights, x.shape
        return y

    def _backward(self, dy: Array) -> Array:
        backend, saved, weights, _ = self._recall()
        return backend.feed_forward_backward(saved, dy, self._checked_grads(weights))

    def forward(self, x: ArrayLike) -> Array:
        W1, *_, b2 = self._weights()
        x = checks.floats("x", x, like=W1)
        checks.shape("x", x, (*x.shape[:-1], len(W1)))
        y = self._forward(as_rows(x))
        self._saved = *self._saved[:-1], x.shape
        return y.reshape(*x.shape[:-1], len(b2))

    def backward(self, dout: ArrayLike) -> Array:
        *_, (W1, *_, b2), shape = self._recall()
        return self._backward(as_rows(checks.floats("dout", dout, (*shape[:-1], len(b2)), W1))).reshape(shape)

    def __repr__(self) -> str:
        (D, F), H = self.params[0].shape, len(self.params[3])
        return f"{type(self).__name__}({D} -> {F} -> {H}, {self.activation})"
