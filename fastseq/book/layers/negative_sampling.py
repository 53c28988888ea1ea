import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, to_cpu
from fastseq.book.layers.sampler import UnigramSampler
from fastseq.layers.embedding import Bags, EmbeddingLayer, check_ids, checked_ids
from fastseq.layers.helpers import as_loss, delegated
from fastseq.layers.loss_terms import note_terms


class NegativeSamplingLoss(EmbeddingLayer):
    """The negative sampling loss of word2vec.

    Instead of a softmax over the whole vocabulary, the loss trains a binary classifier to tell the target word from a
    few sampled words, the negatives. The result is the mean over the N examples of::

        loss = -log(sigmoid(h @ W[target])) - sum(log(sigmoid(-h @ W[k])) for k in negatives)

    Parameters
    ----------
    W : array of shape (V, D)
        The output embedding matrix. It appears once in `params`.
    corpus : int array of shape (words,)
        The training text. Its word counts decide how negatives are sampled.
    power : float, default 0.75
        The exponent that is applied to the word counts. A value below 1 makes rare words more likely.
    sample_size : int, default 5
        The number of negatives for each target.

    Attributes
    ----------
    sampler : UnigramSampler
        The source of the negatives.
    """

    sample_size = delegated("sampler", "sample_size")

    def __init__(self, W: Array, corpus: ArrayLike, power: float = 0.75, sample_size: int = 5) -> None:
        super().__init__(W)
        corpus = to_cpu(checks.integers("corpus", corpus, ("words",)))
        check_ids("corpus", corpus, W)
        self.sampler = UnigramSampler(corpus, power, sample_size)

    def forward(self, h: ArrayLike, target: ArrayLike) -> np.float64:
        """Sample new negatives, and return the loss.

        Parameters
        ----------
        h : array of shape (N, D)
        target : int array of shape (N,) or (N, C)
            The correct words. With C targets for each example, each target gets its own negatives, and the C losses are
            summed.

        Returns
        -------
        float
        """
        (W,) = self._weights()
        h = checks.floats("h", h, ("N", W.shape[1]), W)
        target, N = checks.integers("target", target), len(h)
        checks.shape("target", target, (N, "C") if target.ndim == 2 else (N,))
        positives, C = checked_ids("target", target, W), target.shape[1] if target.ndim == 2 else 1

        name = "the sampler's result"
        avoided = (
            positives if type(positives) is type(target) else checks.index_copy(target) % len(W)
        )  # on the target's device
        sampled = checks.integers(name, self.sampler.get_negative_sample(avoided), (N * C, "sample_size"))
        negatives = checked_ids(name, sampled, W).reshape(N, C * sampled.shape[1])
        bags = array_module(W).concatenate([positives.reshape(N, C), negatives], axis=1)
        backend = backend_for(W)
        total, dlogits = backend.sampled_loss(W, bags, h, C)
        self.save_for_backward(Bags(backend, W, bags, dlogits, h))
        note_terms(N)
        return as_loss(total / max(N, 1))

    def backward(self, dout: float = 1) -> Array:
        """Fill `grads`, and return the gradient of `h` (N, D). `dout` is the gradient of the loss."""
        bags = self.saved_for_backward()
        dlogits = bags.weights * (checks.number("dout", dout) / max(len(bags.h), 1))
        bags.scatter(self, dlogits, bags.h)
        return bags.backend.bag_sums(bags.W, bags.ids, dlogits)
