"""Merging the gradients of tied weights, and clipping."""

import math
from collections.abc import Hashable, Sequence

from fastseq import checks
from fastseq.backends import backend_for, reference
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import address_of, fetched


def check_lengths(params: Sequence[Array], grads: Sequence[Array]) -> None:
    if len(params) != len(grads):
        raise ValueError(f"params has {len(params)} arrays, but grads has {len(grads)}")


def _memory(x: Array) -> tuple[Hashable, Hashable]:
    """Keys that are equal for the same elements in the same arrangement: x's own, and its transpose's."""
    start = address_of(x), x.dtype
    axes = tuple((n, stride if n > 1 else 0) for n, stride in zip(x.shape, x.strides, strict=True))
    return (start, axes), (start, axes[::-1])


def _same_elements(x: Array, y: Array) -> bool:
    return x is y if x.base is None and y.base is None else _memory(x)[0] == _memory(y)[0]


def find_ties(params: Sequence[Array]) -> list[tuple[int, bool]]:
    """For each array: the position of the first one on the same memory, and whether it is that one's transpose."""
    first: dict[Hashable, tuple[int, bool]] = {}
    ties, any_views = [], any(param.base is not None for param in params)
    for i, param in enumerate(params):
        if not any_views:  # the usual case, and no addresses are needed
            ties.append(first.setdefault(id(param), (i, False)))
            continue
        plain, transposed = _memory(param)
        ties.append(first.setdefault(plain, (i, False)))
        first.setdefault(transposed, (i, True))
    return ties


def untied(params: Sequence[Array]) -> list[Array]:
    """Each tied array once."""
    return [params[i] for i, (first, _) in enumerate(find_ties(params)) if first == i]


def remove_duplicate(params: Sequence[Array], grads: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Lists each tied weight once, and adds its other gradients into its first one.

    Weights are tied if they are the same memory, or its transpose; equal values are no tie. A gradient that is
    listed twice counts once.
    """
    check_lengths(params, grads)
    for i, param in enumerate(params):
        checks.weight(f"params[{i}]", param)
        checks.weight(f"grads[{i}]", grads[i], param.shape, param)
    ties = find_ties(params)
    merges = []
    counted: dict[int, list[Array]] = {}
    for i, (first, transposed) in enumerate(ties):
        if first == i:
            continue
        checks.target(f"grads[{first}]", grads[first])
        grad, earlier = grads[i].T if transposed else grads[i], counted.setdefault(first, [grads[first]])
        if not any(_same_elements(x, grad) for x in earlier):
            earlier.append(grad)
            merges.append((grads[first], checks.floats(f"grads[{i}]", grad, like=grads[first])))
    for total, grad in merges:
        backend_for(total).add_scaled(total, grad, 1.0)
    kept = [i for i, (first, _) in enumerate(ties) if first == i]
    return [params[i] for i in kept], [grads[i] for i in kept]


def checked_max_norm(name: str, value: float) -> float:
    return math.inf if isinstance(value, float) and value == math.inf else checks.number(name, value, 0)


def clip_grads(grads: Sequence[Array], max_norm: float) -> None:
    """Scales the gradients in place, if need be, so that their joint Euclidean norm is at most `max_norm`."""
    clip_and_read(grads, max_norm, 0.0)


def clip_and_read(grads: Sequence[Array], max_norm: float, loss: Scalar) -> float:
    """`clip_grads`, which has to wait for a GPU, and gives the loss from the same wait."""
    max_norm, grads = checked_max_norm("max_norm", max_norm), list(grads)
    for i, grad in enumerate(grads):
        checks.target(f"grads[{i}]", grad, like=grads[0])
    backends = list(map(backend_for, grads))
    loss, found = fetched(loss, (backends[0] if len(set(backends)) == 1 else reference).norms(grads))
    for i, norm in enumerate(norms := found.tolist()):
        if not math.isfinite(norm):
            raise FloatingPointError(f"grads[{i}] holds NaN or inf, so it cannot be clipped; has training diverged?")
    if (rate := max_norm / (math.hypot(*norms) + 1e-6)) < 1:
        for backend, grad in zip(backends, grads, strict=True):
            backend.scale(grad, rate)
    return float(loss)
