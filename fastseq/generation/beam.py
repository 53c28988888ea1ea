from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.generation.search import AllScores, Hypothesis, Ranking, Search, by_columns

WIDEST_BEAM = 1000
WIDE_BEAM = 24  # from here on, candidates are ranked by source and not by row
FIRST_FEW = 8
STRONGEST_PENALTY = 10.0
SHORTEST_REACH = 8  # steps that any horizon allows, since a short hypothesis says little about its end


class Finished:
    """The `n_best` hypotheses so far of each source."""

    def __init__(self, sources: int, n_best: int) -> None:
        self.n_best, self.to_beat = n_best, np.full(sources, -np.inf)
        self.best: list[list[Hypothesis]] = [[] for _ in range(sources)]

    def add(self, source: int, ids: list[int], score: float) -> None:
        if score > self.to_beat[source]:
            best = sorted([*self.best[source], Hypothesis(ids, float(score))], key=lambda found: -found.score)
            self.best[source] = best[: self.n_best]
            if len(best) >= self.n_best:
                self.to_beat[source] = best[self.n_best - 1].score


class Candidates(NamedTuple):
    """Ways to go on, best first. Each is (S, K)."""

    totals: Array  # -inf where there is none
    ids: Array
    rows: Array  # that they go on from


def _best_of_each_row(ranking: Ranking, totals: Array) -> Candidates:
    """totals is (S, B). Those that are above -inf have a row."""
    rows = (totals > -np.inf).cumsum() - 1
    S = len(totals)
    sums = (totals.reshape(-1, 1) + ranking.log_probs[rows]).reshape(S, -1)
    columns = sums, ranking.ids[rows].reshape(S, -1), rows.repeat(ranking.ids.shape[1]).reshape(S, -1)
    return Candidates(*by_columns(np.argsort(-sums, axis=1, kind="stable"), *columns))


def _best_of_each_source(found: AllScores, totals: Array, count: int) -> Candidates:
    """Ranking a wide beam's worth in every row would take time in its square. The best few of each row give a floor
    instead, which few other scores pass."""
    first = _best_of_each_row(found.likeliest(FIRST_FEW), totals).totals
    floors = first[:, count - 1] if first.shape[1] >= count else np.full(len(first), -np.inf)
    owners, places = (totals > -np.inf).nonzero()
    offsets = totals[owners, places] - found.log_totals[:, 0]  # (R,): from a score to a total
    needed = np.nextafter((floors[owners] - offsets).astype(found.scores.dtype), -np.inf)
    rows, ids = np.divmod(np.flatnonzero(found.scores >= needed[:, None]), found.scores.shape[1])
    sums = found.scores[rows, ids] + offsets[rows]
    order = np.lexsort((-sums, owners[rows]))
    sources = owners[rows[order]]
    ranks = np.arange(len(order)) - sources.searchsorted(sources)
    best = Candidates(np.full((len(totals), count), -np.inf), *np.zeros((2, len(totals), count), np.int64))
    kept = ranks < count
    for table, values in zip(best, (sums, ids, rows), strict=True):
        table[sources[kept], ranks[kept]] = values[order[kept]]
    return best


def beam_search(
    model: Any,
    xs: ArrayLike,
    start_id: ArrayLike,
    end_id: int,
    max_length: ArrayLike,
    *,
    beam_size: int = 4,
    length_penalty: float = 1.0,
    n_best: int = 1,
    horizon: float | None = None,
    ending: Literal["exact", "transformers"] = "exact",
    lengths: ArrayLike | None = None,
    skip_ids: ArrayLike | None = None,
) -> list[list[Hypothesis]]:
    """For each source, its `n_best` hypotheses, best first. The other arguments are those of `greedy_search`.

    A hypothesis scores its log-probability over len(ids) ** length_penalty. One is dropped once it cannot beat the
    finished ones of its source, however it goes on, so stopping never changes the result. With a `horizon`, it is
    dropped once it could not win by growing for nothing to that many times its length, or by 8 steps if that is more.

    With the `ending` "transformers", a source stops as it does there: once `beam_size` hypotheses have finished, and
    none that goes on would beat the worst of them if it ended now. That can miss a better one.
    """
    beam_size = checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM)
    penalty = checks.number("length_penalty", length_penalty, 0, STRONGEST_PENALTY)
    if checks.whole_number("n_best", n_best, 1) > beam_size:
        raise ValueError(f"n_best is {n_best}, but cannot be more than beam_size, which is {beam_size}")
    growth = np.inf if horizon is None else checks.number("horizon", horizon, 1)
    is_exact = checks.choice("ending", ending, ["exact", "transformers"]) == "exact"
    if horizon is not None and not is_exact:
        raise ValueError("horizon is for the ending 'exact', not for 'transformers'")
    search = Search(model, xs, start_id, end_id, max_length, lengths, skip_ids)

    # S sources are left, each with B places. Those whose total is above -inf have a row, in `paths` and in the model.
    sources = np.arange(len(search.start_ids))
    finished = Finished(len(sources), n_best if is_exact else beam_size)
    totals, paths = np.zeros((len(sources), 1)), search.start_ids[:, None]  # (S, B), (rows, 1 + length)
    while len(sources):
        length, limits = paths.shape[1], search.limits[sources]
        if beam_size < WIDE_BEAM:  # each row's end may be among its best, and then as many others have to go on
            totals, ids, rows = _best_of_each_row(search.likeliest(paths[:, -1], beam_size + 1), totals)
        else:
            totals, ids, rows = _best_of_each_source(search.all_scores(paths[:, -1]), totals, 2 * beam_size)

        ended = (ids == end_id) | (length == limits)[:, None]
        for s, rank in zip(*ended[:, :beam_size].nonzero(), strict=True):
            path = [*paths[rows[s, rank], 1:].tolist(), int(ids[s, rank])]
            finished.add(sources[s], path, totals[s, rank] / length**penalty)
        totals[ended] = -np.inf
        totals, ids, rows = by_columns(np.argsort(ended, axis=1, kind="stable")[:, :beam_size], totals, ids, rows)

        to_beat = finished.to_beat[sources, None]
        if is_exact:  # totals only fall, so the best that can come of one is to last as long as it may for nothing
            reach = np.minimum(limits, max(growth * length, length + SHORTEST_REACH))
            hopeful = totals / reach[:, None] ** penalty > to_beat
        else:
            hopeful = (totals > -np.inf) & (totals[:, :1] / length**penalty > to_beat)
        sources, totals = sources[hopeful[:, 0]], np.where(hopeful, totals, -np.inf)[hopeful[:, 0]]
        paths = np.column_stack([paths[rows[hopeful]], ids[hopeful]])
        if len(sources):
            search.decoding.select(rows[hopeful])
    return [found[:n_best] for found in finished.best]
