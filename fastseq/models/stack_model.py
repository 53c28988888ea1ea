"""What the models that are built on Transformer stacks share."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.blocks import EncoderBlock, EncoderStack
from fastseq.layers.fresh import Fresh
from fastseq.layers.key_value_cache import KeyValueCache
from fastseq.layers.multi_head_attention import MultiHeadAttention, Scope
from fastseq.layers.packing import Packing
from fastseq.layers.relative_attention import RelativeAttention
from fastseq.models.inputs import Input, RowDropout, checked_labels, unpacked
from fastseq.weights.base_model import BaseModel


def fresh_stack(
    fresh: Fresh,
    n_layers: int,
    attention: Callable[[], MultiHeadAttention | RelativeAttention],
    d_ff: int,
    activation: Activation,
    dropout: float,
    pre_norm: bool,
) -> EncoderStack:
    blocks = [
        EncoderBlock(attention(), fresh.feed_forward(d_ff, activation), [fresh.norm(), fresh.norm()], dropout, pre_norm)
        for _ in range(n_layers)
    ]
    return EncoderStack(blocks, fresh.norm() if pre_norm else None)


class StackModel(BaseModel):
    _pending: str | None = None  # the method whose results the layers hold, if backward can use them
    _transient = ("_pending",)

    def _require(self, method: str, backward: str = "backward") -> None:
        if self._pending != method:
            raise RuntimeError(f"{type(self).__name__}.{backward} needs {method} just before it")

    def _describe(self, *parts: object) -> str:
        weights = sum(param.size for param in self.params)
        return f"{type(self).__name__}({weights:,} weights, {', '.join(map(str, parts))})"


class CausalModel(StackModel):
    """From ids (N, T) to the scores of the ids that follow, through a causal stack and the embedding's own matrix."""

    stack: EncoderStack
    _input: Input
    _output_dropout: RowDropout

    def _tokens(self, xs: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, Packing, Array]:
        """-> the real ids, how they are packed, and where they stood (N, T)"""
        xs = to_cpu(checks.integers("xs", xs, ("N", "T")))
        packing = Packing.of(xs.shape, lengths)
        real = np.arange(xs.shape[1]) < packing.lengths[:, None]
        return self._input.checked("xs", xs[real]), packing, real

    def _hidden(
        self, ids: Array, packing: Packing, training: bool, cache: KeyValueCache | None = None, start: int = 0
    ) -> Array:
        self._pending = None
        x = self._input.forward(ids, start + packing.positions, training)
        hs = self.stack._forward(x, Scope(packing, packing, cache=cache), None, training)
        return self._output_dropout.forward(hs, training)

    def _scores(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        ids, packing, real = self._tokens(xs, lengths)
        return unpacked(self._input.table.scores(self._hidden(ids, packing, False)), real)

    def _loss(self, xs: ArrayLike, ts: ArrayLike, training: bool, lengths: ArrayLike | None = None) -> np.float64:
        ids, packing, real = self._tokens(xs, lengths)
        labels = checked_labels(ts, real.shape, len(self._input.table.W), real)
        loss = self._input.table.loss(self._hidden(ids, packing, bool(training)), labels, 0.0)
        self._pending = "forward"
        return loss

    def backward(self, dout: float = 1) -> None:
        self._require("forward")
        dhs = self._output_dropout.backward(self._input.table.loss_backward(checks.number("dout", dout)))
        self._input.backward(self.stack._backward(dhs)[0], accumulate=True)

    def __repr__(self) -> str:
        return self._describe(self.stack)
