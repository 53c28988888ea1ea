"""The decoders of chapters 7 and 8, which map ids (N, T) and an encoder's output to logits (N, T, V)."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import Layer, Sequences, TimeAttention, TimeLSTM, checks, no_backward, no_dropout
from fastseq.backends.contract import Array
from fastseq.book.models.encoders import last_steps
from fastseq.book.models.parts import Initializer, given
from fastseq.generation.search import Generated, as_generated, fixed_length_greedy
from fastseq.layers.state import map_state
from fastseq.models.bases.model import rows_of


class Source(NamedTuple):
    """The parts of an encoder's output that a decoder reads. The first axis of each is the batch."""

    h: Array  # (N, H): the decoder's initial hidden state
    hs: Array | None = None  # (N, S, H), to attend to
    lengths: Array | None = None  # of hs


class RecurrentDecoding:
    """A decoding run with its own state, so that one decoder can serve several runs at once, in any threads."""

    def __init__(self, decoder: "LstmDecoder", source: Source) -> None:
        self._lstm = decoder.lstm
        self._logits = decoder._logits
        # This also keeps other threads out while the LSTM holds this run's state.
        self._without_dropout = no_dropout(decoder)
        self._source = source
        self._state: Any = [source.h]

    @no_backward()
    def step(self, ids: ArrayLike) -> Array:
        """Feed each sequence its next id (N,), and return a new array of next-token logits (N, V)."""
        ids = checks.integers("ids", ids, (len(self._source.h),))
        with self._without_dropout:
            self._lstm.set_state(*self._state)
            logits = self._logits(ids[:, None], self._source)
            self._state = [self._lstm.h, self._lstm.c] if hasattr(self._lstm, "c") else [self._lstm.h]
        return logits[:, 0]

    def select(self, rows: ArrayLike) -> None:
        """Keep the sequences at these batch indices, which may repeat."""
        chosen = checks.host_ids("rows", rows, len(self._source.h), ("R",), noun="row")
        self._source = Source(*map_state(lambda x: x[chosen], self._source))
        self._state = map_state(lambda x: x[chosen], self._state)


class LstmDecoder(Layer):
    """An embedding, a stateful LSTM and an output layer. A subclass may give the last two further inputs."""

    _gathers_weights = True
    # The number of further inputs, each `hidden_size` wide, of the LSTM and of the output layer.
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
        """Return the logits of the next steps, continuing from the LSTM's state."""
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
    """The decoder of `Seq2seq`, whose LSTM starts from the encoder's last hidden state h.

    ::

        logits = affine(lstm(embed(xs), starting from h))

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    wordvec_size : int
        The width of the word embeddings, D.
    hidden_size : int
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    embed : TimeEmbedding
    lstm : TimeLSTM
    affine : TimeAffine
        The output layer.
    """

    def forward(self, xs: ArrayLike, h: ArrayLike) -> Array:
        """Return the next-token logits (N, T, V) of the ids `xs` (N, T), given the encoder's output `h` (N, H)."""
        return self._teacher_forced(xs, Source(self._states("h", h, "N")))

    def backward(self, dscore: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `h` given that of the logits, `dscore` (N, T, V)."""
        if self.ran_at:  # a subclass with its own forward saves nothing
            self.saved_for_backward()
        self.embed.backward(self.lstm.backward(self.affine.backward(dscore)))
        return self.lstm.dh  # type: ignore[return-value]

    def generate(self, h: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """Generate an output for each source by greedy decoding.

        Parameters
        ----------
        h : array of shape (N, H)
            The encoder's last hidden state.
        start_id : int, or int array of shape (N,)
            The token that decoding starts from. It is not part of the result.
        sample_size : int
            The number of tokens to generate. Decoding does not stop early at EOS.

        Returns
        -------
        list of int, or list of list of int
            The generated ids. If N is 1 the list is flat, as in the book. Otherwise there is one list for each source.
        """
        return self._greedy(Source(self._states("h", h, "N")), start_id, sample_size)

    def start_decoding(self, h: ArrayLike) -> RecurrentDecoding:
        """Return the decoding state that the searches use, starting from the encoder's output `h` (N, H)."""
        return RecurrentDecoding(self, Source(self._states("h", h, "N")))


class PeekyDecoder(Decoder):
    """The decoder of `PeekySeq2seq`, which sees the encoder's last hidden state h at every step.

    h is the LSTM's initial state, and is also joined to the inputs of both the LSTM and the output layer. ::

        hs = lstm(concatenate(h, embed(xs)), starting from h)
        logits = affine(concatenate(h, hs))

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    wordvec_size : int
        The width of the word embeddings, D.
    hidden_size : int
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    embed : TimeEmbedding
    lstm : TimeLSTM
    affine : TimeAffine
        The output layer.
    """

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
    """The decoder of `AttentionSeq2seq`, which attends to all the encoder's hidden states.

    ::

        hs = lstm(embed(xs), starting from the last of enc_hs)
        contexts = attention(enc_hs, hs)
        logits = affine(concatenate(contexts, hs))

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    wordvec_size : int
        The width of the word embeddings, D.
    hidden_size : int
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    embed : TimeEmbedding
    lstm : TimeLSTM
    attention : TimeAttention
    affine : TimeAffine
        The output layer.
    """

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
        """Return the logits of the token that follows each of `xs`.

        Parameters
        ----------
        xs : int array of shape (N, T)
            The decoder's input ids.
        enc_hs : array of shape (N, S, H)
            The encoder's hidden states.
        lengths : int array of shape (N,), optional
            The number of real tokens in each source. The rest are padding.

        Returns
        -------
        array of shape (N, T, V)
        """
        return self._teacher_forced(xs, self._source(enc_hs, lengths))

    def backward(self, dscore: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `enc_hs` given that of the logits, `dscore` (N, T, V)."""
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
        """Generate an output for each source by greedy decoding.

        Parameters
        ----------
        enc_hs : array of shape (N, S, H)
            The encoder's hidden states.
        start_id : int, or int array of shape (N,)
            The token that decoding starts from. It is not part of the result.
        sample_size : int
            The number of tokens to generate. Decoding does not stop early at EOS.
        lengths : int array of shape (N,), optional
            The number of real tokens in each source. The rest are padding.

        Returns
        -------
        list of int, or list of list of int
            The generated ids. If N is 1 the list is flat, as in the book. Otherwise there is one list for each source.
        """
        return self._greedy(self._source(enc_hs, lengths), start_id, sample_size)

    def start_decoding(self, enc_hs: ArrayLike, lengths: ArrayLike | None = None) -> RecurrentDecoding:
        """Return the decoding state that the searches use, given `enc_hs` (N, S, H) and the source `lengths` (N,)."""
        return RecurrentDecoding(self, self._source(enc_hs, lengths))
