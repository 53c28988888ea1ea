"""The workloads on fastseq, or on the book's own code, which has the same interface."""

import importlib
import os
import sys
from typing import Any

import numpy as np

import fastseq
from benchmarks.workloads import LEARNING_RATE, MAX_NORM, WORDS, Step

BOOK_MODULES = [
    "common.time_layers",
    "common.optimizer",
    "common.util",
    "common.trainer",
    "ch04.cbow",
    "ch06.rnnlm",
    "ch06.better_rnnlm",
    "ch08.attention_seq2seq",
]
library: Any = fastseq


def use_the_book() -> None:
    global library
    sys.path.insert(0, os.environ["BOOK_DIR"])
    library = type(sys)("book")
    for name in BOOK_MODULES:
        vars(library).update(vars(importlib.import_module(name)))


def xent(scores: np.ndarray, labels: np.ndarray) -> Step:
    layer = library.TimeSoftmaxWithLoss()
    return lambda: [layer.forward(scores, labels), layer.backward()]


def output_loss(xs: np.ndarray, W: np.ndarray, b: np.ndarray, labels: np.ndarray) -> Step:
    if library is fastseq:
        layer = fastseq.TimeAffineSoftmaxWithLoss(W, b)
        return lambda: [layer.forward(xs, labels), layer.backward(), *layer.grads]
    affine, loss = library.TimeAffine(W, b), library.TimeSoftmaxWithLoss()
    return lambda: [loss.forward(affine.forward(xs), labels), affine.backward(loss.backward()), *affine.grads]


def embedding(W: np.ndarray, ids: np.ndarray, dout: np.ndarray) -> Step:
    layer = library.TimeEmbedding(W)

    def step() -> list[Any]:
        out = layer.forward(ids)
        layer.backward(dout)
        return [out, *layer.grads]

    return step


def lstm(weights: list[np.ndarray], xs: np.ndarray, dout: np.ndarray) -> Step:
    layer = library.TimeLSTM(*weights)
    return lambda: [layer.forward(xs), layer.backward(dout), layer.grads[1]]


def attention(qkv: list[np.ndarray], dout: np.ndarray, causal: bool, mask: np.ndarray | None) -> Step:
    layer = library.ScaledDotProductAttention(causal)
    return lambda: [layer.forward(*qkv, mask), *layer.backward(dout)]


def language_model(
    table: np.ndarray,
    cells: list[list[np.ndarray]],
    output: np.ndarray | None,
    bias: np.ndarray,
    ids: np.ndarray,
    labels: np.ndarray,
    dropout: float,
) -> Step:
    sizes = WORDS, table.shape[1], table.shape[1]
    model = library.BetterRnnlm(*sizes, dropout) if output is None else library.Rnnlm(*sizes)
    values = [table, *(x for cell in cells for x in cell), table.T if output is None else output, bias]
    for param, value in zip(model.params, values, strict=True):
        param[...] = value
    optimizer = library.SGD(LEARNING_RATE)

    def step() -> list[Any]:
        model.reset_state()
        loss = model.forward(ids, labels)
        model.backward()
        params, grads = library.remove_duplicate(model.params, model.grads)
        library.clip_grads(grads, MAX_NORM)
        optimizer.update(params, grads)
        return [loss, params[0], params[-1]]

    return step


def adam_training(model: Any, values: list[np.ndarray], batch: tuple[np.ndarray, ...], max_norm: float | None) -> Step:
    """The results are the loss and the first gradient. Adam's first update is little more than that one's sign."""
    for param, value in zip(library.remove_duplicate(model.params, model.grads)[0], values, strict=True):
        param[...] = value
    optimizer = library.Adam()

    def step() -> list[Any]:
        loss = model.forward(*batch)
        model.backward()
        params, grads = library.remove_duplicate(model.params, model.grads)
        if max_norm is not None:
            library.clip_grads(grads, max_norm)
        optimizer.update(params, grads)
        return [loss, grads[0]]

    return step


def attention_seq2seq(params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray) -> Step:
    return adam_training(library.AttentionSeq2seq(*params[0].shape, len(params[2])), params, (xs, ts), MAX_NORM)


def cbow(
    params: list[np.ndarray], corpus: np.ndarray, contexts: np.ndarray, target: np.ndarray, negatives: np.ndarray | None
) -> Step:
    model = library.CBOW(*params[0].shape, contexts.shape[1] // 2, corpus)
    if negatives is not None:
        model.ns_loss.sampler.get_negative_sample = lambda target: negatives
    return adam_training(model, params, (contexts, target), None)


def transformer(
    params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray, sizes: dict[str, int], dropout: float
) -> Step:
    return adam_training(fastseq.Transformer(len(params[0]), **sizes, dropout=dropout), params, (xs, ts), MAX_NORM)
