"""The decoders of chapters 7 and 8: from ids (N, T) and what an encoder gave, to scores (N, T, V)."""

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.decoding.search import fixed_length_greedy
from fastseq.layers.book.encoder_attention import TimeAttention
from fastseq.layers.recurrent import TimeLSTM
from fastseq.models import parts
from fastseq.models.book.encoders import given, last_steps

Generated = list[int] | list[list[int]]  # flat for a batch of one, as in the book


class LstmDecoder:
    """An embedding, a stateful LSTM and an output layer. A subclass says what else each one is fed."""

    def _build(self, vocab_size: int, wordvec_size: int, hidden_size: int, into_lstm: int, into_output: int) -> None:
        """The last two count the further inputs, each `hidden_size` wide."""
        self.embed = parts.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm = TimeLSTM(*parts.cell_weights(wordvec_size + into_lstm * hidden_size, hidden_size, 4), stateful=True)
        self.affine = parts.output(parts.normal((1 + into_output) * hidden_size, vocab_size))
        self.params, self.grads = parts.joined(self.embed, self.lstm, self.affine)

    def _start(self, h: ArrayLike) -> Array:
        Wh = self.lstm.params[1]
        h = checks.floats("h", h, ("N", len(Wh)), Wh)
        self.lstm.set_state(h)
        return h

    def _scores(self, xs: Array) -> Array:
        """The scores of the next steps, going on from the last call."""
        return self.affine.forward(self.lstm.forward(self.embed.forward(xs)))

    def _teach(self, xs: ArrayLike, h: Array) -> Array:
        return self._scores(checks.integers("xs", xs, (len(h), "T")))

    def _select(self, rows: Array) -> None:
        assert self.lstm.h is not None
        self.lstm.set_state(self.lstm.h[rows], None if self.lstm.c is None else self.lstm.c[rows])

    def _greedy(self, h: Array, start_id: ArrayLike, sample_size: int) -> Generated:
        checks.ids(
            "start_id", checks.integers("start_id", start_id), len(self.embed.params[0]), "the vocabulary has {} words"
        )
        ids = fixed_length_greedy(RecurrentDecoding(self, h), len(h), start_id, sample_size)
        return (ids[0] if len(ids) == 1 else ids).tolist()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.embed}, {self.lstm}, {self.affine})"


class RecurrentDecoding:
    """A run that has just been started from h. Its state is the decoder's own, so a model has one at a time."""

    def __init__(self, decoder: LstmDecoder, h: Array) -> None:
        self._decoder, self._h, self._rows = decoder, h, len(h)

    def step(self, ids: ArrayLike) -> Array:
        return self._decoder._scores(checks.integers("ids", ids, (self._rows,))[:, None])[:, 0]

    def select(self, rows: ArrayLike) -> None:
        rows = checks.row_choice(rows, self._rows)
        self._decoder._select(on_device_of(self._h, rows))
        self._rows = len(rows)


class Decoder(LstmDecoder):
    """Starts its LSTM from h (N, H)."""

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> None:
        self._build(vocab_size, wordvec_size, hidden_size, 0, 0)

    def forward(self, xs: ArrayLike, h: ArrayLike) -> Array:
        return self._teach(xs, self._start(h))

    def backward(self, dscore: ArrayLike) -> Array:
        """-> dh"""
        self.embed.backward(self.lstm.backward(self.affine.backward(dscore)))
        return self.lstm.dh  # type: ignore[return-value]

    def generate(self, h: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """The likeliest id at each of `sample_size` steps after `start_id`."""
        return self._greedy(self._start(h), start_id, sample_size)

    def start_decoding(self, h: ArrayLike) -> RecurrentDecoding:
        return RecurrentDecoding(self, self._start(h))


class PeekyDecoder(Decoder):
    """Also shows h to the LSTM and to the output layer at every step."""

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> None:
        self._build(vocab_size, wordvec_size, hidden_size, 1, 1)

    def _start(self, h: ArrayLike) -> Array:
        self._peeked = super()._start(h)
        return self._peeked

    def _select(self, rows: Array) -> None:
        super()._select(rows)
        self._peeked = self._peeked[rows]

    def _scores(self, xs: Array) -> Array:
        xp = array_module(self._peeked)
        peeked = self._peeked[:, None].repeat(xs.shape[1], axis=1)
        hs = self.lstm.forward(xp.concatenate([peeked, self.embed.forward(xs)], axis=2))
        return self.affine.forward(xp.concatenate([peeked, hs], axis=2))

    def backward(self, dscore: ArrayLike) -> Array:
        from_output, H = self.affine.backward(dscore), self._peeked.shape[1]
        from_lstm = self.lstm.backward(from_output[:, :, H:])
        self.embed.backward(from_lstm[:, :, H:])
        return self.lstm.dh + (from_output[:, :, :H] + from_lstm[:, :, :H]).sum(axis=1)


class AttentionDecoder(LstmDecoder):
    """Starts from the last of enc_hs (N, S, H), and shows the output layer its attention over them all."""

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> None:
        self._build(vocab_size, wordvec_size, hidden_size, 0, 1)
        self.attention = TimeAttention()

    def _read(self, enc_hs: ArrayLike, lengths: ArrayLike | None) -> Array:
        Wh = self.lstm.params[1]
        source = checks.floats("enc_hs", enc_hs, ("N", "S", len(Wh)), Wh)
        self._source, self._last, self._options = source, last_steps(source, lengths), given(lengths=lengths)
        return self._start(source[self._last])

    def _select(self, rows: Array) -> None:
        super()._select(rows)
        self._source = self._source[rows]
        self._options = {name: on_device_of(rows, values)[rows] for name, values in self._options.items()}

    def _scores(self, xs: Array) -> Array:
        hs = self.lstm.forward(self.embed.forward(xs))
        contexts = self.attention.forward(self._source, hs, **self._options)
        return self.affine.forward(array_module(hs).concatenate([contexts, hs], axis=2))

    def forward(self, xs: ArrayLike, enc_hs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """`lengths` are those of the source."""
        return self._teach(xs, self._read(enc_hs, lengths))

    def backward(self, dscore: ArrayLike) -> Array:
        """-> denc_hs"""
        from_output, H = self.affine.backward(dscore), self._source.shape[2]
        dsource, dhs = self.attention.backward(from_output[:, :, :H])
        self.embed.backward(self.lstm.backward(dhs + from_output[:, :, H:]))
        dsource[self._last] += self.lstm.dh
        return dsource

    def generate(
        self, enc_hs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Generated:
        """The likeliest id at each of `sample_size` steps after `start_id`."""
        return self._greedy(self._read(enc_hs, lengths), start_id, sample_size)

    def start_decoding(self, enc_hs: ArrayLike, lengths: ArrayLike | None = None) -> RecurrentDecoding:
        return RecurrentDecoding(self, self._read(enc_hs, lengths))
