"""`LanguageModel`: from ids to the logits of the ids that follow."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import CachedDecoding
from fastseq.layers.affine import Affine
from fastseq.layers.base import backward_through, needs_backward
from fastseq.layers.helpers import derived
from fastseq.layers.loss import TimeSoftmaxWithLoss
from fastseq.layers.loss_terms import AuxiliaryLosses
from fastseq.layers.modes import no_dropout
from fastseq.layers.sequences import Sequences
from fastseq.layers.state import CarriesState
from fastseq.layers.tree import AnyLayer, children, layers_in
from fastseq.models.bases.model import TokenModel, dropout_if


class Tokens(NamedTuple):
    ids: Array  # (R,): the real ones, packed
    seq: Sequences


class DecoderModel(TokenModel):
    """A model that generates. Training, `predict` and decoding all run its `decoder_forward`."""

    _declarations_describe = "decoder_forward"
    _encoder_only: ClassVar[tuple[str, ...]] = ()  # the children that `decoder_forward` never runs

    def decoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        """The packed embeddings (R, D) -> the last hidden states (R, D). No token may look at a later one."""
        raise NotImplementedError(f"{type(self).__name__} does not define decoder_forward")

    def decoder_backward(self, dhs: Array) -> Array | None:
        """-> dx, which may be None unless it `needs_dx`"""
        raise NotImplementedError(f"{type(self).__name__} does not define decoder_backward")

    def decoder_layers(self) -> list[AnyLayer]:
        """The children that `decoder_forward` may run."""
        others = "table", "output_layer", "loss_layer", *self._encoder_only
        return [layer for name, layer in children(self).items() if name not in others]


class LanguageModel(DecoderModel, CarriesState):
    """An embedding `table` and a `body`, which is any layer over packed tokens that looks at no later token.

    It supplies the fused loss, `predict` and cached decoding. The table also gives the logits, unless there is an
    `output_layer`. Past its entry in `lengths`, a sequence costs no work and has no effect.
    """

    uses_cache = True
    replayable = True

    def __init__(
        self, table: AnyLayer, body: AnyLayer, output_layer: AnyLayer | None = None, *, max_len: int | None = None
    ) -> None:
        """`max_len` limits what it reads at once. By default it is that of any `LearnedPositions` in the body."""
        for name, layer in ("table", table), ("body", body), ("output_layer", output_layer or table):
            checks.layer(name, layer)
        self.table = table
        self.body: Any = body
        self.output_layer = output_layer
        self.loss_layer = TimeSoftmaxWithLoss()
        if max_len is not None:
            vars(self)["max_len"] = checks.whole_number("max_len", max_len, 1)

    def decoder_forward(self, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        return self.call(self.body, x, seq=seq, needs_dx=needs_dx)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return self.body.backward(dhs)

    def forward(
        self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True, lengths: ArrayLike | None = None
    ) -> np.float64:
        """ids and labels (N, T) -> the mean loss of predicting ts from xs. A label of -1 is ignored."""
        ids, seq = self._tokens(xs, lengths)
        labels = seq.pack(to_cpu(checks.integers("ts", ts, seq.shape)))
        with dropout_if(train_flg, self), AuxiliaryLosses(train_flg) as auxiliary:
            lookup = self._lookup()
            output = self._output_loss()
            output.check_labels(labels, labels.shape)
            self.save_for_backward(None)  # which frees the last pass's arrays
            x = self.call(lookup, ids, seq=seq, needs_dx=False)
            hs = self.decoder_forward(x, seq, needs_backward(self.table))
            loss = output.forward(hs, labels, seq=seq)
            self.save_for_backward((lookup, output, auxiliary))
        return loss + auxiliary.total

    def backward(self, dout: float = 1) -> None:
        lookup, output, auxiliary = self.saved_for_backward()
        auxiliary.dout = checks.number("dout", dout)
        dhs = output.backward(dout)
        dx = self.decoder_backward(dhs)
        backward_through(dx, lookup)

    def predict(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """ids (N, T) -> the logits (N, T, V) of the token that follows each, without dropout. Padding gets zeros."""
        ids, seq = self._tokens(xs, lengths)
        with no_dropout(self):
            self.save_for_backward(None)
            x = self.call(self.table, ids, seq=seq, needs_dx=False)
            hs = self.decoder_forward(x, seq, needs_backward(self.table))
            return seq.unpack(self.call(self._output(), hs, seq=seq))

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> CachedDecoding:
        """Takes the prefixes xs (N, T), for sampling and the searches. The model's own state is left alone."""
        return CachedDecoding(self, xs, lengths)

    def _tokens(self, xs: ArrayLike, lengths: ArrayLike | None) -> Tokens:
        xs = to_cpu(checks.integers("xs", xs, ("N", "T")))
        seq = Sequences.of(xs, lengths)
        ids = checks.host_ids("xs", seq.pack(xs), self.vocab_size)
        if isinstance(self.output_layer, Affine):
            checks.shape("the W of output_layer", self.output_layer.params[0], ("D", self.vocab_size))
        limit = self.max_len
        if limit is not None and (longest := seq.lengths.max(initial=0)) > limit:
            raise ValueError(f"xs has a sequence of {longest:,} tokens, but max_len is {limit:,}")
        return Tokens(ids, seq)

    @derived
    def max_len(self) -> int | None:
        limits = [getattr(layer, "max_len", None) for layer in layers_in(*self.decoder_layers())]
        return min(filter(None, limits), default=None)
