"""The two word2vec models of chapter 4. `contexts` is ids (N, 2 window_size) and `target` is ids (N,)."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.book.negative_sampling import NegativeSamplingLoss
from fastseq.layers.embedding import Embedding, EmbeddingMean, TableLayer
from fastseq.models import parts
from fastseq.weights.base_model import BaseModel


class Word2vec(BaseModel):
    """`params` is the input table, which is also `word_vecs`, and the output table."""

    _input_kind: ClassVar[type[TableLayer]]

    def __init__(self, vocab_size: int, hidden_size: int, window_size: int, corpus: ArrayLike) -> None:
        parts.check_sizes(vocab_size=vocab_size, hidden_size=hidden_size, window_size=window_size)
        self.word_vecs, W_out = (0.01 * parts.normal(vocab_size, hidden_size, 1) for _ in range(2))
        self.window_size = window_size
        self.in_layer: Any = self._input_kind(self.word_vecs)
        self.ns_loss = NegativeSamplingLoss(W_out, corpus)
        self.params, self.grads = parts.joined(self.in_layer, self.ns_loss)

    def _checked(self, contexts: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
        contexts = checks.integers("contexts", contexts, ("N", 2 * self.window_size))
        target = checks.integers("target", target)
        return contexts, checks.integers(
            "target", target[:, 0] if target.shape[1:] == (1,) else target, (len(contexts),)
        )

    def backward(self, dout: float = 1) -> None:
        self.in_layer.backward(self.ns_loss.backward(dout))

    def __repr__(self) -> str:
        return "{}({} x {}, window_size={})".format(type(self).__name__, *self.word_vecs.shape, self.window_size)


class CBOW(Word2vec):
    """Predicts the target from the mean of its context's vectors."""

    _input_kind = EmbeddingMean

    def forward(self, contexts: ArrayLike, target: ArrayLike) -> np.float64:
        contexts, target = self._checked(contexts, target)
        return self.ns_loss.forward(self.in_layer.forward(contexts), target)


class SkipGram(Word2vec):
    """Predicts each word of the context from the target's vector, and sums those losses."""

    _input_kind = Embedding

    def forward(self, contexts: ArrayLike, target: ArrayLike) -> np.float64:
        contexts, target = self._checked(contexts, target)
        for name, ids in ("contexts", contexts), ("target", target):  # the parts know them by other names
            checks.ids(name, ids, len(self.word_vecs), "the model has {} words")
        return self.ns_loss.forward(self.in_layer.forward(target), contexts)
