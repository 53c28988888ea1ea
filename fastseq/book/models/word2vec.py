"""The two word2vec models of chapter 4."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import BaseModel, Embedding, EmbeddingMean, NegativeSamplingLoss, checks
from fastseq.backends.contract import Array
from fastseq.book.models.parts import Initializer, check_loss_came_last, check_sizes
from fastseq.layers.helpers import derived


class Word2vec(BaseModel):
    """The base of both models. `params` holds the input embedding matrix, and then the output embedding matrix."""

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
        """The word vectors (V, H), which are the input embedding matrix."""
        return self.in_layer.params[0]

    @derived
    def vocab_size(self) -> int:
        """The vocabulary size, V."""
        return len(self.word_vecs)

    def _checked(self, contexts: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
        contexts = checks.integers("contexts", contexts, ("N", 2 * self.window_size))
        target = checks.integers("target", target)
        target = target[:, 0] if target.shape[1:] == (1,) else target
        return contexts, checks.integers("target", target, (len(contexts),))

    def backward(self, dout: float = 1) -> None:
        """Fill `grads`, and return None. `dout` is the gradient of the loss."""
        check_loss_came_last(self, [self.in_layer], self.ns_loss)
        self.in_layer.backward(self.ns_loss.backward(dout))


class CBOW(Word2vec):
    """The continuous bag-of-words model of word2vec, which predicts a word from the words around it.

    ::

        h = mean(word_vecs[word] for word in context)
        loss = negative_sampling_loss(h, target)

    `params` holds two matrices of shape (V, H): the input embeddings, which are `word_vecs`, and the output embeddings.

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    hidden_size : int
        The width of the word vectors, H.
    window_size : int
        The number of context words on each side of the target.
    corpus : int array of shape (words,)
        The training text. Its word counts decide how negatives are sampled.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    in_layer : EmbeddingMean
        The input embedding.
    ns_loss : NegativeSamplingLoss
        The output embedding and the loss, with 5 negatives for each target.

    See Also
    --------
    SkipGram : Predicts the context from the word instead.
    use_sparse_updates : Update only the embeddings that a step used.

    Examples
    --------
    >>> corpus, word_to_id, id_to_word = fastseq.preprocess("The quick brown fox jumps over the lazy dog.")
    >>> model = fastseq.CBOW(len(word_to_id), hidden_size=4, window_size=1, corpus=corpus)
    >>> loss = model.forward(*fastseq.create_contexts_target(corpus))
    >>> model.word_vecs.shape
    (9, 4)
    """

    _input_kind = EmbeddingMean

    def forward(self, contexts: ArrayLike, target: ArrayLike) -> np.float64:
        """Return the mean loss of predicting the ids `target` (N,) from the ids `contexts` (N, 2 * window_size)."""
        contexts, target = self._checked(contexts, target)
        return self.ns_loss.forward(self.in_layer.forward(contexts), target)


class SkipGram(Word2vec):
    """The skip-gram model of word2vec, which predicts the words around a word.

    ::

        h = word_vecs[target]
        loss = sum(negative_sampling_loss(h, word) for word in context)

    `params` holds two matrices of shape (V, H): the input embeddings, which are `word_vecs`, and the output embeddings.

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    hidden_size : int
        The width of the word vectors, H.
    window_size : int
        The number of context words on each side of the target.
    corpus : int array of shape (words,)
        The training text. Its word counts decide how negatives are sampled.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    in_layer : Embedding
        The input embedding.
    ns_loss : NegativeSamplingLoss
        The output embedding and the loss, with 5 negatives for each context word.

    See Also
    --------
    CBOW : Predicts the word from its context instead.
    """

    _input_kind = Embedding

    def forward(self, contexts: ArrayLike, target: ArrayLike) -> np.float64:
        """Return the loss of predicting the ids `contexts` (N, 2 * window_size) from the ids `target` (N,).

        The loss is summed over the context words, and averaged over the batch.
        """
        contexts, target = self._checked(contexts, target)
        for name, ids in ("contexts", contexts), ("target", target):  # the layers know them by other names
            checks.ids(name, ids, self.vocab_size, limit=f"the model has {self.vocab_size} words")
        return self.ns_loss.forward(self.in_layer.forward(target), contexts)
