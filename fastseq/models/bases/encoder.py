"""An encoder of tokens, and the heads that can be put on it."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.affine import Affine
from fastseq.layers.base import backward_through, needs_backward
from fastseq.layers.declarations import is_tokenwise
from fastseq.layers.helpers import derived
from fastseq.layers.loss_terms import AuxiliaryLosses
from fastseq.layers.modes import no_dropout
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer
from fastseq.models.bases.model import TokenModel, dropout_if, refuse_gaps, rows_of

Head = Literal["masked", "sequence", "token", "none"]
HEADS: tuple[Head, ...] = get_args(Head)


class Tokens(NamedTuple):
    ids: Array  # (R,): the real ones, packed
    types: Array  # (R,)
    seq: Sequences


class EncoderModel(TokenModel):
    """The base class of text encoders, such as `Bert` and `XLNet`.

    It supplies `encode`, `predict`, the loss and the handling of padding::

        hs     = encoder_forward(table(ids), type_ids)
        logits = output_layer(head_layer(hs))

    A subclass sets `table` and `loss_layer`, and writes `encoder_forward` and `encoder_backward`. For a head, it also
    sets `head`, `output_layer` and, if needed, `head_layer`.

    Attributes
    ----------
    table : TokenTable
        The token embedding.
    positions, types : Layer or None
        The position and segment embeddings, if any. The inputs are checked against their sizes.
    head : {"masked", "sequence", "token", "none"}
        What the model predicts. The default is ``"none"``.
    head_pooling : Layer or None
        For the ``"sequence"`` head, a layer such as `MeanPooling` that makes one vector of each sequence. If it is
        None, that vector is the first token's.
    head_layer : Layer or None
        The layers between the encoder and the output layer.
    output_layer : Layer or None
        The layer that gives the logits. If it is None, as for the ``"masked"`` head, the embedding matrix gives them.
    loss_layer : Layer
        The loss, usually a `TimeSoftmaxWithLoss`. With the ``"sequence"`` head, it may be a `MeanSquaredError`, a
        `BinaryCrossEntropy`, or another layer that sets ``takes_values = True``. The labels are then numbers of shape
        (N, n_classes), and none is ignored.
    labels : list of str or None
        The names of the classes, in the order of their ids.
    """

    _declarations_describe = "encoder_forward"
    head_layers = "head_layer", "output_layer"
    kept_layers = ("types",)
    head: Head = "none"
    positions: Any = None
    types: Any = None
    head_pooling: AnyLayer | None = None
    head_layer: Any = None
    labels: list[str] | None = None
    _measures_distances = False  # whether attention depends on how far apart two packed tokens are
    _skipped_pad_id: int | None = None  # if set, positions are numbered as in RoBERTa: after this id, and skipping it

    def encoder_forward(self, x: Array, type_ids: Array, seq: Sequences, needs_dx: bool) -> Array:
        """Return the last hidden states (R, D) of the packed embeddings `x` (R, D) and their `type_ids` (R,).

        `seq` is the `Sequences` of the batch. `needs_dx` says whether `encoder_backward` must return a gradient.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_forward")

    def encoder_backward(self, dhs: Array) -> Array | None:
        """Fill the encoder's `grads`, and return the gradient of `x` given `dhs` (R, D).

        It may return None if `needs_dx` was false.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define encoder_backward")

    @derived
    def max_len(self) -> int | None:
        """The maximum number of tokens in a sequence, or None if there is no limit."""
        rows = getattr(self.positions, "max_len", None)
        return rows if rows is None or self._skipped_pad_id is None else rows - self._skipped_pad_id - 1

    def _positions_of(self, ids: Array, seq: Sequences) -> Array:
        """Return the position of each real token, (R,)."""
        if (pad_id := self._skipped_pad_id) is None:
            return seq.positions
        counted = ids != pad_id
        before = np.concatenate([[0], counted.cumsum()])  # how many of the tokens before each one count
        return pad_id + counted * (before[1:] - before[seq.offsets[:-1]].repeat(seq.lengths))

    def _tokens(self, ids: ArrayLike, mask: ArrayLike | None, type_ids: ArrayLike | None) -> Tokens:
        ids = to_cpu(checks.integers("ids", ids, ("N", "T")))
        if mask is None:
            seq = Sequences.of(ids)
        else:
            checks.shape("mask", checks.array("mask", mask), ids.shape)
            seq = Sequences.masked(mask, keep_positions=True)
            if self._measures_distances:
                refuse_gaps(to_cpu(checks.array("mask", mask)).astype(bool))
        types = np.zeros_like(ids) if type_ids is None else to_cpu(checks.integers("type_ids", type_ids, ids.shape))
        ids = checks.host_ids("ids", seq.pack(ids), self.vocab_size)
        seq.positions = self._positions_of(ids, seq)
        if seq.positions.max(initial=0) >= getattr(self.positions, "max_len", self.max_len or np.inf):
            raise ValueError(f"ids has tokens past the first {self.max_len:,}, which is max_len")
        types = seq.pack(types)
        if self.types is not None:
            types = checks.host_ids("type_ids", types, rows_of(self.types), noun="type")
        return Tokens(ids, types, seq)

    def _encode(self, lookup: AnyLayer, tokens: Tokens, is_read: Array | None = None) -> Array:
        """Return the packed hidden states (R, D). If `is_read` (R,) is given, only those need be right."""
        if is_read is not None and is_tokenwise(self):
            tokens.seq._needed = tokens.seq.subset(is_read)
        self.save_for_backward(None)  # which frees the last pass's arrays
        x = self.call(lookup, tokens.ids, seq=tokens.seq, needs_dx=False)
        return self.encoder_forward(x, tokens.types, tokens.seq, needs_backward(self.table))

    def encode(
        self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None, train_flg: bool = False
    ) -> Array:
        """Return the last hidden states, without applying the head.

        Parameters
        ----------
        ids : int array of shape (N, T)
        mask : array of shape (N, T), optional
            True or 1 at real tokens, and false or 0 at padding. Padding costs no computation and has no effect.
        type_ids : int array of shape (N, T), optional
            The segment of each token, such as 0 in the first text of a pair and 1 in the second. The default is 0.
        train_flg : bool, default False
            If true, dropout is applied.

        Returns
        -------
        array of shape (N, T, D)
            It is zero at padding.
        """
        tokens = self._tokens(ids, mask, type_ids)
        with dropout_if(train_flg, self):
            hs = self._encode(self.table, tokens)
            self.save_for_backward(tokens.seq)
        return tokens.seq.unpack(hs)

    def encode_backward(self, dhs: ArrayLike) -> None:
        """Fill the encoder's `grads`, given the gradient `dhs` (N, T, D) of the result of `encode`.

        Use it to train with a loss of your own. The head's `grads` are left as they are.
        """
        seq = self.saved_for_backward() if self.ran_at else None
        if not isinstance(seq, Sequences):
            raise RuntimeError(f"{type(self).__name__}.encode_backward needs encode just before it")
        dhs = checks.floats("dhs", dhs, (*seq.shape, "D"))
        backward_through(self.encoder_backward(seq.pack(dhs)), self.table)

    def _rows_read(self, seq: Sequences) -> Array:
        """Return whether the head reads each token, (R,)."""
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
        """Return the index of the packed token by which each sequence is classified."""
        return seq.offsets[:-1]

    def _head_seq(self, seq: Sequences, is_read: Array) -> Sequences:
        """Return the `seq` of the tokens that the head reads."""
        real = np.zeros(seq.shape, bool)
        real.flat[seq._indices[is_read]] = True
        return Sequences.masked(real.any(axis=1, keepdims=True) if self.head == "sequence" else real)

    def _head_inputs(self, lookup: AnyLayer, tokens: Tokens, is_read: Array) -> tuple[Array, Sequences]:
        """Return the vectors that the head reads, and where they lie among the hidden states or the pooled vectors."""
        if self.head_pooling is None:
            hs = self._encode(lookup, tokens, is_read)
        else:
            hs = self.call(self.head_pooling, self._encode(lookup, tokens), seq=tokens.seq)
            is_read = is_read[self._summary_rows(tokens.seq)]
        chosen = Sequences.masked(is_read[None])
        return chosen.pack(hs[None]), chosen

    def _logits(self, tokens: Tokens, is_read: Array) -> Array:
        seq = self._head_seq(tokens.seq, is_read)
        with no_dropout(self):
            hs, _ = self._head_inputs(self.table, tokens, is_read)
            hs = self.call(self.head_layer, hs, seq=seq)
            return self.call(self._output(), hs, seq=seq)

    def predict(self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None) -> Array:
        """Return the head's logits, without dropout.

        Parameters
        ----------
        ids : int array of shape (N, T)
        mask : array of shape (N, T), optional
            True or 1 at real tokens, and false or 0 at padding. Padding costs no computation and has no effect.
        type_ids : int array of shape (N, T), optional
            The segment of each token, such as 0 in the first text of a pair and 1 in the second. The default is 0.

        Returns
        -------
        array
            The shape is (N, T, V) for the ``"masked"`` head, (N, T, n_classes) for ``"token"``, and (N, n_classes) for
            ``"sequence"``. It is zero at padding.

        Raises
        ------
        ValueError
            If the head is ``"none"``. Use `encode` instead.
        """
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
        """Return the mean cross-entropy loss of the head's predictions.

        Parameters
        ----------
        ids : int array of shape (N, T)
        ts : int array of shape (N, T), or (N,) for the "sequence" head
            The labels. A label of -1 is ignored.
        mask : array of shape (N, T), optional
            True or 1 at real tokens, and false or 0 at padding. Padding costs no computation and has no effect.
        type_ids : int array of shape (N, T), optional
            The segment of each token, such as 0 in the first text of a pair and 1 in the second. The default is 0.
        train_flg : bool, default True
            If false, no dropout is applied.

        Returns
        -------
        float
        """
        return self._loss(self._tokens(ids, mask, type_ids), ts, train_flg)

    def _labels(self, ts: ArrayLike, seq: Sequences) -> tuple[Array, Array]:
        """Return a label for each token that the head reads, and whether each counts in the loss."""
        if self.head == "sequence" and getattr(self.loss_layer, "takes_values", False):
            ts = checks.reals("ts", ts)
            checks.shape("ts", ts, (len(seq.lengths), *ts.shape[1:]))
            return to_cpu(ts), np.ones(len(ts), bool)
        if isinstance(self.output_layer, Affine) and self.output_layer.params[0].shape[1] == 1:
            advice = "set loss_layer to a MeanSquaredError or a BinaryCrossEntropy"
            raise ValueError(f"a head with one logit has no classes to learn; {advice}")
        labels = to_cpu(checks.integers("ts", ts, seq.shape[:1] if self.head == "sequence" else seq.shape))
        labels = labels if self.head == "sequence" else seq.pack(labels)
        return labels, labels != getattr(self.loss_layer, "ignore_label", -1)

    def _loss(self, tokens: Tokens, ts: ArrayLike, train_flg: bool) -> np.float64:
        seq = tokens.seq
        read = self._rows_read(seq)
        labels, counted = self._labels(ts, seq)
        read[read] = counted  # the head costs nothing where there is no label
        head_seq = self._head_seq(seq, read)
        with dropout_if(train_flg, self), AuxiliaryLosses(train_flg) as auxiliary:
            lookup = self._lookup()
            output = self._output_loss()
            output.check_labels(labels, labels.shape)
            hs, labelled = self._head_inputs(lookup, tokens, read)
            hs = self.call(self.head_layer, hs, seq=head_seq)
            loss = output.forward(hs, labels[counted], seq=head_seq)
            self.save_for_backward((lookup, labelled, output, auxiliary))
        return loss + auxiliary.total

    def backward(self, dout: float = 1) -> None:
        """Fill `grads` with the gradient of the last `forward`'s loss, multiplied by `dout`."""
        if isinstance(saved := self.saved_for_backward(), Sequences):
            raise RuntimeError(f"{type(self).__name__}.backward needs forward just before it, not encode")
        lookup, labelled, output, auxiliary = saved
        auxiliary.dout = checks.number("dout", dout)
        dhs = backward_through(output.backward(dout), self.head_layer)
        dhs = backward_through(labelled.unpack(dhs)[0], self.head_pooling)
        backward_through(self.encoder_backward(dhs), lookup)
