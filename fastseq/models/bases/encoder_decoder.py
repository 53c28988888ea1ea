"""From source ids to target ids, through an encoder and a decoder that attends to it."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import CachedDecoding
from fastseq.generation.search import Generated, as_generated, fixed_length_greedy
from fastseq.layers.base import backward_through, needs_backward
from fastseq.layers.loss_terms import AuxiliaryLosses
from fastseq.layers.modes import no_backward, no_dropout
from fastseq.layers.sequences import Memory, Sequences
from fastseq.layers.token_table import TiedLookup
from fastseq.layers.tree import AnyLayer, children
from fastseq.models.bases.language_model import DecoderModel, Tokens
from fastseq.models.bases.model import dropout_if, refuse_gaps, rows_of


class EncoderDecoderModel(DecoderModel):
    """The base class of encoder-decoder models, such as `Transformer`, `T5` and `Whisper`.

    It supplies the loss, `predict`, the handling of padding, and decoding with a KV cache::

        memory = encoder_forward(source_table(xs))
        hs     = decoder_forward(table(ts))          # which attends to seq.memory
        logits = output_layer(hs)

    A subclass sets `table` and `loss_layer`, and writes `encoder_forward`, `decoder_forward` and their two backward
    methods. The decoder finds the encoder's output in ``seq.memory``.

    Attributes
    ----------
    table : TokenTable
        The embedding of the targets.
    source_table : TokenTable or None
        The embedding of the sources. If it is None, `table` embeds them too.
    output_layer : Layer or None
        The layer that gives the logits. If it is None, the matrix of `table` gives them.
    loss_layer : Layer
        The loss, usually a `TimeSoftmaxWithLoss`.
    pad_id : int
        The id of padding, by default -1. It is removed wherever it appears, so it costs no computation.
    max_len : int or None
        The maximum number of tokens in a target, or None if there is no limit.
    begins_with_bos : bool
        Whether a `Translator` puts BOS before each source, and after the start id of each target, as BART needs.
    """

    source_table: Any = None
    pad_id: int = -1
    max_len: int | None = None
    begins_with_bos = False
    _encoder_only: ClassVar[tuple[str, ...]] = ("source_table",)
    _decoder_only: ClassVar[tuple[str, ...]] = ()  # the children that `encoder_forward` never runs

    def encoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        """Return the encoder's output (R, D), given the packed embeddings `x` (R, D) of the sources.

        `seq` is their `Sequences`. `needs_dx` says whether `encoder_backward` must return a gradient.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_forward")

    def encoder_backward(self, dmemory: Array) -> Array | None:
        """Fill the encoder's `grads`, and return the gradient of `x` given `dmemory` (R, D).

        It may return None if `needs_dx` was false.
        """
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
            refuse_gaps(real)
        table = self.table if self.source_table is None else self.source_table
        return Tokens(self._checked_ids("xs", xs[real], table), Sequences.masked(real))

    def _targets(self, ts: ArrayLike, sources: Tokens) -> tuple[Array, Array]:
        """Return the ids (N, T), and which are real. The first column is the start id, even if that is `pad_id`."""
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
        """Return the mean cross-entropy loss of the target tokens.

        Parameters
        ----------
        xs : int array of shape (N, S)
            The sources, padded with `pad_id`.
        ts : int array of shape (N, T)
            The targets, padded with `pad_id`. Each begins with the start id, which is read but not predicted.
        train_flg : bool, default True
            If false, no dropout is applied.

        Returns
        -------
        float
        """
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
        """Fill `grads` with the gradient of the last `forward`'s loss, multiplied by `dout`."""
        source_lookup, memory, lookup, output, auxiliary = self.saved_for_backward()
        auxiliary.dout = checks.number("dout", dout)
        memory.clear_gradient()  # a backward that failed may have left one
        backward_through(self.decoder_backward(output.backward(dout)), lookup)
        if memory.needs_gradient:
            backward_through(self.encoder_backward(memory.take_gradient()), source_lookup)

    def predict(self, xs: ArrayLike, ts: ArrayLike) -> Array:
        """Return the logits (N, T, V) of the token after each of `ts` (N, T), given the sources `xs` (N, S).

        No dropout is applied. The logits are zero at padding.
        """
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
        """Encode the sources `xs`, and return the decoding state that `greedy_search` and `beam_search` use.

        `lengths` (N,) may give the number of real tokens in each source. The state starts with one hypothesis for each
        source. Its ``step(ids)`` feeds each hypothesis one id and returns the next logits, and its ``select(rows)``
        continues with the given hypotheses.
        """
        sources = self._sources(xs, lengths)
        nothing_yet = np.empty((sources.seq.shape[0], 0), np.int64)
        with no_backward(), no_dropout(self):
            memory = self._encode(self._source_lookup(), sources)
        return CachedDecoding(self, nothing_yet, memory=memory)

    def generate_batch(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Array:
        """Decode greedily for a fixed number of steps, without stopping at EOS.

        Parameters
        ----------
        xs : array
            The N sources, as for `forward`.
        start_id : int, or int array of shape (N,)
            The id that begins each target. It is not part of the result.
        sample_size : int
            The number of tokens to generate.

        Returns
        -------
        int array of shape (N, sample_size)

        See Also
        --------
        greedy_search, beam_search : Decode until EOS.
        """
        xs = checks.array("xs", xs)
        return fixed_length_greedy(self.start_decoding(xs), len(xs), start_id, sample_size)

    def generate(self, xs: ArrayLike, start_id: ArrayLike, sample_size: int) -> Generated:
        """Decode as `generate_batch` does, but return lists.

        The result is a flat list of ids for a single source, as in the book, and otherwise one list for each source.
        """
        return as_generated(self.generate_batch(xs, start_id, sample_size))


class PositionedEncoderDecoder(EncoderDecoderModel):
    """An encoder and a decoder that each add positions, apply dropout, and run a stack of blocks."""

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
