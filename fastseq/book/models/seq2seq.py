"""The sequence-to-sequence models of chapters 7 and 8."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import BaseModel, Sequences, TimeSoftmaxWithLoss, checks, no_backward, no_dropout, to_cpu
from fastseq.backends.contract import Array
from fastseq.book.models.decoders import AttentionDecoder, Decoder, PeekyDecoder, RecurrentDecoding
from fastseq.book.models.encoders import AttentionEncoder, Encoder
from fastseq.book.models.parts import check_loss_came_last, given
from fastseq.generation.decoding import Generated
from fastseq.layers.base import needs_backward
from fastseq.layers.helpers import derived
from fastseq.layers.tree import layers_in
from fastseq.models.bases.model import rows_of


class Seq2seq(BaseModel):
    """An `encoder` of sources xs (N, S), a `decoder`, and the loss layer `softmax`.

    `lengths`, where it is given, says how many steps of each source are real. The -1s at either end of one are padding.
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
        return rows_of(self.decoder.embed)

    def _encode(self, xs: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, dict[str, Any]]:
        """-> the states, and options for the decoder: one that reads every step has to know which are real"""
        xs = to_cpu(checks.array("xs", xs))
        if xs.ndim == 2 and xs.size and xs.dtype.kind == "i" and (xs[:, [0, -1]] == -1).any():
            padding = ((xs != -1).cumsum(axis=1) == 0) | ((xs[:, ::-1] != -1).cumsum(axis=1) == 0)[:, ::-1]
            xs = np.take_along_axis(xs, padding.argsort(axis=1, kind="stable"), axis=1)  # the real ids come first
            lengths = np.minimum(xs.shape[1] - padding.sum(axis=1), Sequences.of(xs, lengths).lengths)
        options = given(lengths=lengths)
        states = self.encoder.forward(xs, **options)
        return states, options if options and states.ndim == 3 else {}

    def forward(self, xs: ArrayLike, ts: ArrayLike, lengths: ArrayLike | None = None) -> np.float64:
        """The mean loss of the targets ts (N, T), each of which begins with the start id. Pad them with -1."""
        states, options = self._encode(xs, lengths)
        ts = checks.integers("ts", ts, (len(states), "T"))
        if ts.shape[1] < 2:
            raise ValueError(f"ts has shape {ts.shape}, but each target needs the start id and one more at least")
        logits = self.decoder.forward(ts[:, :-1], states, **options)
        loss = self.softmax.forward(logits, ts[:, 1:])
        self.save_for_backward(None)  # the layers hold it all; this only notes the time
        return loss

    def backward(self, dout: float = 1) -> None:
        check_loss_came_last(self, layers_in(self.encoder, self.decoder), self.softmax)
        dstates = self.decoder.backward(self.softmax.backward(dout))
        if needs_backward(self.encoder) or not getattr(self.encoder, "params", None):
            self.encoder.backward(dstates)

    def generate(
        self, xs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Generated:
        """The likeliest id at each of `sample_size` steps: a list for one source, or a list of them for several."""
        with no_backward(), no_dropout(self):
            states, options = self._encode(xs, lengths)
            return self.decoder.generate(states, start_id, sample_size, **options)

    def generate_batch(
        self, xs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Array:
        """`generate` as an array (N, sample_size), whatever N is."""
        xs = checks.array("xs", xs)
        ids = self.generate(xs, start_id, sample_size, **given(lengths=lengths))
        return np.array(ids, np.int64).reshape(len(xs), sample_size)

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> RecurrentDecoding:
        """Encodes the sources, for `greedy_search` and `beam_search`."""
        with no_backward(), no_dropout(self):
            states, options = self._encode(xs, lengths)
            return self.decoder.start_decoding(states, **options)


class PeekySeq2seq(Seq2seq):
    """`Seq2seq` with a `PeekyDecoder`."""

    _decoder_kind = PeekyDecoder


class AttentionSeq2seq(Seq2seq):
    """`Seq2seq` with an `AttentionEncoder` and an `AttentionDecoder`."""

    _encoder_kind = AttentionEncoder
    _decoder_kind = AttentionDecoder
