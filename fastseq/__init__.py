"""Sequence-model layers with the interface of *Deep Learning from Scratch 2*, on compiled kernels.

The names in `__all__` are the public ones. The modules behind them may change.
"""

from fastseq.backends.cpu.threads import get_num_threads, set_num_threads
from fastseq.book.evaluation import eval_perplexity
from fastseq.book.trainer import RnnlmTrainer
from fastseq.config import show_config
from fastseq.layers.affine import TimeAffine
from fastseq.layers.attention import ScaledDotProductAttention
from fastseq.layers.dropout import TimeDropout
from fastseq.layers.embedding import TimeEmbedding
from fastseq.layers.loss import TimeAffineSoftmaxWithLoss, TimeSoftmaxWithLoss
from fastseq.layers.recurrent import TimeLSTM, TimeRNN
from fastseq.models.base import BaseModel
from fastseq.models.rnnlm import BetterRnnlm, Rnnlm, SimpleRnnlm
from fastseq.optim.gradients import clip_grads, remove_duplicate
from fastseq.optim.optimizers import SGD, Adam
from fastseq.version import __version__

__all__ = [
    "SGD",
    "Adam",
    "BaseModel",
    "BetterRnnlm",
    "Rnnlm",
    "RnnlmTrainer",
    "ScaledDotProductAttention",
    "SimpleRnnlm",
    "TimeAffine",
    "TimeAffineSoftmaxWithLoss",
    "TimeDropout",
    "TimeEmbedding",
    "TimeLSTM",
    "TimeRNN",
    "TimeSoftmaxWithLoss",
    "__version__",
    "clip_grads",
    "eval_perplexity",
    "get_num_threads",
    "remove_duplicate",
    "set_num_threads",
    "show_config",
]
