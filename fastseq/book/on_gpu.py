"""The book's models for `config.GPU = True`, which move to the GPU when they are created."""

from typing import Any

from fastseq.book.models import rnnlm, rnnlm_gen, word2vec
from fastseq.weights.moving import to_gpu


class MadeOnGpu:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        to_gpu(self)


class CBOW(MadeOnGpu, word2vec.CBOW):
    pass


class SkipGram(MadeOnGpu, word2vec.SkipGram):
    pass


class Rnnlm(MadeOnGpu, rnnlm.Rnnlm):
    pass


class BetterRnnlm(MadeOnGpu, rnnlm.BetterRnnlm):
    pass


class RnnlmGen(MadeOnGpu, rnnlm_gen.RnnlmGen):
    pass


class BetterRnnlmGen(MadeOnGpu, rnnlm_gen.BetterRnnlmGen):
    pass
