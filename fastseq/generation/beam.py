"""Beam search."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.generation.search import AllLogits, Hypothesis, Ranking, Rules, by_columns, start_search

WIDEST_BEAM = 1000
WIDE_BEAM = 24  # from this beam size on, candidates are ranked per source instead of per hypothesis
THRESHOLD_TOP_K = 8
STRONGEST_PENALTY = 10.0
MIN_LOOKAHEAD = 8  # every horizon allows this many more steps, since a short hypothesis says little about its end


class Finished:
    """The `n_best` best finished hypotheses so far for each source."""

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
    """The candidate next tokens of each source, best first. Each array is (S, K)."""

    totals: Array  # cumulative log-probabilities, with -inf where there is no candidate
    ids: Array
    rows: Array  # the batch row of the hypothesis that each candidate extends


def _rank_per_hypothesis(ranking: Ranking, totals: Array) -> Candidates:
    """Merges the top tokens of each source's hypotheses. In totals (S, B), each entry above -inf has a batch row."""
    rows = (totals > -np.inf).cumsum() - 1
    S = len(totals)
    sums = (totals.reshape(-1, 1) + ranking.log_probs[rows]).reshape(S, -1)
    columns = sums, ranking.ids[rows].reshape(S, -1), rows.repeat(ranking.ids.shape[1]).reshape(S, -1)
    return Candidates(*by_columns(np.argsort(-sums, axis=1, kind="stable"), *columns))


def _rank_per_source(found: AllLogits, totals: Array, count: int) -> Candidates:
    """Finds each source's `count` best candidates. Ranking that many per hypothesis would take time quadratic in the
    beam size. Instead, the top few tokens of each hypothesis give a threshold that few other logits pass."""
    first = _rank_per_hypothesis(found.likeliest(THRESHOLD_TOP_K), totals).totals
    thresholds = first[:, count - 1] if first.shape[1] >= count else np.full(len(first), -np.inf)
    owners, slots = (totals > -np.inf).nonzero()
    offsets = totals[owners, slots] - found.log_normalizers[:, 0]  # (R,): added to a logit, this gives a total
    needed = np.nextafter((thresholds[owners] - offsets).astype(found.logits.dtype), -np.inf)
    rows, ids = np.divmod(np.flatnonzero(found.logits >= needed[:, None]), found.logits.shape[1])
    sums = found.logits[rows, ids] + offsets[rows]
    order = np.lexsort((-sums, owners[rows]))
    sources = owners[rows[order]]
    ranks = np.arange(len(order)) - sources.searchsorted(sources)
    best = Candidates(np.full((len(totals), count), -np.inf), *np.zeros((2, len(totals), count), np.int64))
    kept = ranks < count
    for array, values in zip(best, (sums, ids, rows), strict=True):
        array[sources[kept], ranks[kept]] = values[order[kept]]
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
    ending: Literal["exact", "transformers", "early"] | None = None,
    lengths: ArrayLike | None = None,
    skip_ids: ArrayLike | None = None,
    min_length: int = 0,
    no_repeat_ngram_size: int = 0,
    first_id: int | None = None,
    last_id: int | None = None,
) -> list[list[Hypothesis]]:
    """Find the most likely outputs for each source by beam search.

    The search keeps the `beam_size` best unfinished hypotheses of each source at every step. Finished hypotheses are
    ranked by::

        score = log_probability / len(ids) ** length_penalty

    Parameters
    ----------
    model : object
        A model with `start_decoding`, as for `greedy_search`.
    xs : int array of shape (N, S)
        The sources, padded as for the model's `forward`. For a language model, these are the prompts without their last
        tokens, and they must all have the same length.
    start_id : int, or int array of shape (N,)
        The first token that the decoder reads: BOS, or the last token of a language model's prompt.
    end_id : int
        The token that ends an output (EOS).
    max_length : int, or int array of shape (N,)
        The most tokens in an output, up to a million.
    beam_size : int, default 4
        The number of hypotheses to keep for each source, up to 1,000.
    length_penalty : float, default 1.0
        From 0 to 10. With 0, the score is the plain log-probability. Larger values favour longer outputs.
    n_best : int, default 1
        The number of hypotheses to return for each source, up to `beam_size`.
    horizon : float, optional
        At least 1. It speeds up the "exact" ending, but gives up its guarantee. A hypothesis is dropped if it could not
        win even by growing, with no loss of probability, to `horizon` times its length (or by 8 tokens, if that is
        more).
    ending : {"exact", "transformers", "early"}, optional
        When to stop searching a source; see the notes. The default is "transformers" for the model families of that
        library, such as `T5` and `GPT`, unless `horizon` is given. Otherwise it is "exact".
    lengths : int array of shape (N,), optional
        The number of real tokens in each source.
    skip_ids : list of int, optional
        Tokens that are never chosen. The probabilities of the others are not renormalised.
    min_length, no_repeat_ngram_size, first_id, last_id : int, optional
        As for `greedy_search`. They do not renormalise either, but a forced token has a probability of 1.

    Returns
    -------
    list of list of Hypothesis
        For each source, up to `n_best` hypotheses, best first.

    See Also
    --------
    greedy_search : Takes the most likely token at every step.

    Notes
    -----
    With ``ending="exact"``, a hypothesis is dropped from the beam only when no continuation of it can beat the finished
    ones. Stopping therefore never changes the result, and a beam of 1 can continue past the point where
    `greedy_search` ends.

    With ``ending="transformers"``, a source stops once `beam_size` hypotheses have finished and no unfinished one would
    beat the worst of them by ending now. This is that library's default rule, and it can miss a better hypothesis. On
    models such as T5, however, the exact search is slower and finds long repetitions that outscore real text.

    With ``ending="early"``, a source stops as soon as `beam_size` hypotheses have finished. That library calls it
    ``early_stopping=True``.

    Examples
    --------
    >>> model = fastseq.Transformer(10, d_model=16, n_heads=2, n_layers=1, d_ff=32)
    >>> (found,) = fastseq.beam_search(model, [[2, 3, 4]], start_id=0, end_id=1, max_length=5, n_best=2)
    >>> found[0].score >= found[1].score
    True
    """
    beam_size = checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM)
    penalty = checks.number("length_penalty", length_penalty, 0, STRONGEST_PENALTY)
    if checks.whole_number("n_best", n_best, 1) > beam_size:
        raise ValueError(f"n_best is {n_best}, but cannot be more than beam_size, which is {beam_size}")
    growth = np.inf if horizon is None else checks.number("horizon", horizon, 1)
    ending = ending or ("transformers" if hasattr(model, "checkpoint_views") and horizon is None else "exact")
    is_exact = checks.choice("ending", ending, ["exact", "transformers", "early"]) == "exact"
    if horizon is not None and not is_exact:
        raise ValueError(f"horizon is for the ending 'exact', not for {ending!r}")
    rules = Rules(min_length, no_repeat_ngram_size, first_id, last_id)
    search = start_search(model, xs, start_id, end_id, max_length, lengths, skip_ids, rules)

    # S sources remain, each with B slots. A slot whose total is above -inf has a row in `paths` and in the model.
    sources = np.arange(len(search.start_ids))
    finished = Finished(len(sources), n_best if is_exact else beam_size)
    totals, paths = np.zeros((len(sources), 1)), search.start_ids[:, None]  # (S, B), (rows, 1 + length)
    while len(sources):
        length, limits = paths.shape[1], search.limits[sources]
        owners = sources[(totals > -np.inf).nonzero()[0]]  # the source of each path
        if beam_size < WIDE_BEAM:  # one extra token, so that beam_size can continue even if EOS is among the best
            totals, ids, rows = _rank_per_hypothesis(search.likeliest(paths, owners, beam_size + 1), totals)
        else:
            totals, ids, rows = _rank_per_source(search.all_logits(paths, owners), totals, 2 * beam_size)

        ended = (ids == end_id) | (length == limits)[:, None]
        for s, rank in zip(*ended[:, :beam_size].nonzero(), strict=True):
            path = [*paths[rows[s, rank], 1:].tolist(), int(ids[s, rank])]
            finished.add(sources[s], path, totals[s, rank] / length**penalty)
        totals[ended] = -np.inf
        totals, ids, rows = by_columns(np.argsort(ended, axis=1, kind="stable")[:, :beam_size], totals, ids, rows)

        to_beat = finished.to_beat[sources, None]
        if is_exact:  # totals only fall, so at best a hypothesis reaches its longest allowed length at no cost
            reach = np.minimum(limits, max(growth * length, length + MIN_LOOKAHEAD))
            can_win = totals / reach[:, None] ** penalty > to_beat
        elif ending == "early":
            can_win = (totals > -np.inf) & (to_beat == -np.inf)
        else:
            can_win = (totals > -np.inf) & (totals[:, :1] / length**penalty > to_beat)
        sources, totals = sources[can_win[:, 0]], np.where(can_win, totals, -np.inf)[can_win[:, 0]]
        paths = np.column_stack([paths[rows[can_win]], ids[can_win]])
        if len(sources):
            search.decoding.select(rows[can_win])
    return [found[:n_best] for found in finished.best]
