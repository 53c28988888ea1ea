"""A small instance of every public layer, for the checks that all of them must pass."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import fastseq
from tests.helpers import normal

V = 7
LABELS = np.array([[0, 6, -1], [3, 3, 1]])
IDS, BITS = np.array([6, 2]), np.array([[0, 1, 1], [1, 0, 0]])
MASK = np.array([True, False, True, True, True])


class Example(NamedTuple):
    make: Callable
    weight_shapes: dict
    inputs: dict  # a shape stands for floats
    free_axes: tuple = (0, 1)  # that may be empty in every input at once
    any_rank: bool = False

    def weights(self, dtype=np.float32):
        return [normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(self.weight_shapes.values())]

    def layer(self, dtype=np.float32):
        return self.make(*self.weights(dtype))

    def arguments(self, dtype=np.float32):
        return [
            normal(*x, seed=10 + i, dtype=dtype) if isinstance(x, tuple) else x.copy()
            for i, x in enumerate(self.inputs.values())
        ]


class KnownBoxes(fastseq.MatchingLoss):
    """The true ones get no gradient, and cannot be any floats."""

    def forward(self, scores, boxes, labels):
        shape = (len(labels), len(labels[0])) if isinstance(labels, list) else getattr(labels, "shape", ())
        return super().forward(scores, boxes, labels, np.random.default_rng(0).uniform(0.2, 0.6, (*shape, 4)))


def numbered(*parts):
    """The shapes of some parts' weights. A name's suffix keeps it apart from the others'."""
    return {f"{name}#{i}": shape for i, part in enumerate(parts) for name, shape in part.items()}


def block_of(heads, *weights, pre_norm=False):
    """Six weights a link: the layer's four, and its norm's two."""
    *attending, last = links = [weights[i : i + 6] for i in range(0, len(weights), 6)]
    layers = [fastseq.MultiHeadAttention(*link[:4], heads, i == 0, 0.2) for i, link in enumerate(attending)]
    layers.append(fastseq.FeedForward(*last[:4], "gelu"))
    kind = fastseq.DecoderBlock if len(links) == 3 else fastseq.EncoderBlock
    return kind(*layers, [fastseq.LayerNorm(*link[4:], eps=0.5) for link in links], 0.2, pre_norm)


def examples(D=4, H=5, V=V, heads=2, labels=LABELS, ids=IDS, bits=BITS, mask=MASK):
    """labels and bits are (N, T), ids (N,), and mask ends in S. Two examples take the first row of (N, T)."""
    (N, T), S, block = labels.shape, mask.shape[-1], partial(block_of, heads)
    E = D * (1 + D % 2)  # even

    def cell(gates, suffix=""):
        return {f"Wx{suffix}": (D, gates * H), f"Wh{suffix}": (H, gates * H), f"b{suffix}": (gates * H,)}

    NORM, FEED_FORWARD = {"gamma": (D,), "beta": (D,)}, {"W1": (D, H), "b1": (H,), "W2": (H, D), "b2": (D,)}
    HEADS = {"Wqkv": (D, 3 * D), "bqkv": (3 * D,), "Wo": (D, D), "bo": (D,)}
    ENCODER, DECODER = [HEADS, NORM, FEED_FORWARD, NORM], [HEADS, NORM, HEADS, NORM, FEED_FORWARD, NORM]
    WITH_MEMORY = {"xs": (N, T, D), "memory": (N, S, D)}
    AFFINE, STEP, SEQUENCE = {"W": (D, H), "b": (H,)}, {"x": (N, D), "h_prev": (N, H)}, {"xs": (N, T, D)}
    GROUPED = {"Wqkv": (D, 8 * heads * H), "Wo": (4 * heads * H, D)}
    rms = partial(fastseq.RMSNorm, eps=0.5)

    def grouped_attention(Wqkv, Wo, **options):
        options |= {"n_kv_heads": heads, "head_width": 2 * H}
        return fastseq.MultiHeadAttention(Wqkv, None, Wo, None, 2 * heads, True, 0.2, **options)

    return {
        "MatMul": Example(fastseq.MatMul, {"W": (D, H)}, {"x": (N, D)}, (0,), True),
        "Affine": Example(fastseq.Affine, AFFINE, {"x": (N, D)}, (0,), True),
        "Sigmoid": Example(fastseq.Sigmoid, {}, {"x": (N, D)}, any_rank=True),
        "Softmax": Example(fastseq.Softmax, {}, {"x": (N, D)}, (0,), True),
        "SoftmaxWithLoss": Example(fastseq.SoftmaxWithLoss, {}, {"x": (N, V), "t": ids}, (0,)),
        "SigmoidWithLoss": Example(fastseq.SigmoidWithLoss, {}, {"x": (T,), "t": bits[:1].ravel()}, (0,)),
        "Dropout": Example(lambda: fastseq.Dropout(0.4), {}, {"x": (N, 2 * D)}, any_rank=True),
        "Embedding": Example(fastseq.Embedding, {"W": (V, D)}, {"idx": labels}, any_rank=True),
        "EmbeddingDot": Example(fastseq.EmbeddingDot, {"W": (V, D)}, {"h": (T, D), "idx": labels[:1].ravel()}, (0,)),
        "NegativeSamplingLoss": Example(
            lambda W: fastseq.NegativeSamplingLoss(W, np.arange(40) ** 2 % 11 % V, 0.75, 2),
            {"W": (V, D)},
            {"h": (N, D), "target": ids},
            (0,),
        ),
        "RNN": Example(fastseq.RNN, cell(1), STEP, (0,)),
        "GRU": Example(fastseq.GRU, cell(3), STEP, (0,)),
        "LSTM": Example(fastseq.LSTM, cell(4), STEP | {"c_prev": (N, H)}, (0,)),
        "WeightSum": Example(fastseq.WeightSum, {}, {"hs": (N, T, H), "a": (N, T)}),
        "AttentionWeight": Example(fastseq.AttentionWeight, {}, {"hs": (N, T, H), "h": (N, H)}, (0,)),
        "Attention": Example(fastseq.Attention, {}, {"hs": (N, T, H), "h": (N, H)}, (0,)),
        "TimeAttention": Example(fastseq.TimeAttention, {}, {"hs_enc": (N, max(S - 1, 0), H), "hs_dec": (N, T, H)}),
        "TimeEmbedding": Example(fastseq.TimeEmbedding, {"W": (V, D)}, {"xs": labels}),
        "TimeAffine": Example(fastseq.TimeAffine, AFFINE, {"x": (N, T, D)}),
        "Simple_TimeAffine": Example(fastseq.Simple_TimeAffine, AFFINE, SEQUENCE),
        "TimeRNN": Example(fastseq.TimeRNN, cell(1), SEQUENCE),
        "TimeGRU": Example(fastseq.TimeGRU, cell(3), SEQUENCE),
        "TimeLSTM": Example(fastseq.TimeLSTM, cell(4), SEQUENCE),
        "TimeBiLSTM": Example(fastseq.TimeBiLSTM, cell(4, 1) | cell(4, 2), SEQUENCE),
        "TimeSigmoidWithLoss": Example(fastseq.TimeSigmoidWithLoss, {}, {"xs": (N, T), "ts": bits}),
        "Simple_TimeSoftmaxWithLoss": Example(
            fastseq.Simple_TimeSoftmaxWithLoss, {}, {"xs": (N, T, V), "ts": labels % V}
        ),
        "TimeDropout": Example(lambda: fastseq.TimeDropout(0.4), {}, SEQUENCE, any_rank=True),
        "TimeSoftmaxWithLoss": Example(
            lambda: fastseq.TimeSoftmaxWithLoss(label_smoothing=0.1), {}, {"xs": (N, T, V), "ts": labels}
        ),
        "TimeAffineSoftmaxWithLoss": Example(
            lambda W, b: fastseq.TimeAffineSoftmaxWithLoss(W, b, label_smoothing=0.1),
            {"W": (D, V), "b": (V,)},
            {"xs": (N, T, D), "ts": labels},
        ),
        "ScaledDotProductAttention": Example(
            lambda: fastseq.ScaledDotProductAttention(causal=True, dropout=0.3),
            {},
            {"q": (N, heads, T, D), "k": (N, heads, S, D), "v": (N, heads, S, H), "mask": mask},
        ),
        "SinusoidalPositions": Example(fastseq.SinusoidalPositions, {}, SEQUENCE),
        "LearnedPositions": Example(fastseq.LearnedPositions, {"W": (V, D)}, SEQUENCE),
        "LayerNorm": Example(fastseq.LayerNorm, NORM, {"x": (N, T, D)}, any_rank=True),
        "FeedForward": Example(
            lambda *W: fastseq.FeedForward(*W, "swish"), FEED_FORWARD, {"x": (N, T, D)}, any_rank=True
        ),
        "MultiHeadAttention": Example(
            lambda *W: fastseq.MultiHeadAttention(*W, heads, dropout=0.3), HEADS, WITH_MEMORY | {"mask": mask}, (0,)
        ),
        "RelativeAttention": Example(
            lambda *W: fastseq.RelativeAttention(*W, heads, dropout=0.3),
            {"Wqkv": (D, 3 * D), "Wr": (D, D), "u": (D,), "v": (D,), "Wo": (D, D), "bo": (D,)},
            SEQUENCE,
        ),
        "TwoWayAttention": Example(
            lambda *W: fastseq.TwoWayAttention(*W, heads, dropout=0.3, max_distance=2),
            {"Wqkv": (E, 3 * E), "Wr": (E, E), "u": (E,), "v": (E,), "s": (E,), "segments": (2, E), "Wo": (E, E)},
            {"xs": (N, T, E)},
        ),
        "Scale": Example(lambda: fastseq.Scale(0.3), {}, {"x": (N, D)}, any_rank=True),
        "Reuse": Example(lambda W: fastseq.Reuse(fastseq.MatMul(W)), {"W": (D, H)}, {"x": (N, D)}, (0,), True),
        "EncoderBlock": Example(lambda *W: block(*W, pre_norm=True), numbered(*ENCODER), SEQUENCE),
        "DecoderBlock": Example(block, numbered(*DECODER), WITH_MEMORY),
        "EncoderStack": Example(
            lambda *W: fastseq.EncoderStack([block(*W[:12]), block(*W[12:])]), numbered(*ENCODER * 2), SEQUENCE
        ),
        "DecoderStack": Example(
            lambda *W: fastseq.DecoderStack([block(*W[:18], pre_norm=True)], fastseq.LayerNorm(*W[18:])),
            numbered(*DECODER, NORM),
            WITH_MEMORY,
        ),
        "ReLU": Example(fastseq.ReLU, {}, {"x": (N, D)}, any_rank=True),
        "GELU": Example(fastseq.GELU, {}, {"x": (N, D)}, any_rank=True),
        "SiLU": Example(fastseq.SiLU, {}, {"x": (N, D)}, any_rank=True),
        "Tanh": Example(fastseq.Tanh, {}, {"x": (N, D)}, any_rank=True),
        "RMSNorm": Example(fastseq.RMSNorm, {"gamma": (D,)}, {"x": (N, T, D)}, any_rank=True),
        "RotaryPositions": Example(lambda: fastseq.RotaryPositions(2 * max(H, 1)), {}, {"xs": (N, T, 2 * H * heads)}),
        "GatedFeedForward": Example(
            fastseq.GatedFeedForward, FEED_FORWARD | {"W1": (D, 2 * H), "b1": (2 * H,)}, {"x": (N, T, D)}, any_rank=True
        ),
        "HeadNorms": Example(
            lambda *W: fastseq.HeadNorms(*map(rms, W), heads, max(H, 1)),
            numbered({"gamma": (H,)}, {"gamma": (H,)}),
            {"x": (N, T, (heads + 1) * H)},
            any_rank=True,
        ),
        "MeanPooling": Example(fastseq.MeanPooling, {}, SEQUENCE),
        "Convolution1D": Example(
            lambda W, b: fastseq.Convolution1D(W, b, 3, 2, 1, "gelu"),
            {"W": (3 * D, H), "b": (H,)},
            {"x": (N, T, D)},
            (0,),
        ),
        "Convolution2D": Example(
            lambda W, b: fastseq.Convolution2D(W, b, 2, 1, 1, "swish"),
            {"W": (4 * D, H), "b": (H,)},
            {"x": (N, T, S, D), "shortcut": (N, T + 1, S + 1, H)},
            (0,),
        ),
        "MaxPooling2D": Example(lambda: fastseq.MaxPooling2D(3, 2, 1), {}, {"x": (N, T, S, D)}, (0,)),
        "PatchMerging": Example(
            lambda W, b: fastseq.PatchMerging(W, b, 2), {"W": (4 * D, H), "b": (H,)}, {"xs": (N, 16, D)}, (0,)
        ),
        "Patches": Example(
            lambda W, b: fastseq.Patches(W, b, 2), {"W": (4 * D, H), "b": (H,)}, {"pixels": (N, D, 2 * T, 4)}, (0,)
        ),
        "MatchingLoss": Example(
            KnownBoxes, {}, {"scores": (N, T + 2, V + 1), "boxes": (N, T + 2, 4), "labels": labels}, (0,)
        ),
        "MeanSquaredError": Example(fastseq.MeanSquaredError, {}, {"y": (N, T), "t": bits}, any_rank=True),
        "BinaryCrossEntropy": Example(fastseq.BinaryCrossEntropy, {}, {"x": (N, T), "t": bits}, any_rank=True),
        "DPOLoss": Example(lambda: fastseq.DPOLoss(0.7), {}, {"chosen": (N,), "rejected": (N,)}, (0,)),
        "ContrastiveLoss": Example(
            lambda: fastseq.ContrastiveLoss(2.0), {}, {"anchors": (N, D), "candidates": (N + T, D)}, (0,)
        ),
        "EmbeddingMean": Example(fastseq.EmbeddingMean, {"W": (V, D)}, {"contexts": labels}),
        "TokenTable": Example(
            lambda W: fastseq.TokenTable(W, scale=1.5), {"W": (V, D)}, {"ids": labels % V}, any_rank=True
        ),
        "TiedOutput": Example(
            lambda *W: fastseq.TiedOutput(fastseq.TokenTable(*W)), {"W": (V, D), "b": (V,)}, {"x": (N, D)}, (0,), True
        ),
        "OutputLoss": Example(
            lambda W: fastseq.OutputLoss(fastseq.TiedOutput(fastseq.TokenTable(W))),
            {"W": (V, D)},
            {"xs": (N, T, D), "ts": labels},
        ),
        "Sequential": Example(
            lambda W1, b1, W2: fastseq.Sequential(fastseq.Affine(W1, b1), fastseq.GELU(), fastseq.Affine(W2)),
            numbered(AFFINE, {"W": (H, D)}),
            {"x": (N, T, D)},
            any_rank=True,
        ),
        "LoRA": Example(
            lambda A, B, W, b: fastseq.LoRA(fastseq.Affine(W, b), A, B, 0.5, 0.2),
            {"A": (D, 2), "B": (2, H)} | AFFINE,
            {"x": (N, T, D)},
            any_rank=True,
        ),
        "OverTime": Example(lambda *W: fastseq.OverTime(fastseq.TimeGRU(*W)), cell(3), SEQUENCE),
        "Residual": Example(
            lambda *W: fastseq.Residual(grouped_attention(*W[:2], score_bias=fastseq.ALiBi(2 * heads)), rms(W[2]), 0.2),
            GROUPED | {"gamma": (D,)},
            SEQUENCE,
        ),
        "Stack": Example(
            lambda *W: fastseq.Stack(
                [fastseq.Residual(grouped_attention(*W[:2], rotary=fastseq.RotaryPositions(2 * H)), rms(W[2]))],
                rms(W[3]),
            ),
            numbered(GROUPED, {"gamma": (D,)}, {"gamma": (D,)}),
            SEQUENCE,
        ),
    }


EXAMPLES = examples()


def forward(layer, arguments):
    np.random.seed(5)  # the same dropout every time
    out = layer.forward(*arguments)
    return np.stack(out) if isinstance(out, tuple) else out  # the LSTM's h and c


def upstream(out):
    return 1.7 if np.ndim(out) == 0 else normal(*out.shape, seed=99, dtype=out.dtype)


def backward(layer, dout):
    """The input gradients, as a list."""
    result = layer.backward(*dout) if type(layer).__name__ == "LSTM" else layer.backward(dout)
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def both_passes(layer, arguments, change_dout=lambda dout: dout):
    out = forward(layer, arguments)
    dout = upstream(out)
    return [out, *backward(layer, change_dout(dout) if np.ndim(dout) else dout), *(g.copy() for g in layer.grads)]
