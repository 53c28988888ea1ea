"""The op table holds the kernels to the reference. These hold the reference to something else."""

import numpy as np
import pytest

from fastseq.backends import reference
from fastseq.backends.contract import AttentionProblem, Norm
from tests.backends.op_cases import ACTIVATIONS, FUNCTIONS
from tests.helpers import assert_close

normal = np.random.randn


def assert_gradient(function, x, dy, dx):
    """Along one random direction."""
    step = 1e-6 * normal(*x.shape)
    change = ((function(x + step) - function(x - step)) * dy).sum() / 2
    assert change == pytest.approx((dx * step).sum(), rel=1e-5)


def attended(problem):
    out = np.empty(problem.q.shape)
    return out, reference.attention_forward(problem, out)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_functions_slope_is_its_derivative(function):
    x, dy = 3 * normal(99), normal(99)
    assert_gradient(lambda x: reference.activate(x, function), x, dy, reference.activate_backward(x, dy, function))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate_activates_its_first_half(activation):
    x, dy = normal(5, 8), normal(5, 4)
    assert_close(
        reference.gate(x, activation), reference.activate(x[:, :4].ravel(), activation).reshape(5, 4) * x[:, 4:]
    )
    assert_gradient(lambda x: reference.gate(x, activation), x, dy, reference.gate_backward(x, dy, activation))


def test_rotating_multiplies_each_pair_by_a_complex_unit():
    x, angles, positions, out = normal(5, 3, 8), normal(7, 4), np.array([6, 0, 2, 2, 1]), np.empty((5, 24))
    turns = np.hstack([np.cos(angles), np.sin(angles)])
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles[positions, None])
    reference.rotate(x.reshape(5, 24), turns, positions, False, out)
    assert_close(out.reshape(x.shape), np.dstack([turned.real, turned.imag]))
    reference.rotate(out, turns, positions, True, out)
    assert_close(out.reshape(x.shape), x)


def test_a_norm_that_is_not_centred_divides_by_the_root_mean_square():
    x, dy, gamma = normal(5, 7) + 2, normal(5, 7), normal(7)

    def by_formula(x):
        return gamma * x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.1)

    out, saved = reference.add_norm_forward(x, None, None, Norm(gamma, None, 0.1, centred=False))
    assert_close(out, by_formula(x))
    assert_gradient(by_formula, x, dy, reference.add_norm_backward(saved, dy, None, None, None)[0])


def test_grouped_keys_and_a_distance_bias_pair_by_pair():
    offsets = {"query_offsets": np.array([0, 2, 6]), "key_offsets": np.array([0, 5, 8])}
    p = AttentionProblem(normal(1, 6, 6, 3), *normal(2, 1, 2, 8, 3), 0.5, distance_bias=normal(6, 11), **offsets)
    out, saved = attended(p)
    for head in range(6):
        for queries, keys in (range(2), range(5)), (range(2, 6), range(5, 8)):
            for i in queries:
                terms = [p.distance_bias[head, 5 + (j - keys[-1]) - (i - queries[-1])] for j in keys]
                exps = np.exp(0.5 * p.k[0, head // 3, keys] @ p.q[0, head, i] + terms)
                assert_close(out[0, head, i], exps @ p.v[0, head // 3, keys] / exps.sum())

    dout, grads = (
        normal(*out.shape),
        {name: np.empty_like(getattr(p, name)) for name in ("q", "k", "v", "distance_bias")},
    )
    reference.attention_backward(saved, dout, grads["q"], grads["k"], grads["v"], None, grads["distance_bias"])
    for name, grad in grads.items():
        assert_gradient(lambda x, name=name: attended(p._replace(**{name: x}))[0], getattr(p, name), dout, grad)


def test_cached_attention_gives_the_rows_of_causal_attention():
    q, table, distance_bias = normal(5, 4 * 3), normal(5, 2 * 2 * 3), normal(4, 13)
    k, v = table.reshape(1, 5, 2, 2, 3).transpose(2, 0, 3, 1, 4)
    out, _ = attended(
        AttentionProblem(q.reshape(1, 5, 4, 3).swapaxes(1, 2), k, v, 0.5, True, distance_bias=distance_bias)
    )
    places = np.where(np.tri(5, dtype=bool), np.arange(5), -1)
    cache = np.empty((4, 5, 3))
    reference.store_in_cache(cache, np.arange(5), table)
    assert_close(reference.cached_attention(q, cache, places, 4, 0.5, distance_bias), out.swapaxes(1, 2).reshape(5, 12))
