"""Optimizer steps and norms. One launch processes a whole list of arrays, given a table of their addresses."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cupy
import numpy as np

from fastseq.backends.contract import AdamStep, Array, Decay, Rows, Rule, States
from fastseq.backends.cuda.arrays import dense, is_dense
from fastseq.backends.cuda.launcher import launch

CHUNK = 4096  # elements per thread block
ADDRESSES = 4  # per row of the table: the param, the gradient and two arrays of state
NUMBERS = 5  # per rule


class Flat(NamedTuple):
    """One weight's arrays in the memory order of the first: as given, and in a form that the kernels can address."""

    given: list[Array]
    dense: list[Array]

    @classmethod
    def of(cls, *arrays: Array) -> "Flat":
        transposed = not is_dense(arrays[0]) and is_dense(arrays[0].T)
        given = [x.T if transposed else x for x in arrays]
        return cls(given, list(map(dense, given)))

    def write_back(self, has_grad: bool) -> None:
        for i, (x, copy) in enumerate(zip(self.given, self.dense, strict=True)):
            if copy is not x and not (has_grad and i == 1):
                x[...] = copy


def _address(x: cupy.ndarray) -> int:
    return x.data.ptr


def _launch_over(kernel: str, weights: list[Flat], *others: object) -> None:
    """A row of the table has a weight's first chunk, its size and its addresses."""
    table = np.zeros((len(weights), 2 + ADDRESSES), np.int64)
    for row, weight in zip(table, weights, strict=True):
        row[1 : 2 + len(weight.dense)] = [weight.dense[0].size, *map(_address, weight.dense)]
    chunks = -(-table[:, 1] // CHUNK)
    table[:, 0] = chunks.cumsum() - chunks
    launch(kernel, int(chunks.sum()), CHUNK, cupy.asarray(table), len(weights), *others)


def _are_disjoint(params: Sequence[Array]) -> bool:
    """Returns whether the params are contiguous and do not overlap. A tied weight that is listed twice overlaps."""
    ordered = sorted(params, key=_address)
    are_contiguous = all(is_dense(x) or is_dense(x.T) for x in params)
    return are_contiguous and all(_address(x) + 4 * x.size <= _address(after) for x, after in pairwise(ordered))


def _numbers(rule: Rule) -> list[float]:
    if isinstance(rule, AdamStep):  # subtract in float64, since the betas are near 1
        rule = rule._replace(beta1=1 - rule.beta1, beta2=1 - rule.beta2)
    *numbers, _kind = rule
    return [*numbers, *[0.0] * (NUMBERS - len(numbers))]


def update(
    rules: Sequence[Rule], params: Sequence[Array], grads: Sequence[Array], states: States, rows: Rows = None
) -> None:
    assert rows is None  # only CPU gradients track their nonzero rows
    indices = range(len(params))
    for together in [indices] if params and _are_disjoint(params) else [[i] for i in indices]:
        weights = [Flat.of(params[i], *grads[i : i + 1], *(state[i] for state in states)) for i in together]
        numbers = cupy.asarray(np.array([_numbers(rules[i]) for i in together], np.float32))
        _launch_over("update_all", weights, numbers, rules[0].kind)
        for weight in weights:
            weight.write_back(has_grad=not isinstance(rules[0], Decay))


def add_scaled(y: Array, x: Array, factor: float) -> None:
    weight = Flat.of(y, x)
    launch("add_scaled", y.size, *weight.dense, factor)
    weight.write_back(has_grad=True)


def scale(x: Array, factor: float) -> None:
    weight = Flat.of(x)
    launch("scale", x.size, *weight.dense, factor)
    weight.write_back(has_grad=False)


def norms(arrays: Sequence[Array]) -> Array:
    sums = cupy.zeros(len(arrays), np.float64)
    _launch_over("sum_squares", list(map(Flat.of, arrays)), sums)
    return cupy.sqrt(sums)
