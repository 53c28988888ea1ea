"""The two word2vec models of chapter 4. `contexts` is ids (N, 2 window_size) and `target` is ids (N,)."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import BaseModel, Embedding, EmbeddingMean, NegativeSamplingLoss, checks
from fastseq.backends.contract import Array
from fastseq.book.models.parts import Initializer, check_loss_came_last, check_sizes
from fastseq.layers.helpers import derived


class Word2vec(BaseModel):
    """`params` is the input embedding, which is also `word_vecs`, and the output embedding."""

    _gathers_weights = True
    _input_kind: ClassVar[type]

    def __init__(
        self, vocab_size: int, hidden_size: int, window_size: int, corpus: ArrayLike, *, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(vocab_size=vocab_size, hidden_size=hidden_size, window_size=window_size)
        init = Initializer(dtype)
        self.window_size = window_size
        self.in_layer: Any = self._input_kind(0.01 * init.normal(vocab_size, hidden_size, 1))
        self.ns_loss = NegativeSamplingLoss(0.01 * init.normal(vocab_size, hidden_size, 1), corpus)

    @derived
    def word_vecs(self) -> Array:
        return self.in_layer.params[0]

    @derived
    def vocab_size(self) -> int:
        return len(self.word_vecs)

    def _checked(self, contexts: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
        contexts = checks.integers("contexts", contexts, ("N", 2 * self.window_size))
        target = checks.integers("target", target)
        target = target[:, 0] if target.shape[1:] == (1,) else target
        return contexts, checks.integers("target", target, (len(contexts),))

    def backward(self, dout: float = 1) -> None:
        check_loss_came_last(self, [self.in_layer], self.ns_loss)
        self.in_layer.backward(self.ns_loss.backward(dout))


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
        for name, ids in ("contexts", contexts), ("target", target):  # the layers know them by other names
            checks.ids(name, ids, self.vocab_size, limit=f"the model has {self.vocab_size} words")
        return self.ns_loss.forward(self.in_layer.forward(target), contexts)
