"""A small instance of every public layer, for the checks that all of them must pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fastseq
from tests.helpers import normal

N, T, D, H, V = 2, 3, 4, 5, 7
LABELS = np.array([[0, 6, -1], [3, 3, 1]])
MASK = np.array([True, False, True, True, True])


class Example(NamedTuple):
    make: Callable
    weight_shapes: dict
    inputs: dict  # a shape stands for floats

    def weights(self, dtype=np.float32):
        return [normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(self.weight_shapes.values())]

    def layer(self, dtype=np.float32):
        return self.make(*self.weights(dtype))

    def arguments(self, dtype=np.float32):
        return [
            normal(*x, seed=10 + i, dtype=dtype) if isinstance(x, tuple) else x.copy()
            for i, x in enumerate(self.inputs.values())
        ]


EXAMPLES = {
    "TimeEmbedding": Example(fastseq.TimeEmbedding, {"W": (V, D)}, {"xs": LABELS}),
    "TimeAffine": Example(fastseq.TimeAffine, {"W": (D, H), "b": (H,)}, {"x": (N, T, D)}),
    "TimeRNN": Example(fastseq.TimeRNN, {"Wx": (D, H), "Wh": (H, H), "b": (H,)}, {"xs": (N, T, D)}),
    "TimeLSTM": Example(fastseq.TimeLSTM, {"Wx": (D, 4 * H), "Wh": (H, 4 * H), "b": (4 * H,)}, {"xs": (N, T, D)}),
    "TimeDropout": Example(lambda: fastseq.TimeDropout(0.4), {}, {"xs": (N, T, D)}),
    "TimeSoftmaxWithLoss": Example(
        lambda: fastseq.TimeSoftmaxWithLoss(label_smoothing=0.1), {}, {"xs": (N, T, V), "ts": LABELS}
    ),
    "TimeAffineSoftmaxWithLoss": Example(
        lambda W, b: fastseq.TimeAffineSoftmaxWithLoss(W, b, label_smoothing=0.1),
        {"W": (D, V), "b": (V,)},
        {"xs": (N, T, D), "ts": LABELS},
    ),
    "ScaledDotProductAttention": Example(
        lambda: fastseq.ScaledDotProductAttention(causal=True, dropout=0.3),
        {},
        {"q": (N, 2, T, D), "k": (N, 2, 5, D), "v": (N, 2, 5, H), "mask": MASK},
    ),
}


def forward(layer, arguments):
    np.random.seed(5)  # the same dropout every time
    return layer.forward(*arguments)


def upstream(out):
    return 1.7 if np.ndim(out) == 0 else normal(*out.shape, seed=99, dtype=out.dtype)


def backward(layer, dout):
    """The input gradients, as a list."""
    result = layer.backward(dout)
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def both_passes(layer, arguments, change_dout=lambda dout: dout):
    out = forward(layer, arguments)
    dout = upstream(out)
    return [out, *backward(layer, change_dout(dout) if np.ndim(dout) else dout), *(g.copy() for g in layer.grads)]
