"""The work that is timed: the same seeded arrays for every library, in the book's layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

# One forward and backward pass, or one training step. It returns the results that are compared.
Step = Callable[[], list[Any]]

BATCH, STEPS, WORDS = 20, 35, 10000
LEARNING_RATE, MAX_NORM = 1.0, 0.25


class Data:
    vocab_size = WORDS
    batch_shape = BATCH, STEPS
    width = 650
    attention_shape = 8, 8, 512, 64
    transformer_sizes = 8000, 256, 1024, 3  # the vocabulary, the two widths and the layers
    transformer_batch = 64, 24

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def floats(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) * scale

    def words(self, *shape: int) -> np.ndarray:
        """Frequency falls with rank, as in text."""
        return np.exp(self.random.uniform(0, np.log(self.vocab_size), shape or self.batch_shape)).astype(np.int64)

    def lstm_weights(self, width: int) -> list[np.ndarray]:
        return [self.floats(*shape, scale=width**-0.5) for shape in [(width, 4 * width)] * 2 + [(4 * width,)]]

    def xent(self) -> dict[str, Any]:
        labels = self.words()
        labels[:, -3:] = -1
        return {"scores": self.floats(*self.batch_shape, self.vocab_size), "labels": labels}

    def output_loss(self) -> dict[str, Any]:
        W, b = self.floats(100, WORDS, scale=0.1), self.floats(WORDS)
        return {"xs": self.floats(BATCH, STEPS, 100), "W": W, "b": b, "labels": self.words()}

    def embedding(self) -> dict[str, Any]:
        W = self.floats(self.vocab_size, self.width)
        return {"W": W, "ids": self.words(), "dout": self.floats(*self.batch_shape, self.width)}

    def lstm(self) -> dict[str, Any]:
        xs, dout = self.floats(2, BATCH, STEPS, 650)
        return {"weights": self.lstm_weights(650), "xs": xs, "dout": dout}

    def attention(self) -> dict[str, Any]:
        *qkv, dout = self.floats(4, *self.attention_shape)
        return {"qkv": qkv, "dout": dout, "causal": True, "mask": None}

    def padded_attention(self) -> dict[str, Any]:
        *qkv, dout = self.floats(4, 32, 8, 128, 64)
        lengths = np.linspace(32, 128, 32).reshape(32, 1, 1, 1)
        return {"qkv": qkv, "dout": dout, "causal": False, "mask": np.arange(128) < lengths}

    def rnnlm(self, width: int = 100, layers: int = 1) -> dict[str, Any]:
        return {
            "table": self.floats(self.vocab_size, width, scale=0.01),
            "cells": [self.lstm_weights(width) for _ in range(layers)],
            "output": self.floats(width, self.vocab_size, scale=0.1) if layers == 1 else None,  # None: tied
            "bias": self.floats(self.vocab_size, scale=0.01),
            "ids": self.words(),
            "labels": self.words(),
            "dropout": 0.0 if layers == 1 else 0.5,
        }

    def better_rnnlm(self) -> dict[str, Any]:
        return self.rnnlm(self.width, 2)

    def attention_seq2seq(self) -> dict[str, Any]:
        V, D, H = 59, 16, 256
        shapes = [(V, D), (D, 4 * H), (H, 4 * H), (4 * H,)] * 2 + [(2 * H, V), (V,)]
        xs, ts = (self.random.integers(0, V, (128, steps)) for steps in (29, 11))
        return {"params": [self.floats(*shape, scale=shape[0] ** -0.5) for shape in shapes], "xs": xs, "ts": ts}

    def cbow(self) -> dict[str, Any]:
        return {
            "params": [self.floats(WORDS, 100, scale=0.1) for _ in range(2)],
            "corpus": np.r_[:WORDS, self.words(50000)],
            "contexts": self.words(256, 100, 10),  # batches, taken in turn, so that their rows are not all in cache
            "targets": self.words(256, 100),
            "negatives": None,  # drawn at each step, unless they are given
        }

    def sparse_cbow(self) -> dict[str, Any]:
        return self.cbow() | {"sparse": True}

    def transformer(self) -> dict[str, Any]:
        V, D, F, L = self.transformer_sizes
        attention, norm = [(D, 3 * D), (3 * D,), (D, D), (D,)], [(D,), (D,)]
        feed_forward = [(D, F), (F,), (F, D), (D,)]
        shapes = (attention + norm + feed_forward + norm) * L + ((attention + norm) * 2 + feed_forward + norm) * L
        params = [self.floats(V, D, scale=D**-0.5), *(self.floats(*shape, scale=shape[0] ** -0.5) for shape in shapes)]
        for gamma in params[5::6]:
            gamma += 1
        N, T = self.transformer_batch
        xs, ts = self.words(N, T) % V, self.words(N, T + 1) % V
        sizes = {"d_model": D, "n_heads": 4, "n_layers": L, "d_ff": F}
        return {"params": params, "xs": xs, "ts": ts, "sizes": sizes, "dropout": 0.1}


class TinyData(Data):
    """Shrinks the workloads that are timed on a GPU."""

    vocab_size = 50
    batch_shape = 2, 5
    width = 8
    attention_shape = 2, 2, 9, 4
    transformer_sizes = 40, 8, 12, 1
    transformer_batch = 2, 5


# Each workload, and the function that runs it in a library's module.
WORKLOADS = {
    "xent": "xent",
    "output_loss": "output_loss",
    "embedding": "embedding",
    "lstm": "lstm",
    "attention": "attention",
    "padded_attention": "attention",
    "rnnlm": "language_model",
    "better_rnnlm": "language_model",
    "attention_seq2seq": "attention_seq2seq",
    "cbow": "cbow",
    "sparse_cbow": "cbow",
    "transformer": "transformer",
}
WORKLOAD_TITLES = {
    "xent": "Softmax cross-entropy",
    "output_loss": "Output layer with its loss",
    "embedding": "Embedding layer",
    "lstm": "LSTM layer",
    "attention": "Causal attention",
    "padded_attention": "Attention with padding",
    "rnnlm": "LSTM language model",
    "better_rnnlm": "Two-layer LSTM language model",
    "attention_seq2seq": "Seq2seq with attention",
    "cbow": "word2vec (CBOW)",
    "sparse_cbow": "word2vec with sparse updates",
    "transformer": "Transformer",
}


def _trained(*products: tuple[int, int]) -> int:
    """Of rows times weights: a multiplication and an addition, once in forward and twice in backward."""
    return 6 * sum(rows * weights for rows, weights in products)


# The arithmetic that the matrix products need, in the workloads where that is most of the work.
OPERATIONS = {
    "output_loss": _trained((BATCH * STEPS, 100 * WORDS)),
    "lstm": _trained((BATCH * STEPS, 8 * 650**2)),
    "attention": _trained((8 * 8 * 512, 2 * 256 * 64)),  # a query sees half the keys, and as many values
    "padded_attention": _trained((32 * 8 * 128, 2 * 80 * 64)),
    "rnnlm": _trained((BATCH * STEPS, 8 * 100**2 + 100 * WORDS)),
    "better_rnnlm": _trained((BATCH * STEPS, 16 * 650**2 + 650 * WORDS)),
    "attention_seq2seq": _trained((128 * 39, 4 * 256 * (256 + 16)), (128 * 10, 512 * (29 + 59))),
    "transformer": _trained((64 * 24, 3 * (12 * 256**2 + 4 * 256 * 1024 + 5 * 24 * 256) + 256 * 8000)),
}
