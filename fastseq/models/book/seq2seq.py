"""The sequence-to-sequence models of chapters 7 and 8."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.decoding.search import Decoding
from fastseq.layers.loss import TimeSoftmaxWithLoss
from fastseq.models import parts
from fastseq.models.book.decoders import AttentionDecoder, Decoder, Generated, PeekyDecoder
from fastseq.models.book.encoders import AttentionEncoder, Encoder, given
from fastseq.weights.base_model import BaseModel


class Seq2seq(BaseModel):
    """An `encoder` of sources xs (N, S), a `decoder`, and the loss layer `softmax`.

    `lengths`, where it is given, says how many steps of each source are real. Otherwise any -1s at its end are padding.
    """

    _kinds: ClassVar[tuple[type, type]] = Encoder, Decoder

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> None:
        self.encoder: Any = self._kinds[0](vocab_size, wordvec_size, hidden_size)
        self.decoder: Any = self._kinds[1](vocab_size, wordvec_size, hidden_size)
        self.softmax = TimeSoftmaxWithLoss()
        self.params, self.grads = parts.joined(self.encoder, self.decoder)

    def _encode(self, xs: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, dict[str, ArrayLike]]:
        """-> what the decoder reads, and its options. One that reads every step has to know which are real."""
        xs = to_cpu(checks.array("xs", xs))
        if lengths is None and xs.ndim == 2 and xs.size and xs.dtype.kind == "i" and xs[:, -1].min() < 0:
            padding = (xs[:, ::-1] != -1).cumsum(axis=1) == 0
            lengths = xs.shape[1] - padding.sum(axis=1) if padding.any() else None
        options = given(lengths=lengths)
        encoded = self.encoder.forward(xs, **options)
        return encoded, options if options and encoded.ndim == 3 else {}

    def forward(self, xs: ArrayLike, ts: ArrayLike, lengths: ArrayLike | None = None) -> np.float64:
        """The mean loss of the targets ts (N, T), each of which begins with the start id. Pad them with -1."""
        encoded, options = self._encode(xs, lengths)
        ts = checks.integers("ts", ts, (len(encoded), "T"))
        if ts.shape[1] < 2:
            raise ValueError(f"ts has shape {ts.shape}, but each target needs the start id and one more at least")
        return self.softmax.forward(self.decoder.forward(ts[:, :-1], encoded, **options), ts[:, 1:])

    def backward(self, dout: float = 1) -> None:
        self.encoder.backward(self.decoder.backward(self.softmax.backward(dout)))

    def generate(
        self, xs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Generated:
        """The likeliest id at each of `sample_size` steps: a list for one source, or a list of them for several."""
        encoded, options = self._encode(xs, lengths)
        return self.decoder.generate(encoded, start_id, sample_size, **options)

    def generate_batch(
        self, xs: ArrayLike, start_id: ArrayLike, sample_size: int, lengths: ArrayLike | None = None
    ) -> Array:
        """`generate` as an array (N, sample_size), whatever N is."""
        xs = checks.array("xs", xs)
        ids = self.generate(xs, start_id, sample_size, **given(lengths=lengths))
        return np.array(ids, np.int64).reshape(len(xs), sample_size)

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Decoding:
        """Encodes the sources, for `greedy_search` and `beam_search`."""
        encoded, options = self._encode(xs, lengths)
        return self.decoder.start_decoding(encoded, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.encoder}, {self.decoder})"


class PeekySeq2seq(Seq2seq):
    """`Seq2seq` with a `PeekyDecoder`."""

    _kinds = Encoder, PeekyDecoder


class AttentionSeq2seq(Seq2seq):
    """`Seq2seq` with an `AttentionEncoder` and an `AttentionDecoder`."""

    _kinds = AttentionEncoder, AttentionDecoder
