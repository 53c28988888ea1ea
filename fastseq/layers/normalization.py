"""LayerNorm and RMSNorm. One kernel runs both, and can add a residual connection in the same pass."""

from typing import Any, ClassVar, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend, DropoutMask, Norm, Saved
from fastseq.backends.tape import each_step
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
    tokenwise = True
    fuses = frozenset({"residual"})
    offset = 0.0  # which is added to gamma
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
        """Normalise the last axis of `x`.

        Parameters
        ----------
        x : array of shape (..., D)
        seq : Sequences, optional
            Has no effect, because each token is normalised on its own.
        residual : array of shape (..., D), optional
            If given, the layer computes ``norm(residual + dropout(x))`` in one pass.
        dropout : DropoutMask, optional
            The dropout that is applied to `x` before `residual` is added.

        Returns
        -------
        array of shape (..., D)
        """
        weights = self._weights()
        gamma = weights[0]
        x = checks.floats("x", x, like=gamma)
        if x.shape[-1:] != gamma.shape:
            checks.shape("x", x, (*x.shape[:-1], len(gamma)))
        if self.offset:
            gamma = each_step(gamma.__add__, checks.number("offset", self.offset))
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
        """Fill `grads`, and return the gradient of `x`.

        Parameters
        ----------
        dout : array of shape (..., D)
        plus : array of shape (..., D), optional
            A gradient that is added to that of the norm's input in the same pass.

        Returns
        -------
        array of shape (..., D), or a tuple of two
            ``dx``, or ``(dx, dresidual)`` if `forward` was given a `residual`.
        """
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
        """Recompute the last output from what `forward` saved, for the next layer's `remake`.

        :meta private:
        """
        last: NormPass = self._saved
        return last.backend.normed_again(last.saved, last.norm).reshape(last.shape)


class LayerNorm(Normalization):
    """Layer normalisation over the last axis.

    ::

        y = gamma * (x - mean(x)) / sqrt(variance(x) + eps) + beta

    Parameters
    ----------
    gamma : array of shape (D,)
        The scale.
    beta : array of shape (D,), optional
        The shift.
    eps : float, default 1e-5
        Added to the variance, so that a constant input does not divide by zero.

    See Also
    --------
    RMSNorm : The same without the mean and the shift.

    Examples
    --------
    >>> norm = fastseq.LayerNorm(np.ones(2, np.float32))
    >>> norm.forward([[1, 3]]).round(3)
    array([[-1.,  1.]], dtype=float32)
    """

    _centred = True

    def __init__(self, gamma: Array, beta: Array | None = None, eps: float = 1e-5) -> None:
        super().__init__(gamma, beta, eps)


class RMSNorm(Normalization):
    """Root-mean-square normalisation over the last axis, as in Llama and T5.

    ::

        y = (offset + gamma) * x / sqrt(mean(x ** 2) + eps)

    Parameters
    ----------
    gamma : array of shape (D,)
        The scale.
    eps : float, default 1e-6
        Added to the mean square, so that an input of zeros does not divide by zero.
    offset : float, default 0.0
        Added to `gamma`. Gemma's is 1, so its `gamma` starts at zero.
    """

    _centred = False

    def __init__(self, gamma: Array, eps: float = 1e-6, *, offset: float = 0.0) -> None:
        super().__init__(gamma, None, eps)
        self.offset = checks.number("offset", offset)
