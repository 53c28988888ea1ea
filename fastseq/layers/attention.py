import math

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem
from fastseq.backends.devices import array_module, on_device_of, on_gpu
from fastseq.layers.dropout import DropoutLayer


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
    if mask.ndim > 4 or any(n not in (1, wanted) for n, wanted in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"mask has shape {mask.shape}, which does not broadcast to (N, heads, Tq, Tk) = {shape}")
    # Axes that the caller has already broadcast stay free.
    distinct = mask[(..., *(slice(None if stride else 1) for stride in mask.strides))]
    return array_module(like).broadcast_to(on_device_of(like, distinct.copy()), shape)


class ScaledDotProductAttention(DropoutLayer):
    """softmax(scale * q k^T) v, in memory that is linear in the length.

    q is (N, heads, Tq, d), k is (N, heads, Tk, d), v is (N, heads, Tk, dv), and the result is
    (N, heads, Tq, dv). `scale` defaults to 1 / sqrt(d). `causal` hides later keys, with the last query
    aligned to the last key. `dropout` applies to the weights while `train_flg` is set.

    What is masked has no effect on the output or the gradients, and a query that sees no key gives zeros.
    """

    def __init__(
        self, causal: bool = False, dropout: float = 0.0, *, scale: float | None = None, seed: int | None = None
    ) -> None:
        super().__init__("dropout", dropout, seed)
        self.causal = checks.flag("causal", causal)
        self.scale = None if scale is None else checks.number("scale", scale)

    def forward(self, q: ArrayLike, k: ArrayLike, v: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """`mask` is boolean, True where a query may attend, and broadcasts to (N, heads, Tq, Tk)."""
        q = checks.floats("q", q, ("N", "heads", "Tq", "d"))
        N, heads, Tq, d = q.shape
        k = checks.floats("k", k, (N, heads, "Tk", d), q)
        v = checks.floats("v", v, (N, heads, k.shape[2], "dv"), q)
        mask = None if mask is None else broadcast_mask(mask, (N, heads, Tq, k.shape[2]), q)
        scale = 1 / math.sqrt(max(d, 1)) if self.scale is None else checks.number("scale", self.scale)
        problem = AttentionProblem(q, k, v, scale, bool(self.causal), mask, dropout=self._draw(self.train_flg))

        backend, self._saved = backend_for(q), None
        out = backend.empty((N, heads, Tq, v.shape[3]), q)
        self._saved = backend, backend.attention_forward(problem, out), q, k, v
        return out

    def backward(self, dout: ArrayLike) -> tuple[Array, Array, Array]:
        """-> dq, dk, dv"""
        backend, saved, q, k, v = self._recall()
        dout = checks.floats("dout", dout, (*q.shape[:3], v.shape[3]), q)
        dq, dk, dv = (backend.empty(x.shape, q) for x in (q, k, v))
        backend.attention_backward(saved, dout, dq, dk, dv)
        return dq, dk, dv

    def weights(self) -> Array:
        """The last forward's attention weights before dropout, (N, heads, Tq, Tk), computed on request."""
        backend, saved, *_ = self._recall("weights")
        return backend.attention_weights(saved)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(causal={self.causal}, dropout={self.dropout_ratio})"
