"""The workloads on fastseq, or on the book's own code, which has the same interface."""

import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fastseq
from benchmarks.workloads import LEARNING_RATE, MAX_NORM, Step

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
placed: Callable[[Any], Any] = fastseq.to_cpu  # floats and models go through it; ids stay on the host


def use_the_book() -> None:
    global library
    sys.path.insert(0, os.environ["BOOK_DIR"])
    library = type(sys)("book")
    if placed is fastseq.to_gpu:
        import cupy

        importlib.import_module("common.config").GPU = True
        cupy.scatter_add = cupy.add.at  # the book calls it, and CuPy no longer has it
    for name in BOOK_MODULES:
        vars(library).update(vars(importlib.import_module(name)))


def use_the_gpu() -> None:
    global placed
    placed = fastseq.to_gpu


def as_the_library_wants(*ids: np.ndarray) -> tuple[Any, ...]:
    """The book's code needs them on the device, where its scripts put them."""
    return ids if library is fastseq else tuple(map(placed, ids))


def xent(scores: np.ndarray, labels: np.ndarray) -> Step:
    layer, scores, (labels,) = library.TimeSoftmaxWithLoss(), placed(scores), as_the_library_wants(labels)
    return lambda: [layer.forward(scores, labels), layer.backward()]


def output_loss(xs: np.ndarray, W: np.ndarray, b: np.ndarray, labels: np.ndarray) -> Step:
    xs, W, b, (labels,) = *map(placed, (xs, W, b)), as_the_library_wants(labels)
    if library is fastseq:
        layer = fastseq.TimeAffineSoftmaxWithLoss(W, b)
        return lambda: [layer.forward(xs, labels), layer.backward(), *layer.grads]
    affine, loss = library.TimeAffine(W, b), library.TimeSoftmaxWithLoss()
    return lambda: [loss.forward(affine.forward(xs), labels), affine.backward(loss.backward()), *affine.grads]


def embedding(W: np.ndarray, ids: np.ndarray, dout: np.ndarray) -> Step:
    layer, dout, (ids,) = library.TimeEmbedding(placed(W)), placed(dout), as_the_library_wants(ids)

    def step() -> list[Any]:
        out = layer.forward(ids)
        layer.backward(dout)
        return [out, *layer.grads]

    return step


def lstm(weights: list[np.ndarray], xs: np.ndarray, dout: np.ndarray) -> Step:
    layer, xs, dout = library.TimeLSTM(*map(placed, weights)), placed(xs), placed(dout)
    return lambda: [layer.forward(xs), layer.backward(dout), layer.grads[1]]


def attention(qkv: list[np.ndarray], dout: np.ndarray, causal: bool, mask: np.ndarray | None) -> Step:
    layer, (*qkv, dout) = library.ScaledDotProductAttention(causal), map(placed, [*qkv, dout])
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
    sizes = len(table), table.shape[1], table.shape[1]
    model = placed(library.BetterRnnlm(*sizes, dropout) if output is None else library.Rnnlm(*sizes))
    values = [table, *(x for cell in cells for x in cell), table.T if output is None else output, bias]
    for param, value in zip(model.params, values, strict=True):
        param[...] = placed(value)
    optimizer, (ids, labels) = library.SGD(LEARNING_RATE), as_the_library_wants(ids, labels)

    def step() -> list[Any]:
        model.reset_state()
        loss = model.forward(ids, labels)
        model.backward()
        params, grads = library.remove_duplicate(model.params, model.grads)
        library.clip_grads(grads, MAX_NORM)
        optimizer.update(params, grads)
        return [loss, params[0], params[-1]]

    return step


def adam_training(model: Any, values: list[np.ndarray], batches: Iterable[Any], max_norm: float | None) -> Step:
    """The results are the loss and the first gradient. Adam's first update is little more than that one's sign."""
    model = placed(model)
    in_turn = itertools.cycle([as_the_library_wants(*batch) for batch in batches])
    for param, value in zip(library.remove_duplicate(model.params, model.grads)[0], values, strict=True):
        param[...] = placed(value)
    optimizer = library.Adam()

    def step() -> list[Any]:
        loss = model.forward(*next(in_turn))
        model.backward()
        params, grads = library.remove_duplicate(model.params, model.grads)
        if max_norm is not None:
            library.clip_grads(grads, max_norm)
        optimizer.update(params, grads)
        return [loss, grads[0]]

    return step


def attention_seq2seq(params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray) -> Step:
    return adam_training(library.AttentionSeq2seq(*params[0].shape, len(params[2])), params, [(xs, ts)], MAX_NORM)


def cbow(
    params: list[np.ndarray],
    corpus: np.ndarray,
    contexts: np.ndarray,
    targets: np.ndarray,
    negatives: np.ndarray | None,
    sparse: bool = False,
) -> Step:
    model = library.CBOW(*params[0].shape, contexts.shape[-1] // 2, corpus)
    if sparse:
        fastseq.use_sparse_updates(model)
    if negatives is not None:
        model.ns_loss.sampler.get_negative_sample = lambda target: negatives
    return adam_training(model, params, zip(contexts, targets, strict=True), None)


def transformer(
    params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray, sizes: dict[str, int], dropout: float
) -> Step:
    return adam_training(fastseq.Transformer(len(params[0]), **sizes, dropout=dropout), params, [(xs, ts)], MAX_NORM)
