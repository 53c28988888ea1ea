"""Huge, infinite and NaN input."""

import numpy as np
import pytest

from fastseq.backends import cpu, reference
from fastseq.backends.contract import AttentionProblem
from tests.backends.op_cases import ACTIVATIONS, FUNCTIONS, Arrays
from tests.helpers import assert_same_bits

SIZES = np.array([0, 1e-30, 19, 21, 87, 89, 99, 101, 999, 1001, 1e13, 1e20, 3e38], np.float32)


def check_extremes(ops, function):
    """Warnings are errors here, so this also shows that the reference gives none for finite input."""
    x = np.concatenate([SIZES, -SIZES])
    wide, ones = x.astype(np.float64), np.ones_like(x)
    np.testing.assert_allclose(ops.activate(x, function), reference.activate(wide, function), rtol=1e-6, atol=1e-6)
    slopes = reference.activate_backward(wide, ones, function)
    np.testing.assert_allclose(ops.activate_backward(x, ones, function), slopes, rtol=1e-6, atol=1e-6)
    with np.errstate(invalid="ignore"):
        assert np.isnan(ops.activate(ones * np.nan, function)).all()
    if function in ACTIVATIONS:
        x = np.array([-np.inf, np.inf], np.float32)
        np.testing.assert_allclose(ops.activate(x, function), [0, np.inf], atol=1e-30)
        np.testing.assert_allclose(ops.activate_backward(x, ones[:2], function), [0, 1], atol=1e-30)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_references_functions(function):
    check_extremes(reference, function)


@pytest.mark.parametrize("function", sorted(cpu.elementwise.FUNCTIONS))
def test_the_compiled_functions(each_isa, function):
    check_extremes(cpu, function)


def check_hidden_distances(ops, Tq):
    new, results = Arrays(np.float32), []
    q, (k, v), table = new.normal(1, 2, Tq, 8), new.normal(2, 1, 1, 140, 8), new.normal(2, 279)
    for future in 0, np.nan:
        table[:, 140:] = future
        out, dq, dk, dv, dtable = (new.output(*x.shape) for x in (q, q, k, v, table))
        saved = ops.attention_forward(AttentionProblem(q, k, v, 0.3, causal=True, distance_bias=table), out)
        ops.attention_backward(saved, q, dq, dk, dv, None, dtable)
        results.append([out, dq, dk, dv, dtable])
    assert_same_bits(*results)
    assert not dtable[:, 140:].any()


@pytest.mark.parametrize("Tq", [1, 70, 140])
def test_the_bias_of_a_hidden_distance_has_no_effect(each_isa, Tq):
    check_hidden_distances(cpu, Tq)
    check_hidden_distances(reference, Tq)
