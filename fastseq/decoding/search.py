"""What the searches share, and the greedy one."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.output_loss import likeliest
from fastseq.models.bases.decoding import LONGEST, CachedDecoding, for_each_source


class Decoding(Protocol):
    """What `model.start_decoding(xs, lengths)` gives. It begins with one row for each source."""

    def step(self, ids: Array) -> Array:
        """Feeds each row its next id (R,) -> fresh scores (R, V) of the one after"""

    def select(self, rows: Array) -> None:
        """Goes on with these rows. They may repeat."""


class Hypothesis(NamedTuple):
    ids: list[int]  # without the start id, and with the end id unless the length ran out first
    score: float  # the log-probability of the ids, over len(ids) ** length_penalty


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

    def likeliest(self, ids: Array, count: int) -> tuple[Array, Array]:
        """Feeds the ids (R,) -> the log-probabilities and ids of the best next ones, each (R, at most count)"""
        decoding = self.decoding
        if type(decoding) is CachedDecoding and "step" not in vars(decoding):  # nobody has replaced its scores
            checks.ids("end_id", np.array(self.end_id), decoding.vocab_size)
            found = decoding.likeliest(ids, count, self.skip_ids)
        else:
            scores = decoding.step(ids)
            checks.ids("end_id", np.array(self.end_id), scores.shape[1])
            found = likeliest(scores, count, self.skip_ids)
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
