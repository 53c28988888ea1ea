"""Definitions as a reader might write them: the book's names and behaviour, in other words."""

import numpy as np


def sigmoid(a):
    return 1 / (np.exp(-a) + 1)


def softmax(x: np.ndarray) -> np.ndarray:
    """Annotations and docstrings do not count."""
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


class Affine:
    def __init__(self, W, b):
        self.params = [W, b]
        self.grads = [np.zeros_like(p) for p in self.params]

    def forward(self, x):
        self.x = x
        return x @ self.params[0] + self.params[1]

    def backward(self, dy):
        self.grads[0][...] = self.x.T @ dy
        self.grads[1][...] = dy.sum(0)
        return dy @ self.params[0].T


class TimeEmbedding:
    def __init__(self, W):
        self.params, self.grads = [W], [np.zeros_like(W)]

    def forward(self, xs):
        self.idx = xs
        return self.params[0][xs]

    def backward(self, dout):
        self.grads[0].fill(0)
        np.add.at(self.grads[0], self.idx, dout)


class TimeLSTM:
    def __init__(self, Wx, Wh, b, stateful=False):
        self.params, self.stateful = [Wx, Wh, b], stateful
        self.grads = [np.zeros_like(p) for p in self.params]
        self.reset_state()

    def reset_state(self):
        self.set_state(None)

    def set_state(self, h, c=None):
        self.h, self.c = h, c

    def forward(self, xs):
        Wx, Wh, b = self.params
        zeros = np.zeros((len(xs), len(Wh)), xs.dtype)
        h = self.h if self.stateful and self.h is not None else zeros
        c = self.c if self.stateful and self.c is not None else zeros
        self.cache, hs = [], []
        for x in xs.swapaxes(0, 1):
            f, g, i, o = np.split(x @ Wx + h @ Wh + b, 4, axis=1)
            f, g, i, o = sigmoid(f), np.tanh(g), sigmoid(i), sigmoid(o)
            new_c = f * c + g * i
            self.cache.append((x, h, c, f, g, i, o, np.tanh(new_c)))
            h, c = o * np.tanh(new_c), new_c
            hs.append(h)
        self.h, self.c = h, c
        return np.stack(hs, axis=1)

    def backward(self, dhs):
        Wx, Wh, _ = self.params
        dWx, dWh, db = self.grads
        for grad in self.grads:
            grad.fill(0)
        dh, dc, dxs = 0, 0, []
        for t in reversed(range(len(self.cache))):
            x, h, c, f, g, i, o, squashed = self.cache[t]
            dh = dh + dhs[:, t]
            dc = dc + dh * o * (1 - squashed**2)
            gates = dc * c * f * (1 - f), dc * i * (1 - g**2), dc * g * i * (1 - i), dh * squashed * o * (1 - o)
            da = np.hstack(gates)
            dWx += x.T @ da
            dWh += h.T @ da
            db += da.sum(0)
            dh, dc = da @ Wh.T, dc * f
            dxs.append(da @ Wx.T)
        self.dh = dh
        return np.stack(dxs[::-1], axis=1)


class TimeSoftmaxWithLoss:
    def __init__(self):
        self.params, self.grads, self.ignore_label = [], [], -1

    def forward(self, xs, ts):
        labels = (ts.argmax(2) if ts.ndim == 3 else ts).ravel()
        rows = np.arange(len(labels))[labels != self.ignore_label]
        ys = softmax(xs.reshape(len(labels), -1)[rows])
        self.cache = ys, rows, labels[rows], xs
        return -np.log(ys[np.arange(len(rows)), labels[rows]]).mean()

    def backward(self, dout=1):
        ys, rows, labels, xs = self.cache
        dx = np.zeros_like(xs).reshape(-1, xs.shape[2])
        dx[rows] = ys
        dx[rows, labels] -= 1
        return dx.reshape(xs.shape) * (dout / len(rows))


class TimeDropout:
    def __init__(self, dropout_ratio=0.5):
        self.params, self.grads = [], []
        self.dropout_ratio, self.train_flg = dropout_ratio, True

    def forward(self, xs):
        if not self.train_flg:
            return xs
        survivors = np.random.random(xs.shape) >= self.dropout_ratio
        self.mask = survivors.astype("f") / (1 - self.dropout_ratio)
        return self.mask * xs

    def backward(self, dout):
        return self.mask * dout


class UnigramSampler:
    def __init__(self, corpus, power, sample_size):
        weights = np.bincount(corpus) ** power
        self.word_p, self.vocab_size, self.sample_size = weights / weights.sum(), len(weights), sample_size

    def get_negative_sample(self, target):
        rows = []
        for word in target:
            p = self.word_p * (np.arange(self.vocab_size) != word)
            rows.append(np.random.choice(len(p), self.sample_size, replace=False, p=p / p.sum()))
        return np.array(rows, np.int32)


class AdaGrad:
    def __init__(self, lr=0.01):
        self.lr, self.h = lr, None

    def update(self, params, grads):
        if self.h is None:
            self.h = [np.zeros_like(p) for p in params]
        for param, grad, squares in zip(params, grads, self.h, strict=True):
            squares += grad**2
            param -= self.lr * grad / (1e-7 + squares**0.5)


def clip_grads(grads, max_norm):
    ratio = max_norm / (1e-6 + np.sqrt(sum((g * g).sum() for g in grads)))
    for g in grads:
        g *= min(ratio, 1)
