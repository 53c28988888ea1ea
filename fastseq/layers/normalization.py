from functools import partial
from typing import Any, ClassVar, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend, DropoutDraw, Norm, Saved
from fastseq.layers.affine import bias_of
from fastseq.layers.base import Layer, as_rows, as_weight, offer_remake
from fastseq.layers.protocol.calling import fusable
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.sequences import Sequences


class Stream(NamedTuple):
    """x + dropout(branch), not yet added up, so that a norm can do that in its own pass."""

    x: Array
    branch: Array | None = None
    draw: DropoutDraw | None = None


class StreamGradient(NamedTuple):
    dx: Array
    dbranch: Array | None = None


class Normed(NamedTuple):
    out: Array
    total: Array | None  # the stream added up, if that was asked for


class NormPass(NamedTuple):
    backend: Backend
    saved: Saved
    weights: list[Array]
    shape: tuple[int, ...]


class Normalization(Layer):
    uses_cache = True
    _centred: ClassVar[bool]

    def __init__(self, gamma: Array, beta: Array | None, eps: float) -> None:
        checks.weight("gamma", gamma)
        super().__init__(gamma=gamma, beta=beta)
        self.eps = checks.positive("eps", eps)

    def _check_weights(self) -> list[Array]:
        gamma = as_weight("gamma", self._own_params[0], ("D",))
        if len(gamma) == 0:
            raise ValueError("gamma is empty, but a row needs one value at least to have a mean")
        return [gamma, *(as_weight("beta", beta, gamma.shape, gamma) for beta in self._own_params[1:2])]

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., D) -> the same, each row normed alone"""
        return self._norm_of_sum(Stream(x), want_total=False).out  # type: ignore[arg-type]

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        return self._backward_to_sum(dout, None).dx

    def _norm_of_sum(self, stream: Stream, want_total: bool) -> Normed:
        """A stream with a branch is rows (R, D)."""
        weights = self._weights()
        gamma = weights[0]
        x = checks.floats("x", stream.x, like=gamma)
        if x.shape[-1:] != gamma.shape:
            checks.shape("x", x, (*x.shape[:-1], len(gamma)))
        branch = stream.branch if x is stream.x or stream.branch is None else stream.branch.astype(x.dtype)
        norm = Norm(gamma, bias_of(weights), checks.positive("eps", self.eps), self._centred)
        backend = backend_for(gamma)
        saving = saves_for_backward()
        out, total, saved = backend.add_norm_forward(
            as_rows(x), branch, stream.draw, norm, want_total and branch is not None, saving
        )
        self._keep(NormPass(backend, saved, weights, x.shape) if saving else None)
        return Normed(out if x.ndim == 2 else out.reshape(x.shape), x if branch is None else total)

    def _taped_parts(self) -> list[Any] | None:
        return []

    def _offer_result_to(self, reader: Any, result: Array) -> None:
        if (last := self._saved) is not None:
            norm = Norm(last.weights[0], bias_of(last.weights), self.eps, self._centred)
            offer_remake(reader, result, partial(last.backend.normed_again, last.saved, norm))

    def _backward_to_sum(self, dout: ArrayLike, dtotal: Array | None) -> StreamGradient:
        """`dtotal` is the gradient that reached the total around the norm."""
        last: NormPass = self._recall()
        dout = checks.floats("dout", dout, last.shape, last.weights[0])
        if dtotal is not None:
            dtotal = checks.floats("dout", dtotal, last.shape, dout)
        dgamma, dbeta = self._gradients(last.weights, 2)
        dx, dbranch = last.backend.add_norm_backward(last.saved, as_rows(dout), dtotal, dgamma, dbeta)
        return StreamGradient(dx.reshape(last.shape), dbranch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._own_params[0])})"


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
