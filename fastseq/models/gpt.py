"""The decoder-only Transformer, as GPT-2 has it (Radford et al., 2019)."""

import math
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.files import StrPath
from fastseq.layers.fresh import Fresh
from fastseq.layers.key_value_cache import KeyValueCache
from fastseq.layers.packing import Packing
from fastseq.layers.positions import LearnedPositions
from fastseq.layers.token_table import TokenTable
from fastseq.models import parts
from fastseq.models.continuation import Continuation
from fastseq.models.inputs import Input, RowDropout
from fastseq.models.pretrained import gpt2
from fastseq.models.stack_model import CausalModel, fresh_stack


class GPT(CausalModel):
    """Pre-norm causal blocks over learned positions, for up to `max_len` tokens. The defaults are GPT-2's smallest.

    Past its entry in `lengths`, a sequence costs no work and has no effect. `init_std=0` draws no weights.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 768,
        n_heads: int = 12,
        n_layers: int = 12,
        d_ff: int = 3072,
        max_len: int = 1024,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        embedding_dropout: float | None = None,
        activation: Activation = "gelu_tanh",
        eps: float = 1e-5,
        init_std: float = 0.02,
    ) -> None:
        parts.check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, max_len=max_len)
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps)
        table, positions = (
            TokenTable(fresh.matrix(vocab_size, d_model)),
            LearnedPositions(fresh.matrix(max_len, d_model)),
        )
        attention = partial(fresh.attention, n_heads, True, attention_dropout)
        self.stack = fresh_stack(fresh, n_layers, attention, d_ff, activation, dropout, pre_norm=True)
        for block in self.stack.blocks:
            for layer in (
                block.attention,
                block.feed_forward,
            ):  # the sum of the branches must not grow with depth
                layer.params[-2] /= math.sqrt(2 * n_layers)
        first_dropout = RowDropout(dropout if embedding_dropout is None else embedding_dropout, "embedding_dropout")
        self._input, self._output_dropout = Input(table, 1.0, positions, first_dropout), RowDropout(0.0)
        self.params, self.grads = parts.joined(table, positions, self.stack)

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath) -> Self:
        """A GPT-2 checkpoint, by its Hugging Face name or from a folder in that layout."""
        return gpt2.load(cls, name_or_folder)[0]

    @property
    def max_len(self) -> int:
        return len(self.params[1])

    def _tokens(self, xs: ArrayLike, lengths: ArrayLike | None) -> tuple[Array, Packing, Array]:
        ids, packing, real = super()._tokens(xs, lengths)
        if (longest := packing.lengths.max(initial=0)) > self.max_len:
            raise ValueError(f"xs has a sequence of {longest:,} tokens, but max_len is {self.max_len:,}")
        return ids, packing, real

    def predict(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The scores (N, T, V) of the token that follows each of xs, without dropout. Padding gets zeros."""
        return self._scores(xs, lengths)

    def forward(
        self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True, lengths: ArrayLike | None = None
    ) -> np.float64:
        """The mean loss of predicting ts from xs. A label of -1 is not scored."""
        return self._loss(xs, ts, train_flg, lengths)

    def reset_state(self) -> None:
        """Nothing is carried from one batch to the next, but the book's scripts call this."""

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Continuation:
        """Reads the prefixes xs (N, T), for sampling and the searches."""
        return WindowedContinuation(self, xs, lengths)


class WindowedContinuation(Continuation):
    """Over cached keys and values. When the text outgrows `max_len`, the older half is dropped and the rest read again.

    The window depends on the text's length alone, so it is the same whatever else is in the batch.
    """

    def __init__(self, model: GPT, xs: ArrayLike, lengths: ArrayLike | None) -> None:
        super().__init__(len(model.params[0]), xs, lengths)
        self._model, self._cache = model, KeyValueCache.empty(len(self._ids))

    def _read(self) -> Array:
        model, hop = self._model, max(self._model.max_len // 2, 1)
        if (excess := self._ids.shape[1] - model.max_len) > 0:
            self._ids, self._cache = self._ids[:, -(-excess // hop) * hop :], KeyValueCache.empty(len(self._ids))
        start = self._cache.places.shape[1]
        new = self._ids[:, start:]
        self._cache.add_steps(new.shape[1])
        hs = model._hidden(new.ravel(), Packing.of(new.shape), False, self._cache, start)
        return model._input.table.scores(hs[new.shape[1] - 1 :: new.shape[1]])

    def _keep(self, rows: Array) -> None:
        self._cache.select(rows)
