"""One update, and one validation, of any model with the book's interface."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.devices import array_module, fetched, on_gpu
from fastseq.data.batches import Batch
from fastseq.optim.gradients import remove_duplicate
from fastseq.training.team import Team


def evaluation_options(model: Any, arguments: int = 2) -> dict[str, bool]:
    """Asks the signature, since retrying on a TypeError would hide one raised inside the model."""
    try:
        inspect.signature(model.forward).bind(*[None] * arguments, train_flg=False)
    except TypeError:
        return {}
    return {"train_flg": False}


def as_batch(batch: Any) -> Batch:
    """A plain tuple counts every element of its last array as a token."""
    if not isinstance(batch, tuple) or not batch:
        raise TypeError(f"a batch must be a tuple of the arguments of forward, or a Batch, not {type(batch).__name__}")
    inputs, tokens = batch if isinstance(batch, Batch) else (batch, math.prod(np.shape(batch[-1])))
    return Batch(inputs, checks.whole_number("a batch's tokens", tokens, 1))


def finite(name: str, loss: Any) -> float:
    if not math.isfinite(loss := float(*fetched(loss))):
        raise FloatingPointError(f"the {name} is {loss}")
    return loss


def summed_loss(model: Any, batches: Iterable[Any]) -> tuple[float, int]:
    """Over all tokens, without dropout, and their number."""
    total, tokens = 0.0, 0
    for batch in map(as_batch, batches):
        loss = model.forward(*batch.inputs, **evaluation_options(model, len(batch.inputs)))
        total, tokens = total + float(*fetched(loss)) * batch.tokens, tokens + batch.tokens
    return total, tokens


class Gradients:
    """Those of a step's batches taken as one, over all ranks, for each tied weight once."""

    def __init__(self, model: Any, trained: Sequence[Array], team: Team) -> None:
        self._model, self._team, self._trained = model, team, trained
        self._buffers: list[Array] = []  # one for each float type
        self._totals: list[Array] = []  # views of them

    def _clear(self) -> None:
        if not self._buffers:
            views: dict[int, Array] = {}
            for kind in dict.fromkeys(x.dtype.type for x in self._trained):
                params = [x for x in self._trained if x.dtype.type is kind]
                ends = np.cumsum([x.size for x in params]).tolist()
                self._buffers.append(flat := array_module(params[0]).empty(ends[-1], kind))
                views |= {id(x): flat[end - x.size : end].reshape(x.shape) for x, end in zip(params, ends, strict=True)}
            self._totals = [views[id(x)] for x in self._trained]
        for flat in self._buffers:
            flat.fill(0)

    def _of(self, batch: Batch) -> tuple[Scalar, list[Array]]:
        loss = self._model.forward(*batch.inputs)
        loss = loss if on_gpu(loss) else finite("training loss", loss)  # a GPU's is not waited for yet
        self._model.backward()
        return loss, remove_duplicate(self._model.params, self._model.grads)[1]

    def compute(self, batches: Sequence[Batch], tokens: int) -> tuple[Scalar, list[Array]]:
        """From this rank's batches, and all ranks' tokens -> this rank's share of the loss, and the whole gradients"""
        if len(batches) == self._team.size == 1:
            return self._of(batches[0])
        self._clear()
        shares = 0.0
        for batch in batches:
            loss, grads = self._of(batch)
            shares = shares + loss * (batch.tokens / tokens)
            for total, grad in zip(self._totals, grads, strict=True):
                backend_for(total).add_scaled(total, grad, batch.tokens / tokens)
        for flat in self._buffers:
            self._team.add_up(flat)
        return shares, self._totals
