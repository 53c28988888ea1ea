"""The encoder-only Transformer (Devlin et al., 2019)."""

from functools import partial
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.files import StrPath
from fastseq.layers.base import as_rows
from fastseq.layers.fresh import Fresh
from fastseq.layers.multi_head_attention import Scope
from fastseq.layers.packing import Packing
from fastseq.layers.positions import LearnedPositions
from fastseq.layers.token_table import TokenTable
from fastseq.models import parts
from fastseq.models.bert_heads import ClassHead, MaskedHead
from fastseq.models.inputs import Input, RowDropout, checked_labels, unpacked
from fastseq.models.pretrained import bert
from fastseq.models.stack_model import StackModel, fresh_stack

Head = Literal["masked", "sequence", "token", "none"]


class Bert(StackModel):
    """Post-norm blocks over the sum of token, position and type embeddings. The defaults are BERT's base model.

    The "masked" head scores the vocabulary at each token. "token" scores `n_classes` at each token, and "sequence"
    once, from the first. `mask` (N, T) is 1 or True at real tokens; the others cost no work and have no effect.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 768,
        n_heads: int = 12,
        n_layers: int = 12,
        d_ff: int = 3072,
        max_len: int = 512,
        n_types: int = 2,
        head: Head = "masked",
        n_classes: int | None = None,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        head_dropout: float | None = None,
        activation: Activation = "gelu",
        eps: float = 1e-12,
        init_std: float = 0.02,
    ) -> None:
        parts.check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, max_len=max_len, n_types=n_types)
        self.head = checks.choice("head", head, get_args(Head))
        if (n_classes is None) == (head in ("sequence", "token")):
            raise ValueError(f"n_classes goes with the 'sequence' and 'token' heads, but is {n_classes} for {head!r}")
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps)
        bias = np.zeros(vocab_size, np.float32) if head == "masked" else None
        table, positions = TokenTable(fresh.matrix(vocab_size, d_model), bias), fresh.matrix(max_len, d_model)
        self._input = Input(table, 1.0, LearnedPositions(positions), RowDropout(0.0))
        self._types, self._norm = TokenTable(fresh.matrix(n_types, d_model)), fresh.norm()
        self._dropout, self.max_len = RowDropout(dropout), max_len
        attention = partial(fresh.attention, n_heads, False, attention_dropout)
        self.stack = fresh_stack(fresh, n_layers, attention, d_ff, activation, dropout, pre_norm=False)

        self._head: MaskedHead | ClassHead | None = MaskedHead(fresh, table, activation) if head == "masked" else None
        if n_classes is not None:
            last_dropout = RowDropout(dropout if head_dropout is None else head_dropout, "head_dropout")
            classes = checks.whole_number("n_classes", n_classes, 1)
            self._head = ClassHead(fresh, classes, head == "sequence", last_dropout)
        encoder = table, self._input.positions, self._types, self._norm, self.stack
        self.params, self.grads = parts.joined(*encoder, *([] if self._head is None else [self._head]))

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath, head: Head | None = None, n_classes: int | None = None) -> Self:
        """A BERT checkpoint, by its Hugging Face name or from a folder in that layout.

        By default it has the checkpoint's head, if any. Another head, or another `n_classes`, gets fresh weights.
        """
        return bert.load(cls, name_or_folder, head and checks.choice("head", head, get_args(Head)), n_classes)

    def _tokens(self, ids: ArrayLike, mask: ArrayLike | None, type_ids: ArrayLike | None) -> tuple[Array, Array, Array]:
        """-> the real ids, their types, and where they stood (N, T)"""
        ids = to_cpu(checks.integers("ids", ids, ("N", "T")))
        flags = np.ones(ids.shape, bool) if mask is None else to_cpu(checks.array("mask", mask))
        checks.shape("mask", flags, ids.shape)
        if flags.size and (flags.dtype.kind not in "biu" or checks.outlier(flags, 0, 2) is not None):
            raise ValueError("mask must hold booleans, or the integers 0 and 1, with True or 1 at real tokens")
        real = flags.astype(bool)
        if real[:, self.max_len :].any():
            raise ValueError(f"ids has tokens past the first {self.max_len:,}, which is max_len")
        types = np.zeros_like(ids) if type_ids is None else to_cpu(checks.integers("type_ids", type_ids, ids.shape))
        if (bad := checks.outlier(types[real], 0, len(self._types.W))) is not None:
            raise IndexError(f"type_ids holds {bad}, but types are 0 to {len(self._types.W) - 1}")
        return self._input.checked("ids", ids[real]), types[real].astype(np.int64), real

    def _hidden(self, ids: Array, types: Array, real: Array, training: bool) -> Array:
        self._pending, self._last_tokens, packing = None, (types, real), Packing(real.sum(axis=1), real.shape[1])
        x, _ = self._norm._forward(self._input.forward(ids, real.nonzero()[1], False), self._types.embed(types, 1.0))
        return self.stack._forward(self._dropout.forward(x, training), Scope(packing, packing), None, training)

    def _hidden_backward(self, dhs: Array, accumulate: bool) -> None:
        dx, _ = self._norm._backward(self._dropout.backward(self.stack._backward(dhs)[0]))
        self._types.embed_backward(self._last_tokens[0], 1.0, dx, accumulate=False)
        self._input.backward(dx, accumulate)

    def encode(
        self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None, train_flg: bool = False
    ) -> Array:
        """The last block's output (N, T, D). Padding gets zeros."""
        *_, real = tokens = self._tokens(ids, mask, type_ids)
        hs = unpacked(self._hidden(*tokens, bool(train_flg)), real)
        self._pending = "encode"
        return hs

    def encode_backward(self, dhs: ArrayLike) -> None:
        """Fills `grads` from the gradient of `encode`'s result, for a loss of your own. The head's are zero."""
        self._require("encode", "encode_backward")
        W, real = self._input.table.W, self._last_tokens[1]
        dhs = checks.floats("dhs", dhs, (*real.shape, W.shape[1]), W)
        self._hidden_backward(as_rows(dhs)[on_device_of(W, np.flatnonzero(real))], accumulate=False)
        for grad in [*self._input.table.grads[1:], *([] if self._head is None else self._head.grads)]:
            grad[...] = 0

    def _head_for(self, real: Array) -> tuple[MaskedHead | ClassHead, Array]:
        """-> the head, and which rows it reads"""
        if self._head is None:
            raise ValueError("this Bert has no head; use encode, or make it with head='masked', 'sequence' or 'token'")
        lengths = real.sum(axis=1)
        if self.head != "sequence":
            return self._head, np.arange(lengths.sum())
        if not lengths.all():
            raise ValueError(f"sequence {lengths.argmin()} has no token to classify it by")
        return self._head, lengths.cumsum() - lengths

    def predict(self, ids: ArrayLike, mask: ArrayLike | None = None, type_ids: ArrayLike | None = None) -> Array:
        """The head's scores, without dropout: (N, classes) for "sequence", else (N, T, classes). Padding gets zeros."""
        *_, real = tokens = self._tokens(ids, mask, type_ids)
        (head, rows), hs = self._head_for(real), self._hidden(*tokens, False)
        if self.head == "sequence":
            return head.scores(hs[on_device_of(hs, rows)])
        return unpacked(head.scores(hs), real)

    def forward(
        self,
        ids: ArrayLike,
        ts: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        train_flg: bool = True,
    ) -> np.float64:
        """The mean loss of the labels ts: (N,) for "sequence", else (N, T). A label of -1 is not scored."""
        *_, real = tokens = self._tokens(ids, mask, type_ids)
        head, rows = self._head_for(real)
        if head.classes == 1:
            raise ValueError("a head with one score has no classes to learn; train it through encode_backward")
        if self.head == "sequence":
            labels = checked_labels(ts, (len(real),), head.classes)
        else:
            labels = checked_labels(ts, real.shape, head.classes, real)
        hs = self._hidden(*tokens, bool(train_flg))
        self._scored = on_device_of(hs, rows[labels >= 0]), hs.shape
        loss = head.loss(backend_for(hs).embedding_forward(hs, self._scored[0]), labels[labels >= 0], bool(train_flg))
        self._pending = "forward"
        return loss

    def backward(self, dout: float = 1) -> None:
        self._require("forward")
        assert self._head is not None
        dx, (rows, shape) = self._head.backward(checks.number("dout", dout)), self._scored
        dhs = backend_for(dx).empty(shape, dx)
        backend_for(dx).embedding_backward(rows, dx, dhs)
        self._hidden_backward(dhs, accumulate=self.head == "masked")

    def __repr__(self) -> str:
        return self._describe(self.stack, f"head={self.head!r}")
