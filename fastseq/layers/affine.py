"""Linear layers. The attention, feed-forward and output layers all multiply by their weights through one of these."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array, Saved
from fastseq.layers.activation import ACTIVATIONS
from fastseq.layers.base import Layer, Remake
from fastseq.layers.helpers import as_rows, bias_of, derived, list_entry
from fastseq.layers.modes import saves_for_backward
from fastseq.layers.sequences import Sequences
from fastseq.optim.frozen import is_frozen


def check_affine(W_name: str, W: Array, b_name: str, b: Array | None, shape: checks.Shape = ("D", "H")) -> None:
    """Check a matrix and its bias. Errors use the names that the caller knows them by."""
    checks.weight(W_name, W, shape)
    if b is not None:
        checks.weight(b_name, b, W.shape[1:], W)


class Linear(Layer):
    """The base class of linear layers, which compute ``x @ W + b`` over the last axis. The bias is optional."""

    uses_cache = True
    replayable = True
    tokenwise = True
    # With "columns" and "loss", `SplitProjection` and `OutputLoss` may multiply by its weights themselves.
    # "overwrite" says that it keeps no reference to its results, so a caller may change them in place.
    fuses = frozenset({"activation", "remake", "columns", "loss", "overwrite"})
    _reads_compressed = True
    _needs_steps: ClassVar[bool] = False  # whether an input without `seq` must be (N, T, D)
    _input_name: ClassVar[str] = "x"

    @derived
    def x(self) -> Array | None:
        """The input of the last `forward`, or None if it was not kept."""
        x, _, remake, *_ = self._saved or [None] * 3
        return None if remake else x

    @property
    def slopes(self) -> Saved:
        """The derivatives of the last forward's fused `activation`, for the next layer's `backward`.

        :meta private:
        """
        *_, slopes = self._saved
        return slopes

    def forward(
        self,
        x: ArrayLike,
        *,
        seq: Sequences | None = None,
        activation: Activation | None = None,
        remake: Remake | None = None,
    ) -> Array:
        """Multiply the last axis of `x` by the weight matrix, and add the bias if there is one.

        Parameters
        ----------
        x : array of shape (..., D)
            `TimeAffine` needs the shape (N, T, D), unless `seq` is given.
        seq : Sequences, optional
            Says that `x` is packed tokens (R, D).
        activation : {"relu", "gelu", "gelu_tanh", "swish"}, optional
            An activation to apply to the result. It runs inside the matmul, which saves a pass over memory.
        remake : callable, optional
            A function that computes `x` again. If it is given and `W` is frozen, `x` is not kept for `backward`.

        Returns
        -------
        array of shape (..., H)
        """
        weights = self._weights()
        W = weights[0]
        b = weights[1] if len(weights) > 1 else None
        x = checks.floats(self._input_name, x, None, W)
        over_time = self._needs_steps and seq is None
        if over_time or not x.ndim or x.shape[-1] != len(W):
            checks.shape(self._input_name, x, ("N", "T", len(W)) if over_time else (*x.shape[:-1], len(W)))

        rows = x if x.ndim == 2 else as_rows(x)
        slopes = None
        if activation is None:
            y = backend_for(x).affine_forward(rows, W, b)
        else:
            checks.choice("activation", activation, ACTIVATIONS)
            y, slopes = backend_for(x).activated_affine(rows, W, b, activation, saves_for_backward())

        if remake is not None and self._own_grads and is_frozen(self._own_grads[0]):
            x = np.broadcast_to(np.zeros((), x.dtype), x.shape)  # only its shape is needed
        else:
            remake = None
        self.save_for_backward((x, weights, remake, activation, slopes))
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], y.shape[1])

    def backward(self, dout: ArrayLike, *, slopes: Saved = None, has_slopes: bool = False) -> Array:
        """Fill `grads`, and return the gradient of `x`.

        Parameters
        ----------
        dout : array of shape (..., H)

        Returns
        -------
        array of shape (..., D)

        Other Parameters
        ----------------
        slopes : object, optional
            For the built-in feed-forward layers. It holds the derivatives of the previous layer's fused activation,
            which this layer then applies to its result.
        has_slopes : bool, default False
            Says that the next layer has applied this layer's `slopes` to `dout` already::

                dz = down.backward(dout, slopes=up.slopes)
                dx = up.backward(dz, has_slopes=True)
        """
        x, weights, remake, activation, _ = self.saved_for_backward()
        W = weights[0]
        shape = x.shape
        dout = checks.floats("dout", dout, shape[:-1] + W.shape[1:], W)
        backend = backend_for(dout)
        dW, db = self._gradients(2)
        is_unfused = activation is not None and not has_slopes
        if remake is not None and is_unfused:
            x = remake()
        if len(shape) != 2:
            x = as_rows(x)
            dout = as_rows(dout)
        if is_unfused:
            z = backend.affine_forward(x, W, bias_of(weights))
            dout = backend.activate_backward(z.reshape(-1), dout.reshape(-1), activation).reshape(z.shape)
        dx = backend.affine_backward(x, W, dout, dW, db, slopes)
        return dx if len(shape) == 2 else dx.reshape(shape)


class MatMul(Linear):
    """A linear layer without a bias.

    It maps (..., D) to (..., H)::

        y = x @ W

    Parameters
    ----------
    W : array of shape (D, H)
        The weight matrix.

    See Also
    --------
    Affine : The same with a bias.
    """

    def __init__(self, W: Array) -> None:
        check_affine("W", W, "b", None)
        super().__init__(W=W)


class Affine(Linear):
    """A linear (fully connected) layer.

    It maps (..., D) to (..., H)::

        y = x @ W + b

    Parameters
    ----------
    W : array of shape (D, H)
        The weight matrix.
    b : array of shape (H,), optional
        The bias.

    See Also
    --------
    TimeAffine : The same for a batch of sequences.

    Examples
    --------
    >>> layer = fastseq.Affine(np.ones((3, 2), np.float32), np.array([0, 10], np.float32))
    >>> layer.forward([[1, 2, 3]])
    array([[ 6., 16.]], dtype=float32)
    """

    def __init__(self, W: Array, b: Array | None = None) -> None:
        check_affine("W", W, "b", b)
        super().__init__(W=W, b=b)


class TimeAffine(Affine):
    """A linear layer that is applied at every time step.

    It maps (N, T, D) to (N, T, H), with the same weights at each step. In a language model, it computes the logits from
    the hidden states, and H is the vocabulary size.

    ::

        y[n, t] = x[n, t] @ W + b

    Parameters
    ----------
    W : array of shape (D, H)
        The weight matrix.
    b : array of shape (H,), optional
        The bias.

    See Also
    --------
    Affine : The same for an input with any number of axes.
    TimeAffineSoftmaxWithLoss : This layer and its softmax loss in one, which is faster and needs less memory.

    Examples
    --------
    >>> N, T, D, H = 2, 5, 4, 3
    >>> W = np.random.randn(D, H).astype(np.float32)
    >>> layer = fastseq.TimeAffine(W, np.zeros(H, np.float32))
    >>> layer.forward(np.random.randn(N, T, D)).shape
    (2, 5, 3)
    >>> layer.backward(np.ones((N, T, H))).shape
    (2, 5, 4)
    >>> layer.grads[1]  # the gradient of b, summed over all N * T steps
    array([10., 10., 10.], dtype=float32)
    """

    _needs_steps = True


class Simple_TimeAffine(TimeAffine):
    """A `TimeAffine` whose weights and gradients are also named `W`, `b`, `dW` and `db`, as in the book.

    ::

        y[n, t] = xs[n, t] @ W + b

    Parameters
    ----------
    W : array of shape (D, H)
        The weight matrix.
    b : array of shape (H,), optional
        The bias.
    """

    uses_cache = True
    _input_name = "xs"
    W = list_entry("params", 0)
    b = list_entry("params", 1)
    dW = list_entry("grads", 0)
    db = list_entry("grads", 1)

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:  # type: ignore[override]
        """Map `xs` (N, T, D) to (N, T, H). With `seq`, map packed tokens (R, D) to (R, H)."""
        return super().forward(xs, seq=seq)
