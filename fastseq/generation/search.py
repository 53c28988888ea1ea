"""Greedy search, and the parts that it shares with beam search."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import LONGEST, check_logits, check_prompt_length, for_each_source, is_unchanged
from fastseq.generation.sampler import _ngram_endings
from fastseq.layers.output_loss import likeliest

FEW_SKIPPED = 8  # with up to this many skipped ids, ranking extra ids is faster than computing all the logits

Generated = list[int] | list[list[int]]  # flat for a batch of one, as in the book


class Decoding(Protocol):
    """What `model.start_decoding(xs, lengths)` returns. It starts with one sequence for each source."""

    def step(self, ids: Array) -> Array:
        """Feeds each sequence its next id (R,), and returns a new array of next-token logits (R, V)."""

    def select(self, rows: Array) -> None:
        """Keeps the sequences at these batch indices, which may repeat."""


class Hypothesis(NamedTuple):
    """One output of `beam_search`, as a named tuple.

    Parameters
    ----------
    ids : list of int
        The generated tokens, without `start_id`. The last is `end_id`, unless `max_length` was reached first.
    score : float
        The model's log-probability of the tokens, divided by ``len(ids) ** length_penalty``.
    """

    ids: list[int]
    score: float


class Ranking(NamedTuple):
    log_probs: Array  # (R, count), in descending order
    ids: Array


class AllLogits(NamedTuple):
    logits: Array  # (R, V), with -inf at the skipped ids
    log_normalizers: Array  # (R, 1): subtracting this from the logits gives the model's log-probabilities

    def likeliest(self, count: int) -> Ranking:
        with np.errstate(invalid="ignore"):  # NaN arises if every id is skipped
            _, best = likeliest(self.logits, count)
        log_probs = np.take_along_axis(self.logits, best, axis=1) - self.log_normalizers
        check_logits(log_probs[:, 0])
        return Ranking(log_probs, best)


@dataclass
class Rules:
    """The options that forbid or force a token according to the tokens before it. `greedy_search` describes them."""

    min_length: int = 0
    no_repeat_ngram_size: int = 0
    first_id: int | None = None
    last_id: int | None = None

    def __post_init__(self) -> None:
        checks.whole_number("min_length", self.min_length, 0, LONGEST)
        checks.whole_number("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, 1000)

    def apply(self, found: AllLogits, paths: Array, limits: Array, end_id: int | None) -> None:
        """Changes the logits that follow the paths (R, length), which begin with the start id, in place."""
        length = paths.shape[1]  # also that of the outputs, once they have their next token
        if length < self.min_length:
            found.logits[:, end_id] = -np.inf
        if 0 < self.no_repeat_ngram_size <= length:
            for logits, path in zip(found.logits, paths.tolist(), strict=True):
                logits[_ngram_endings(path, self.no_repeat_ngram_size)] = -np.inf
        for name, is_due in ("first_id", np.full(len(paths), length == 1)), ("last_id", limits == length):
            if (forced := getattr(self, name)) is not None:
                forced = checks.whole_number(name, forced, 0, found.logits.shape[1] - 1)
                found.logits[is_due] = -np.inf
                found.logits[is_due, forced] = 0
                found.log_normalizers[is_due] = 0  # so that it has a probability of 1


class Search:
    """Holds the checked arguments of one search, and runs its decoding steps."""

    def __init__(
        self,
        decoding: Decoding,
        count: int,
        start_id: ArrayLike,
        end_id: int | None,
        max_length: ArrayLike,
        skip_ids: ArrayLike | None = None,
        rules: Rules | None = None,
    ) -> None:
        self.rules = None if rules == Rules() else rules
        self.decoding = decoding
        self.start_ids = for_each_source("start_id", start_id, count)
        self.end_id = end_id
        self.limits = for_each_source("max_length", max_length, count)
        if (bad := checks.outlier(self.limits, 1, LONGEST + 1)) is not None:
            raise ValueError(f"max_length must be from 1 to {LONGEST:,}, not {bad}")
        self.skip_ids = np.unique(to_cpu(checks.integers("skip_ids", [] if skip_ids is None else skip_ids)))
        self._vocab_size: int | None = None

    def _check_ids(self, vocab_size: int) -> None:
        """Checks the ids once. A custom model reveals its vocabulary size only through its first logits."""
        if self._vocab_size is None:
            checks.ids("end_id", np.array(self.end_id or 0), vocab_size)
            self.skip_ids = checks.host_ids("skip_ids", self.skip_ids, vocab_size, low=-vocab_size) % vocab_size
            self._vocab_size = vocab_size

    def _logits(self, ids: Array) -> Array:
        logits = self.decoding.step(ids)
        self._check_ids(logits.shape[1])
        return logits

    def all_logits(self, paths: Array, sources: Array) -> AllLogits:
        """Feeds the last id of each path (R, length), and returns the logits of every next token.

        `sources` (R,) says which source each path belongs to.
        """
        logits = to_cpu(self._logits(paths[:, -1]))
        log_probs, best = likeliest(logits, 1)
        check_logits(log_probs)
        log_normalizers = np.take_along_axis(logits, best, axis=1).astype(np.float64) - log_probs
        logits[:, self.skip_ids] = -np.inf
        found = AllLogits(logits, log_normalizers)
        if self.rules is not None:
            self.rules.apply(found, paths, self.limits[sources], self.end_id)
        return found

    def likeliest(self, paths: Array, sources: Array, count: int) -> Ranking:
        """As `all_logits`, but returns the top next ids (R, at most count). Skipping ids does not renormalise."""
        if len(self.skip_ids) > FEW_SKIPPED or self.rules is not None:
            return self.all_logits(paths, sources).likeliest(count)
        ids = paths[:, -1]
        decoding: Any = self.decoding
        if is_unchanged(decoding):
            self._check_ids(decoding.vocab_size)
            found = decoding.likeliest(ids, count + len(self.skip_ids))
        else:
            found = likeliest(self._logits(ids), count + len(self.skip_ids))
        log_probs, best = map(to_cpu, found)
        check_logits(log_probs.max(axis=1, initial=-np.inf))
        if (skipped := (best[:, :, None] == self.skip_ids).any(axis=2)).any():
            log_probs[skipped] = -np.inf
            log_probs, best = by_columns(np.argsort(skipped, axis=1, kind="stable"), log_probs, best)
            check_logits(log_probs[:, 0])
        return Ranking(log_probs[:, :count].astype(np.float64), best[:, :count])


def start_search(
    model: Any,
    xs: ArrayLike,
    start_id: ArrayLike,
    end_id: int,
    max_length: ArrayLike,
    lengths: ArrayLike | None,
    skip_ids: ArrayLike | None,
    rules: Rules,
) -> Search:
    if not hasattr(model, "start_decoding"):
        raise TypeError(f"model must have start_decoding, which {type(model).__name__} lacks")
    xs = checks.array("xs", xs)
    decoding = model.start_decoding(xs, lengths)
    if hasattr(model, "reset_state") and xs.ndim == 2 and getattr(model, "max_len", None):  # xs holds prompts
        check_prompt_length(xs.shape[1] + 1, model.max_len)
    return Search(decoding, len(xs), start_id, checks.whole_number("end_id", end_id, 0), max_length, skip_ids, rules)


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
    min_length: int = 0,
    no_repeat_ngram_size: int = 0,
    first_id: int | None = None,
    last_id: int | None = None,
) -> list[list[int]]:
    """Generate an output for each source by taking the most likely token at every step.

    Decoding uses the model's KV cache or recurrent state, and finished sequences leave the batch.

    Parameters
    ----------
    model : object
        A sequence-to-sequence model or a language model. Any model with `start_decoding` works; :doc:`/docs/training`
        describes that method.
    xs : int array of shape (N, S)
        The sources, padded as for the model's `forward`. For a language model, these are the prompts without their last
        tokens. The prompts must all have the same length, which may not exceed the model's `max_len`.
    start_id : int, or int array of shape (N,)
        The first token that the decoder reads: BOS, or the last token of a language model's prompt.
    end_id : int
        The token that ends an output (EOS).
    max_length : int, or int array of shape (N,)
        The most tokens in an output, up to a million.
    lengths : int array of shape (N,), optional
        The number of real tokens in each source.
    skip_ids : list of int, optional
        Tokens that are never chosen.
    min_length : int, default 0
        The fewest tokens in an output that ends with `end_id`, which is counted.
    no_repeat_ngram_size : int, default 0
        If above 0, no run of this many tokens occurs twice in `start_id` and the output. `xs` is not looked at.
    first_id, last_id : int, optional
        The token that every output must begin with, and the one that must end an output that reaches `max_length`.
        They take precedence over the options above.

    Returns
    -------
    list of list of int
        The tokens generated for each source, without `start_id`. Each list ends with `end_id`, unless `max_length` was
        reached first.

    Raises
    ------
    FloatingPointError
        If the logits contain NaN or inf, or if `skip_ids` leaves no token to choose.

    See Also
    --------
    beam_search : Keeps several hypotheses for each source.
    sample : Samples from a language model, and takes prompts of different lengths.
    """
    rules = Rules(min_length, no_repeat_ngram_size, first_id, last_id)
    return _greedy_outputs(start_search(model, xs, start_id, end_id, max_length, lengths, skip_ids, rules))


def fixed_length_greedy(decoding: Decoding, count: int, start_id: ArrayLike, sample_size: int) -> Array:
    """Implements the book's `generate`, which does not stop at EOS. Returns ids of shape (count, sample_size)."""
    sample_size = checks.whole_number("sample_size", sample_size, 0, LONGEST)
    search = Search(decoding, count, start_id, None, max(sample_size, 1))
    outputs = _greedy_outputs(search) if sample_size else []
    return np.array(outputs, np.int64).reshape(count, sample_size)


def as_generated(ids: Array) -> Generated:
    return (ids[0] if len(ids) == 1 else ids).tolist()


def _greedy_outputs(search: Search) -> list[list[int]]:
    paths = search.start_ids[:, None]  # (the unfinished sources, 1 + length)
    sources = np.arange(len(paths))
    outputs: list[list[int]] = [[] for _ in sources]
    while len(sources):
        ids = search.likeliest(paths, sources, 1).ids[:, 0]
        is_finished = (ids == search.end_id) | (paths.shape[1] >= search.limits[sources])
        paths = np.concatenate([paths, ids[:, None]], axis=1)
        if is_finished.any():
            for source, path in zip(sources[is_finished].tolist(), paths[is_finished, 1:].tolist(), strict=True):
                outputs[source] = path
            paths = paths[~is_finished]
            sources = sources[~is_finished]
            if len(sources):
                search.decoding.select(np.flatnonzero(~is_finished))
    return outputs
