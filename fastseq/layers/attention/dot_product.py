"""Attention over queries, keys and values that the caller has already projected."""

import math
from typing import NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem, Backend, Saved
from fastseq.backends.devices import array_module, on_device_of, on_gpu
from fastseq.layers.dropout import DropoutLayer


def _check_broadcast(name: str, x: Array, shape: tuple[int, ...]) -> None:
    if x.ndim > 4 or any(n not in (1, wanted) for n, wanted in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has shape {x.shape}, which does not broadcast to (N, heads, Tq, Tk) = {shape}")


def _summed_to(shape: tuple[int, ...], gradient: Array) -> Array:
    """Return the gradient of an array of this shape, given the gradient of its broadcast form."""
    for axis, length in enumerate((1,) * (gradient.ndim - len(shape)) + shape):
        if length != gradient.shape[axis]:
            gradient = gradient.sum(axis=axis, keepdims=True)
    return gradient.reshape(shape)


def broadcast_mask(mask: ArrayLike, shape: tuple[int, ...], like: Array) -> Array:
    """Return a copy of `mask` broadcast to `shape`. Copying it ensures that backward sees the same mask as forward."""
    mask = checks.array("mask", mask)
    if mask.dtype.kind != "b":
        raise TypeError(
            f"mask must be boolean, with True where a query may attend, not {mask.dtype}. "
            "If 1 means attend, pass mask != 0; if it is added to the scores, pass mask == 0"
        )
    if on_gpu(mask):
        checks.same_device("mask", mask, like)
    _check_broadcast("mask", mask, shape)
    # Axes that the caller has already broadcast are not expanded by the copy.
    distinct = mask[(..., *(slice(None if stride else 1) for stride in mask.strides))]
    return array_module(like).broadcast_to(on_device_of(like, distinct.copy()), shape)


def checked_window(window: int | None) -> int | None:
    return None if window is None else checks.whole_number("window", window, 1)


def saved_for_weights(layer: DropoutLayer) -> Saved:
    if layer._saved is None:
        raise RuntimeError(f"{type(layer).__name__}.weights needs forward just before it, outside no_backward()")
    return layer._saved


class Attended(NamedTuple):
    backend: Backend
    saved: Saved
    problem: AttentionProblem
    bias_shape: tuple[int, ...] | None


class ScaledDotProductAttention(DropoutLayer):
    """Attention over queries, keys and values that are already projected and split into heads.

    The layer has no weights. In float32, its memory use grows only linearly with the sequence length. ::

        out = softmax(scale * q @ k.T + bias) @ v

    A masked key or value has no effect on the output or the gradients, even if it is NaN. A query that can see no key
    gives zeros.

    Parameters
    ----------
    causal : bool, default False
        Whether each query is kept from seeing later keys. The last query is aligned with the last key, so a single
        query sees all of a sequence's cached keys.
    dropout : float, default 0.0
        The dropout probability of the attention weights, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    scale : float, optional
        The factor of the attention scores. The default is ``1 / sqrt(d)``, where d is the width of a query.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.
    window : int, optional
        Makes it sliding-window attention, in which a query sees only the keys that are fewer than `window` positions
        away. If it is also causal, those are the last `window` tokens, including the query's own. The time is then
        linear in the length. The last query is aligned with the last key.

    See Also
    --------
    MultiHeadAttention : Attention with its input and output projections.

    Examples
    --------
    >>> q = k = v = np.ones((1, 1, 2, 4), np.float32)
    >>> attention = fastseq.ScaledDotProductAttention(causal=True)
    >>> attention.forward(q, k, v).shape
    (1, 1, 2, 4)
    >>> attention.weights()[0, 0].round(3)
    array([[1. , 0. ],
           [0.5, 0.5]], dtype=float32)
    """

    def __init__(
        self,
        causal: bool = False,
        dropout: float = 0.0,
        *,
        scale: float | None = None,
        seed: int | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__("dropout", dropout, seed)
        self.causal = checks.flag("causal", causal)
        self.scale = None if scale is None else checks.number("scale", scale)
        self.window = checked_window(window)

    def forward(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None, bias: ArrayLike | None = None
    ) -> Array:
        """Return each query's weighted average of the values.

        Parameters
        ----------
        q : array of shape (N, heads, Tq, d)
            The queries.
        k : array of shape (N, kv_heads, Tk, d)
            The keys. ``kv_heads`` must divide ``heads``. If it is smaller, neighbouring query heads share a key head
            (grouped-query attention).
        v : array of shape (N, kv_heads, Tk, dv)
            The values.
        mask : bool array, optional
            True where a query may attend to a key. It must broadcast to (N, heads, Tq, Tk). To hide padding, pass
            ``(np.arange(Tk) < lengths[:, None])[:, None, None]``. The first axis of a 3-D mask is read as the heads, so
            pass a mask of shape (N, Tq, Tk) as ``mask[:, None]``.
        bias : array, optional
            Added to the scaled attention scores. It must broadcast to (N, heads, Tq, Tk).

        Returns
        -------
        array of shape (N, heads, Tq, dv)
        """
        q = checks.floats("q", q, ("N", "heads", "Tq", "d"))
        N, heads, Tq, d = q.shape
        k = checks.floats("k", k, (N, "heads", "Tk", d), q)
        if k.shape[1] != heads and (not 0 < k.shape[1] < heads or heads % k.shape[1]):
            raise ValueError(f"k has shape {k.shape}, but its heads must be the {heads} of q, or divide them")
        v = checks.floats("v", v, (*k.shape[:3], "dv"), q)
        pairs = N, heads, Tq, k.shape[2]
        mask = None if mask is None else broadcast_mask(mask, pairs, q)
        bias_shape = None
        if bias is not None:
            bias = checks.floats("bias", bias, like=q)
            _check_broadcast("bias", bias, pairs)
            bias_shape = bias.shape
            bias = array_module(q).broadcast_to(bias, pairs)
        scale = 1 / math.sqrt(max(d, 1)) if self.scale is None else checks.number("scale", self.scale)
        window = checked_window(self.window)
        problem = AttentionProblem(q, k, v, scale, bool(self.causal), mask, bias, self._new_mask(), window=window)

        backend = backend_for(q)
        self.save_for_backward(None)  # frees its arrays for reuse
        out = backend.empty((N, heads, Tq, v.shape[3]), q)
        self.save_for_backward(Attended(backend, backend.attention_forward(problem, out), problem, bias_shape))
        return out

    def backward(self, dout: ArrayLike) -> tuple[Array, ...]:
        """Return ``(dq, dk, dv)`` given `dout` (N, heads, Tq, dv).

        If `forward` was given a `bias`, the result is ``(dq, dk, dv, dbias)``.
        """
        last: Attended = self.saved_for_backward()
        p = last.problem
        dout = checks.floats("dout", dout, (*p.q.shape[:3], p.v.shape[3]), p.q)
        dq, dk, dv = (last.backend.empty(x.shape, p.q) for x in (p.q, p.k, p.v))
        dbias = None if p.bias is None else last.backend.empty(p.bias.shape, p.q)
        last.backend.attention_backward(last.saved, dout, dq, dk, dv, dbias)
        if dbias is None or last.bias_shape is None:
            return dq, dk, dv
        return dq, dk, dv, _summed_to(last.bias_shape, dbias)

    def weights(self) -> Array:
        """Compute the attention weights (N, heads, Tq, Tk) of the last `forward`, before dropout.

        That `forward` must have run outside `no_backward`.
        """
        last: Attended = saved_for_weights(self)
        return last.backend.attention_weights(last.saved)
