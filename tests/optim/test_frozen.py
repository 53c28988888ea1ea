"""Frozen weights, and settings for each weight, in a loop written by hand."""

import pickle

import numpy as np
import pytest

import fastseq
from fastseq import SGD, Adam, AdamW, clip_grads
from fastseq.optim.frozen import frozen_gradient
from fastseq.optim.gradients import without_frozen
from tests.helpers import assert_close, assert_same_bits, f32, normal
from tests.optim.test_optimizers import KINDS

FROZEN = frozen_gradient((3, 3), np.float32)
FORMS = pytest.mark.parametrize("form", [lambda *lists: lists, without_frozen], ids=["whole", "trainable"])


@FORMS
@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_moves_as_if_alone_and_only_while_it_is_not_frozen(kind, form, compiled):
    params = [normal(3, 3) for _ in range(3)]
    optimizer, expected, own = kind(0.1), [param.copy() for param in params], [kind(0.1) for _ in params]
    for training in [1], [1], [0, 1], [0], [0, 2], [2], [2]:
        grads = [normal(3, 3) if i in training else FROZEN for i in range(3)]
        optimizer.update(*form(params, grads))
        for i in training:
            own[i].update([expected[i]], [grads[i]])
        assert_same_bits(params, expected)
        for name in optimizer.state_names:
            assert [i for i, x in enumerate(getattr(optimizer, name)) if x is not None] == training
        optimizer = pickle.loads(pickle.dumps(optimizer))


def test_a_frozen_weight_may_be_read_only():
    params = [np.broadcast_to(f32(1), (3, 3)), f32([1])]
    SGD(1).update(params, [FROZEN, f32([1])])
    assert params[1] == 0


def test_clipping_passes_over_frozen_gradients():
    grads = [FROZEN, f32([3, 4])]
    clip_grads(grads, 1)
    clip_grads([FROZEN], 1)
    assert_close(grads[1], [0.6, 0.8])
    with pytest.raises(FloatingPointError, match=r"grads\[1\] holds NaN"):
        clip_grads([FROZEN, f32([np.nan])], 1)


@FORMS
def test_rates_and_decays_go_by_place_in_the_whole_list(form):
    optimizer, params = SGD(0.5), [normal(3, 3), f32([8]), f32([8])]
    optimizer.lr_scales, optimizer.weight_decays = [9, 0.5, None], [9, None, 1]
    optimizer.update(*form(params, [FROZEN, f32([4]), f32([4])]))
    assert params[1:] == [7, 2]


@pytest.mark.parametrize(
    ("scales", "message"),
    [([1], "has 1 entries, but there are 2"), ([1, -1], r"\[1\] must be at least 0"), ({"*": 1}, "must be a list")],
)
def test_bad_rates_are_named_before_anything_moves(scales, message):
    optimizer, params = Adam(), [f32([1]), f32([1])]
    optimizer.lr_scales = scales
    with pytest.raises((TypeError, ValueError), match=f"lr_scales ?{message}"):
        optimizer.update(params, [f32([1]), f32([1])])
    assert params == [1, 1] and optimizer.iter == 0


def test_a_subclass_of_adamw_is_called_and_still_decays():
    class Doubling(AdamW):
        def update_weight(self, param, grad, state, lr, step):
            super().update_weight(param, grad, state, 2 * lr, step)

    param = f32([[1]])
    Doubling(0.1, weight_decay=1).update([param], [f32([[1]])])
    assert_close(param, [[0.7]])


def test_the_bare_base_says_what_it_lacks():
    with pytest.raises(NotImplementedError, match="neither update_weight nor update"):
        fastseq.Optimizer(0.1).update([f32([1])], [f32([1])])


def test_the_linear_schedule_rises_and_falls():
    assert [fastseq.linear_schedule(step, 2, 5) for step in range(1, 8)] == [0.5, 1, 0.75, 0.5, 0.25, 0, 0]
