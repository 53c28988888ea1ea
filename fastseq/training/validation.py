"""The validation loss and the metrics of a model as it stands."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from fastseq.backends.devices import fetched, is_array
from fastseq.data.batches import Batch, TokenBatches
from fastseq.data.running_text import TextBatches
from fastseq.layers.protocol.modes import no_dropout
from fastseq.layers.state import is_stateful, own_state
from fastseq.training.feed import check_batches, is_list
from fastseq.training.plan import TrainingPlan
from fastseq.training.signatures import accepts, check_function
from fastseq.training.steps import copied_batch, finite, inferring, summed_loss
from fastseq.training.team import Team

Metrics = Mapping[str, Callable[[Any], Any]]
Scores = dict[str, float | None]  # None stands for a number that is not finite, which JSON lacks
MOST_KEPT_BATCHES, MOST_KEPT_BYTES = 100_000, 1 << 30  # of an iterator, past which it is taken to be endless


def _kept(batches: Iterator[Any]) -> list[Batch]:
    """An iterator can be read only once, and every validation needs the same batches."""
    kept = []
    size = 0
    for batch in map(copied_batch, batches):
        kept.append(batch)
        size += sum(x.nbytes for x in batch.inputs if is_array(x))
        if len(kept) > MOST_KEPT_BATCHES or size > MOST_KEPT_BYTES:
            raise ValueError(
                f"valid is an iterator, so it is kept in memory, but it has not ended after {len(kept):,} batches. "
                "Cut it short with itertools.islice, or pass a function that makes it anew"
            )
    if not kept:
        raise ValueError("valid holds no batch; it is an iterator, and may be spent")
    return kept


def _checked_metrics(metrics: Metrics | None) -> Metrics:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(f"metrics must be a dict from names to functions of the model, not {metrics!r}")
    for name, metric in metrics.items():
        check_function(f"metrics[{name!r}]", metric, "model")
    return dict(metrics)


def _as_score(name: str, value: Any) -> float | None:
    if not hasattr(value, "__float__") or getattr(value, "shape", ()) != ():
        raise TypeError(f"metrics[{name!r}] must return one number, not {type(value).__name__}")
    score = float(*fetched(value))
    return score if math.isfinite(score) else None


class Validation:
    """Every rank runs a user's functions, and the leader's results count."""

    def __init__(self, model: Any, valid: Any, metrics: Metrics | None, plan: TrainingPlan, team: Team) -> None:
        if valid is None and plan.patience is not None:
            raise ValueError("patience needs valid, to tell when training has stopped helping")
        self._model = model
        self._team = team
        self._seed = [plan.seed, 0, 3]  # so that batches drawn from NumPy's stream are alike each time, on every rank
        self._metrics = _checked_metrics(metrics)
        self._valid = self._checked(valid)
        self.has_loss = valid is not None

    def _checked(self, valid: Any) -> Any:
        """-> None, batches that can be read again, or a function of no arguments"""
        if isinstance(valid, TokenBatches):
            return valid(0)
        if isinstance(valid, TextBatches):
            return valid.once()
        if valid is None or (callable(valid) and accepts(valid, 0)):
            return valid
        if callable(valid):
            check_function("valid", valid, "epoch")
            return partial(self._first_epoch, valid)
        check_batches("valid", valid)
        if isinstance(valid, Iterator) and not is_list(valid):
            np.random.seed(self._seed)
            return _kept(valid)
        return valid

    def _first_epoch(self, batches_of: Callable[[int], Any]) -> Any:
        np.random.seed(self._seed)
        batches = batches_of(0)
        check_batches("valid(0)", batches)
        return batches

    def loss(self) -> float | None:
        if self._valid is None:
            return None
        with own_state(self._model):
            with no_dropout(self._model):  # a function may need backward, or what forward saves
                found = self._valid() if callable(self._valid) else self._valid
            if hasattr(found, "__float__") or not (is_list(found) or isinstance(found, Iterable)):
                return self._team.gather(finite("validation loss", found))[0]
            sums = self._team.gather(summed_loss(self._model, self._own_batches(found)))
        tokens = sum(each.tokens for each in sums)
        if not tokens:
            raise ValueError(
                "valid holds no batch, or no label that is scored; an iterator is spent once it has been read"
            )
        return finite("validation loss", sum(each.loss for each in sums) / tokens)

    def _own_batches(self, batches: Any) -> Iterable[Any]:
        """They are shared out, unless a state runs through them."""
        takes_turns = not is_stateful(self._model)
        first = self._team.rank if takes_turns else 0
        stride = self._team.size if takes_turns else 1
        if is_list(batches):
            return (batches[i] for i in range(first, len(batches), stride))
        np.random.seed(self._seed)
        return islice(batches, first, None, stride)

    def scores(self) -> Scores:
        if not self._metrics:
            return {}
        scores = {}
        for name, metric in self._metrics.items():
            with own_state(self._model), inferring(self._model):
                scores[name] = _as_score(name, metric(self._model))
        return self._team.gather(scores)[0]
