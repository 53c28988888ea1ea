"""The sequence-to-sequence models of chapters 7 and 8."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import BaseModel, Sequences, TimeSoftmaxWithLoss, checks, no_backward, no_dropout, to_cpu
from fastseq.backends.contract import Array
from fastseq.book.models.decoders import AttentionDecoder, Decoder, PeekyDecoder, RecurrentDecoding
from fastseq.book.models.encoders import AttentionEncoder, Encoder
from fastseq.book.models.parts import check_loss_came_last, given
from fastseq.generation.search import Generated
from fastseq.layers.base import needs_backward
from fastseq.layers.helpers import derived
from fastseq.layers.tree import layers_in
from fastseq.models.bases.model import rows_of


class Seq2seq(BaseModel):
    """The LSTM encoder-decoder model of chapter 7.

    The `Encoder` reads the source, and the `Decoder` starts from its last hidden state. Source and target share one
    vocabulary size.

    ::

        logits = decoder(ts[:, :-1], encoder(xs))
        loss = cross_entropy(logits, ts[:, 1:])

    To batch sources of different lengths, either pass `lengths` to the methods, or pad either end of each source
    with -1.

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
    encoder : Encoder
    decoder : Decoder
    softmax : TimeSoftmaxWithLoss
        The loss layer.
    max_len : None
        The model has no limit on the length.

    See Also
    --------
    PeekySeq2seq : The decoder sees the encoder's last hidden state at every step.
    AttentionSeq2seq : The decoder attends to all the encoder's hidden states.

    Examples
    --------
    >>> model = fastseq.Seq2seq(vocab_size=10, wordvec_size=8, hidden_size=16)
    >>> xs, ts = [[1, 2, 3], [4, 5, -1]], [[0, 3, 2, 1], [0, 5, 4, -1]]
    >>> loss = model.forward(xs, ts)
    >>> model.backward()
    >>> model.generate_batch(xs, start_id=0, sample_size=3).shape
    (2, 3)
    """

    _gathers_weights = True
    _encoder_kind: ClassVar[type] = Encoder
    _decoder_kind: ClassVar[type] = Decoder
    max_len: int | None = None

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int, *, dtype: DTypeLike = np.float32) -> None:
        self.encoder: Any = self._encoder_kind(vocab_size, wordvec_size, hidden_size, dtype=dtype)
        self.decoder: Any = self._decoder_kind(vocab_size, wordvec_size, hidden_size, dtype=dtype)
        self.softmax = TimeSoftmaxWithLoss()

    @derived
    def vocab_size(self) -> int:
        """The vocabulary size, V."""
        return rows_of(self.decoder.embed)

    def _encode(self, xs: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, dict[str, Any]]:
        """Return the encoder's output, and options for the decoder. One that attends needs the source lengths."""
        xs = to_cpu(checks.array("xs", xs))
        if xs.ndim == 2 and xs.size and xs.dtype.kind == "i" and (xs[:, [0, -1]] == -1).any():
            padding = ((xs != -1).cumsum(axis=1) == 0) | ((xs[:, ::-1] != -1).cumsum(axis=1) == 0)[:, ::-1]
            xs = np.take_along_axis(xs, padding.argsort(axis=1, kind="stable"), axis=1)  # the real ids come first
            lengths = np.minimum(xs.shape[1] - padding.sum(axis=1), Sequences.of(xs, lengths).lengths)
        options = given(lengths=lengths)
        states = self.encoder.forward(xs, **options)
        return states, options if options and states.ndim == 3 else {}

    def forward(self, xs: ArrayLike, ts: ArrayLike, lengths: ArrayLike | None = None) -> np.float64:
        """Return the mean loss of predicting each target token from the source and the target tokens before it.

        Parameters
        ----------
        xs : int array of shape (N, S)
            The sources. Any -1s at either end of a source are padding.
        ts : int array of shape (N, T)
            The targets. Each begins with the start id, and is padded at the end with -1.
        lengths : int array of shape (N,), optional
            The number of real tokens in each source. The rest are padding.

        Returns
        -------
        float
        """
        states, options = self._encode(xs, lengths)
        ts = checks.integers("ts", ts, (len(states), "T"))
        if ts.shape[1] < 2:
            raise ValueError(f"ts has shape {ts.shape}, but each target needs the start id and one more at least")
        logits = self.decoder.forward(ts[:, :-1], states, **options)
        loss = self.softmax.forward(logits, ts[:, 1:])
        self.save_for_backward(None)  # the layers save their own values; this only updates `ran_at`
        return loss

    def backward(self, dout: float = 1) -> None:
        """Fill `grads`, and return None. `dout` is the gradient of the loss."""
        check_loss_came_last(self, layers_in(self.encoder, self.decoder), self.softmax)
        dstates = self.decoder.backward(self.softmax.backward(dout))
        if needs_backward(self.encoder) or not getattr(self.encoder, "params", None):
            self.encoder.backward(dstates)

    def generate(
        self, xs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Generated:
        """Generate an output for each source by greedy decoding.

        Parameters
        ----------
        xs : int array of shape (N, S)
            The sources.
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
        with no_backward(), no_dropout(self):
            states, options = self._encode(xs, lengths)
            return self.decoder.generate(states, start_id, sample_size, **options)

    def generate_batch(
        self, xs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Array:
        """Do the same as `generate`, but return an array of shape (N, sample_size) for any N."""
        xs = checks.array("xs", xs)
        ids = self.generate(xs, start_id, sample_size, **given(lengths=lengths))
        return np.array(ids, np.int64).reshape(len(xs), sample_size)

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> RecurrentDecoding:
        """Encode the sources `xs` (N, S), and return the decoding state that `greedy_search` and `beam_search` use.

        `lengths` (N,) is the number of real tokens in each source.
        """
        with no_backward(), no_dropout(self):
            states, options = self._encode(xs, lengths)
            return self.decoder.start_decoding(states, **options)


class PeekySeq2seq(Seq2seq):
    """A `Seq2seq` whose decoder sees the encoder's last hidden state at every step.

    The loss is that of `Seq2seq`, and `PeekyDecoder` has the equation of the logits.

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
    encoder : Encoder
    decoder : PeekyDecoder
    softmax : TimeSoftmaxWithLoss
        The loss layer.
    """

    _decoder_kind = PeekyDecoder


class AttentionSeq2seq(Seq2seq):
    """The model of chapter 8: a `Seq2seq` whose decoder attends to all the encoder's hidden states.

    The loss is that of `Seq2seq`, and `AttentionDecoder` has the equation of the logits.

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
    encoder : AttentionEncoder
    decoder : AttentionDecoder
    softmax : TimeSoftmaxWithLoss
        The loss layer.

    Notes
    -----
    After `forward`, the attention weights are in ``decoder.attention.attention_weights``. If a source is padded with -1
    at its start, its weights are indexed from its first real token.
    """

    _encoder_kind = AttentionEncoder
    _decoder_kind = AttentionDecoder
