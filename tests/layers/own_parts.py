"""Layers as a reader of the book writes them: plain classes on NumPy, which know nothing of fastseq."""

import numpy as np


class SquaredReLU:
    def __init__(self):
        self.params = []
        self.grads = []

    def forward(self, x):
        self.positive = np.maximum(x, 0)
        return self.positive**2

    def backward(self, dout):
        return 2 * self.positive * dout


class Linear:
    def __init__(self, W, b):
        self.params = [W, b]
        self.grads = [np.zeros_like(W), np.zeros_like(b)]

    def forward(self, x):
        W, b = self.params
        self.x = x
        return x @ W + b

    def backward(self, dout):
        W, _ = self.params
        rows = dout.reshape(-1, W.shape[1])
        self.grads[0][...] = self.x.reshape(-1, len(W)).T @ rows
        self.grads[1][...] = rows.sum(axis=0)
        return dout @ W.T


class Gain:
    """It can stand in for a norm."""

    def __init__(self, gain):
        self.params = [gain]
        self.grads = [np.zeros_like(gain)]

    def forward(self, x):
        self.x = x
        return x * self.params[0]

    def backward(self, dout):
        self.grads[0][...] = (dout * self.x).reshape(-1, dout.shape[-1]).sum(axis=0)
        return dout * self.params[0]


class RunningSum:
    """It mixes the steps of (N, T, D). On rows (R, D) it would mix sequences."""

    def __init__(self):
        self.params = []
        self.grads = []

    def forward(self, xs):
        return xs.cumsum(axis=-2)

    def backward(self, dout):
        return np.flip(np.flip(dout, -2).cumsum(axis=-2), -2)


class Relay:
    """Hands each pass on to a stock layer, which can then no longer be fused with its neighbours."""

    def __init__(self, layer):
        self.layer = layer
        self.params = list(layer.params)
        self.grads = list(layer.grads)

    def forward(self, x):
        return self.layer.forward(x)

    def backward(self, dout):
        return self.layer.backward(dout)
