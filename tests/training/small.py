"""A small model with named weights, its data, and optimizers in the book's style."""

import numpy as np

import fastseq
from fastseq import TrainingPlan, fit
from fastseq.layers.base import Layer

PLAN = {"max_steps": 12, "checkpoint_every": 3, "average": 2, "log_every": 2}


def wave(*shape, phase=0.0):
    """Sixteenths, which have the same bits on any machine."""
    return ((np.arange(np.prod(shape)) * 7 + phase) % 11 - 5).reshape(shape).astype("f") / 16


BATCHES = [(wave(5, 4, phase=i), (np.arange(5) + i) % 3) for i in range(4)]


class Dense(Layer):
    """Knows nothing of freezing, as a user's layer need not."""

    def __init__(self, W, b):
        super().__init__(W=W, b=b)

    def forward(self, x):
        self.x = x
        return x @ self.params[0] + self.params[1]

    def backward(self, dout):
        self.grads[0][...] = self.x.T @ dout
        self.grads[1][...] = dout.sum(axis=0)
        return dout @ self.params[0].T


class Net(fastseq.BaseModel):
    def __init__(self, frozen=None):
        self.body = Dense(wave(4, 6), wave(6))
        self.head = Dense(wave(6, 3, phase=1), wave(3))
        self.loss = fastseq.SoftmaxWithLoss()
        if frozen:
            self.freeze(frozen)

    def predict(self, x):
        return self.head.forward(self.body.forward(x))

    def forward(self, x, t):
        return self.loss.forward(self.predict(x), t)

    def backward(self):
        self.body.backward(self.head.backward(self.loss.backward()))


class BookMomentum:
    def __init__(self, lr=0.1):
        self.lr, self.v, self.iter = lr, None, 0

    def update(self, params, grads):
        if self.v is None:
            self.v = [np.zeros_like(param) for param in params]
        self.iter += 1
        for i in range(len(params)):
            self.v[i] = 0.9 * self.v[i] - self.lr / self.iter * grads[i]
            params[i] += self.v[i]


def train(model, optimizer=None, batches=BATCHES, plan=(), **options):
    optimizer = fastseq.AdamW(0.05) if optimizer is None else optimizer
    return fit(model, optimizer, batches, TrainingPlan(**PLAN | dict(plan)), **{"progress": False} | options)


def trained(*arguments, frozen=None, **options):
    model = Net(frozen)
    train(model, *arguments, **options)
    return model.params


def stop_at(step):
    return lambda record, model: record["step"] == step
