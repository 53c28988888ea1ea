import numpy as np
import pytest

from fastseq import clip_grads, remove_duplicate
from tests.helpers import assert_close, assert_same_bits, f32, normal


@pytest.mark.parametrize("shape", [(3, 5), (4, 4), (1, 4)])
def test_tied_gradients_are_added_into_the_first(shape, either_backend):
    W, b = normal(*shape), normal(2)
    params = [W, b, W.T, W[:]]
    grads = [normal(*shape), normal(2), normal(*shape).T, normal(*shape)]
    expected = grads[0] + grads[2].T + grads[3]
    kept_params, kept_grads = remove_duplicate(params, grads)
    assert [id(x) for x in kept_params + kept_grads] == [id(x) for x in params[:2] + grads[:2]]
    assert_close(grads[0], expected)
    assert len(params) == len(grads) == 4


@pytest.mark.parametrize("make", [np.zeros, lambda shape: np.eye(*shape)])
def test_equal_values_are_no_tie(make):
    params, grads = remove_duplicate([make((3, 3)), make((3, 3))], [np.ones((3, 3)), np.ones((3, 3))])
    assert len(params) == 2 and (np.array(grads) == 1).all()


def test_parts_of_one_array_are_no_tie():
    W = normal(4, 4)
    assert len(remove_duplicate([W[:2], W[2:], W[::2]], list(normal(3, 2, 4)))[0]) == 3


def test_a_layer_listed_twice_counts_once(either_backend):
    W, first, second = normal(2, 3), np.ones((2, 3), "f"), np.full((3, 2), 10, "f")
    _, grads = remove_duplicate([W, W.T, W, W.T], [first, second, first, second])
    assert len(grads) == 1 and (grads[0] == 11).all()


def test_a_mismatch_is_reported_before_anything_is_added():
    W, grads = normal(2, 3), [np.ones((2, 3), "f"), np.ones((2, 3), "f"), np.ones(5, "f")]
    with pytest.raises(ValueError, match=r"grads\[2\] has shape"):
        remove_duplicate([W, W, W], grads)
    with pytest.raises(ValueError, match="params has 1 arrays, but grads has 3"):
        remove_duplicate([W], grads)
    assert (grads[0] == 1).all()


@pytest.mark.parametrize("size", [1, 1e20, 8e37])
def test_clipping_scales_to_the_limit(size, either_backend):
    grads = [f32([3 * size]), np.asfortranarray(f32([[0, 4 * size], [0, 0]]))]
    clip_grads(grads, 0.25)
    assert_close([grads[0][0], grads[1][0, 1]], [0.15, 0.2], 1e-6)


def test_clipping_float64_past_its_own_overflow():
    grads = [np.array([3e200, 4e200])]
    clip_grads(grads, 5)
    assert_close(grads[0], [3, 4])


@pytest.mark.parametrize("limit", [5.1, float("inf")])
def test_small_gradients_are_left_alone(limit, either_backend):
    grads = [f32([3, 4])]
    clip_grads(grads, limit)
    assert grads[0].tolist() == [3, 4]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_norm_that_is_not_finite_is_an_error(bad, either_backend):
    grads = [f32([30]), f32([1, bad])]
    with pytest.raises(FloatingPointError, match=r"grads\[1\] holds NaN or inf"):
        clip_grads(grads, 1)
    assert_same_bits(grads, [f32([30]), f32([1, bad])])


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="max_norm must be at least 0"):
        clip_grads([f32([1])], -1)
