"""What is not wanted is not computed or stored."""

import numpy as np
import pytest

from fastseq.backends import cpu
from fastseq.backends.contract import AttentionProblem, Norm
from fastseq.backends.cpu import _fastseq_kernels as kernels
from tests.backends.op_cases import ACTIVATIONS, CELLS, Arrays, affine, affine_loss, recurrent
from tests.helpers import assert_same_bits


@pytest.fixture
def allocated(monkeypatch):
    """The size in floats of each large array that the backend makes."""
    sizes, block = [], kernels.Block
    monkeypatch.setattr(kernels, "Block", lambda size: sizes.append(size // 4) or block(size))
    return sizes


def counted(case, *args, **options):
    """-> the number of kernel calls, and the results"""
    before = kernels.call_count()
    results = case(cpu, Arrays(np.float32), *args, **options)
    return kernels.call_count() - before, results


@pytest.mark.parametrize(
    ("case", "sizes", "frozen", "skipped"),
    [
        (affine, (9, 7, 5), "W+b", 1),
        (affine_loss, (9, 7, 5), "W+b", 1),
        (affine_loss, (70, 7, 2100), "W+b", 0),  # the tiles' products are within one call
        *((recurrent, (cell, 3, 4, 5, 6), "Wx+Wh+b", 3 if cell == "gru" else 2) for cell in CELLS),
    ],
)
def test_freezing_skips_products_and_changes_nothing_else(compiled, case, sizes, frozen, skipped):
    all_calls, everything = counted(case, *sizes)
    calls, results = counted(case, *sizes, frozen=frozen)
    assert all_calls - calls == skipped
    assert_same_bits(results, everything[: -len(frozen.split("+"))])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_product_that_is_not_for_backward_makes_only_its_output(compiled, allocated, activation):
    x, W = Arrays(np.float32).normal(2, 70, 70)
    y, _ = cpu.activated_affine(x, W, None, activation, for_backward=False)
    assert allocated == [y.size]
    assert_same_bits([y], cpu.activated_affine(x, W, None, activation)[:1])


@pytest.mark.parametrize("centred", [True, False])
def test_a_norm_that_is_not_for_backward_makes_only_its_output(compiled, allocated, centred):
    x, branch = Arrays(np.float32).normal(2, 5000, 9)
    norm = Norm(x[0], x[1], 1e-5, centred)
    out, *_ = cpu.add_norm_forward(x, branch, None, norm, for_backward=False)
    assert allocated == [out.size]
    assert_same_bits([out], cpu.add_norm_forward(x, branch, None, norm)[:1])


def test_grouped_keys_and_a_distance_bias_need_no_copy_and_no_array_of_pairs(compiled, allocated):
    new, T, d = Arrays(np.float32), 600, 8
    q, (k, v), table = new.normal(1, 4, T, d), new.normal(2, 1, 1, T, d), new.normal(4, 2 * T - 1)
    out, dq, dk, dv, dtable = (new.output(*x.shape) for x in (q, q, k, v, table))
    saved = cpu.attention_forward(AttentionProblem(q, k, v, 0.3, distance_bias=table), out)
    cpu.attention_backward(saved, q, dq, dk, dv, None, dtable)
    assert allocated == [4 * T * (d + kernels.ATTENTION_STATS)]
