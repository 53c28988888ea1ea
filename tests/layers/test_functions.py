"""The activations, and the losses of a single step."""

import math

import numpy as np
import pytest

from fastseq import (
    Affine,
    Embedding,
    MatMul,
    Sigmoid,
    SigmoidWithLoss,
    Simple_TimeAffine,
    Simple_TimeSoftmaxWithLoss,
    Softmax,
    SoftmaxWithLoss,
    TimeAffine,
    TimeSigmoidWithLoss,
    cross_entropy_error,
    relu,
    sigmoid,
    softmax,
)
from tests.helpers import assert_close, assert_same_bits, f32, normal


def test_a_large_loss_is_not_capped(either_backend):
    assert SoftmaxWithLoss().forward(f32([[0, 200]]), [0]) == pytest.approx(200)
    assert Simple_TimeSoftmaxWithLoss().forward(f32([[[0, 200]]]), [[0]]) == pytest.approx(200)
    assert SigmoidWithLoss().forward(f32([30, -30]), [0, 1]) == pytest.approx(30)
    assert TimeSigmoidWithLoss().forward(f32([[30, -200]]), [[0, 1]]) == pytest.approx(115)


def test_a_certain_and_right_score_costs_nothing(either_backend):
    layer = SigmoidWithLoss()
    assert layer.forward(f32([np.inf, -np.inf]), [1, 0]) == 0
    assert_close(layer.backward(), [0, 0])


@pytest.mark.parametrize(
    ("kind", "shape"), [(SoftmaxWithLoss, (4, 2)), (SigmoidWithLoss, (4,)), (SigmoidWithLoss, (4, 1))]
)
def test_labels_as_a_column_or_one_hot_equal_plain_ids(kind, shape, either_backend):
    x, t = normal(*shape), np.array([0, 1, 1, 0])
    runs = [(layer := kind(), layer.forward(x, form), layer.backward())[1:] for form in (t, t[:, None], np.eye(2)[t])]
    assert runs[0][1].shape == shape
    assert_same_bits(runs[1], runs[0])
    assert_same_bits(runs[2], runs[0])


def test_cross_entropy_of_a_column_of_labels():
    y = np.array([[0.5, 0.25, 0.25], [0.1, 0.8, 0.1]])
    assert cross_entropy_error(y, [[0], [1]]) == pytest.approx(-math.log(0.5 * 0.8) / 2, abs=1e-6)


def test_one_example_needs_no_batch_axis(either_backend):
    layer = SoftmaxWithLoss()
    assert layer.forward(f32([0, 0, 0]), 2) == layer.forward(f32([0, 0, 0]), [0, 0, 1]) == pytest.approx(math.log(3))
    assert_close(layer.backward(), [1 / 3, 1 / 3, -2 / 3])
    assert_close(MatMul(f32([[1, 2], [3, 4]])).forward([1, 1]), [4, 6])


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_named(label):
    with pytest.raises(IndexError, match=f"t holds label {label}"):
        SoftmaxWithLoss().forward(normal(1, 3), [label])
    with pytest.raises(ValueError, match=f"t holds label {label}"):
        SigmoidWithLoss().forward(normal(1), [label])


def test_softmax_runs_over_the_last_axis(either_backend):
    x = normal(2, 3, 4)
    assert_close(softmax(x), np.exp(x) / np.exp(x).sum(axis=2, keepdims=True), 1e-6)
    assert_close(softmax(f32([1000, 1000, -np.inf])), [0.5, 0.5, 0])


def test_softmax_suits_random_choice(each_isa):
    p = softmax(normal(300000))
    assert abs(p.sum(dtype=float) - 1) < 1e-6 and 0 <= np.random.choice(len(p), p=p) < len(p)


def test_activations_take_numbers_and_never_overflow(either_backend):
    assert sigmoid(0) == 0.5 and isinstance(sigmoid(0), float) and relu(-3) == 0
    assert_close(sigmoid(f32([-1e30, 1e30])), [0, 1])
    assert np.isnan(sigmoid(f32([np.nan]))).all()


def test_layers_show_what_the_books_do(compiled):
    x, t = normal(2, 3), np.array([2, 0])
    loss, binary, affine = SoftmaxWithLoss(), SigmoidWithLoss(), Affine(normal(3, 1), normal(1))
    assert loss.y is binary.y is affine.x is Sigmoid().out is None
    loss.forward(x, np.eye(3)[t])
    assert binary.forward(affine.forward(x), [1, 0]) == binary.loss
    assert_same_bits([loss.y, loss.t, affine.x, binary.y], [softmax(x), t, x, sigmoid(affine.forward(x))])
    for layer in Sigmoid(), Softmax():
        assert (layer.forward(x) == layer.out).all()


def test_integer_one_hots_meet_float32_weights(compiled):
    W = normal(3, 2)
    assert_same_bits([MatMul(W).forward(np.eye(3, dtype=np.int32))], [W])


@pytest.mark.parametrize("idx", [1, [2, -1], np.uint8(0), np.array([[1, 1]], np.int16)])
def test_embedding_takes_an_int_or_a_list(idx, either_backend):
    layer, wanted = Embedding(W := normal(3, 2)), np.zeros((3, 2))
    assert_same_bits([layer.forward(idx)], [W[idx]])
    layer.backward(W[idx])
    np.add.at(wanted, idx, W[idx])
    assert_close(layer.grads[0], wanted)


def test_simple_time_affine_has_a_backward(either_backend):
    W, b, xs, dout = normal(3, 4), normal(4), normal(2, 5, 3), normal(2, 5, 4)
    simple, plain = Simple_TimeAffine(W, b), TimeAffine(W, b)
    assert simple.W is W and simple.b is b
    assert_same_bits(
        [simple.forward(xs), simple.backward(dout), simple.dW, simple.db],
        [plain.forward(xs), plain.backward(dout), *plain.grads],
    )
