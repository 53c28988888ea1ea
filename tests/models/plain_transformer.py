"""The paper's equations for one unpadded sentence at a time, in float64 and with nothing from fastseq."""

import math

import numpy as np

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def norm(x, gamma, beta, eps=1e-5):
    return gamma * (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + eps) + beta


def positions(count, width):
    waves = math.sin, math.cos
    return np.array([[waves[i % 2](t / 10000 ** (i // 2 * 2 / width)) for i in range(width)] for t in range(count)])


def attention(x, memory, W, b, Wo, bo, n_heads, causal=False):
    """-> the output, and the weights"""
    (Wq, Wk, Wv), (bq, bk, bv), heads, maps = np.hsplit(W, 3), np.split(b, 3), [], []
    for q, k, v in zip(
        *(np.hsplit(y, n_heads) for y in (x @ Wq + bq, memory @ Wk + bk, memory @ Wv + bv)), strict=True
    ):
        scores = q @ k.T / math.sqrt(q.shape[1])
        maps.append(np.exp(log_softmax(np.where(np.tri(*scores.shape, dtype=bool) | (not causal), scores, -np.inf))))
        heads.append(maps[-1] @ v)
    return np.hstack(heads) @ Wo + bo, np.array(maps)


def turned(head, base):
    """Rotary positions. The two halves of a head are the parts of complex numbers."""
    real, imaginary = np.hsplit(head, 2)
    angles = np.outer(np.arange(len(head)), base ** -np.linspace(0, 1, real.shape[1], endpoint=False))
    product = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.hstack([product.real, product.imag])


def grouped_attention(x, W, Wo, n_heads, key_heads, scale, base, causal):
    """With rotary positions and ALiBi, for a power of two of heads."""
    heads = np.hsplit(x.astype(np.float64) @ W, n_heads + 2 * key_heads)
    distances = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    mixed = []
    for h in range(n_heads):
        k = n_heads + h * key_heads // n_heads
        scores = scale * turned(heads[h], base) @ turned(heads[k], base).T - abs(distances) / 256 ** ((h + 1) / n_heads)
        mixed.append(np.exp(log_softmax(np.where(causal & (distances < 0), -np.inf, scores))) @ heads[k + key_heads])
    return np.hstack(mixed) @ Wo


def stack(weights, x, memory, n_layers, n_heads, activation="relu", pre_norm=False, causal=False):
    """Takes what it needs from the iterator `weights`."""
    for kind in (["own", "feed"] if memory is None else ["own", "cross", "feed"]) * n_layers:
        W, b, Wo, bo, gamma, beta = (next(weights) for _ in range(6))
        h = norm(x, gamma, beta) if pre_norm else x
        if kind == "feed":
            x = x + ACTIVATIONS[activation](h @ W + b) @ Wo + bo
        else:
            x = x + attention(h, h if kind == "own" else memory, W, b, Wo, bo, n_heads, causal and kind == "own")[0]
        x = x if pre_norm else norm(x, gamma, beta)
    return norm(x, next(weights), next(weights)) if pre_norm else x


def scores(params, source, target, tables=1, **options):
    params = [param.astype(np.float64) for param in params]
    weights, width = iter(params[tables:]), params[0].shape[1]
    memory = stack(weights, params[0][source] * width**0.5 + positions(len(source), width), None, **options)
    x = params[tables - 1][target] * width**0.5 + positions(len(target), width)
    return stack(weights, x, memory, causal=True, **options) @ params[tables - 1].T
