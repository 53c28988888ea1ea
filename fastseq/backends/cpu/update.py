"""Optimizer steps and norms. The kernels take a whole list of arrays at once, if each array is contiguous."""

import math
from collections.abc import Sequence

import numpy as np

from fastseq.backends.contract import Array, Decay, Descent, Rows, Rule, States
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense

SMALLEST_FACTOR = 1e-30  # the smallest factor that is safely above float32's flush to zero


def _update_copies(rule: Rule, param: Array, grads: Sequence[Array], state: list[Array], rows: Array | None) -> None:
    """Updates one weight through copies that the kernels can address. `grads` holds its gradient, if it has one."""
    changed = [param, *state]
    if rows is None and param.flags.f_contiguous:  # as a tied weight is
        changed = [x.T for x in changed]
        grads = [x.T for x in grads]
    copies = list(map(dense, changed))
    kernels.update([rule], copies[:1], list(map(dense, grads)), [[x] for x in copies[1:]], [rows])
    for x, copy in zip(changed, copies, strict=True):
        if copy is not x:
            x[...] = copy


def update(
    rules: Sequence[Rule], params: Sequence[Array], grads: Sequence[Array], states: States, rows: Rows = None
) -> None:
    if rules and type(rules[0]) is Decay and 0 < abs(factor := rules[0].kept) < SMALLEST_FACTOR:
        root = math.sqrt(abs(factor))
        for part in root, math.copysign(root, factor):
            _update([Decay(part)] * len(rules), params, grads, states, rows)
    else:
        _update(rules, params, grads, states, rows)


def _update(rules: Sequence[Rule], params: Sequence[Array], grads: Sequence[Array], states: States, rows: Rows) -> None:
    if not kernels.update(rules, params, grads, states, rows):
        for i, rule in enumerate(rules):
            _update_copies(rule, params[i], grads[i : i + 1], [state[i] for state in states], rows[i] if rows else None)


def add_scaled(y: Array, x: Array, factor: float) -> None:
    _update([Descent(1.0, -factor)], [y], [x], (), None)


def scale(x: Array, factor: float) -> None:
    update([Decay(factor)], [x], (), ())


def norms(arrays: Sequence[Array]) -> Array:
    found = np.empty(len(arrays))
    if not kernels.norms(arrays, found):
        kernels.norms([dense(x.T if x.flags.f_contiguous else x) for x in arrays], found)
    return found
