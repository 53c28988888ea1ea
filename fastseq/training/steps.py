"""Computes gradients, or just the loss, over batches, for any model with the book's interface."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import array_module, fetched, is_array, on_gpu, to_cpu
from fastseq.data.batches import Batch
from fastseq.layers.loss_terms import Terms, noting_terms
from fastseq.layers.modes import inferring
from fastseq.layers.state import is_stateful
from fastseq.optim.sparse import SparseGradient, with_nonzero_rows
from fastseq.training.process_group import ProcessGroup
from fastseq.training.run_weights import RunWeights
from fastseq.training.signatures import accepts
from fastseq.training.stepper import Stepper


class SummedLoss(NamedTuple):
    loss: float  # summed over all the tokens
    tokens: int


class StepResult(NamedTuple):
    loss: Scalar
    grads: list[Array]
    tokens: int


def evaluation_options(model: Any, arguments: int = 2) -> dict[str, bool]:
    return {"train_flg": False} if accepts(model.forward, arguments, "train_flg") else {}


class EstimatedBatch(Batch):
    """A batch made from a plain tuple. Its `tokens` counts examples, and is used unless a built-in loss reports."""


def as_batch(batch: Any) -> Batch:
    if not isinstance(batch, tuple) or not batch:
        raise TypeError(f"a batch must be a tuple of the arguments of forward, or a Batch, not {type(batch).__name__}")
    if isinstance(batch, Batch):
        return batch._replace(tokens=checks.whole_number("a batch's tokens", batch.tokens, 0))
    shapes = ([len(x)] if isinstance(x, list | tuple) else getattr(x, "shape", ()) for x in batch)
    return EstimatedBatch(batch, next((shape[0] for shape in shapes if shape), 1))


def copied_batch(batch: Any) -> Batch:
    batch = as_batch(batch)
    return batch._replace(inputs=tuple(x.copy() if is_array(x) else x for x in batch.inputs))


def _count(terms: Terms, exactly: bool) -> int:
    if isinstance(terms, int):
        return terms
    if on_gpu(terms) and not exactly:  # an exact count is not worth a GPU synchronisation
        return terms.size
    return int(np.count_nonzero(to_cpu(terms) >= 0))


def forward_loss(model: Any, batch: Batch, exactly: bool = True, **options: Any) -> tuple[Scalar, int]:
    """Runs the forward pass, and returns the mean loss and the number of tokens that it covers."""
    if batch.tokens == 0 and not isinstance(batch, EstimatedBatch) and not is_stateful(model):
        return 0.0, 0
    with noting_terms() as noted:
        loss = model.forward(*batch.inputs, **options)
    if not isinstance(batch, EstimatedBatch):
        return loss, batch.tokens
    tokens = sum(_count(terms, exactly) for terms in noted) if noted else batch.tokens
    if not tokens and abs(float(*fetched(loss))) > 0:  # an empty mean is 0 or NaN, so the model has a loss of its own
        tokens = max(batch.tokens, 1)
    return loss, tokens


def finite(name: str, loss: Any) -> float:
    number = float(*fetched(loss))
    if not math.isfinite(number):
        raise FloatingPointError(f"the {name} is {number}")
    return number


def summed_loss(model: Any, batches: Iterable[Any]) -> SummedLoss:
    total = 0.0
    tokens = 0
    with inferring(model):
        for batch in map(as_batch, batches):
            loss, count = forward_loss(model, batch, **evaluation_options(model, len(batch.inputs)))
            total += float(*fetched(loss)) * count if count else 0.0
            tokens += count
    return SummedLoss(total, tokens)


class Gradients:
    """Accumulates the gradient of each trainable weight over a step's batches and over all ranks."""

    def __init__(self, model: Any, weights: RunWeights, group: ProcessGroup) -> None:
        self._model = model
        self._weights = weights
        self._group = group
        self._stepper = Stepper(model)
        self._buffers: list[Array] = []  # one flat buffer for each float type
        self._totals: list[Array] = []  # one view into the buffers for each weight

    def _make_buffers(self) -> None:
        trained = self._weights.trained
        views: dict[int, Array] = {}
        for kind in dict.fromkeys(x.dtype.type for x in trained):
            params = [x for x in trained if x.dtype.type is kind]
            ends = np.cumsum([x.size for x in params]).tolist()
            flat = array_module(params[0]).empty(ends[-1], kind)
            self._buffers.append(flat)
            views |= {id(x): flat[end - x.size : end].reshape(x.shape) for x, end in zip(params, ends, strict=True)}
        self._totals = [views[id(x)] for x in trained]

    def _forward_backward(self, batch: Batch, is_alone: bool) -> StepResult:
        self._stepper.begin()
        loss, tokens = forward_loss(self._model, batch, exactly=not is_alone)
        if not tokens:
            return StepResult(0.0, [], 0)
        if not on_gpu(loss):  # reading a loss on the GPU would synchronise, so it is checked later
            loss = finite("training loss", loss)
        self._stepper.backward()
        return StepResult(loss, self._weights.gradients(), tokens)

    def _totals_with_sparse_rows(self) -> list[Array]:
        """Returns the totals. A sparsely updated embedding matrix gets the rows that any batch on any rank has read."""
        grads = getattr(self._model, "grads", None) or []
        if SparseGradient not in map(type, grads):
            return self._totals
        pairs = zip(self._weights.params, grads, strict=True)
        embeddings = {id(param) for param, grad in pairs if type(grad) is SparseGradient}
        totals = zip(self._weights.trained, self._totals, strict=True)
        return [with_nonzero_rows(total) if id(param) in embeddings else total for param, total in totals]

    def compute(self, batches: Sequence[Batch]) -> StepResult:
        """Returns this rank's part of the loss, with the gradients and the token count of all ranks."""
        if len(batches) == self._group.size == 1:
            return self._forward_backward(batches[0], is_alone=True)
        if not self._buffers:
            self._make_buffers()
        for flat in self._buffers:
            flat.fill(0)
        expected = max(sum(self._group.all_gather(sum(batch.tokens for batch in batches))), 1)
        local_loss = 0.0
        local_tokens = 0
        for batch in batches:
            result = self._forward_backward(batch, is_alone=False)
            fraction = result.tokens / expected
            local_loss = local_loss + result.loss * fraction
            local_tokens += result.tokens
            for total, grad in zip(self._totals, result.grads, strict=bool(result.tokens)):
                backend_for(total).add_scaled(total, grad, fraction)
        tokens = sum(self._group.all_gather(local_tokens))
        correction = expected / max(tokens, 1)  # this is 1 unless a token estimate was wrong
        for flat in self._buffers:
            self._group.all_reduce(flat)
            if correction != 1:
                backend_for(flat).scale(flat, correction)
        return StepResult(local_loss * correction, self._totals_with_sparse_rows(), tokens)
