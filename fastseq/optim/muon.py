"""Muon (Jordan et al., 2024) updates each block matrix with its momentum, orthogonalised by Newton-Schulz steps."""

import math
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.backends import backend_for, reference, shared_backend
from fastseq.backends.contract import Array, MomentumStep, States
from fastseq.backends.devices import fetched
from fastseq.optim.base import Hyperparams, Trainable
from fastseq.optim.optimizers import AdamW
from fastseq.optim.ties import untied


class Quintic(NamedTuple):
    """The coefficients of one step, which maps each singular value s to linear s + cubic s^3 + quintic s^5."""

    linear: float
    cubic: float
    quintic: float


# Each step deviates least from 1 on the range left by the previous one. Together they map [0.03, 1] to 1 +/- 4%.
STEPS = Quintic(7.2995, -20.1714, 14.4543), Quintic(2.9069, -2.1368, 0.4562), Quintic(2.0434, -1.4111, 0.3811)
ADAM_UPDATE_RMS = 0.2  # the RMS of a typical Adam step at lr = 1, so Muon and Adam can share a learning rate
MIN_NORM = 1e-16  # the smallest norm of X X^T; not far below it, the squares underflow


def _matmul(a: Array, b: Array, factor: float = 1.0) -> Array:
    backend = backend_for(a)
    out = backend.empty((len(a), b.shape[1]), a)
    backend.matmul(a, b, out, factor, False)
    return out


def _add_orthogonalised(W: Array, X: Array, gram: Array, norm: float, factor: float) -> None:
    """W += factor * U V^T, approximately, where X = U S V^T is not tall. `gram` is X X^T, and `norm` is its norm."""
    backend = backend_for(X)
    scale = (norm + MIN_NORM) ** -0.5  # this brings every singular value to 1 or less
    backend.scale(gram, scale**2)
    for quintic in STEPS:
        polynomial = _matmul(gram, gram, quintic.quintic)
        backend.add_scaled(polynomial, gram, quintic.cubic)
        polynomial.reshape(-1)[:: len(X) + 1] += quintic.linear  # its diagonal
        if quintic is STEPS[-1]:
            backend.matmul(polynomial, X, W, factor, True)
        else:
            X = _matmul(polynomial, X, scale)
            scale = 1.0
            gram = _matmul(X, X.T)


def _wide(x: Array) -> Array:
    return x.T if len(x) > x.shape[1] else x


def _subset(active: Trainable, indices: list[int]) -> Trainable:
    return Trainable(
        params=[active.params[i] for i in indices],
        grads=[active.grads[i] for i in indices],
        positions=[active.positions[i] for i in indices],
        total=active.total,
        rows=None if active.rows is None else [active.rows[i] for i in indices],
    )


class Muon(AdamW):
    """Muon (Jordan and others, 2024) for the matrices of a model's blocks, and `AdamW` for its other weights.

    Muon moves a matrix along its momentum, after making all the singular values of that direction about equal::

        m = beta1 * m + grad
        U, S, Vt = svd(grad + beta1 * m)
        W *= 1 - lr * weight_decay
        W -= lr * 0.2 * sqrt(max(W.shape)) * U @ Vt

    Three Newton-Schulz iterations approximate ``U @ Vt``. The factor in front of it gives the step about the size of
    Adam's, so one learning rate serves both rules.

    Parameters
    ----------
    model : Layer
        The model to train. It is read only to find which weights match `pattern`.
    lr : float, default 0.005
        The learning rate of both rules.
    beta1 : float, default 0.9
        The momentum of both rules.
    beta2 : float, default 0.99
        As in `AdamW`, for the other weights.
    weight_decay : float, default 0.1
        The decoupled weight decay of every array with two or more axes.
    eps : float, default 1e-8
        As in `AdamW`, for the other weights.
    pattern : str, default ``"*blocks.*"``
        A glob over the names in `Layer.named_params`. The matrices that match it get Muon's rule.

    Notes
    -----
    Weights are identified by position. Create the optimizer after any call of `add_lora` or replacement of layers. In
    your own loop, pass `update` the result of `Layer.trainable` or `remove_duplicate`. A resumed run keeps the choice
    of matrices that it began with. If a subclass defines `update_weight`, that method gets only the other weights.

    The cost of an update grows with the cube of the model's width, whatever the batch size. It pays off when a step
    has some hundreds of tokens or more. The defaults were tuned for training from scratch, not for fine-tuning.
    """

    def __init__(
        self,
        model: Any,
        lr: float = 0.005,
        beta1: float = 0.9,
        beta2: float = 0.99,
        weight_decay: float = 0.1,
        eps: float = 1e-8,
        *,
        pattern: str = "*blocks.*",
    ) -> None:
        super().__init__(lr, beta1, beta2, weight_decay, eps)
        if not hasattr(model, "named_params"):
            raise TypeError(f"Muon's first argument must be a model with named_params, not {type(model).__name__}")
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a string, not {type(pattern).__name__}")
        matching = {id(x) for name, x in model.named_params().items() if x.ndim == 2 and fnmatchcase(name, pattern)}
        self._is_matrix = [id(x) in matching for x in untied(model.params)]
        if not any(self._is_matrix):
            raise ValueError(f"Muon has no work: no matrix of this {type(model).__name__} has a name like {pattern!r}")

    def _ready_states(self, active: Trainable) -> States | None:
        """Also checks the weights against the model, since this is the last call before anything changes."""
        if active.total != len(self._is_matrix):
            raise ValueError(
                f"params has {active.total} weights, but Muon's model had {len(self._is_matrix)}; make it after any "
                "add_lora, and give it what trainable() gives"
            )
        for position, param in zip(active.positions, active.params, strict=True):
            if self._is_matrix[position]:
                checks.shape(f"params[{position}]", param, ("inputs", "outputs"))
        return super()._ready_states(active)

    def _update_all(self, active: Trainable, states: States, per_weight: list[Hyperparams]) -> None:
        for wanted, update in (False, super()._update_all), (True, self._update_matrices):
            if indices := [i for i, position in enumerate(active.positions) if self._is_matrix[position] == wanted]:
                update(
                    _subset(active, indices),
                    [[x[i] for i in indices] for x in states],
                    [per_weight[i] for i in indices],
                )

    def _update_matrices(self, active: Trainable, states: States, per_weight: list[Hyperparams]) -> None:
        """m = beta1 m + grad. The Nesterov direction, grad + beta1 m, is stored where Adam keeps v."""
        sums, directions = states
        backend: Any = shared_backend(active.params) or reference
        rule = MomentumStep(0.0, -1.0, self._setting("beta1"), self._setting("beta1"), 1.0)
        backend.update([rule] * len(sums), directions, active.grads, [sums])
        grams = [_matmul(X, X.T) for X in map(_wide, directions)]
        (norms,) = fetched(backend.norms(grams))  # one GPU synchronisation for all the norms
        for W, X, gram, norm, settings in zip(
            active.params, directions, grams, norms.tolist(), per_weight, strict=True
        ):
            backend.scale(W, settings.decay_factor)
            _add_orthogonalised(
                _wide(W), _wide(X), gram, norm, -settings.lr * ADAM_UPDATE_RMS * math.sqrt(max(W.shape))
            )
