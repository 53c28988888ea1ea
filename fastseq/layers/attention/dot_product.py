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
    """The gradient of an array of this shape that was broadcast."""
    for axis, length in enumerate((1,) * (gradient.ndim - len(shape)) + shape):
        if length != gradient.shape[axis]:
            gradient = gradient.sum(axis=axis, keepdims=True)
    return gradient.reshape(shape)


def broadcast_mask(mask: ArrayLike, shape: tuple[int, ...], like: Array) -> Array:
    """A private copy, so that backward sees the mask that forward saw, stretched to `shape`."""
    mask = checks.array("mask", mask)
    if mask.dtype.kind != "b":
        raise TypeError(
            f"mask must be boolean, with True where a query may attend, not {mask.dtype}. "
            "If 1 means attend, pass mask != 0; if it is added to the scores, pass mask == 0"
        )
    if on_gpu(mask):
        checks.same_device("mask", mask, like)
    _check_broadcast("mask", mask, shape)
    # Axes that the caller has already broadcast stay free.
    distinct = mask[(..., *(slice(None if stride else 1) for stride in mask.strides))]
    return array_module(like).broadcast_to(on_device_of(like, distinct.copy()), shape)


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
    """softmax(scale * q k^T + bias) v, in memory that is linear in the length.

    q is (N, heads, Tq, d), k is (N, heads, Tk, d), v is (N, heads, Tk, dv), and the result is
    (N, heads, Tq, dv). `scale` defaults to 1 / sqrt(d). `causal` hides later keys, with the last query
    aligned to the last key. `dropout` applies to the weights while `train_flg` is set.

    k and v may have fewer heads, each of which then serves a group of neighbouring query heads.

    What is masked has no effect on the output or the gradients, and a query that sees no key gives zeros.
    """

    def __init__(
        self, causal: bool = False, dropout: float = 0.0, *, scale: float | None = None, seed: int | None = None
    ) -> None:
        super().__init__("dropout", dropout, seed)
        self.causal = checks.flag("causal", causal)
        self.scale = None if scale is None else checks.number("scale", scale)

    def forward(
        self, q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None, bias: ArrayLike | None = None
    ) -> Array:
        """`mask` is boolean, True where a query may attend. It and `bias` broadcast to (N, heads, Tq, Tk)."""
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
        problem = AttentionProblem(q, k, v, scale, bool(self.causal), mask, bias, self._new_mask())

        backend = backend_for(q)
        self.save_for_backward(None)  # frees its arrays for reuse
        out = backend.empty((N, heads, Tq, v.shape[3]), q)
        self.save_for_backward(Attended(backend, backend.attention_forward(problem, out), problem, bias_shape))
        return out

    def backward(self, dout: ArrayLike) -> tuple[Array, ...]:
        """-> dq, dk and dv, and then dbias if there was a bias"""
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
        """The last forward's attention weights before dropout, (N, heads, Tq, Tk), computed on request."""
        last: Attended = saved_for_weights(self)
        return last.backend.attention_weights(last.saved)
