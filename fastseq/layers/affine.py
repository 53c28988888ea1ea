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
    """Checks a matrix and its bias, under the names that the caller knows them by."""
    checks.weight(W_name, W, shape)
    if b is not None:
        checks.weight(b_name, b, W.shape[1:], W)


class Linear(Layer):
    """x W over the last axis of x, plus the bias if there is one."""

    uses_cache = True
    replayable = True
    # With "columns" and "loss", `SplitProjection` and `OutputLoss` may multiply by its weights themselves.
    # "overwrite" says that it keeps no reference to its results, so a caller may change them in place.
    fuses = frozenset({"activation", "remake", "columns", "loss", "overwrite"})
    _reads_compressed = True
    _needs_steps: ClassVar[bool] = False  # whether an input without `seq` must be (N, T, D)
    _input_name: ClassVar[str] = "x"

    @derived
    def x(self) -> Array | None:
        """The last input."""
        x, _, remake, *_ = self._saved or [None] * 3
        return None if remake else x

    @property
    def slopes(self) -> Saved:
        """Those of the last forward's fused `activation`, for the next layer's `backward`."""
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
        """(..., D) -> (..., H): activation(x W + b). The activation runs while each tile is still in cache.

        If W is frozen and `remake()` can compute x again, x is not kept for backward.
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
        """-> dx. Two layers around a fused activation can also fuse its backward pass:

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
    """x W. W is (D, H), and (..., D) becomes (..., H)."""

    def __init__(self, W: Array) -> None:
        check_affine("W", W, "b", None)
        super().__init__(W=W)


class Affine(Linear):
    """x W + b. W is (D, H), b is (H,) or None, and (..., D) becomes (..., H)."""

    def __init__(self, W: Array, b: Array | None = None) -> None:
        check_affine("W", W, "b", b)
        super().__init__(W=W, b=b)


class TimeAffine(Affine):
    """x W + b at every step. W is (D, H), b is (H,) or None, and (N, T, D) becomes (N, T, H)."""

    _needs_steps = True


class Simple_TimeAffine(TimeAffine):
    """`TimeAffine`, with its weights and gradients also named `W`, `b`, `dW` and `db`."""

    uses_cache = True
    _input_name = "xs"
    W = list_entry("params", 0)
    b = list_entry("params", 1)
    dW = list_entry("grads", 0)
    db = list_entry("grads", 1)

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:  # type: ignore[override]
        return super().forward(xs, seq=seq)
