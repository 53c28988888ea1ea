"""From ids to the scores of the ids that follow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import (
    Affine,
    Checkpoint,
    OutputLoss,
    Sequences,
    Sequential,
    TimeSoftmaxWithLoss,
    checks,
    no_dropout,
    to_cpu,
)
from fastseq.generation.decoding import CachedDecoding
from fastseq.models.bases.hints import Array
from fastseq.models.bases.model import TokenModel, derived, dropout_if


class Tokens(NamedTuple):
    ids: Array  # (R,): the real ones
    seq: Sequences


class LanguagePass(NamedTuple):
    reader: Sequential
    loss: OutputLoss


class LanguageModel(TokenModel):
    """An embedding `table` and a `body`, which is any layer from rows to rows that looks at no later step.

    It supplies the fused loss, `predict` and cached decoding. The table also scores the output, unless there is an
    `output_layer`. Past its entry in `lengths`, a sequence costs no work and has no effect.
    """

    def __init__(self, table: Any, body: Any, output_layer: Any = None, *, max_len: int | None = None) -> None:
        """`max_len` limits what it reads at once. By default it is that of any `LearnedPositions` in the body."""
        self.table = table
        self.body = body
        self.output_layer = output_layer
        self.loss_layer: Any = TimeSoftmaxWithLoss()
        if max_len is not None:
            vars(self)["max_len"] = checks.whole_number("max_len", max_len, 1)
        for name, part in ("table", table), ("body", body), ("output_layer", output_layer or table):
            checks.layer(name, part)

    def _body_layers(self) -> list[Any]:
        """A family that holds its body in several attributes lists them here."""
        return [self.body]

    def _reader(self) -> Sequential:
        """From ids to the last states."""
        return self._chained(self._lookup(), *self._body_layers())

    def _layers_with(self, attribute: str) -> list[Any]:
        layers = self._chained(*self._body_layers()).named_layers().values()
        return [layer for layer in layers if hasattr(layer, attribute)]

    @derived
    def max_len(self) -> int | None:
        return min((layer.max_len for layer in self._layers_with("max_len") if layer.max_len), default=None)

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

    def predict(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """ids (N, T) -> the scores (N, T, V) of the token that follows each, without dropout. Padding gets zeros."""
        ids, seq = self._tokens(xs, lengths)
        with no_dropout(self):
            self.save_for_backward(None)
            return seq.unpack(self._chained(self._reader(), self._output()).forward(ids, seq=seq, needs_dx=False))

    def forward(
        self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True, lengths: ArrayLike | None = None
    ) -> np.float64:
        """ids and labels (N, T) -> the mean loss of predicting ts from xs. A label of -1 is not scored."""
        ids, seq = self._tokens(xs, lengths)
        labels = seq.pack(to_cpu(checks.integers("ts", ts, seq.shape)))
        with dropout_if(train_flg, self):
            step = LanguagePass(self._reader(), OutputLoss(self._output(), self.loss_layer, train_flg=self.train_flg))
            step.loss.check_labels(labels, labels.shape)
            self.save_for_backward(None)  # which frees the last pass's arrays
            loss = step.loss.forward(step.reader.forward(ids, seq=seq, needs_dx=False), labels, seq=seq)
            self.save_for_backward(step)
        return loss

    def backward(self, dout: float = 1) -> None:
        step: LanguagePass = self.saved_for_backward()
        step.reader.backward(step.loss.backward(checks.number("dout", dout)))

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> CachedDecoding:
        """Takes the prefixes xs (N, T), for sampling and the searches. The model's own state is left alone."""
        with no_dropout(self):
            return CachedDecoding(self, self._reader(), self._output(), xs, lengths)

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Any `output_layer` grows with the table."""
        self._grow_with_output(vocab_size)

    def _carriers(self) -> list[Any]:
        return [layer for layer in self._layers_with("get_state") if getattr(layer, "stateful", True)]

    @derived
    def carries_state(self) -> bool:
        """Whether a part carries a state from one batch to the next, so that `fit` has to keep their order."""
        return bool(self._carriers())

    def get_state(self) -> list[Any]:
        """That of each part that carries one."""
        return [layer.get_state() for layer in self._carriers()]

    def set_state(self, states: Sequence[Any]) -> None:
        layers = self._carriers()
        if len(states) != len(layers):
            raise ValueError(f"states has {len(states)} entries, but the model has {len(layers)} layers with a state")
        for layer, state in zip(layers, states, strict=True):
            layer.set_state(*state)

    def reset_state(self) -> None:
        for layer in self._layers_with("reset_state"):
            layer.reset_state()

    def __repr__(self) -> str:
        return self._describe(*self._body_layers())


def refuse_heads(checkpoint: Checkpoint, head: Any, n_classes: int | None) -> None:
    if head is not None or n_classes is not None:
        raise ValueError(f"head and n_classes are for encoders, but {checkpoint.name} is a language model")
