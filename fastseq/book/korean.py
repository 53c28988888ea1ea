"""The Korean edition's versions of the definitions that differ there: what they print, and a GRU without a bias."""

from fastseq.backends.contract import Array
from fastseq.book import corpus, evaluation, similarity, trainer
from fastseq.book.layers import recurrent_step
from fastseq.book.phrases import in_korean
from fastseq.layers import recurrent
from fastseq.layers.helpers import list_entry

ppmi = in_korean(corpus.ppmi)
eval_perplexity = in_korean(evaluation.eval_perplexity)
most_similar = in_korean(similarity.most_similar)
analogy = in_korean(similarity.analogy)


class Trainer(trainer.Trainer):
    fit, plot = in_korean(trainer.Trainer.fit), in_korean(trainer.Trainer.plot)


class RnnlmTrainer(trainer.RnnlmTrainer):
    fit, plot = in_korean(trainer.RnnlmTrainer.fit), in_korean(trainer.RnnlmTrainer.plot)


class NamedWeights:
    Wx, Wh = list_entry("params", 0), list_entry("params", 1)
    dWx, dWh = list_entry("grads", 0), list_entry("grads", 1)


class GRU(NamedWeights, recurrent_step.GRU):
    pass


class TimeGRU(NamedWeights, recurrent.TimeGRU):
    def __init__(self, Wx: Array, Wh: Array, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, None, stateful)
