"""An encoder of tokens, and the heads that can be put on it."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.affine import Affine
from fastseq.layers.base import backward_through, needs_backward
from fastseq.layers.helpers import derived
from fastseq.layers.loss_terms import AuxiliaryLosses
from fastseq.layers.modes import no_dropout
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer
from fastseq.models.bases.model import TokenModel, dropout_if, rows_of

Head = Literal["masked", "sequence", "token", "none"]
HEADS: tuple[Head, ...] = get_args(Head)


class Tokens(NamedTuple):
    ids: Array  # (R,): the real ones, packed
    types: Array  # (R,)
    seq: Sequences


class EncoderModel(TokenModel):
    """An encoder over the embeddings of its `table`. A subclass writes `encoder_forward` and `encoder_backward`.

    Its `head` is `head_layer` and then `output_layer`. For "masked", the table gives the logits.
    """

    head_layers = "head_layer", "output_layer"
    kept_layers = ("types",)
    head: Head = "none"
    positions: Any = None
    types: Any = None  # the embedding of the type ids
    head_layer: Any = None
    labels: list[str] | None = None  # the names of the classes

    def encoder_forward(self, x: Array, type_ids: Array, seq: Sequences, needs_dx: bool) -> Array:
        """The packed embeddings (R, D) and their type ids (R,) -> the last hidden states (R, D)"""
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_forward")

    def encoder_backward(self, dhs: Array) -> Array | None:
        """-> dx, which may be None unless it `needs_dx`"""
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_backward")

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

    def _encode(self, lookup: AnyLayer, tokens: Tokens) -> Array:
        """-> the packed hidden states (R, D)"""
        self.save_for_backward(None)  # which frees the last pass's arrays
        x = self.call(lookup, tokens.ids, seq=tokens.seq, needs_dx=False)
        return self.encoder_forward(x, tokens.types, tokens.seq, needs_backward(self.table))

    def encode(
        self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None, train_flg: bool = False
    ) -> Array:
        """ids (N, T) -> the last block's output (N, T, D). Padding gets zeros."""
        tokens = self._tokens(ids, mask, type_ids)
        with dropout_if(train_flg, self):
            hs = self._encode(self.table, tokens)
            self.save_for_backward(tokens.seq)
        return tokens.seq.unpack(hs)

    def encode_backward(self, dhs: ArrayLike) -> None:
        """Fills the encoder's `grads` from the gradient of `encode`'s result, for a loss of your own."""
        seq = self.saved_for_backward() if self.ran_at else None
        if not isinstance(seq, Sequences):
            raise RuntimeError(f"{type(self).__name__}.encode_backward needs encode just before it")
        dhs = checks.floats("dhs", dhs, (*seq.shape, "D"))
        backward_through(self.encoder_backward(seq.pack(dhs)), self.table)

    def _rows_read(self, seq: Sequences) -> Array:
        """Whether the head reads each token, (R,)."""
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
        """The token by which each sequence is classified."""
        return seq.offsets[:-1]

    def _head_seq(self, seq: Sequences, is_read: Array) -> Sequences:
        """The `seq` of the tokens that the head reads."""
        real = np.zeros(seq.shape, bool)
        real.flat[seq._indices[is_read]] = True
        return Sequences.masked(real.any(axis=1, keepdims=True) if self.head == "sequence" else real)

    def _logits(self, tokens: Tokens, is_read: Array) -> Array:
        seq = self._head_seq(tokens.seq, is_read)
        with no_dropout(self):
            hs = Sequences.masked(is_read[None]).pack(self._encode(self.table, tokens)[None])
            hs = self.call(self.head_layer, hs, seq=seq)
            return self.call(self._output(), hs, seq=seq)

    def predict(self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None) -> Array:
        """The head's logits, without dropout: (N, classes) for "sequence", else (N, T, classes). Padding gets zeros."""
        tokens = self._tokens(ids, mask, type_ids)
        logits = self._logits(tokens, self._rows_read(tokens.seq))
        return logits if self.head == "sequence" else tokens.seq.unpack(logits)

    def forward(
        self,
        ids: ArrayLike,
        ts: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        train_flg: bool = True,
    ) -> np.float64:
        """The mean loss of the labels ts: (N,) for "sequence", else (N, T). A label of -1 is ignored."""
        return self._loss(self._tokens(ids, mask, type_ids), ts, train_flg)

    def _loss(self, tokens: Tokens, ts: ArrayLike, train_flg: bool) -> np.float64:
        seq = tokens.seq
        read = self._rows_read(seq)
        if isinstance(self.output_layer, Affine) and self.output_layer.params[0].shape[1] == 1:
            raise ValueError("a head with one logit has no classes to learn; train it through encode_backward")
        labels = to_cpu(checks.integers("ts", ts, seq.shape[:1] if self.head == "sequence" else seq.shape))
        labels = labels if self.head == "sequence" else seq.pack(labels)
        counted = labels != getattr(self.loss_layer, "ignore_label", -1)
        read[read] = counted  # the head costs nothing where there is no label
        labelled = Sequences.masked(read[None])  # among all the packed tokens
        head_seq = self._head_seq(seq, read)
        with dropout_if(train_flg, self), AuxiliaryLosses(train_flg) as auxiliary:
            lookup = self._lookup()
            output = self._output_loss()
            output.check_labels(labels, labels.shape)
            hs = labelled.pack(self._encode(lookup, tokens)[None])
            hs = self.call(self.head_layer, hs, seq=head_seq)
            loss = output.forward(hs, labels[counted], seq=head_seq)
            self.save_for_backward((lookup, labelled, output, auxiliary))
        return loss + auxiliary.total

    def backward(self, dout: float = 1) -> None:
        if isinstance(saved := self.saved_for_backward(), Sequences):
            raise RuntimeError(f"{type(self).__name__}.backward needs forward just before it, not encode")
        lookup, labelled, output, auxiliary = saved
        auxiliary.dout = checks.number("dout", dout)
        dhs = backward_through(output.backward(dout), self.head_layer)
        backward_through(self.encoder_backward(labelled.unpack(dhs)[0]), lookup)
