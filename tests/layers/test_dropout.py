import numpy as np
import pytest

from fastseq import Dropout, TimeDropout
from tests.helpers import assert_same_bits, normal

ONES = np.ones((20, 50, 1000), np.float32)


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_the_ratio(ratio, compiled):
    layer = TimeDropout(ratio)
    first, second = (layer.forward(ONES).reshape(1000, 1000) for _ in range(2))
    assert np.unique(first).tolist() == pytest.approx([0, 1 / (1 - ratio)])
    z, other = (((x == 0) - ratio) / np.sqrt(ratio * (1 - ratio)) for x in (first, second))
    # Each is the mean of about a million terms of unit variance, so 0.005 is five deviations.
    products = [z, z * other, *(z * np.roll(z, lag, axis) for lag in (1, 2, 16, 256) for axis in (0, 1))]
    assert max(abs(x.mean()) for x in products) < 0.005
    for axis in 0, 1:
        assert z.sum(axis).var() / 1000 == pytest.approx(1, abs=0.25)


def test_backward_uses_the_same_mask(either_backend):
    layer = TimeDropout()
    assert_same_bits([layer.forward(ONES)], [layer.backward(ONES)])


def test_the_global_seed_repeats_it_and_an_own_seed_leaves_that_alone(compiled):
    first = TimeDropout().forward(ONES)
    np.random.seed(0)
    seeded = [TimeDropout(seed=seed).forward(ONES) for seed in (1, 1, 2)]
    assert_same_bits([TimeDropout().forward(ONES), seeded[0]], [first, seeded[1]])
    assert (seeded[0] != seeded[2]).any()


@pytest.mark.parametrize("setting", [{"train_flg": False}, {"dropout_ratio": 0}])
def test_switched_off_it_copies(setting):
    layer, x = TimeDropout(), normal(2, 3, 4)
    vars(layer).update(setting)
    for result in layer.forward(x), layer.backward(x):
        assert (result == x).all() and not np.shares_memory(result, x)


@pytest.mark.parametrize("ratio", [-0.1, 1, float("nan"), "half"])
def test_a_bad_ratio_is_named(ratio):
    with pytest.raises((TypeError, ValueError), match="dropout_ratio must be"):
        TimeDropout(ratio)


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
def test_plain_dropout_scales_at_test_time_instead(ratio, compiled):
    layer = Dropout(ratio)
    out = layer.forward(ONES)
    assert set(np.unique(out)) <= {0, 1} and out.mean() == pytest.approx(1 - ratio, abs=0.003)
    assert_same_bits([layer.mask, layer.backward(ONES)], [out, out])
    assert (layer.forward(ONES, train_flg=False) == np.float32(1 - ratio)).all()
