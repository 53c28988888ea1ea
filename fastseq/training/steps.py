"""The passes over batches, for gradients or for a loss alone, of any model with the book's interface."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import array_module, fetched, is_array, on_gpu, to_cpu
from fastseq.data.batches import Batch
from fastseq.layers.protocol.modes import no_backward, no_dropout
from fastseq.layers.protocol.scoring import Terms, noting_terms
from fastseq.layers.state import is_stateful
from fastseq.optim.sparse import SparseGradient, with_nonzero_rows
from fastseq.training.run_weights import RunWeights
from fastseq.training.signatures import accepts
from fastseq.training.team import Team


class SummedLoss(NamedTuple):
    loss: float  # over all the tokens
    tokens: int


class Scored(NamedTuple):
    loss: Scalar
    tokens: int  # that it is the mean over


class StepResult(NamedTuple):
    loss: Scalar
    grads: list[Array]
    tokens: int


@contextmanager
def inferring(model: Any) -> Iterator[None]:
    """Dropout is off, and nothing is saved for backward."""
    with no_backward(), no_dropout(model):
        yield


def evaluation_options(model: Any, arguments: int = 2) -> dict[str, bool]:
    return {"train_flg": False} if accepts(model.forward, arguments, "train_flg") else {}


class Guessed(Batch):
    """Made from a plain tuple. Its `tokens` count only if none of our losses says better."""


def as_batch(batch: Any) -> Batch:
    """The guess for a tuple is the size of its last array, less any labels of -1, unless they are signs."""
    if not isinstance(batch, tuple) or not batch:
        raise TypeError(f"a batch must be a tuple of the arguments of forward, or a Batch, not {type(batch).__name__}")
    if isinstance(batch, Batch):
        return batch._replace(tokens=checks.whole_number("a batch's tokens", batch.tokens, 0))
    last = next((x for x in reversed(batch) if is_array(x) or isinstance(x, list | tuple)), batch[-1])
    if on_gpu(last):
        return Guessed(batch, last.size)
    labels = np.asarray(last)
    are_signs = labels.shape[1:] in ((), (1,)) and np.array_equal(np.unique(labels), [-1, 1])
    are_ids = labels.dtype.kind == "i" and not are_signs
    return Guessed(batch, int(np.count_nonzero(labels != -1)) if are_ids else labels.size)


def copied_batch(batch: Any) -> Batch:
    batch = as_batch(batch)
    return batch._replace(inputs=tuple(x.copy() if is_array(x) else x for x in batch.inputs))


def _count(terms: Terms, exactly: bool) -> int:
    if isinstance(terms, int):
        return terms
    if on_gpu(terms) and not exactly:  # it is not worth a wait
        return terms.size
    return int(np.count_nonzero(to_cpu(terms) >= 0))


def scored(model: Any, batch: Batch, exactly: bool = True, **options: Any) -> Scored:
    """The model's forward."""
    if batch.tokens == 0 and not isinstance(batch, Guessed) and not is_stateful(model):
        return Scored(0.0, 0)
    with noting_terms() as noted:
        loss = model.forward(*batch.inputs, **options)
    if not isinstance(batch, Guessed):
        return Scored(loss, batch.tokens)
    tokens = sum(_count(terms, exactly) for terms in noted) if noted else batch.tokens
    if not tokens and abs(float(*fetched(loss))) > 0:  # the mean of nothing is 0 or NaN, so it has terms of its own
        tokens = max(np.size(batch.inputs[-1]), 1)
    return Scored(loss, tokens)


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
            loss, count = scored(model, batch, **evaluation_options(model, len(batch.inputs)))
            total += float(*fetched(loss)) * count if count else 0.0
            tokens += count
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

    def _of(self, batch: Batch, is_alone: bool) -> StepResult:
        loss, tokens = scored(self._model, batch, exactly=not is_alone)
        if not tokens:
            return StepResult(0.0, [], 0)
        if not on_gpu(loss):  # a GPU's is not waited for yet
            loss = finite("training loss", loss)
        self._model.backward()
        return StepResult(loss, self._weights.gradients(), tokens)

    def _with_their_rows(self) -> list[Array]:
        """The totals. That of a table with sparse updates has the rows that any batch of any rank has read."""
        grads = getattr(self._model, "grads", None) or []
        if SparseGradient not in map(type, grads):
            return self._totals
        pairs = zip(self._weights.listed, grads, strict=True)
        tables = {id(param) for param, grad in pairs if type(grad) is SparseGradient}
        totals = zip(self._weights.trained, self._totals, strict=True)
        return [with_nonzero_rows(total) if id(param) in tables else total for param, total in totals]

    def compute(self, batches: Sequence[Batch]) -> StepResult:
        """From this rank's batches -> its share of the loss, and the gradients and the tokens of all ranks"""
        if len(batches) == self._team.size == 1:
            return self._of(batches[0], is_alone=True)
        if not self._buffers:
            self._make_buffers()
        for flat in self._buffers:
            flat.fill(0)
        expected = max(sum(self._team.gather(sum(batch.tokens for batch in batches))), 1)
        own_loss = 0.0
        own_tokens = 0
        for batch in batches:
            result = self._of(batch, is_alone=False)
            share = result.tokens / expected
            own_loss = own_loss + result.loss * share
            own_tokens += result.tokens
            for total, grad in zip(self._totals, result.grads, strict=bool(result.tokens)):
                backend_for(total).add_scaled(total, grad, share)
        tokens = sum(self._team.gather(own_tokens))
        correction = expected / max(tokens, 1)  # 1, unless a guess was off
        for flat in self._buffers:
            self._team.add_up(flat)
            if correction != 1:
                backend_for(flat).scale(flat, correction)
        return StepResult(own_loss * correction, self._with_their_rows(), tokens)
