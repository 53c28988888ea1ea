"""From source ids to target ids, through an encoder and a decoder that attends to it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import Memory, OutputLoss, Sequences, Sequential, TiedLookup, checks, no_backward, no_dropout, to_cpu
from fastseq.generation.decoding import CachedDecoding, as_generated, fixed_length_greedy
from fastseq.models.bases.hints import Array, Generated
from fastseq.models.bases.language_model import Tokens
from fastseq.models.bases.model import TokenModel, dropout_if, rows_of


class Targets(NamedTuple):
    ids: Array  # (N, T)
    real: Array  # (N, T)


class TranslationPass(NamedTuple):
    encoder: Sequential
    memory: Memory
    decoder: Sequential
    loss: OutputLoss


class EncoderDecoderModel(TokenModel):
    """The `table` is the target's embedding. Without an `output_layer` or a `source_table`, it is those too.

    `pad_id` is taken out of a sentence wherever it stands, so padding costs no work and has no effect.
    """

    source_table: Any
    loss_layer: Any
    pad_id: int
    max_len: int | None = None

    def _encoder_layers(self) -> list[Any]:
        raise NotImplementedError

    def _decoder_layers(self) -> list[Any]:
        raise NotImplementedError

    def _source_reader(self) -> Sequential:
        shared = self.source_table is None
        return self._chained(TiedLookup(self.table) if shared else self.source_table, *self._encoder_layers())

    def _target_reader(self) -> Sequential:
        return self._chained(self._lookup(), *self._decoder_layers())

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
        table = self.table if self.source_table is None else self.source_table
        return Tokens(self._checked_ids("xs", xs[real], table), Sequences.masked(real))

    def _targets(self, ts: ArrayLike, sources: Tokens) -> Targets:
        """The first column is the start id, even if that is also `pad_id`."""
        ts = to_cpu(checks.integers("ts", ts, (sources.seq.shape[0], "T")))
        real = ts != self.pad_id
        real[:, :1] = True if 0 <= self.pad_id < self.vocab_size else real.any(axis=1, keepdims=True)
        self._checked_ids("ts", ts[real], self.table)
        return Targets(ts.astype(np.int64), real)

    def _encode(self, reader: Sequential, sources: Tokens) -> Memory:
        self.save_for_backward(None)  # which frees the last pass's arrays
        return Memory(reader.forward(sources.ids, seq=sources.seq, needs_dx=False), sources.seq, not reader.is_frozen())

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """xs (N, S) and ts (N, T) -> the mean loss of the targets, but for the start id that begins each."""
        return self._loss(self._sources(xs), ts, train_flg)

    def _loss(self, sources: Tokens, ts: ArrayLike, train_flg: bool) -> np.float64:
        ts, real = self._targets(ts, sources)
        if ts.shape[1] < 2:
            raise ValueError(f"ts has shape {ts.shape}, but each target needs the start id and one more at least")
        fed = real & (real.cumsum(axis=1) < real.sum(axis=1, keepdims=True))  # all but the last
        seq = Sequences(fed.sum(axis=1), ts.shape[1] - 1)
        with dropout_if(train_flg, self):
            encoder = self._source_reader()
            decoder = self._target_reader()
            loss_step = OutputLoss(self._output(), self.loss_layer, train_flg=self.train_flg)
            seq.memory = self._encode(encoder, sources)
            hs = decoder.forward(ts[fed], seq=seq, needs_dx=False)
            loss = loss_step.forward(hs, ts[:, 1:][real[:, 1:]], seq=seq)
            self.save_for_backward(TranslationPass(encoder, seq.memory, decoder, loss_step))
        return loss

    def backward(self, dout: float = 1) -> None:
        step: TranslationPass = self.saved_for_backward()
        step.memory.clear_gradient()  # of whatever a backward that failed had left
        step.decoder.backward(step.loss.backward(checks.number("dout", dout)))
        step.encoder.backward(step.memory.take_gradient())

    def predict(self, xs: ArrayLike, ts: ArrayLike) -> Array:
        """The scores (N, T, V) of the token that follows each of ts, without dropout. Padding gets zeros."""
        return self._scores(self._sources(xs), ts)

    def _scores(self, sources: Tokens, ts: ArrayLike) -> Array:
        ts, real = self._targets(ts, sources)
        seq = Sequences.masked(real)
        with no_dropout(self):
            seq.memory = self._encode(self._source_reader(), sources)
            return seq.unpack(self._chained(self._target_reader(), self._output()).forward(ts[real], seq=seq))

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> CachedDecoding:
        """Encodes the sources, for `greedy_search` and `beam_search`."""
        sources = self._sources(xs, lengths)
        nothing_yet = np.empty((sources.seq.shape[0], 0), np.int64)
        with no_backward(), no_dropout(self):
            memory = self._encode(self._source_reader(), sources)
            return CachedDecoding(self, self._target_reader(), self._output(), nothing_yet, memory=memory)

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Any `output_layer` grows with the table."""
        self._grow_with_output(vocab_size)

    def generate_batch(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Array:
        """The likeliest id at each of `sample_size` steps, as an array (N, sample_size)."""
        xs = checks.array("xs", xs)
        return fixed_length_greedy(self.start_decoding(xs), len(xs), start_id, sample_size)

    def generate(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """`generate_batch` as a list for one source, or a list of them for several."""
        return as_generated(self.generate_batch(xs, start_id, sample_size))
