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
    """Teaches h (N, D) to score high against its target's row of W (V, D), and low against `sample_size` others.

    The loss is the sum of those sigmoid cross-entropies, over N. Targets are ids (N,), or (N, C) for C
    words an example, each with negatives of its own from `sampler`.
    """

    sample_size = delegated("sampler", "sample_size")

    def __init__(self, W: Array, corpus: ArrayLike, power: float = 0.75, sample_size: int = 5) -> None:
        super().__init__(W)
        corpus = to_cpu(checks.integers("corpus", corpus, ("words",)))
        check_ids("corpus", corpus, W)
        self.sampler = UnigramSampler(corpus, power, sample_size)

    def forward(self, h: ArrayLike, target: ArrayLike) -> np.float64:
        (W,) = self._weights()
        h = checks.floats("h", h, ("N", W.shape[1]), W)
        target, N = checks.integers("target", target), len(h)
        checks.shape("target", target, (N, "C") if target.ndim == 2 else (N,))
        positives, C = checked_ids("target", target, W), target.shape[1] if target.ndim == 2 else 1

        name = "the sampler's result"
        avoided = positives if type(positives) is type(target) else checks.index_copy(target) % len(W)  # where it was
        sampled = checks.integers(name, self.sampler.get_negative_sample(avoided), (N * C, "sample_size"))
        negatives = checked_ids(name, sampled, W).reshape(N, C * sampled.shape[1])
        bags = array_module(W).concatenate([positives.reshape(N, C), negatives], axis=1)
        backend = backend_for(W)
        total, dlogits = backend.sampled_loss(W, bags, h, C)
        self.save_for_backward(Bags(backend, W, bags, dlogits, h))
        note_terms(N)
        return as_loss(total / max(N, 1))

    def backward(self, dout: float = 1) -> Array:
        bags = self.saved_for_backward()
        dlogits = bags.weights * (checks.number("dout", dout) / max(len(bags.h), 1))
        bags.scatter(self, dlogits, bags.h)
        return bags.backend.bag_sums(bags.W, bags.ids, dlogits)
