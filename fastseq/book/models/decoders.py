"""The decoders of chapters 7 and 8: from ids (N, T) and what an encoder gave, to logits (N, T, V)."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import Layer, Sequences, TimeAttention, TimeLSTM, checks, no_backward, no_dropout
from fastseq.backends.contract import Array
from fastseq.book.models.encoders import last_steps
from fastseq.book.models.parts import Initializer, given
from fastseq.generation.decoding import Generated, as_generated, fixed_length_greedy
from fastseq.layers.state import map_state
from fastseq.models.bases.model import rows_of


class Source(NamedTuple):
    """What a decoder reads of an encoder. Each has a row for each sequence."""

    h: Array  # (N, H): the first state
    hs: Array | None = None  # (N, S, H), to attend to
    lengths: Array | None = None  # of hs


class RecurrentDecoding:
    """A run that holds its own state, so a decoder can have several going at once, in any threads."""

    def __init__(self, decoder: "LstmDecoder", source: Source) -> None:
        self._lstm = decoder.lstm
        self._logits = decoder._logits
        # This also keeps other threads out while the LSTM holds this run's state.
        self._without_dropout = no_dropout(decoder)
        self._source = source
        self._state: Any = [source.h]

    @no_backward()
    def step(self, ids: ArrayLike) -> Array:
        """Feeds each sequence its next id (R,) -> a new array of next-token logits (R, V)"""
        ids = checks.integers("ids", ids, (len(self._source.h),))
        with self._without_dropout:
            self._lstm.set_state(*self._state)
            logits = self._logits(ids[:, None], self._source)
            self._state = [self._lstm.h, self._lstm.c] if hasattr(self._lstm, "c") else [self._lstm.h]
        return logits[:, 0]

    def select(self, rows: ArrayLike) -> None:
        """Keeps the sequences at these batch indices, which may repeat."""
        chosen = checks.host_ids("rows", rows, len(self._source.h), ("R",), noun="row")
        self._source = Source(*map_state(lambda x: x[chosen], self._source))
        self._state = map_state(lambda x: x[chosen], self._state)


class LstmDecoder(Layer):
    """An embedding, a stateful LSTM and an output layer. A subclass says what else each one is fed."""

    _gathers_weights = True
    # How many further inputs, each `hidden_size` wide, the two get.
    _into_lstm: ClassVar[int] = 0
    _into_output: ClassVar[int] = 0

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int, *, dtype: DTypeLike = np.float32) -> None:
        init = Initializer(dtype)
        self.embed = init.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm = TimeLSTM(*init.cell(wordvec_size + self._into_lstm * hidden_size, hidden_size, 4), stateful=True)
        self.affine = init.output(init.normal((1 + self._into_output) * hidden_size, vocab_size))

    def _states(self, name: str, value: ArrayLike, *axes: str) -> Array:
        Wh = self.lstm.params[1]
        return checks.floats(name, value, (*axes, len(Wh)), Wh)

    def _logits(self, xs: Array, source: Source) -> Array:
        """The logits of the next steps, going on from the LSTM's state."""
        return self.affine.forward(self.lstm.forward(self.embed.forward(xs)))

    def _teacher_forced(self, xs: ArrayLike, source: Source) -> Array:
        xs = checks.integers("xs", xs, (len(source.h), "T"))
        self.lstm.set_state(source.h)
        logits = self._logits(xs, source)
        self.save_for_backward(source)
        return logits

    def _greedy(self, source: Source, start_id: ArrayLike, sample_size: int) -> Generated:
        checks.ids("start_id", checks.integers("start_id", start_id), rows_of(self.embed))
        return as_generated(fixed_length_greedy(RecurrentDecoding(self, source), len(source.h), start_id, sample_size))


class Decoder(LstmDecoder):
    """Starts its LSTM from h."""

    def forward(self, xs: ArrayLike, h: ArrayLike) -> Array:
        """ids (N, T) and h (N, H) -> logits (N, T, V)"""
        return self._teacher_forced(xs, Source(self._states("h", h, "N")))

    def backward(self, dscore: ArrayLike) -> Array:
        """-> dh"""
        if self.ran_at:  # a subclass with its own forward saves nothing
            self.saved_for_backward()
        self.embed.backward(self.lstm.backward(self.affine.backward(dscore)))
        return self.lstm.dh  # type: ignore[return-value]

    def generate(self, h: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """The likeliest id at each of `sample_size` steps after `start_id`."""
        return self._greedy(Source(self._states("h", h, "N")), start_id, sample_size)

    def start_decoding(self, h: ArrayLike) -> RecurrentDecoding:
        return RecurrentDecoding(self, Source(self._states("h", h, "N")))


class PeekyDecoder(Decoder):
    """Also shows h to the LSTM and to the output layer at every step."""

    _into_lstm = 1
    _into_output = 1

    def _logits(self, xs: Array, source: Source) -> Array:
        peeked = source.h[:, None].repeat(xs.shape[1], axis=1)
        hs = self.lstm.forward(np.concatenate([peeked, self.embed.forward(xs)], axis=2))
        return self.affine.forward(np.concatenate([peeked, hs], axis=2))

    def backward(self, dscore: ArrayLike) -> Array:
        H = self.saved_for_backward().h.shape[1]
        from_output = self.affine.backward(dscore)
        from_lstm = self.lstm.backward(from_output[:, :, H:])
        self.embed.backward(from_lstm[:, :, H:])
        return self.lstm.dh + (from_output[:, :, :H] + from_lstm[:, :, :H]).sum(axis=1)


class AttentionDecoder(LstmDecoder):
    """Starts from the last of enc_hs (N, S, H), and shows the output layer its attention over them all."""

    _into_output = 1

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int, *, dtype: DTypeLike = np.float32) -> None:
        super().__init__(vocab_size, wordvec_size, hidden_size, dtype=dtype)
        self.attention = TimeAttention()

    def _source(self, enc_hs: ArrayLike, lengths: ArrayLike | None) -> Source:
        hs = self._states("enc_hs", enc_hs, "N", "S")
        lengths = None if lengths is None else Sequences.of(hs, lengths).lengths
        return Source(hs[last_steps(hs, lengths)], hs, lengths)

    def _logits(self, xs: Array, source: Source) -> Array:
        assert source.hs is not None
        hs = self.lstm.forward(self.embed.forward(xs))
        contexts = self.attention.forward(source.hs, hs, **given(lengths=source.lengths))
        return self.affine.forward(np.concatenate([contexts, hs], axis=2))

    def forward(self, xs: ArrayLike, enc_hs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """ids (N, T) and enc_hs (N, S, H) -> logits (N, T, V). `lengths` are those of the source."""
        return self._teacher_forced(xs, self._source(enc_hs, lengths))

    def backward(self, dscore: ArrayLike) -> Array:
        """-> denc_hs"""
        source: Source = self.saved_for_backward()
        H = source.h.shape[1]
        from_output = self.affine.backward(dscore)
        dsource, dhs = self.attention.backward(from_output[:, :, :H])
        self.embed.backward(self.lstm.backward(dhs + from_output[:, :, H:]))
        dsource[last_steps(dsource, source.lengths)] += self.lstm.dh
        return dsource

    def generate(
        self, enc_hs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Generated:
        """The likeliest id at each of `sample_size` steps after `start_id`."""
        return self._greedy(self._source(enc_hs, lengths), start_id, sample_size)

    def start_decoding(self, enc_hs: ArrayLike, lengths: ArrayLike | None = None) -> RecurrentDecoding:
        return RecurrentDecoding(self, self._source(enc_hs, lengths))
