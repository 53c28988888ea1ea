import math
import os

import numpy as np
import pytest

from fastseq import TimeAffineSoftmaxWithLoss, TimeSoftmaxWithLoss
from tests.helpers import assert_close, assert_same_bits, f32, normal


@pytest.fixture(params=["plain", "fused"])
def make_loss(request):
    """The fused loss is given an identity, so that its input is the scores."""

    def make(classes, **options):
        if request.param == "plain":
            return TimeSoftmaxWithLoss(**options)
        return TimeAffineSoftmaxWithLoss(np.eye(classes, dtype="f"), np.zeros(classes, "f"), **options)

    return make


def test_smoothing_spreads_over_all_classes(make_loss, either_backend):
    layer = make_loss(2, label_smoothing=0.1)
    assert layer.forward(f32([[[math.log(3), 0], [9, -9]]]), [[0, -1]]) == pytest.approx(0.342613, abs=1e-6)
    assert_close(layer.backward(), [[[-0.2, 0.2], [0, 0]]])


@pytest.mark.parametrize("ignored", [255, -100])
def test_an_ignored_label_is_never_an_index(make_loss, ignored, either_backend):
    layer = make_loss(3)
    layer.ignore_label = ignored
    assert layer.forward(np.zeros((1, 2, 3), "f"), [[0, ignored]]) == pytest.approx(math.log(3))


def test_a_class_can_be_the_ignored_label(make_loss, either_backend):
    layer = make_loss(2, ignore_label=0)
    assert layer.forward(f32([[[0, 50], [0, 0]]]), np.array([[0, 1]], np.uint8)) == pytest.approx(math.log(2))


def test_one_score_array_serves_two_losses(make_loss, either_backend):
    scores, first, second = f32([[[math.log(3), 0]]]), make_loss(2), make_loss(2)
    assert_close([first.forward(scores, [[0]]), second.forward(scores, [[1]])], -np.log([0.75, 0.25]))
    assert_close([first.backward(), second.backward()], [[[[-0.25, 0.25]]], [[[0.75, -0.75]]]])
    assert_same_bits([scores], [f32([[[math.log(3), 0]]])])


def test_a_huge_loss_stays_exact(make_loss, either_backend):
    assert make_loss(2).forward(f32([[[0, 200]]]), [[0]]) == 200


def test_a_large_common_offset_costs_no_precision(make_loss, either_backend):
    layer = make_loss(2, label_smoothing=0.5)
    assert layer.forward(f32([[[1e6, 1e6 + 1]]]), [[1]]) == pytest.approx(math.log(1 + 1 / math.e) + 0.25, abs=1e-6)


@pytest.mark.parametrize("row", [[200, 0], [np.nan, np.inf]])
def test_an_ignored_position_has_no_effect(make_loss, row, either_backend):
    layer = make_loss(2)
    assert layer.forward(f32([[[0, 0], row]]), [[0, -1]]) == pytest.approx(math.log(2))
    assert_close(layer.backward(), [[[-0.5, 0.5], [0, 0]]])
    assert all(np.isfinite(grad).all() for grad in layer.grads)


def test_every_label_ignored(make_loss, either_backend):
    layer = make_loss(3, label_smoothing=0.1)
    assert layer.forward(normal(2, 2, 3), np.full((2, 2), -1)) == 0
    assert not any(x.any() for x in [layer.backward(), *layer.grads])


def test_minus_infinity_on_another_class(either_backend):
    layer = TimeSoftmaxWithLoss()
    assert layer.forward(f32([[[0, -np.inf, 0]]]), [[0]]) == pytest.approx(math.log(2))
    assert layer.backward().tolist() == [[[-0.5, 0, 0.5]]]


@pytest.mark.parametrize("rows", [2, 70])
def test_a_bias_of_minus_infinity_forbids_classes(rows, either_backend):
    b = np.zeros(3000, "f")
    b[200:1200] = -np.inf  # whole tiles of classes
    layer = TimeAffineSoftmaxWithLoss(np.zeros((4, 3000), "f"), b)
    assert layer.forward(normal(1, rows, 4), np.zeros((1, rows), int)) == pytest.approx(math.log(2000))
    assert not layer.backward().any() and not layer.grads[1][200:1200].any()


@pytest.mark.parametrize("banned", [-1e9, np.finfo("f").min])
@pytest.mark.parametrize("rows", [2, 70])
def test_smoothing_with_a_banned_first_class(banned, rows, either_backend):
    b = np.zeros(2048, "f")
    b[0] = banned
    layer = TimeAffineSoftmaxWithLoss(np.zeros((4, 2048), "f"), b, label_smoothing=0.1)
    expected = math.log(2047) - 0.1 * float(banned) / 2048
    assert layer.forward(normal(1, rows, 4), np.ones((1, rows), int)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("position", [0, 1500, 2999])
def test_nan_reaches_the_loss(position, each_isa):
    scores = np.zeros((1, 70, 3000), "f")
    scores[..., position] = np.nan
    labels = np.ones((1, 70), int)
    assert np.isnan(TimeSoftmaxWithLoss().forward(scores, labels))
    assert np.isnan(TimeAffineSoftmaxWithLoss(normal(4, 3000), scores[0, 0]).forward(normal(1, 70, 4), labels))


@pytest.mark.parametrize("label", [-2, 3, 10**17, 2**64 - 1])
def test_a_label_that_is_no_class_is_named(make_loss, label):
    with pytest.raises(IndexError, match=f"ts holds label {label},"):
        make_loss(3).forward(normal(1, 1, 3), np.array([[label]]))


def test_minus_one_is_no_class_once_another_label_is_ignored(make_loss):
    with pytest.raises(IndexError, match="label -1"):
        make_loss(3, ignore_label=-100).forward(normal(1, 1, 3), [[-1]])


def test_labels_may_be_one_hot_or_a_column(make_loss, compiled):
    scores, labels = normal(2, 3, 4), np.array([[0, 3, 1], [2, 2, 0]])
    forms = labels[..., None], np.eye(4)[labels], np.eye(4, dtype=np.int32)[labels], labels.astype(np.uint8)
    assert [make_loss(4).forward(scores, form) for form in forms] == [make_loss(4).forward(scores, labels)] * 4


def test_bad_options_are_named(make_loss):
    with pytest.raises(ValueError, match="label_smoothing must be at most 1"):
        make_loss(2, label_smoothing=1.5)
    with pytest.raises(TypeError, match="ignore_label must be an integer"):
        make_loss(2, ignore_label=0.5)
    with pytest.raises(TypeError, match="ts must hold integers"):
        make_loss(2).forward(normal(1, 1, 2), [[0.0]])


@pytest.mark.skipif(not os.environ.get("FASTSEQ_HUGE_TESTS"), reason="needs 10 GB; set FASTSEQ_HUGE_TESTS=1")
def test_more_than_two_to_the_31_scores(compiled):
    rows, classes = 2**15 + 2, 2**16
    scores, labels = np.zeros((1, rows, classes), "f"), np.full((1, rows), -1)
    scores[0, -1], labels[0, -1] = normal(classes), 5
    whole, alone = TimeSoftmaxWithLoss(), TimeSoftmaxWithLoss()
    assert whole.forward(scores, labels) == alone.forward(scores[:, -1:], labels[:, -1:])
    assert_same_bits([whole.backward()[:, -1:]], [alone.backward()])
