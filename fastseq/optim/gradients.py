"""Merging the gradients of tied weights, leaving out frozen ones, and clipping."""

import math
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for, reference, shared_backend, start_apart
from fastseq.backends.contract import Array, Decay, Scalar
from fastseq.backends.devices import fetched
from fastseq.optim.frozen import FrozenGradient, frozen_gradient, is_frozen
from fastseq.optim.sparse import opened, plain
from fastseq.optim.ties import find_ties, same_elements

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


class Selection(list[Array]):
    """A subset of a parameter list, with each weight's position in it, which an optimizer uses to find its state."""

    def __init__(self, arrays: Iterable[Array], positions: Sequence[int], total: int) -> None:
        super().__init__(arrays)
        self.positions = positions
        self.total = total  # the length of the whole list


def refresh(*lists: Sequence[Array]) -> None:
    """A model's `params` and `grads` may have been read once, before the loop. They are brought up to date here."""
    for arrays in lists:
        if hasattr(arrays, "refresh"):
            arrays.refresh()


def are_ready(params: Sequence[Array], grads: Sequence[Array]) -> bool:
    """Fast check that every pair is two plain NumPy arrays of one shape and float type, with a writable weight."""
    if len(params) != len(grads):
        return False
    for param, grad in zip(params, grads):  # noqa: B905  (strict would double the time of a short list)
        if not (
            type(param) is type(grad) is np.ndarray
            and (dtype := param.dtype) is grad.dtype
            and (dtype is _FLOAT32 or dtype is _FLOAT64)
            and param.shape == grad.shape
            and param.flags.writeable
        ):
            return False
    return True


def check_lengths(params: Sequence[Array], grads: Sequence[Array]) -> None:
    if len(params) != len(grads):
        raise ValueError(f"params has {len(params)} arrays, but grads has {len(grads)}")


def remove_duplicate(params: Sequence[Array], grads: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Return the weights and gradients with each tied weight listed once.

    The other gradients of a tied weight are added into its first gradient, in place. Call this function only once
    after each `backward`, or they are added twice.

    Parameters
    ----------
    params : list of arrays
    grads : list of arrays
        The gradients, in the order of `params`.

    Returns
    -------
    params, grads : list of arrays
        New lists, ready for an optimizer's `update`.

    Notes
    -----
    Two weights are tied if they are the same memory, or if one is a transposed view of the other. Equal values do not
    tie them. A gradient array that is listed twice counts once. A tied weight is frozen if any of its uses is frozen.

    Examples
    --------
    >>> W = np.zeros((1, 2))
    >>> params, grads = fastseq.remove_duplicate([W, W.T], [np.ones((1, 2)), np.ones((2, 1))])
    >>> grads
    [array([[2., 2.]])]
    """
    return merge_ties(params, grads, clear_merged=False)


class Merge(NamedTuple):
    params: list[Array]  # each tied weight once
    grads: list[Array]
    additions: list[tuple[Array, Array]]  # one of `grads`, and another use's gradient to add to it, transposed to match

    def accumulate(self) -> None:
        for total, grad in self.additions:
            total = opened(total)
            backend_for(total).add_scaled(total, checks.floats("grads", grad, None, total), 1.0)


def _plan_merge(params: Sequence[Array], grads: Sequence[Array]) -> Merge:
    """Validates the lists and works out the merge, without changing any array."""
    refresh(params, grads)
    ready = are_ready(params, grads)
    if not ready:
        check_lengths(params, grads)
        for i, param in enumerate(params):
            checks.weight(f"params[{i}]", param)
            if not is_frozen(grads[i]):
                checks.weight(f"grads[{i}]", grads[i], param.shape, param)
    if start_apart(params):
        return Merge(list(params), list(grads), [])

    totals: dict[int, Array] = {}  # keyed by a weight's first position
    others: dict[int, list[Array]] = {}  # the weight's other distinct gradients
    for i, (first, transposed) in enumerate(find_ties(params)):
        grad = grads[i].T if transposed else grads[i]
        if first == i:
            totals[i] = grad
        elif not ready and (is_frozen(grad) or is_frozen(totals[first])):
            totals[first] = frozen_gradient(grad.shape, grad.dtype)
            others.pop(first, None)
        elif not same_elements(grad, totals[first]):
            earlier = others.setdefault(first, [])
            if not (earlier and any(same_elements(grad, x) for x in earlier)):
                earlier.append(grad)

    for first in others:
        checks.target(f"grads[{first}]", plain(totals[first]))
    additions = [(totals[first], grad) for first, added in others.items() for grad in added]
    return Merge([params[i] for i in totals], list(totals.values()), additions)


def merge_ties(params: Sequence[Array], grads: Sequence[Array], clear_merged: bool) -> tuple[list[Array], list[Array]]:
    """Implements `remove_duplicate`. `clear_merged` zeroes the merged gradients, so a second call adds nothing."""
    merge = _plan_merge(params, grads)
    merge.accumulate()
    if clear_merged:
        for _, grad in merge.additions:
            grad[...] = 0
    return merge.params, merge.grads


class TrainedWeights:
    """Caches `remove_duplicate` and `without_frozen` in a training loop, until an array is replaced."""

    params: Selection
    grads: list[Array]
    _given: list[Array] | None = None  # the params and then the grads

    def gather(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        """Merges the tied gradients. Call it after each `backward`."""
        given = [*params, *grads]
        if self._given is None or len(given) != len(self._given) or not all(map(is_, given, self._given)):
            self._merge = _plan_merge(params, grads)
            self.params, self.grads = without_frozen(self._merge.params, self._merge.grads)
            self._given = given
        self._merge.accumulate()


def without_frozen(params: Sequence[Array], grads: Sequence[Array]) -> tuple[Selection, list[Array]]:
    check_lengths(params, grads)
    if FrozenGradient not in map(type, grads):
        return Selection(params, list(range(len(params))), len(params)), list(grads)
    positions = [i for i, grad in enumerate(grads) if not is_frozen(grad)]
    return Selection([params[i] for i in positions], positions, len(params)), [grads[i] for i in positions]


def checked_max_norm(name: str, value: float) -> float:
    return math.inf if isinstance(value, float) and value == math.inf else checks.number(name, value, 0)


def clip_grads(grads: Sequence[Array], max_norm: float) -> None:
    """Scale the gradients in place so that their global L2 norm is at most `max_norm`.

    ::

        norm = sqrt(sum of the squares of all the gradients)
        grad *= min(1, max_norm / (norm + 1e-6))

    Parameters
    ----------
    grads : list of arrays
        The gradients of frozen weights are skipped.
    max_norm : float
        The largest norm to allow.

    Raises
    ------
    FloatingPointError
        If a gradient contains NaN or inf.

    Examples
    --------
    >>> grads = [np.array([3.0, 4.0])]
    >>> fastseq.clip_grads(grads, 1.0)
    >>> grads[0].round(3)
    array([0.6, 0.8])
    """
    clip_and_read(grads, max_norm, 0.0)


def clip_and_read(grads: Sequence[Array], max_norm: float, loss: Scalar) -> float:
    """Runs `clip_grads` and returns the loss as a float, so that both share one GPU synchronisation."""
    max_norm = checked_max_norm("max_norm", max_norm)
    refresh(grads)
    grads = list(grads)
    positions: Iterable[int] = range(len(grads))
    if not are_ready(grads, grads):
        positions = [i for i, grad in enumerate(grads) if not is_frozen(grad)]
        grads = [plain(grads[i]) for i in positions]  # scaling leaves zeros as they are
        for i, grad in zip(positions, grads, strict=True):
            checks.target(f"grads[{i}]", grad, like=grads[0])
    backend: Any = shared_backend(grads) or reference
    loss, found = fetched(loss, backend.norms(grads))
    norms = found.tolist()
    for i, norm in zip(positions, norms, strict=True):
        if not math.isfinite(norm):
            raise FloatingPointError(f"grads[{i}] holds NaN or inf, so it cannot be clipped; has training diverged?")
    scale = max_norm / (math.hypot(*norms) + 1e-6)
    if scale < 1:
        backend.update([Decay(scale)] * len(grads), grads, (), ())
    return float(loss)
