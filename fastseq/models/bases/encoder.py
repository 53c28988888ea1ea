"""An encoder of tokens, and the heads that can be put on it."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from fastseq import Affine, OutputLoss, Sequences, Sequential, checks, no_dropout, to_cpu
from fastseq.models.bases.hints import Array
from fastseq.models.bases.model import TokenModel, derived, dropout_if, rows_of

Head = Literal["masked", "sequence", "token", "none"]
HEADS: tuple[Head, ...] = get_args(Head)


class Tokens(NamedTuple):
    ids: Array  # (R,): the real ones
    types: Array  # (R,)
    seq: Sequences


class EncoderPass(NamedTuple):
    words: Sequential
    types: Sequential
    blocks: Sequential
    seq: Sequences

    def inputs_are_frozen(self) -> bool:
        return self.words.is_frozen() and self.types.is_frozen()


class HeadPass(NamedTuple):
    encoder: EncoderPass
    scored: Sequences  # which of the encoder's rows the head read
    head: Sequential
    loss: OutputLoss


class EncoderModel(TokenModel):
    """A `stack` over the sum of the `table`, the `positions` and any `types`, after `input_norm` and `input_dropout`.

    Its `head` is `head_layer` and then `output_layer`; for "masked", the table scores the output.
    """

    head: Head
    positions: Any
    types: Any
    input_norm: Any
    input_dropout: Any
    stack: Any
    head_layer: Any = None
    loss_layer: Any

    @derived
    def max_len(self) -> int | None:
        return getattr(self.positions, "max_len", None)

    def _positions_of(self, ids: Array, seq: Sequences) -> Array:
        """Each real token's row of `positions`, (R,)."""
        return seq.positions

    def _tokens(self, ids: ArrayLike, mask: ArrayLike | None, type_ids: ArrayLike | None) -> Tokens:
        ids = to_cpu(checks.integers("ids", ids, ("N", "T")))
        if mask is None:
            seq = Sequences.of(ids)
        else:
            checks.shape("mask", checks.array("mask", mask), ids.shape)
            seq = Sequences.masked(mask, keep_positions=True)
        types = np.zeros_like(ids) if type_ids is None else to_cpu(checks.integers("type_ids", type_ids, ids.shape))
        ids = checks.host_ids("ids", seq.pack(ids), self.vocab_size)
        seq.positions = self._positions_of(ids, seq)
        if seq.positions.max(initial=0) >= getattr(self.positions, "max_len", np.inf):
            raise ValueError(f"ids has tokens past the first {self.max_len:,}, which is max_len")
        types = seq.pack(types)
        if self.types is not None:
            types = checks.host_ids("type_ids", types, rows_of(self.types), noun="type")
        return Tokens(ids, types, seq)

    def _encoder(self, lookup: Any, seq: Sequences) -> EncoderPass:
        blocks = self._chained(self.input_norm, self.input_dropout, self.stack)
        return EncoderPass(self._chained(lookup, self.positions), self._chained(self.types), blocks, seq)

    def _encode(self, encoder: EncoderPass, tokens: Tokens) -> Array:
        """-> rows (R, D)"""
        self.save_for_backward(None)  # which frees the last pass's arrays
        x = encoder.words.forward(tokens.ids, seq=tokens.seq, needs_dx=False)
        if encoder.types.layers:
            x = x + encoder.types.forward(tokens.types, seq=tokens.seq, needs_dx=False)
        return encoder.blocks.forward(x, seq=tokens.seq, needs_dx=not encoder.inputs_are_frozen())

    def _encode_backward(self, encoder: EncoderPass, drows: Array) -> None:
        dx = encoder.blocks.backward(drows)
        if dx is not None:
            if encoder.types.layers:
                encoder.types.backward(dx)
            encoder.words.backward(dx)
        elif not encoder.inputs_are_frozen():
            raise RuntimeError(f"{type(self).__name__}.backward needs forward again, since weights have been unfrozen")

    def encode(
        self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None, train_flg: bool = False
    ) -> Array:
        """ids (N, T) -> the last block's output (N, T, D). Padding gets zeros."""
        tokens = self._tokens(ids, mask, type_ids)
        with dropout_if(train_flg, self):
            encoder = self._encoder(self.table, tokens.seq)
            hs = tokens.seq.unpack(self._encode(encoder, tokens))
            self.save_for_backward(encoder)
        return hs

    def encode_backward(self, dhs: ArrayLike) -> None:
        """Fills `grads` from the gradient of `encode`'s result, for a loss of your own. The head's are zero."""
        encoder = self.saved_for_backward() if self.ran_at else None
        if not isinstance(encoder, EncoderPass):
            raise RuntimeError(f"{type(self).__name__}.encode_backward needs encode just before it")
        dhs = checks.floats("dhs", dhs, (*encoder.seq.shape, "D"))
        self._encode_backward(encoder, encoder.seq.pack(dhs))
        for grad in self._chained(self.head_layer, self.output_layer).grads:
            grad[...] = 0

    def _rows_read(self, seq: Sequences) -> Array:
        """Whether the head reads each row, (R,)."""
        if self.head == "none":
            name = type(self).__name__
            raise ValueError(
                f"this {name} has no head; use encode, or make it with head='masked', 'sequence' or 'token'"
            )
        if self.head != "sequence":
            return np.ones(seq.rows, bool)
        if not seq.lengths.all():
            raise ValueError(f"sequence {seq.lengths.argmin()} has no token to classify it by")
        return np.isin(np.arange(seq.rows), self._summary_rows(seq))

    def _summary_rows(self, seq: Sequences) -> Array:
        """The row by which each sequence is classified."""
        return seq.offsets[:-1]

    def _scores(self, tokens: Tokens, is_read: Array) -> Array:
        read = Sequences.masked(is_read[None])
        with no_dropout(self):
            hs = self._encode(self._encoder(self.table, tokens.seq), tokens)
            return self._chained(self.head_layer, self._output()).forward(read.pack(hs[None]), seq=read)

    def predict(self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None) -> Array:
        """The head's scores, without dropout: (N, classes) for "sequence", else (N, T, classes). Padding gets zeros."""
        tokens = self._tokens(ids, mask, type_ids)
        scores = self._scores(tokens, self._rows_read(tokens.seq))
        return scores if self.head == "sequence" else tokens.seq.unpack(scores)

    def forward(
        self,
        ids: ArrayLike,
        ts: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        train_flg: bool = True,
    ) -> np.float64:
        """The mean loss of the labels ts: (N,) for "sequence", else (N, T). A label of -1 is not scored."""
        return self._loss(self._tokens(ids, mask, type_ids), ts, train_flg)

    def _loss(self, tokens: Tokens, ts: ArrayLike, train_flg: bool) -> np.float64:
        seq = tokens.seq
        read = self._rows_read(seq)
        if isinstance(self.output_layer, Affine) and self.output_layer.params[0].shape[1] == 1:
            raise ValueError("a head with one score has no classes to learn; train it through encode_backward")
        labels = to_cpu(checks.integers("ts", ts, seq.shape[:1] if self.head == "sequence" else seq.shape))
        labels = labels if self.head == "sequence" else seq.pack(labels)
        counted = labels != getattr(self.loss_layer, "ignore_label", -1)
        read[read] = counted  # the head costs nothing where there is no label
        scored = Sequences.masked(read[None])
        with dropout_if(train_flg, self):
            loss_step = OutputLoss(self._output(), self.loss_layer, train_flg=self.train_flg)
            loss_step.check_labels(labels, labels.shape)
            step = HeadPass(self._encoder(self._lookup(), seq), scored, self._chained(self.head_layer), loss_step)
            hs = scored.pack(self._encode(step.encoder, tokens)[None])
            loss = loss_step.forward(step.head.forward(hs, seq=scored), labels[counted], seq=scored)
            self.save_for_backward(step)
        return loss

    def backward(self, dout: float = 1) -> None:
        step = self.saved_for_backward()
        if not isinstance(step, HeadPass):
            raise RuntimeError(f"{type(self).__name__}.backward needs forward just before it, not encode")
        dhs = step.head.backward(step.loss.backward(checks.number("dout", dout)))
        self._encode_backward(step.encoder, step.scored.unpack(dhs)[0])

    def __repr__(self) -> str:
        return self._describe(self.stack, f"head={self.head!r}")
