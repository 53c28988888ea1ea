"""The passes over batches, for gradients or for a loss alone, of any model with the book's interface."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import array_module, fetched, is_array, on_gpu
from fastseq.data.batches import Batch
from fastseq.layers.protocol.modes import no_backward, no_dropout
from fastseq.training.run_weights import RunWeights
from fastseq.training.signatures import accepts
from fastseq.training.team import Team


class SummedLoss(NamedTuple):
    loss: float  # over all the tokens
    tokens: int


class LossAndGrads(NamedTuple):
    loss: Scalar
    grads: list[Array]


@contextmanager
def inferring(model: Any) -> Iterator[None]:
    """Dropout is off, and nothing is saved for backward."""
    with no_backward(), no_dropout(model):
        yield


def evaluation_options(model: Any, arguments: int = 2) -> dict[str, bool]:
    return {"train_flg": False} if accepts(model.forward, arguments, "train_flg") else {}


def as_batch(batch: Any) -> Batch:
    """A plain tuple counts every element of its last array as a token."""
    if not isinstance(batch, tuple) or not batch:
        raise TypeError(f"a batch must be a tuple of the arguments of forward, or a Batch, not {type(batch).__name__}")
    inputs, tokens = batch if isinstance(batch, Batch) else (batch, math.prod(np.shape(batch[-1])))
    return Batch(inputs, checks.whole_number("a batch's tokens", tokens, 1))


def copied_batch(batch: Any) -> Batch:
    inputs, tokens = as_batch(batch)
    return Batch(tuple(x.copy() if is_array(x) else x for x in inputs), tokens)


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
            loss = model.forward(*batch.inputs, **evaluation_options(model, len(batch.inputs)))
            total += float(*fetched(loss)) * batch.tokens
            tokens += batch.tokens
    return SummedLoss(total, tokens)


class Gradients:
    """Those of a step's batches taken as one, over all ranks, for each weight that trains."""

    def __init__(self, model: Any, weights: RunWeights, team: Team) -> None:
        self._model = model
        self._weights = weights
        self._team = team
        self._buffers: list[Array] = []  # one for each float type
        self._totals: list[Array] = []  # views of them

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

    def _of(self, batch: Batch) -> LossAndGrads:
        loss = self._model.forward(*batch.inputs)
        if not on_gpu(loss):  # a GPU's is not waited for yet
            loss = finite("training loss", loss)
        self._model.backward()
        return LossAndGrads(loss, self._weights.gradients())

    def compute(self, batches: Sequence[Batch], tokens: int) -> LossAndGrads:
        """From this rank's batches, and all ranks' tokens -> this rank's share of the loss, and the whole gradients"""
        if len(batches) == self._team.size == 1:
            return self._of(batches[0])
        if not self._buffers:
            self._make_buffers()
        for flat in self._buffers:
            flat.fill(0)
        own_loss = 0.0
        for batch in batches:
            loss, grads = self._of(batch)
            share = batch.tokens / tokens
            own_loss = own_loss + loss * share
            for total, grad in zip(self._totals, grads, strict=True):
                backend_for(total).add_scaled(total, grad, share)
        for flat in self._buffers:
            self._team.add_up(flat)
        return LossAndGrads(own_loss, self._totals)
