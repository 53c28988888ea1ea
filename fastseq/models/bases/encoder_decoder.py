"""From source ids to target ids, through an encoder and a decoder that attends to it."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import CachedDecoding, Generated, as_generated, fixed_length_greedy
from fastseq.layers.base import backward_through, needs_backward
from fastseq.layers.loss_terms import AuxiliaryLosses
from fastseq.layers.modes import no_backward, no_dropout
from fastseq.layers.sequences import Memory, Sequences
from fastseq.layers.token_table import TiedLookup
from fastseq.layers.tree import AnyLayer, children
from fastseq.models.bases.language_model import DecoderModel, Tokens
from fastseq.models.bases.model import dropout_if, rows_of


class EncoderDecoderModel(DecoderModel):
    """The `table` is the target's embedding. Without an `output_layer` or a `source_table`, it is those too.

    `pad_id` is taken out of a sentence wherever it stands, so padding costs no work and has no effect. A
    subclass writes `encoder_forward`, `decoder_forward` and their backward passes. The memory is `seq.memory`.
    """

    source_table: Any = None
    pad_id: int = -1
    max_len: int | None = None
    _encoder_only: ClassVar[tuple[str, ...]] = ("source_table",)
    _decoder_only: ClassVar[tuple[str, ...]] = ()  # the children that `encoder_forward` never runs

    def encoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        """The packed embeddings of the sources (S, D) -> the memory (S, D)"""
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_forward")

    def encoder_backward(self, dmemory: Array) -> Array | None:
        """-> dx, which may be None unless it `needs_dx`"""
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_backward")

    def _source_lookup(self) -> AnyLayer:
        return TiedLookup(self.table) if self.source_table is None else self.source_table

    def _checked_ids(self, name: str, ids: Array, table: Any) -> Array:
        count = rows_of(table)
        return checks.host_ids(name, ids, count, limit=f"the ids are 0 to {count - 1} and pad_id is {self.pad_id}")

    def _sources(self, xs: ArrayLike, lengths: ArrayLike | None = None, mask: ArrayLike | None = None) -> Tokens:
        xs = to_cpu(checks.integers("xs", xs, ("N", "S")))
        real = (xs != self.pad_id) & (np.arange(xs.shape[1]) < Sequences.of(xs, lengths).lengths[:, None])
        if mask is not None:
            checks.shape("mask", checks.array("mask", mask), xs.shape)
            Sequences.masked(mask)  # which checks its values
            real = to_cpu(checks.array("mask", mask)).astype(bool)
            if np.diff(real, prepend=False, append=False).sum(axis=1).max(initial=0) > 2:
                raise ValueError("mask has a gap inside a source; it may leave out only padding at the ends")
        table = self.table if self.source_table is None else self.source_table
        return Tokens(self._checked_ids("xs", xs[real], table), Sequences.masked(real))

    def _targets(self, ts: ArrayLike, sources: Tokens) -> tuple[Array, Array]:
        """-> the ids (N, T), and which are real. The first column is the start id, even if that is also `pad_id`."""
        ts = to_cpu(checks.integers("ts", ts, (sources.seq.shape[0], "T")))
        real = ts != self.pad_id
        real[:, :1] = True if 0 <= self.pad_id < self.vocab_size else real.any(axis=1, keepdims=True)
        self._checked_ids("ts", ts[real], self.table)
        return ts.astype(np.int64), real

    def _encode(self, lookup: AnyLayer, sources: Tokens) -> Memory:
        self.save_for_backward(None)  # which frees the last pass's arrays
        x = self.call(lookup, sources.ids, seq=sources.seq, needs_dx=False)
        hs = self.encoder_forward(x, sources.seq, needs_backward(lookup))
        decoder_side = "table", "output_layer", "loss_layer", *self._decoder_only
        others = [layer for name, layer in children(self).items() if name not in decoder_side]
        return Memory(hs, sources.seq, needs_backward(lookup, *others))

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """xs (N, S) and ts (N, T) -> the mean loss of the targets, leaving out the start id that begins each."""
        return self._loss(self._sources(xs), ts, train_flg)

    def _loss(self, sources: Tokens, ts: ArrayLike, train_flg: bool) -> np.float64:
        ts, real = self._targets(ts, sources)
        if ts.shape[1] < 2:
            raise ValueError(f"ts has shape {ts.shape}, but each target needs the start id and at least one more")
        fed = real & (real.cumsum(axis=1) < real.sum(axis=1, keepdims=True))  # all but the last
        seq = Sequences(fed.sum(axis=1), ts.shape[1] - 1)
        with dropout_if(train_flg, self), AuxiliaryLosses(train_flg) as auxiliary:
            source_lookup = self._source_lookup()
            lookup = self._lookup()
            output = self._output_loss()
            seq.memory = self._encode(source_lookup, sources)
            x = self.call(lookup, ts[fed], seq=seq, needs_dx=False)
            hs = self.decoder_forward(x, seq, needs_backward(self.table))
            loss = output.forward(hs, ts[:, 1:][real[:, 1:]], seq=seq)
            self.save_for_backward((source_lookup, seq.memory, lookup, output, auxiliary))
        return loss + auxiliary.total

    def backward(self, dout: float = 1) -> None:
        source_lookup, memory, lookup, output, auxiliary = self.saved_for_backward()
        auxiliary.dout = checks.number("dout", dout)
        memory.clear_gradient()  # a backward that failed may have left one
        backward_through(self.decoder_backward(output.backward(dout)), lookup)
        if memory.needs_gradient:
            backward_through(self.encoder_backward(memory.take_gradient()), source_lookup)

    def predict(self, xs: ArrayLike, ts: ArrayLike) -> Array:
        """The logits (N, T, V) of the token that follows each of ts, without dropout. Padding gets zeros."""
        return self._logits(self._sources(xs), ts)

    def _logits(self, sources: Tokens, ts: ArrayLike) -> Array:
        ts, real = self._targets(ts, sources)
        seq = Sequences.masked(real)
        with no_dropout(self):
            seq.memory = self._encode(self._source_lookup(), sources)
            x = self.call(self.table, ts[real], seq=seq, needs_dx=False)
            hs = self.decoder_forward(x, seq, True)
            return seq.unpack(self.call(self._output(), hs, seq=seq))

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> CachedDecoding:
        """Encodes the sources, for `greedy_search` and `beam_search`."""
        sources = self._sources(xs, lengths)
        nothing_yet = np.empty((sources.seq.shape[0], 0), np.int64)
        with no_backward(), no_dropout(self):
            memory = self._encode(self._source_lookup(), sources)
        return CachedDecoding(self, nothing_yet, memory=memory)

    def generate_batch(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Array:
        """The likeliest id at each of `sample_size` steps, as an array (N, sample_size)."""
        xs = checks.array("xs", xs)
        return fixed_length_greedy(self.start_decoding(xs), len(xs), start_id, sample_size)

    def generate(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """`generate_batch` as a list for one source, or a list of them for several."""
        return as_generated(self.generate_batch(xs, start_id, sample_size))


class PositionedEncoderDecoder(EncoderDecoderModel):
    """Each side is its positions, dropout, and a stack."""

    uses_cache = True
    _encoder_only = "source_table", "source_positions", "source_dropout", "encoder"
    _decoder_only = "target_positions", "target_dropout", "decoder"
    source_positions: Any
    source_dropout: Any
    encoder: Any
    target_positions: Any
    target_dropout: Any
    decoder: Any

    def encoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        x = self.call(self.source_positions, x, seq=seq)
        x = self.call(self.source_dropout, x, seq=seq)
        needs_dx = needs_dx or needs_backward(self.source_positions, self.source_dropout)
        return self.call(self.encoder, x, seq=seq, needs_dx=needs_dx)

    def encoder_backward(self, dmemory: Array) -> Array | None:
        return backward_through(dmemory, self.encoder, self.source_dropout, self.source_positions)

    def decoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        x = self.call(self.target_positions, x, seq=seq)
        x = self.call(self.target_dropout, x, seq=seq)
        needs_dx = needs_dx or needs_backward(self.target_positions, self.target_dropout)
        return self.call(self.decoder, x, seq=seq, needs_dx=needs_dx)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return backward_through(dhs, self.decoder, self.target_dropout, self.target_positions)
