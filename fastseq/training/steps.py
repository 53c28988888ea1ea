"""One update, and one validation, of any model with the book's interface."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.optim.gradients import remove_duplicate
from fastseq.text.batches import Batch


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
    inputs, tokens = batch if isinstance(batch, Batch) else (batch, int(np.size(batch[-1])))
    return Batch(inputs, checks.whole_number("a batch's tokens", tokens, 1))


def finite(name: str, loss: Any) -> float:
    if not math.isfinite(loss := float(loss)):
        raise FloatingPointError(f"the {name} is {loss}")
    return loss


def mean_loss(model: Any, batches: Iterable[Any]) -> float:
    """Over all tokens, without dropout."""
    total, tokens = 0.0, 0
    for batch in map(as_batch, batches):
        total += float(model.forward(*batch.inputs, **evaluation_options(model, len(batch.inputs)))) * batch.tokens
        tokens += batch.tokens
    return total / tokens


def loss_and_gradients(model: Any, batches: Sequence[Batch]) -> tuple[float, list[Array]]:
    """Those of the batches taken as one, for each tied weight once."""
    tokens, loss = sum(batch.tokens for batch in batches), 0.0
    totals: list[Array] = []
    for batch in batches:
        share = batch.tokens / tokens
        loss += share * finite("training loss", model.forward(*batch.inputs))
        model.backward()
        _, grads = remove_duplicate(model.params, model.grads)
        if len(batches) == 1:
            return loss, grads
        if not totals:
            totals = [grad * share for grad in grads]
            continue
        for total, grad in zip(totals, grads, strict=True):
            backend_for(total).add_scaled(total, grad, share)
    return loss, totals
