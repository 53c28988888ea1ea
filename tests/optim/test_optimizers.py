import numpy as np
import pytest

from fastseq import SGD, AdaGrad, Adam, AdamW, Momentum, Nesterov, RMSprop
from tests.helpers import assert_close, assert_same_bits, f32, normal

KINDS = [SGD, Momentum, Nesterov, AdaGrad, RMSprop, Adam, AdamW]


def test_sgd_follows_a_changed_rate(either_backend):
    optimizer, param = SGD(1.0), f32([1, 2])
    optimizer.update([param], [f32([1, 1])])
    optimizer.lr /= 4
    optimizer.update([param], [np.array([4.0, 8.0])])
    assert param.tolist() == [-1, -1]


def test_adam_adds_epsilon_outside_the_root_and_corrects_the_rate(either_backend):
    optimizer, param, expected, m, v = Adam(0.1), np.zeros(3, "f"), 0, 0, 0
    for step in range(1, 6):
        grad = normal(3) * f32([1, 1e-6, 0])
        optimizer.update([param], [grad])
        m, v = 0.9 * m + 0.1 * grad.astype(float), 0.999 * v + 0.001 * grad.astype(float) ** 2
        expected -= 0.1 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * m / (v**0.5 + 1e-7)
    assert_close(param, expected, 1e-6)
    assert optimizer.iter == 5


def test_adamw_decays_matrices_apart_from_their_gradient(either_backend):
    optimizer, params = AdamW(0.1, weight_decay=0.5, eps=1e-3), [normal(2, 3), normal(3)]
    expected, m, v = [param.astype(float) for param in params], 0, 0
    for step in range(1, 6):
        grad = normal(3) * f32([1, 1e-3, 0])
        optimizer.update(params, [np.tile(grad, (2, 1)), grad])
        m, v = 0.9 * m + 0.1 * grad.astype(float), 0.999 * v + 0.001 * grad.astype(float) ** 2
        change = 0.1 * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)) ** 0.5 + 1e-3)
        expected = [expected[0] * 0.95 - change, expected[1] - change]
    for param, wanted in zip(params, expected, strict=True):
        assert_close(param, wanted, 1e-6)


def test_adam_never_holds_the_subnormals_that_would_slow_it(each_isa):
    optimizer, param = Adam(), normal(100)
    optimizer.update([param], [np.full(100, 1e-3, "f")])
    for _ in range(1200):
        optimizer.update([param], [np.zeros(100, "f")])
        assert ((optimizer.m[0] == 0) | (optimizer.m[0] >= np.finfo("f").smallest_normal)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("view", [np.transpose, np.flip, lambda x: x.view(np.matrix), lambda x: x[:, ::2]])
def test_a_view_is_updated_in_place(kind, view, compiled):
    param = view(normal(40, 300))
    plain, grad = param.copy(), normal(*param.shape)
    kind().update([param], [grad])
    kind().update([plain], [grad])
    assert_same_bits([param], [plain])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("param", "grad", "message"),
    [
        (f32([1, 2]), f32([1]), r"grads\[1\] has shape"),
        (np.array([1]), f32([1]), r"params\[1\] must hold floats"),
        ([1.0], f32([1]), r"params\[1\] must be an array"),
        (np.broadcast_to(f32(1), (2,)), f32([1, 1]), r"params\[1\] is read-only"),
        (f32([1]), None, r"grads\[1\] must hold real numbers"),
    ],
)
def test_a_bad_pair_leaves_every_param_alone(kind, param, grad, message):
    first = f32([1])
    with pytest.raises((TypeError, ValueError), match=message):
        kind().update([first, param], [f32([1]), grad])
    assert first == 1


@pytest.mark.parametrize("kind", KINDS[1:])
def test_running_state_refuses_another_model(kind):
    optimizer = kind()
    optimizer.update([f32([1])], [f32([1])])
    with pytest.raises(ValueError, match=f"use a new {kind.__name__}"):
        optimizer.update([f32([1, 2])], [f32([1, 2])])


@pytest.mark.parametrize(("name", "value"), [("lr", float("nan")), ("lr", "fast"), ("beta1", 1), ("beta2", -0.1)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
        Adam(**{name: value})


def test_clearing_adams_first_average_restarts_both_as_in_the_book():
    optimizer = Adam()
    params = [normal(3)]
    optimizer.update(params, [100 * normal(3)])
    optimizer.m = None
    optimizer.update(params, [grad := normal(3)])
    assert_close(optimizer.v[0], 0.001 * grad**2)
