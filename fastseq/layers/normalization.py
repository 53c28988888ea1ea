"""LayerNorm and RMSNorm. One kernel runs both, and can add a residual connection in the same pass."""

from typing import Any, ClassVar, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend, DropoutMask, Norm, Saved
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_rows, bias_of
from fastseq.layers.modes import saves_for_backward
from fastseq.layers.sequences import Sequences


class NormPass(NamedTuple):
    backend: Backend
    saved: Saved
    norm: Norm
    shape: tuple[int, ...]


class Normalization(Layer):
    uses_cache = True
    replayable = True
    fuses = frozenset({"residual"})
    _centred: ClassVar[bool]

    def __init__(self, gamma: Array, beta: Array | None, eps: float) -> None:
        checks.weight("gamma", gamma, ("D",))
        if len(gamma) == 0:
            raise ValueError("gamma is empty, but a norm needs at least one value")
        if beta is not None:
            checks.weight("beta", beta, gamma.shape, gamma)
        super().__init__(gamma=gamma, beta=beta)
        self.eps = checks.positive("eps", eps)

    def forward(
        self,
        x: ArrayLike,
        *,
        seq: Sequences | None = None,
        residual: ArrayLike | None = None,
        dropout: DropoutMask | None = None,
    ) -> Array:
        """(..., D) -> the same: norm(x), or with `residual` norm(residual + dropout(x))"""
        weights = self._weights()
        gamma = weights[0]
        x = checks.floats("x", x, like=gamma)
        if x.shape[-1:] != gamma.shape:
            checks.shape("x", x, (*x.shape[:-1], len(gamma)))
        norm = Norm(gamma, bias_of(weights), checks.positive("eps", self.eps), self._centred)
        backend = backend_for(gamma)
        if residual is None:
            out, saved = backend.add_norm_forward(as_rows(x), None, None, norm, saves_for_backward())
        else:
            residual = as_rows(checks.floats("residual", residual, x.shape, x))
            out, saved = backend.add_norm_forward(residual, as_rows(x), dropout, norm, saves_for_backward())
        self.save_for_backward(NormPass(backend, saved, norm, x.shape))
        return out if x.ndim == 2 else out.reshape(x.shape)

    def backward(self, dout: ArrayLike, *, plus: ArrayLike | None = None) -> Any:
        """-> dx, or dx and dresidual if there was a residual. `plus` is added to the gradient of the norm's input."""
        last: NormPass = self.saved_for_backward()
        dout = checks.floats("dout", dout, last.shape, last.norm.gamma)
        if plus is not None:
            plus = as_rows(checks.floats("plus", plus, last.shape, dout))
        dgamma, dbeta = self._gradients(2)
        dsum, dbranch = last.backend.add_norm_backward(last.saved, as_rows(dout), plus, dgamma, dbeta)
        if dbranch is None:
            return dsum.reshape(last.shape)
        return dbranch.reshape(last.shape), dsum.reshape(last.shape)

    def last_output(self) -> Array:
        """The last forward's result, computed again from what it saved. It serves as the next layer's `remake`."""
        last: NormPass = self._saved
        return last.backend.normed_again(last.saved, last.norm).reshape(last.shape)


class LayerNorm(Normalization):
    """gamma * (x - mean) / sqrt(variance + eps) + beta, over the last axis of x. gamma is (D,), as is beta or None."""

    _centred = True

    def __init__(self, gamma: Array, beta: Array | None = None, eps: float = 1e-5) -> None:
        super().__init__(gamma, beta, eps)


class RMSNorm(Normalization):
    """gamma * x / sqrt(mean(x^2) + eps), over the last axis of x. gamma is (D,)."""

    _centred = False

    def __init__(self, gamma: Array, eps: float = 1e-6) -> None:
        super().__init__(gamma, None, eps)
