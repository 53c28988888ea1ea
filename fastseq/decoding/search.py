"""What the searches share, and the greedy one."""

from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, to_cpu

LONGEST = 1_000_000  # tokens in one output


class Decoding(Protocol):
    """What `model.start_decoding(xs, lengths)` gives. It begins with one row for each source."""

    def step(self, ids: Array) -> Array:
        """Feeds each row its next id (R,) -> fresh scores (R, V) of the one after"""

    def select(self, rows: Array) -> None:
        """Goes on with these rows. They may repeat."""


def _offers_output_layer(decoding: Decoding) -> bool:
    """Whether `_step_to_output(ids)` gives the x (R, D) and W (D, V) of the scores, and no user replaced `step`."""
    return "_step_to_output" in vars(type(decoding)) and "step" not in vars(decoding)


class Hypothesis(NamedTuple):
    ids: list[int]  # without the start id, and with the end id unless the length ran out first
    score: float  # the log-probability of the ids, over len(ids) ** length_penalty


def for_each_source(name: str, value: ArrayLike, count: int) -> Array:
    """One integer or `count` of them -> (count,)"""
    x = to_cpu(checks.integers(name, value))
    if x.size != 1:
        checks.shape(name, x, (count,))
    return np.broadcast_to(x.ravel(), (count,)).astype(np.int64)


class Search:
    """A run's checked arguments, and its steps."""

    def __init__(
        self,
        model: Any,
        xs: ArrayLike,
        start_id: ArrayLike,
        end_id: int,
        max_length: ArrayLike,
        lengths: ArrayLike | None,
        skip_ids: ArrayLike | None,
    ) -> None:
        if not hasattr(model, "start_decoding"):
            raise TypeError(f"model must have start_decoding, which {type(model).__name__} lacks")
        xs = checks.array("xs", xs)
        self.decoding: Decoding = model.start_decoding(xs, lengths)
        self.start_ids = for_each_source("start_id", start_id, len(xs))
        self.end_id = checks.whole_number("end_id", end_id, 0)
        self.limits = for_each_source("max_length", max_length, len(xs))
        if (bad := checks.outlier(self.limits, 1, LONGEST + 1)) is not None:
            raise ValueError(f"max_length must be from 1 to {LONGEST:,}, not {bad}")
        self.skip_ids = to_cpu(checks.integers("skip_ids", [] if skip_ids is None else skip_ids)).astype(np.int64)
        self._skipping: Array | None = None

    def _check_ids(self, vocab_size: int) -> None:
        for name, ids in ("end_id", np.array(self.end_id)), ("skip_ids", self.skip_ids):
            checks.ids(name, ids, vocab_size, "the vocabulary has {} words")

    def _bias(self, W: Array) -> Array:
        """-inf for each id to skip, and 0 for the rest."""
        if self._skipping is None:
            self._check_ids(W.shape[1])
            self._skipping = array_module(W).zeros(W.shape[1], W.dtype)
            self._skipping[on_device_of(W, self.skip_ids)] = -np.inf
        return self._skipping

    def likeliest(self, ids: Array, count: int) -> tuple[Array, Array]:
        """Feeds the ids (R,) -> the log-probabilities and ids of the best next ones, each (R, at most count)"""
        if _offers_output_layer(self.decoding):
            x, W = cast(Any, self.decoding)._step_to_output(ids)
            found = backend_for(x).affine_likeliest(x, W, self._bias(W), min(count, W.shape[1]))
        else:
            scores = self.decoding.step(ids)
            self._check_ids(scores.shape[1])
            scores[:, on_device_of(scores, self.skip_ids)] = -np.inf
            found = backend_for(scores).likeliest(scores, min(count, scores.shape[1]))
        log_probs, best = map(to_cpu, found)
        if np.isnan(log_probs).any():
            raise FloatingPointError("the model's scores hold NaN or inf, or skip_ids leaves no word to choose")
        return log_probs.astype(np.float64), best


def greedy_search(
    model: Any,
    xs: ArrayLike,
    start_id: ArrayLike,
    end_id: int,
    max_length: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    skip_ids: ArrayLike | None = None,
) -> list[list[int]]:
    """For each source, the likeliest id at every step, up to and including `end_id`. Finished ones leave the batch.

    `start_id` and `max_length` are one number, or one for each source. `skip_ids` are never chosen.
    """
    search = Search(model, xs, start_id, end_id, max_length, lengths, skip_ids)
    ids, sources, length = search.start_ids, np.arange(len(search.start_ids)), 0
    outputs: list[list[int]] = [[] for _ in sources]
    while len(sources):
        ids, length = search.likeliest(ids, 1)[1][:, 0], length + 1
        for source, chosen in zip(sources.tolist(), ids.tolist(), strict=True):
            outputs[source].append(chosen)
        going_on = np.flatnonzero((ids != end_id) & (length < search.limits[sources]))
        if 0 < len(going_on) < len(sources):
            search.decoding.select(going_on)
        ids, sources = ids[going_on], sources[going_on]
    return outputs


def fixed_length_greedy(decoding: Decoding, count: int, start_id: ArrayLike, sample_size: int) -> Array:
    """The book's `generate`, which knows no end mark -> (count, sample_size)"""
    ids = np.empty((1 + checks.whole_number("sample_size", sample_size, 0, LONGEST), count), np.int64)
    ids[0] = for_each_source("start_id", start_id, count)
    for t in range(sample_size):
        ids[t + 1] = to_cpu(decoding.step(ids[t]).argmax(axis=1))
    return ids[1:].T.copy()
