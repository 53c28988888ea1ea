"""The errors that csrc/simd/math.h states, measured through the kernels that use each function."""

import numpy as np

from fastseq.backends.cpu import _fastseq_kernels as kernels

SPREAD = np.concatenate([np.linspace(0, 20, 100001), np.geomspace(1e-30, 1e30, 20000)])
X = np.concatenate([SPREAD, -SPREAD]).astype(np.float32)


def activated_gates(cell, gates):
    values, (h_before, memory, hs, h, c) = np.repeat(X[:, None, None], gates, axis=2), np.zeros((5, len(X), 1, 1), "f")
    recurrence = cell, np.zeros((1, gates), "f"), values, h_before, memory
    kernels.recurrence_forward(recurrence, [None, None], hs, [h[:, 0], c[:, 0]])
    return values[:, 0, 0]


def test_exp(each_isa):
    x = np.append(np.linspace(-86, 0, 200001), [-88, -1e30, -np.inf, 0]).astype("f")[None]
    result = np.empty_like(x)
    kernels.loss_backward(x, np.array([x.size - 1]), 0, np.array([[0, 1]], "f"), 1, result)
    np.testing.assert_allclose(result[0, :-4], np.exp(x[0, :-4], dtype=float), rtol=3e-7)
    assert not result[0, -4:].any()


def test_tanh(each_isa):
    np.testing.assert_allclose(activated_gates("tanh", 1), np.tanh(X, dtype=float), rtol=1e-6)


def test_sigmoid(each_isa):
    np.testing.assert_allclose(activated_gates("lstm", 4), 0.5 + 0.5 * np.tanh(X.astype(float) / 2), rtol=0, atol=2e-7)
