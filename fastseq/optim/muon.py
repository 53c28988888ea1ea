"""Muon (Jordan et al., 2024): each matrix of the blocks moves by its momentum, with the singular values made equal."""

import math
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.backends import backend_for, reference, shared_backend
from fastseq.backends.contract import Array, MomentumStep, States
from fastseq.backends.devices import fetched
from fastseq.optim.base import Chosen, Pace
from fastseq.optim.optimizers import AdamW
from fastseq.optim.ties import untied


class Quintic(NamedTuple):
    """s -> linear s + cubic s^3 + quintic s^5, of each singular value s"""

    linear: float
    cubic: float
    quintic: float


# Each is the one that strays least from 1 over what the last one left. Together they take 0.03 to 1 to within 4% of 1.
ROUNDS = Quintic(7.2995, -20.1714, 14.4543), Quintic(2.9069, -2.1368, 0.4562), Quintic(2.0434, -1.4111, 0.3811)
ADAMS_SIZE = 0.2  # the root mean square of a usual step of Adam's, at a rate of 1. So the two can share a rate.
LEAST_NORM = 1e-16  # of X X^T. Not far below it, the squares underflow.


def _product(a: Array, b: Array, factor: float = 1.0) -> Array:
    backend = backend_for(a)
    out = backend.empty((len(a), b.shape[1]), a)
    backend.product(a, b, out, factor, False)
    return out


def _add_orthogonalised(W: Array, X: Array, gram: Array, norm: float, factor: float) -> None:
    """W += factor * U V^T, nearly, for X = U S V^T. X is no taller than wide, and `gram` is X X^T, of that `norm`."""
    backend = backend_for(X)
    scale = (norm + LEAST_NORM) ** -0.5  # which brings every singular value to 1 or less
    backend.scale(gram, scale**2)
    for quintic in ROUNDS:
        polynomial = _product(gram, gram, quintic.quintic)
        backend.add_scaled(polynomial, gram, quintic.cubic)
        polynomial.reshape(-1)[:: len(X) + 1] += quintic.linear  # its diagonal
        if quintic is ROUNDS[-1]:
            backend.product(polynomial, X, W, factor, True)
        else:
            X = _product(polynomial, X, scale)
            scale = 1.0
            gram = _product(X, X.T)


def _wide(x: Array) -> Array:
    return x.T if len(x) > x.shape[1] else x


def _some(chosen: Chosen, indices: list[int]) -> Chosen:
    return Chosen(
        params=[chosen.params[i] for i in indices],
        grads=[chosen.grads[i] for i in indices],
        places=[chosen.places[i] for i in indices],
        total=chosen.total,
        rows=None if chosen.rows is None else [chosen.rows[i] for i in indices],
    )


class Muon(AdamW):
    """For the model's matrices whose names match `pattern`; its other weights get `AdamW`. `beta1` is the momentum.

    It knows them by their places, so give `update` what `trainable` or `remove_duplicate` gives, as the trainers do.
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

    def _settled_states(self, chosen: Chosen) -> States | None:
        """It is the last check before anything changes."""
        if chosen.total != len(self._is_matrix):
            raise ValueError(
                f"params has {chosen.total} weights, but Muon's model had {len(self._is_matrix)}; make it after any "
                "add_lora, and give it what trainable() gives"
            )
        for place, param in zip(chosen.places, chosen.params, strict=True):
            if self._is_matrix[place]:
                checks.shape(f"params[{place}]", param, ("inputs", "outputs"))
        return super()._settled_states(chosen)

    def _update_all(self, chosen: Chosen, states: States, paces: list[Pace]) -> None:
        for wanted, update in (False, super()._update_all), (True, self._update_matrices):
            if indices := [i for i, place in enumerate(chosen.places) if self._is_matrix[place] == wanted]:
                update(_some(chosen, indices), [[x[i] for i in indices] for x in states], [paces[i] for i in indices])

    def _update_matrices(self, chosen: Chosen, states: States, paces: list[Pace]) -> None:
        """m = beta1 m + grad. The direction is Nesterov's, grad + beta1 m, and has the place of Adam's v."""
        sums, directions = states
        backend: Any = shared_backend(chosen.params) or reference
        rule = MomentumStep(0.0, -1.0, self._setting("beta1"), self._setting("beta1"), 1.0)
        backend.update([rule] * len(sums), directions, chosen.grads, [sums])
        grams = [_product(X, X.T) for X in map(_wide, directions)]
        (norms,) = fetched(backend.norms(grams))  # in one wait, on a GPU
        for W, X, gram, norm, pace in zip(chosen.params, directions, grams, norms.tolist(), paces, strict=True):
            backend.scale(W, pace.kept)
            _add_orthogonalised(_wide(W), _wide(X), gram, norm, -pace.lr * ADAMS_SIZE * math.sqrt(max(W.shape)))
