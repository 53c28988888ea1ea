"""Feed-forward layers: two linear layers with an activation between them, applied to each token on its own."""

from functools import partial
from typing import Any, cast

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import array_module
from fastseq.backends.tape import each_step
from fastseq.layers.activation import ACTIVATIONS, activation_layer
from fastseq.layers.affine import Affine, check_affine
from fastseq.layers.base import Layer, Remake
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import as_rows, checked_result
from fastseq.layers.reuse import refuse_repeats
from fastseq.layers.sequences import Sequences


class FeedForwardLayer(Layer):
    """`up` and `down` are `Affine` layers, and `activation` is a name. Any layer may replace any of the three."""

    train_flg = True
    _gathers_weights = True

    def __init__(
        self, W1: Array, b1: Array | None, W2: Array, b2: Array | None, activation: Activation | Layer, halves: int
    ) -> None:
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
        self.activation: Any = activation
        self.down = Affine(W2, b2)


class FeedForward(FeedForwardLayer):
    """The feed-forward layer of a Transformer, applied to each token on its own.

    ::

        y = activation(x @ W1 + b1) @ W2 + b2

    `Fresh.feed_forward` creates this layer with new weights.

    Parameters
    ----------
    W1 : array of shape (D, F)
    b1 : array of shape (F,) or None
    W2 : array of shape (F, H)
    b2 : array of shape (H,) or None
    activation : {"relu", "gelu", "gelu_tanh", "swish"} or layer, default "relu"
        ``"gelu"`` is the exact GELU, computed with erf, and ``"gelu_tanh"`` is its usual approximation. ``"swish"`` is
        `SiLU`.

    Attributes
    ----------
    up, down : Affine
        The first and the second linear layer. Any layer may replace either of them, or `activation`.

    See Also
    --------
    GatedFeedForward : The gated form, as in Llama.

    Examples
    --------
    >>> layer = fastseq.Fresh(8).feed_forward(32, "gelu")
    >>> layer.forward(np.random.randn(2, 5, 8)).shape
    (2, 5, 8)
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    fuses = frozenset({"remake"})

    def __init__(
        self, W1: Array, b1: Array | None, W2: Array, b2: Array | None, activation: Activation | Layer = "relu"
    ) -> None:
        super().__init__(W1, b1, W2, b2, activation, halves=1)

    def _can_fuse(self) -> bool:
        """Whether `up` can apply the activation, and `down` can apply its derivative in backward."""
        if not (isinstance(self.activation, str) and fuses(self.up, "activation") and fuses(self.down, "activation")):
            return False
        return self.up._weights()[0].dtype == self.down._weights()[0].dtype

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, remake: Remake | None = None) -> Array:
        """Apply the layer to the last axis of `x`.

        Parameters
        ----------
        x : array of shape (..., D)
        seq : Sequences, optional
            Passed on to the layers inside that take it.
        remake : callable, optional
            A function that recomputes `x`, so that the layer need not keep it for `backward`. Blocks pass this to save
            memory.

        Returns
        -------
        array of shape (..., H)
        """
        self.save_for_backward(None)
        if self._can_fuse():
            activation = None
            hidden = self.up.forward(x, seq=seq, activation=self.activation, remake=remake)
        else:
            activation = activation_layer(self.activation) if isinstance(self.activation, str) else self.activation
            refuse_repeats([self.up, activation, self.down])
            hidden = self.call(self.up, x, seq=seq, remake=remake)
            hidden = self.call(activation, hidden, seq=seq)
        out = self.call(self.down, hidden, seq=seq)
        self.save_for_backward([activation])
        return out

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `x` given `dout` (..., H)."""
        (activation,) = self.saved_for_backward()
        if activation is None:
            return self.up.backward(self.down.backward(dout, slopes=self.up.slopes), has_slopes=True)
        return self.up.backward(activation.backward(self.down.backward(dout)))


class GatedFeedForward(FeedForwardLayer):
    """A gated feed-forward layer, as in Llama. With the default activation, it is SwiGLU.

    ::

        y = (activation(x @ Wg + bg) * (x @ Wu + bu)) @ W2 + b2

    `Fresh.gated_feed_forward` creates this layer with new weights.

    Parameters
    ----------
    W1 : array of shape (D, 2 * F)
        ``Wg`` and ``Wu`` side by side.
    b1 : array of shape (2 * F,) or None
        ``bg`` followed by ``bu``.
    W2 : array of shape (F, H)
    b2 : array of shape (H,) or None
    activation : {"relu", "gelu", "gelu_tanh", "swish"} or layer, default "swish"
        The activation of the gate. The names mean the same as in `FeedForward`.

    Attributes
    ----------
    up, down : Affine
        The first and the second linear layer. Any layer may replace either of them, or `activation`.
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    fuses = frozenset({"remake"})

    def __init__(
        self, W1: Array, b1: Array | None, W2: Array, b2: Array | None, activation: Activation | Layer = "swish"
    ) -> None:
        super().__init__(W1, b1, W2, b2, activation, halves=2)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, remake: Remake | None = None) -> Array:
        """Map `x` (..., D) to (..., H). `seq` and `remake` are as in `FeedForward.forward`."""
        self.save_for_backward(None)
        halves = checks.floats("the result of up", self.call(self.up, x, seq=seq, remake=remake))  # (..., 2 F)
        if halves.ndim == 0 or halves.shape[-1] % 2:
            raise ValueError(f"the result of up has shape {halves.shape}, but needs an even width")
        if isinstance(self.activation, str):
            gate: Any = checks.choice("activation", self.activation, ACTIVATIONS)
            gated = partial(_gated, halves, gate)
            out = self.call(self.down, gated(), seq=seq, remake=gated)
        else:
            first, second = array_module(halves).split(halves, 2, axis=-1)
            gate = self.call(self.activation, first, seq=seq)
            gate = checked_result(self.activation, "forward", gate, first.shape, halves)
            out = self.call(self.down, each_step(gate.__mul__, second), seq=seq)
        self.save_for_backward((halves, gate))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `x` given `dout` (..., H)."""
        halves, gate = self.saved_for_backward()  # the gate is the activation's name, or else its result
        shape = *halves.shape[:-1], halves.shape[-1] // 2
        dgated = checked_result(self.down, "backward", self.down.backward(dout), shape, halves)
        if isinstance(gate, str):
            dhalves = backend_for(halves).gate_backward(as_rows(halves), as_rows(dgated), cast(Activation, gate))
        else:
            dfirst = self.activation.backward(dgated * halves[..., shape[-1] :])
            dfirst = checked_result(self.activation, "backward", dfirst, shape, halves)
            dhalves = array_module(halves).concatenate([dfirst, dgated * gate], axis=-1)
        return self.up.backward(dhalves.reshape(halves.shape))


def _gated(halves: Array, activation: Activation) -> Array:
    """Return ``activation(first half) * second half`` (..., F) of `halves` (..., 2 * F)."""
    rows = backend_for(halves).gate(as_rows(halves), activation)
    return rows.reshape(*halves.shape[:-1], rows.shape[1])
