"""Sequence-model layers with the interface of *Deep Learning from Scratch 2*, on compiled kernels.

The names in `__all__` are the public ones. The modules behind them may change.
"""

import typing as _typing

from fastseq import checks
from fastseq.backends.cpu.precision import get_precision, set_precision
from fastseq.backends.cpu.threads import get_num_threads, set_num_threads
from fastseq.book.runner import install
from fastseq.book.runner import load_ipython_extension as load_ipython_extension
from fastseq.config import show_config
from fastseq.layers.activation import GELU, ReLU, Scale, Sigmoid, SiLU, Softmax, Tanh, relu, sigmoid, softmax
from fastseq.layers.affine import Affine, MatMul, Simple_TimeAffine, TimeAffine
from fastseq.layers.attention import ScaledDotProductAttention
from fastseq.layers.base import Layer
from fastseq.layers.blocks import DecoderBlock, DecoderStack, EncoderBlock, EncoderStack
from fastseq.layers.book.encoder_attention import Attention, AttentionWeight, TimeAttention, WeightSum
from fastseq.layers.book.negative_sampling import NegativeSamplingLoss
from fastseq.layers.book.recurrent_step import GRU, LSTM, RNN
from fastseq.layers.book.sampler import UnigramSampler
from fastseq.layers.book.sigmoid_loss import SigmoidWithLoss, TimeSigmoidWithLoss
from fastseq.layers.bucket_bias import BucketBias
from fastseq.layers.cache import Cache
from fastseq.layers.chain import Sequential
from fastseq.layers.checking import check_gradients
from fastseq.layers.dropout import Dropout, TimeDropout
from fastseq.layers.embedding import Embedding, EmbeddingDot, EmbeddingMean, TimeEmbedding
from fastseq.layers.feed_forward import FeedForward, GatedFeedForward
from fastseq.layers.fresh import Fresh
from fastseq.layers.head_norms import HeadNorms
from fastseq.layers.lora import LoRA
from fastseq.layers.loss import (
    Simple_TimeSoftmaxWithLoss,
    SoftmaxWithLoss,
    TimeSoftmaxWithLoss,
    cross_entropy_error,
)
from fastseq.layers.multi_head_attention import MultiHeadAttention
from fastseq.layers.normalization import LayerNorm, RMSNorm
from fastseq.layers.output_loss import OutputLoss, TimeAffineSoftmaxWithLoss
from fastseq.layers.over_time import CrossAttention, OverTime
from fastseq.layers.pooling import MeanPooling
from fastseq.layers.positions import ALiBi, LearnedPositions, RotaryPositions, SinusoidalPositions
from fastseq.layers.protocol.modes import no_backward, no_dropout
from fastseq.layers.recurrent import TimeBiLSTM, TimeGRU, TimeLSTM, TimeRNN
from fastseq.layers.regression import MeanSquaredError
from fastseq.layers.relative_attention import RelativeAttention
from fastseq.layers.residual import Residual, Stack
from fastseq.layers.reuse import Reuse
from fastseq.layers.sequences import Memory, Sequences
from fastseq.layers.token_table import TiedLookup, TiedOutput, TokenTable
from fastseq.layers.two_streams import QueryStart, TwoStreams
from fastseq.layers.two_way_attention import TwoWayAttention
from fastseq.optim.base import Optimizer
from fastseq.optim.gradients import clip_grads, remove_duplicate
from fastseq.optim.optimizers import SGD, AdaGrad, Adam, AdamW, Momentum, Nesterov, RMSprop
from fastseq.optim.schedules import cosine_schedule, inverse_sqrt_schedule, linear_schedule
from fastseq.version import __version__
from fastseq.weights.base_model import BaseModel
from fastseq.weights.moving import to_cpu, to_gpu
from fastseq.weights.packing import packed
from fastseq.weights.quantizing import quantize

__all__ = [
    "CBOW",
    "DETR",
    "GELU",
    "GPT",
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "T5",
    "ALiBi",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Affine",
    "Attention",
    "AttentionDecoder",
    "AttentionEncoder",
    "AttentionSeq2seq",
    "AttentionWeight",
    "BaseModel",
    "Batch",
    "Bert",
    "BetterRnnlm",
    "BetterRnnlmGen",
    "BucketBias",
    "Cache",
    "Chat",
    "Checkpoint",
    "ClassToken",
    "Classifier",
    "Convolution1D",
    "Convolution2D",
    "CrossAttention",
    "Decoder",
    "DecoderBlock",
    "DecoderStack",
    "Detector",
    "Dropout",
    "Embedder",
    "Embedding",
    "EmbeddingDot",
    "EmbeddingMean",
    "Encoder",
    "EncoderBlock",
    "EncoderStack",
    "FeedForward",
    "Fresh",
    "GatedFeedForward",
    "HeadNorms",
    "Hypothesis",
    "ImageClassifier",
    "LanguageModel",
    "Layer",
    "LayerNorm",
    "LearnedPositions",
    "Llama",
    "LoRA",
    "MatMul",
    "MatchingLoss",
    "MaxPooling2D",
    "MeanPooling",
    "MeanSquaredError",
    "Memory",
    "Momentum",
    "MultiHeadAttention",
    "Muon",
    "NegativeSamplingLoss",
    "Nesterov",
    "Optimizer",
    "OutputLoss",
    "OverTime",
    "Patches",
    "PeekyDecoder",
    "PeekySeq2seq",
    "PretrainedModel",
    "QueryStart",
    "RMSNorm",
    "RMSprop",
    "ReLU",
    "RelativeAttention",
    "Residual",
    "Reuse",
    "Rnnlm",
    "RnnlmGen",
    "RnnlmTrainer",
    "RotaryPositions",
    "Scale",
    "ScaledDotProductAttention",
    "Seq2seq",
    "Sequences",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SigmoidWithLoss",
    "SimpleRnnlm",
    "Simple_TimeAffine",
    "Simple_TimeSoftmaxWithLoss",
    "SinusoidalPositions",
    "SkipGram",
    "Softmax",
    "SoftmaxWithLoss",
    "Stack",
    "Tanh",
    "TextBatches",
    "TextGenerator",
    "TiedLookup",
    "TiedOutput",
    "TimeAffine",
    "TimeAffineSoftmaxWithLoss",
    "TimeAttention",
    "TimeBiLSTM",
    "TimeDropout",
    "TimeEmbedding",
    "TimeGRU",
    "TimeLSTM",
    "TimeRNN",
    "TimeSigmoidWithLoss",
    "TimeSoftmaxWithLoss",
    "TokenBatches",
    "TokenTable",
    "Tokenizer",
    "Trainer",
    "TrainingPlan",
    "Transcriber",
    "Transformer",
    "TransformerXL",
    "Translator",
    "TwoStreams",
    "TwoWayAttention",
    "UnigramSampler",
    "ViT",
    "WeightSum",
    "Whisper",
    "XLNet",
    "__version__",
    "add_lora",
    "analogy",
    "beam_search",
    "bleu",
    "check_decoding",
    "check_gradients",
    "checks",
    "chrf",
    "clip_grads",
    "convert_one_hot",
    "cos_similarity",
    "cosine_schedule",
    "create_co_matrix",
    "create_contexts_target",
    "cross_entropy_error",
    "datasets",
    "eval_perplexity",
    "eval_seq2seq",
    "finetune",
    "fit",
    "from_pretrained",
    "get_num_threads",
    "get_precision",
    "greedy_search",
    "install",
    "inverse_sqrt_schedule",
    "linear_schedule",
    "load_adapter",
    "log_mel",
    "mask_tokens",
    "merge_lora",
    "most_similar",
    "no_backward",
    "no_dropout",
    "normalize",
    "packed",
    "plot_attention",
    "plot_learning_curves",
    "ppmi",
    "preprocess",
    "quantize",
    "read_audio",
    "read_image",
    "read_lines",
    "read_parallel",
    "relu",
    "remove_duplicate",
    "sample",
    "sample_stream",
    "save_adapter",
    "set_num_threads",
    "set_precision",
    "show_config",
    "sigmoid",
    "softmax",
    "to_cpu",
    "to_gpu",
    "train_lm",
    "train_translation",
    "use_sparse_updates",
]

if _typing.TYPE_CHECKING:
    from fastseq.deferred import *
    from fastseq.layers.deferred import *
    from fastseq.weights.deferred import *
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fastseq' has no attribute {name!r}")
        from importlib import import_module

        if name == "datasets":  # not by way of the rest, some of which import it
            return import_module("fastseq.datasets")
        for package in "fastseq.layers", "fastseq.weights", "fastseq":  # likewise: the last imports the others' names
            module = import_module(f"{package}.deferred")
            if hasattr(module, name):
                break
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
