"""The workloads on PyTorch, eager or compiled."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.torch_transformer import TorchTransformer
from benchmarks.workloads import LEARNING_RATE, MAX_NORM, Step

compiled = False


def use_the_gpu() -> None:
    torch.backends.cudnn.allow_tf32 = False  # as for its matmuls, so that all is float32


def leaves(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor(x, requires_grad=True) for x in arrays]


def prepared(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return torch.compile(function) if compiled else function


def with_gradients(function: Callable[[], torch.Tensor], inputs: list[Any], dout: np.ndarray | None = None) -> Step:
    function, upstream = prepared(function), None if dout is None else torch.tensor(dout)

    def step() -> list[Any]:
        out = function()
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream)]

    return step


def make_lstm(cells: list[list[np.ndarray]], dropout: float = 0.0) -> torch.nn.LSTM:
    Wx, Wh, _ = cells[0]
    module = torch.nn.LSTM(len(Wx), len(Wh), len(cells), batch_first=True, dropout=dropout)
    for layer, cell in enumerate(cells):
        for name, value in zip(["weight_ih", "weight_hh", "bias_ih"], cell, strict=True):
            f, g, i, o = np.split(value.T, 4)
            getattr(module, f"{name}_l{layer}").data.copy_(torch.tensor(np.concatenate([i, f, g, o])))
        getattr(module, f"bias_hh_l{layer}").requires_grad_(False).zero_()  # the book has one bias
    return module


def xent(scores: np.ndarray, labels: np.ndarray) -> Step:
    (x,), target = leaves(scores), torch.tensor(labels.ravel())
    return with_gradients(lambda: functional.cross_entropy(x.flatten(0, 1), target, ignore_index=-1), [x])


def output_loss(xs: np.ndarray, W: np.ndarray, b: np.ndarray, labels: np.ndarray) -> Step:
    (x, weight, bias), target = leaves(xs, W, b), torch.tensor(labels.ravel())
    return with_gradients(
        lambda: functional.cross_entropy(torch.addmm(bias, x.flatten(0, 1), weight), target), [x, weight, bias]
    )


def embedding(W: np.ndarray, ids: np.ndarray, dout: np.ndarray) -> Step:
    (table,), index = leaves(W), torch.tensor(ids)
    return with_gradients(lambda: functional.embedding(index, table), [table], dout)


def lstm(weights: list[np.ndarray], xs: np.ndarray, dout: np.ndarray) -> Step:
    module, (x,) = make_lstm([weights]), leaves(xs)
    return with_gradients(lambda: module(x)[0], [x, module.weight_ih_l0, module.weight_hh_l0, module.bias_ih_l0], dout)


def lstm_results(results: list[Any]) -> list[Any]:
    """Back in the book's layout, outside the timed step."""
    out, dx, _, dWh, _ = results
    i, f, g, o = dWh.chunk(4)
    return [out, dx, torch.cat([f, g, i, o]).T]


def attention(qkv: list[np.ndarray], dout: np.ndarray, causal: bool, mask: np.ndarray | None) -> Step:
    inputs, allowed = leaves(*qkv), None if mask is None else torch.tensor(mask)
    return with_gradients(
        lambda: functional.scaled_dot_product_attention(*inputs, attn_mask=allowed, is_causal=causal), inputs, dout
    )


def language_model(
    table: np.ndarray,
    cells: list[list[np.ndarray]],
    output: np.ndarray | None,
    bias: np.ndarray,
    ids: np.ndarray,
    labels: np.ndarray,
    dropout: float,
) -> Step:
    module, (words, offset) = make_lstm(cells, dropout), leaves(table, bias)
    untied = [] if output is None else leaves(output.T.copy())
    params = [words, offset, *untied, *(p for p in module.parameters() if p.requires_grad)]
    optimizer = torch.optim.SGD(params, LEARNING_RATE, fused=True)
    index, target = torch.tensor(ids), torch.tensor(labels.ravel())

    @prepared
    def forward() -> torch.Tensor:
        hs, _ = module(functional.dropout(functional.embedding(index, words), dropout))
        scores = functional.linear(functional.dropout(hs, dropout), untied[0] if untied else words, offset)
        return functional.cross_entropy(scores.flatten(0, 1), target)

    def step() -> list[Any]:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        return [loss.detach(), words.detach(), offset.detach()]

    return step


def adam_training(
    params: list[torch.Tensor],
    forward: Callable[..., torch.Tensor],
    max_norm: float | None,
    batches: Iterable[Any] = ((),),
    sparse: bool = False,
) -> Step:
    optimizer = torch.optim.SparseAdam(params) if sparse else torch.optim.Adam(params, fused=True)
    forward = prepared(forward)
    in_turn = itertools.cycle(list(batches))

    def step() -> list[Any]:
        optimizer.zero_grad()
        loss = forward(*next(in_turn))
        loss.backward()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, max_norm)
        optimizer.step()
        return [loss.detach(), params[0].grad]

    return step


def attention_seq2seq(params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray) -> Step:
    encoder, decoder = make_lstm([params[1:4]]), make_lstm([params[5:8]])
    source_table, target_table, W, b = own = leaves(params[0], params[4], params[8].T.copy(), params[9])
    source, target = torch.tensor(xs), torch.tensor(ts)

    def forward() -> torch.Tensor:
        keys, (h, c) = encoder(functional.embedding(source, source_table))
        hs, _ = decoder(functional.embedding(target[:, :-1], target_table), (h, torch.zeros_like(c)))
        contexts = torch.bmm(torch.bmm(hs, keys.mT).softmax(2), keys)
        scores = functional.linear(torch.cat([contexts, hs], 2), W, b)
        return functional.cross_entropy(scores.flatten(0, 1), target[:, 1:].flatten())

    recurrent = [p for module in (encoder, decoder) for p in module.parameters() if p.requires_grad]
    return adam_training(own + recurrent, forward, MAX_NORM)


def cbow(
    params: list[np.ndarray],
    corpus: np.ndarray,
    contexts: np.ndarray,
    targets: np.ndarray,
    negatives: np.ndarray | None,
    sparse: bool = False,
) -> Step:
    """Its negatives are drawn with replacement, which is cheaper than the book's way."""
    inputs, outputs = tables = leaves(*params)
    N = targets.shape[1]
    weights, labels = torch.tensor(np.bincount(corpus) ** 0.75).float(), torch.eye(1, 6).expand(N, 6)
    given = None if negatives is None else torch.tensor(negatives)

    def forward(bags: torch.Tensor, positives: torch.Tensor) -> torch.Tensor:
        drawn = torch.multinomial(weights, 5 * N, True).view(N, 5) if given is None else given
        rows = functional.embedding(torch.cat([positives, drawn], 1), outputs, sparse=sparse)
        scores = (rows * functional.embedding_bag(bags, inputs, sparse=sparse)[:, None]).sum(2)
        return functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum") / N

    batches = zip(torch.tensor(contexts), torch.tensor(targets[..., None]), strict=True)
    return adam_training(tables, forward, None, batches, sparse)


def cbow_results(found: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.to_dense() for x in found]


def transformer(
    params: list[np.ndarray], xs: np.ndarray, ts: np.ndarray, sizes: dict[str, int], dropout: float
) -> Step:
    model, batch = TorchTransformer(len(params[0]), **sizes, dropout=dropout), (torch.tensor(xs), torch.tensor(ts))
    model.take(params)
    return adam_training(list(model.parameters()), lambda: model(*batch), MAX_NORM)
