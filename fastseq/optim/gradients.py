"""Merging the gradients of tied weights, leaving out frozen ones, and clipping."""

import math
from collections.abc import Iterable, Sequence

from fastseq import checks
from fastseq.backends import backend_for, reference
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import fetched
from fastseq.optim.frozen import frozen_gradient, is_frozen
from fastseq.optim.ties import find_ties, same_elements


class Selection(list[Array]):
    """Some of a list of weights, and their places in it, by which an optimizer finds each one's state."""

    def __init__(self, arrays: Iterable[Array], places: Sequence[int], total: int) -> None:
        super().__init__(arrays)
        self.places = places
        self.total = total  # the length of the whole list

    @classmethod
    def of(cls, params: Sequence[Array]) -> "Selection":
        """Any other list, and a selection that has been added to or cut, is a whole one."""
        if isinstance(params, Selection) and len(params) == len(params.places):
            return params
        return cls(params, range(len(params)), len(params))


def check_lengths(params: Sequence[Array], grads: Sequence[Array]) -> None:
    if len(params) != len(grads):
        raise ValueError(f"params has {len(params)} arrays, but grads has {len(grads)}")


def remove_duplicate(params: Sequence[Array], grads: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Lists each tied weight once, and adds its other gradients into its first one.

    Weights are tied if they are the same memory, or its transpose; equal values are no tie. A gradient that is
    listed twice counts once. A weight is frozen if any of its uses is.
    """
    return merge_ties(params, grads, clear_merged=False)


def merge_ties(params: Sequence[Array], grads: Sequence[Array], clear_merged: bool) -> tuple[list[Array], list[Array]]:
    """`remove_duplicate`. If the gradients that were added in are cleared, a second call adds nothing."""
    check_lengths(params, grads)
    for i, param in enumerate(params):
        checks.weight(f"params[{i}]", param)
        if not is_frozen(grads[i]):
            checks.weight(f"grads[{i}]", grads[i], param.shape, param)

    uses: dict[int, list[Array]] = {}  # by a weight's first position: its distinct gradients, all turned alike
    for i, tie in enumerate(find_ties(params)):
        grad = grads[i].T if tie.transposed else grads[i]
        if tie.first == i:
            uses[i] = [grad]
        elif is_frozen(grad) or is_frozen(uses[tie.first][0]):
            uses[tie.first] = [frozen_gradient(grad.shape, grad.dtype)]
        elif not any(same_elements(grad, earlier) for earlier in uses[tie.first]):
            checks.target(f"grads[{tie.first}]", grads[tie.first])
            uses[tie.first].append(grad)

    for total, *others in uses.values():
        for grad in others:
            backend_for(total).add_scaled(total, checks.floats("grads", grad, like=total), 1.0)
            if clear_merged:
                grad[...] = 0
    return [params[i] for i in uses], [found[0] for found in uses.values()]


def without_frozen(params: Sequence[Array], grads: Sequence[Array]) -> tuple[Selection, list[Array]]:
    check_lengths(params, grads)
    places = [i for i, grad in enumerate(grads) if not is_frozen(grad)]
    return Selection([params[i] for i in places], places, len(params)), [grads[i] for i in places]


def checked_max_norm(name: str, value: float) -> float:
    return math.inf if isinstance(value, float) and value == math.inf else checks.number(name, value, 0)


def clip_grads(grads: Sequence[Array], max_norm: float) -> None:
    """Scales the gradients in place, if need be, so that their joint Euclidean norm is at most `max_norm`."""
    clip_and_read(grads, max_norm, 0.0)


def clip_and_read(grads: Sequence[Array], max_norm: float, loss: Scalar) -> float:
    """`clip_grads`, which has to wait for a GPU, and gives the loss from the same wait."""
    max_norm = checked_max_norm("max_norm", max_norm)
    by_place = {i: grad for i, grad in enumerate(grads) if not is_frozen(grad)}
    grads = list(by_place.values())
    for i, grad in by_place.items():
        checks.target(f"grads[{i}]", grad, like=grads[0])
    backends = list(map(backend_for, grads))
    shared_backend = backends[0] if len(set(backends)) == 1 else reference
    loss, found = fetched(loss, shared_backend.norms(grads))
    norms = found.tolist()
    for i, norm in zip(by_place, norms, strict=True):
        if not math.isfinite(norm):
            raise FloatingPointError(f"grads[{i}] holds NaN or inf, so it cannot be clipped; has training diverged?")
    rate = max_norm / (math.hypot(*norms) + 1e-6)
    if rate < 1:
        for backend, grad in zip(backends, grads, strict=True):
            backend.scale(grad, rate)
    return float(loss)
