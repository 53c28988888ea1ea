"""A batch of sequences that a model decodes together. Its users call only `step` and `select`."""

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.replay import Replay
from fastseq.layers.attention.kv_cache import Cache, CachedStep
from fastseq.layers.declarations import can_use_cache, declares, is_tokenwise
from fastseq.layers.image_tokens import ImageTokens
from fastseq.layers.modes import no_backward, no_dropout
from fastseq.layers.sequences import Memory, Sequences
from fastseq.layers.state import own_state

LONGEST = 1_000_000  # tokens in one output


def check_prompt_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(
            f"a prompt has {length:,} tokens, but the model reads {limit:,}; shorten it, or see --truncate"
        )


def window_start(length: int, max_len: int | None) -> int:
    """Returns the first token that a model reads of a text. Whenever the text outgrows it, half a window is dropped."""
    if max_len is None or length <= max_len:
        return 0
    hop = max(max_len // 2, 1)
    return -(-(length - max_len) // hop) * hop


def hidden_states(model: Any, replay: Replay, ids: Array, seq: Sequences, images: ImageTokens | None = None) -> Array:
    """Returns the hidden states (R, D) of the packed ids (R,). Only each sequence's last one need be right."""
    if seq.rows > len(seq.lengths) and is_tokenwise(model):
        seq._needed = seq.subset(seq.offsets[1:] - 1)
    model.save_for_backward(None)
    x = model._embedded(model.table, images, ids, seq)
    return replay(x, seq) if isinstance(seq, CachedStep) else model.decoder_forward(x, seq, False)


class Continuation:
    """Sequences of one length that grow together."""

    def __init__(self, vocab_size: int, xs: ArrayLike, lengths: ArrayLike | None = None) -> None:
        self.vocab_size = vocab_size
        self._ids = checks.host_ids("xs", xs, vocab_size, ("N", "T"))  # the unread ones come last
        if Sequences.of(self._ids, lengths).padded:
            raise ValueError("a language model's prefixes must have one length here; `sample` takes any")

    def _append(self, ids: ArrayLike) -> None:
        ids = checks.host_ids("ids", ids, self.vocab_size)
        ids = ids[:, None] if ids.ndim == 1 else ids
        checks.shape("ids", ids, (len(self._ids), "T" if ids.size else 1))
        self._ids = np.concatenate([self._ids, ids], axis=1)

    def _select_state(self, rows: Array) -> None:
        raise NotImplementedError

    def select(self, rows: ArrayLike) -> None:
        """Keeps the sequences at these batch indices, which may repeat."""
        rows = checks.host_ids("rows", rows, len(self._ids), ("R",), noun="row")
        self._ids = self._ids[rows]
        self._select_state(rows)


class CachedDecoding(Continuation):
    """Runs a model's decoder on only the newest tokens, with a KV cache. If a layer cannot use one, it reads them all.

    When the text outgrows `max_len`, the older half is dropped and the rest read again. That window depends on the
    text's length alone, so it is the same whatever else is in the batch.
    """

    def __init__(
        self, model: Any, xs: ArrayLike, lengths: ArrayLike | None = None, memory: Memory | None = None
    ) -> None:
        super().__init__(model.vocab_size, xs, lengths)
        self._model = model
        self._max_len = getattr(model, "max_len", None)
        self._replay = Replay(model)
        self._without_dropout = no_dropout(model)
        self._memory = memory
        self._sources = np.arange(len(self._ids))  # for each sequence, which sequence of the memory it attends to
        self.cache = self._new_cache() if self._can_use_cache() else None

    def _can_use_cache(self, ragged: bool = False) -> bool:
        model = self._model
        is_declared = declares(model, "uses_cache") and (not ragged or declares(model, "replayable"))
        return is_declared and can_use_cache([model.table, *model.decoder_layers()], ragged)

    def _new_cache(self) -> Cache:
        if self._memory is None:
            return Cache(len(self._sources))
        cache = Cache(len(self._memory.seq.lengths), self._memory)
        cache.select(self._sources)
        return cache

    def _chosen_memory(self) -> Memory | None:
        if self._memory is None:
            return None
        keys = Sequences(self._memory.seq.lengths[self._sources])
        rows = self._memory.seq.offsets[self._sources].repeat(keys.lengths) + keys.positions
        return Memory(self._memory.rows[rows], keys)

    def _last_states(self) -> Array:
        """Returns the hidden state of each sequence's last token, (R, D)."""
        if start := window_start(self._ids.shape[1], self._max_len):
            self._ids = self._ids[:, start:]
            self.cache = self.cache and self._new_cache()
        if self.cache is None:
            new = self._ids
            seq = Sequences.of(new)
            seq.memory = self._chosen_memory()
            with own_state(self._model):
                hs = hidden_states(self._model, self._replay, new.ravel(), seq)
        else:
            new = self._ids[:, self.cache.length :]
            hs = hidden_states(self._model, self._replay, new.ravel(), self.cache.advance(new.shape[1]))
        return hs[new.shape[1] - 1 :: new.shape[1]]

    @no_backward()
    def step(self, ids: ArrayLike) -> Array:
        """Feeds each sequence its next id (R,), or several (R, T). Returns a new array of next-token logits (R, V)."""
        self._append(ids)
        with self._without_dropout:
            return self._model._output_loss().scores(self._last_states())

    @no_backward()
    def likeliest(self, ids: ArrayLike, count: int) -> tuple[Array, Array]:
        """Like `step`, but returns the log-probabilities and the ids of each sequence's `count` most likely tokens."""
        self._append(ids)
        with self._without_dropout:
            return self._model._output_loss().likeliest(self._last_states(), count)

    def step_to(self, xs: ArrayLike) -> Array:
        """`step`, given each sequence's whole text (R, T). It keeps the cache up to the first token that differs."""
        xs = checks.host_ids("xs", xs, self.vocab_size, (len(self._ids), "T"))
        shared = max(min(xs.shape[1] - 1, self.cache.length if self.cache else 0), 0)
        same = (xs[:, :shared] == self._ids[:, :shared]).all(axis=0)
        kept = shared if same.all() else int(same.argmin())
        if self.cache is not None and self.cache._why_not_rewind(kept):
            self.cache = self._new_cache()
        elif self.cache is not None:
            self.cache.rewind(kept)
        self._ids = xs[:, :kept]
        return self.step(xs[:, kept:])

    def _select_state(self, rows: Array) -> None:
        self._sources = self._sources[rows]
        if self.cache is not None:
            self.cache.select(rows)


def is_unchanged(decoding: Any) -> bool:
    """Whether it is a `CachedDecoding` whose `step` nobody has replaced."""
    return type(decoding) is CachedDecoding and "step" not in vars(decoding)


def for_each_source(name: str, value: ArrayLike, count: int) -> Array:
    """Broadcasts one integer, or `count` of them, to shape (count,)."""
    x = to_cpu(checks.integers(name, value))
    if x.size != 1:
        checks.shape(name, x, (count,))
    return np.broadcast_to(x.ravel(), (count,)).astype(np.int64)


def check_logits(best: Array) -> None:
    """Raises unless `best`, the largest logit of each sequence, is finite."""
    if not np.isfinite(best).all():
        raise FloatingPointError("the model's logits hold NaN or inf, or skip_ids leaves no token to choose")


def check_decoding(model: Any, xs: ArrayLike) -> None:
    """Check that a language model gives the same logits when it decodes step by step as in `predict`.

    This catches a layer that looks at later tokens, and a layer that sets `uses_cache` but does not keep what it needs
    in the cache. The check runs on a copy of the model, and reorders the batch between steps as a beam search would.

    Parameters
    ----------
    model : object
        A language model that is not quantised.
    xs : int array of shape (N, T)
        Token ids to test with.

    Raises
    ------
    AssertionError
        If the logits differ by more than 1e-4 times the largest logit (or 1e-4, if that is more). The message names
        the step.

    See Also
    --------
    check_gradients : Checks `backward` against finite differences.

    Examples
    --------
    >>> model = fastseq.GPT(9, d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=8)
    >>> fastseq.check_decoding(model, [[1, 2, 3, 4], [5, 6, 7, 8]])
    """
    if any(isinstance(param, CompressedWeight) for param in model.params):
        raise ValueError(
            "check the model in float32, before it is quantised or put in bfloat16: rounding can magnify a last digit"
        )
    model = copy.deepcopy(model)
    model.reset_state()
    ids = checks.host_ids("xs", xs, model.vocab_size, ("N", "T"))
    with no_backward():
        expected = to_cpu(model.predict(ids))
    allowed = 1e-4 * np.abs(expected).max(initial=1)
    decoding = model.start_decoding(ids[:, :0])
    prompt = max(ids.shape[1] // 3, 1)
    rows = np.arange(len(ids))
    for end in range(prompt, ids.shape[1] + 1):
        logits = to_cpu(decoding.step(ids[rows, 0 if end == prompt else end - 1 : end]))
        if not (error := np.abs(logits - expected[rows, end - 1]).max(initial=0)) <= allowed:
            raise AssertionError(
                f"decoding's logits after step {end - 1} are off by {error:.3g} from those of predict: "
                "a layer looks at later steps, or sets uses_cache but does not keep what it needs in seq.cache.states, "
                "or has a mem_len that is shorter than xs"
            )
        shuffle = np.roll(np.arange(len(ids)), 1)  # as a beam search would
        decoding.select(shuffle)
        rows = rows[shuffle]
