"""What the searches share, and the greedy one."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import LONGEST, check_scores, for_each_source, is_unchanged
from fastseq.layers.output_loss import likeliest

FEW_SKIPPED = 8  # up to here, it is quicker to rank that many more ids than to form all the scores


class Decoding(Protocol):
    """What `model.start_decoding(xs, lengths)` gives. It begins with one row for each source."""

    def step(self, ids: Array) -> Array:
        """Feeds each row its next id (R,) -> fresh scores (R, V) of the one after"""

    def select(self, rows: Array) -> None:
        """Goes on with these rows. They may repeat."""


class Hypothesis(NamedTuple):
    ids: list[int]  # without the start id, and with the end id unless the length ran out first
    score: float  # the log-probability of the ids, over len(ids) ** length_penalty


class Ranking(NamedTuple):
    log_probs: Array  # (R, count), falling
    ids: Array


class AllScores(NamedTuple):
    scores: Array  # (R, V), with -inf at the skipped ids
    log_totals: Array  # (R, 1): what makes them the model's log-probabilities, when it is taken away

    def likeliest(self, count: int) -> Ranking:
        with np.errstate(invalid="ignore"):  # if every id is skipped
            _, best = likeliest(self.scores, count)
        log_probs = np.take_along_axis(self.scores, best, axis=1) - self.log_totals
        check_scores(log_probs[:, 0])
        return Ranking(log_probs, best)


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
        self.skip_ids = np.unique(to_cpu(checks.integers("skip_ids", [] if skip_ids is None else skip_ids)))
        self._vocab_size: int | None = None

    def _know(self, vocab_size: int) -> None:
        """A model of the user's own tells its size only by its first scores."""
        if self._vocab_size is None:
            checks.ids("end_id", np.array(self.end_id), vocab_size)
            self.skip_ids = checks.host_ids("skip_ids", self.skip_ids, vocab_size, low=-vocab_size) % vocab_size
            self._vocab_size = vocab_size

    def _scores(self, ids: Array) -> Array:
        scores = self.decoding.step(ids)
        self._know(scores.shape[1])
        return scores

    def all_scores(self, ids: Array) -> AllScores:
        """Feeds the ids (R,)."""
        scores = to_cpu(self._scores(ids))
        log_probs, best = likeliest(scores, 1)
        check_scores(log_probs)
        log_totals = np.take_along_axis(scores, best, axis=1).astype(np.float64) - log_probs
        scores[:, self.skip_ids] = -np.inf
        return AllScores(scores, log_totals)

    def likeliest(self, ids: Array, count: int) -> Ranking:
        """Feeds the ids (R,) -> the best next ones, (R, at most count). Skipping makes no other id likelier."""
        if len(self.skip_ids) > FEW_SKIPPED:
            return self.all_scores(ids).likeliest(count)
        decoding: Any = self.decoding
        if is_unchanged(decoding):
            self._know(decoding.vocab_size)
            found = decoding.likeliest(ids, count + len(self.skip_ids))
        else:
            found = likeliest(self._scores(ids), count + len(self.skip_ids))
        log_probs, best = map(to_cpu, found)
        check_scores(log_probs.max(axis=1, initial=-np.inf))
        if (skipped := (best[:, :, None] == self.skip_ids).any(axis=2)).any():
            log_probs[skipped] = -np.inf
            log_probs, best = by_columns(np.argsort(skipped, axis=1, kind="stable"), log_probs, best)
            check_scores(log_probs[:, 0])
        return Ranking(log_probs[:, :count].astype(np.float64), best[:, :count])


def by_columns(order: Array, *arrays: Array) -> list[Array]:
    return [np.take_along_axis(x, order, axis=1) for x in arrays]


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
        ids, length = search.likeliest(ids, 1).ids[:, 0], length + 1
        for source, chosen in zip(sources.tolist(), ids.tolist(), strict=True):
            outputs[source].append(chosen)
        going_on = np.flatnonzero((ids != end_id) & (length < search.limits[sources]))
        if 0 < len(going_on) < len(sources):
            search.decoding.select(going_on)
        ids, sources = ids[going_on], sources[going_on]
    return outputs
