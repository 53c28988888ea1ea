"""The trial of each definition that can be verified.

The trainers, BaseModel, the generators and the utilities that report are left out. Their work is to print, plot or
write files, and they gain little from being replaced.
"""

from functools import partial

from fastseq.book.runner.verify import function_trials as functions
from fastseq.book.runner.verify import layer_trials as layers
from fastseq.book.runner.verify import model_trials as models
from fastseq.book.runner.verify.trials import Case


def _layer(weights: str, inputs: str, outputs: str = "out") -> Case:
    return Case(partial(layers.layer, weights, inputs, outputs))


def _cell(gates: int, suffix: str = "") -> str:
    return f"Wx{suffix}=D,{gates}H Wh{suffix}=H,{gates}H b{suffix}={gates}H"


CASES = {
    "sigmoid": Case(functions.activation),
    "relu": Case(functions.activation),
    "softmax": Case(functions.softmax),
    "cross_entropy_error": Case(functions.cross_entropy_error, (1e-7,)),
    "MatMul": _layer("W=D,H", "x=N,D"),
    "Affine": _layer("W=D,H b=H", "x=N,D"),
    "Softmax": _layer("", "x=N,V"),
    "Sigmoid": _layer("", "x=N,D"),
    "Embedding": _layer("W=V,D", "ids=N"),
    "SoftmaxWithLoss": Case(partial(layers.softmax_loss, "N", False), (1e-7,)),
    "SigmoidWithLoss": Case(partial(layers.sigmoid_loss, "N"), (1e-7,), compares_types=False),
    "Dropout": Case(partial(layers.dropout, False), samples=True),
    "RNN": _layer(_cell(1), "x=N,D h_prev=N,H", "h_next"),
    "LSTM": _layer(_cell(4), "x=N,D h_prev=N,H c_prev=N,H", "h_next, c_next"),
    "GRU": _layer(_cell(3), "x=N,D h_prev=N,H", "h_next"),
    "TimeRNN": Case(partial(layers.recurrent, _cell(1), 1)),
    "TimeLSTM": Case(partial(layers.recurrent, _cell(4), 2)),
    "TimeGRU": Case(partial(layers.recurrent, _cell(3), 1)),
    "TimeBiLSTM": Case(partial(layers.recurrent, f"{_cell(4, '1')} {_cell(4, '2')}", 0)),
    "TimeEmbedding": _layer("W=V,D", "ids=N,T"),
    "TimeAffine": _layer("W=D,H b=H", "x=N,T,D"),
    "TimeDropout": Case(partial(layers.dropout, True), samples=True),
    "TimeSoftmaxWithLoss": Case(partial(layers.softmax_loss, "N,T", True)),
    "Simple_TimeSoftmaxWithLoss": Case(partial(layers.softmax_loss, "N,T", False)),
    "TimeSigmoidWithLoss": Case(partial(layers.sigmoid_loss, "N,T")),
    "WeightSum": _layer("", "hs=N,T,H a=N,T", "c"),
    "AttentionWeight": _layer("", "hs=N,T,H h=N,H", "a"),
    "Attention": _layer("", "hs=N,T,H h=N,H"),
    "TimeAttention": _layer("", "hs_enc=N,T,H hs_dec=N,D,H"),
    "EmbeddingDot": _layer("W=V,H", "h=N,H ids=N"),
    "UnigramSampler": Case(models.sampler, samples=True),
    "NegativeSamplingLoss": Case(models.negative_sampling, compares_types=False),
    "CBOW": Case(models.cbow, (0.01, 0.75, 5)),
    "SkipGram": Case(models.skip_gram, (0.01, 0.75, 5), samples=True),
    "Rnnlm": Case(partial(models.language_model, False), (100, 0.01)),
    "BetterRnnlm": Case(partial(models.language_model, True), (100, 0.01, 5)),
    "SGD": Case(partial(functions.optimizer, ())),
    "Momentum": Case(partial(functions.optimizer, (0.7,))),
    "Nesterov": Case(partial(functions.optimizer, (0.7,))),
    "AdaGrad": Case(partial(functions.optimizer, ()), (1e-7,)),
    "RMSprop": Case(partial(functions.optimizer, (0.7,)), (1e-7,)),
    "Adam": Case(partial(functions.optimizer, (0.7, 0.8)), (1e-7,)),
    "clip_grads": Case(functions.clip_grads, (1e-6,)),
    "remove_duplicate": Case(functions.remove_duplicate),
    "preprocess": Case(functions.preprocess, (".", " .", " ")),
    "cos_similarity": Case(functions.cos_similarity),
    "normalize": Case(functions.normalize),
    "convert_one_hot": Case(functions.convert_one_hot),
    "create_co_matrix": Case(functions.create_co_matrix),
    "create_contexts_target": Case(functions.create_contexts_target),
    "ppmi": Case(functions.ppmi, (100,)),
}
