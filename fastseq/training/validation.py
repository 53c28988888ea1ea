"""Computes the validation loss and the metrics of a model's current weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from fastseq.backends.devices import fetched, is_array
from fastseq.data.batches import Batch, TokenBatches
from fastseq.data.running_text import TextBatches
from fastseq.layers.modes import inferring, no_dropout
from fastseq.layers.state import is_stateful, own_state
from fastseq.training.data_loader import check_batches, is_list
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import ProcessGroup
from fastseq.training.signatures import accepts, check_function
from fastseq.training.steps import copied_batch, finite, summed_loss

Metrics = Mapping[str, Callable[[Any], Any]]
MetricValues = dict[str, float | None]  # None stands for NaN or inf, which JSON cannot store
MAX_CACHED_BATCHES, MAX_CACHED_BYTES = 100_000, 1 << 30  # an iterator past these is assumed to be endless


def _cached(batches: Iterator[Any]) -> list[Batch]:
    """Caches the batches, because an iterator can be read only once and every validation needs the same ones."""
    cached = []
    size = 0
    for batch in map(copied_batch, batches):
        cached.append(batch)
        size += sum(x.nbytes for x in batch.inputs if is_array(x))
        if len(cached) > MAX_CACHED_BATCHES or size > MAX_CACHED_BYTES:
            raise ValueError(
                f"valid is an iterator, so it is kept in memory, but it has not ended after {len(cached):,} batches. "
                "Cut it short with itertools.islice, or pass a function that makes it anew"
            )
    if not cached:
        raise ValueError("valid holds no batch; it is an iterator, and may be exhausted")
    return cached


def _checked_metrics(metrics: Metrics | None) -> Metrics:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(f"metrics must be a dict from names to functions of the model, not {metrics!r}")
    for name, metric in metrics.items():
        check_function(f"metrics[{name!r}]", metric, "model")
    return dict(metrics)


def _as_metric_value(name: str, value: Any) -> float | None:
    if not hasattr(value, "__float__") or getattr(value, "shape", ()) != ():
        raise TypeError(f"metrics[{name!r}] must return one number, not {type(value).__name__}")
    number = float(*fetched(value))
    return number if math.isfinite(number) else None


class Validation:
    """Every rank runs the user's functions, and the results of rank 0 are used."""

    def __init__(
        self, model: Any, valid: Any, metrics: Metrics | None, plan: TrainingPlan, group: ProcessGroup
    ) -> None:
        if valid is None and plan.patience is not None:
            raise ValueError("patience needs valid, to tell when training has stopped helping")
        self._model = model
        self._group = group
        self._seed = [plan.seed, 0, 3]  # makes randomly sampled batches the same each time and on every rank
        self._metrics = _checked_metrics(metrics)
        self._valid = self._checked(valid)
        self.has_loss = valid is not None

    def _checked(self, valid: Any) -> Any:
        """Returns None, batches that can be read repeatedly, or a function of no arguments."""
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
            return _cached(valid)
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
            with no_dropout(self._model):  # a user's function may need backward, or the saved activations
                found = self._valid() if callable(self._valid) else self._valid
            if hasattr(found, "__float__") or not (is_list(found) or isinstance(found, Iterable)):
                return self._group.all_gather(finite("validation loss", found))[0]
            sums = self._group.all_gather(summed_loss(self._model, self._local_batches(found)))
        tokens = sum(each.tokens for each in sums)
        if not tokens:
            raise ValueError(
                "valid holds no batch, or no label that counts in the loss; an iterator is exhausted after one pass"
            )
        return finite("validation loss", sum(each.loss for each in sums) / tokens)

    def _local_batches(self, batches: Any) -> Iterable[Any]:
        """Returns this rank's shard of the batches, or all of them for a model that carries a state."""
        is_sharded = not is_stateful(self._model)
        first = self._group.rank if is_sharded else 0
        stride = self._group.size if is_sharded else 1
        if is_list(batches):
            return (batches[i] for i in range(first, len(batches), stride))
        np.random.seed(self._seed)
        return islice(batches, first, None, stride)

    def metric_values(self) -> MetricValues:
        if not self._metrics:
            return {}
        metric_values = {}
        for name, metric in self._metrics.items():
            with own_state(self._model), inferring(self._model):
                metric_values[name] = _as_metric_value(name, metric(self._model))
        return self._group.all_gather(metric_values)[0]
