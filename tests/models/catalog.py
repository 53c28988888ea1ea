"""A tiny instance of every model, for the checks that all of them must pass.

A new entry needs its stored file: python -m tools.record_weight_file NAME
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import fastseq
from tests.helpers import FIXTURES, lively
from tests.layers.own_parts import Gain, RunningSum, SquaredReLU

V = 7
XS, TS = np.random.default_rng(0).integers(0, V, (2, 3, 5))
LENGTHS = np.array([5, 2, 4])
SIZES = {"d_model": 4, "n_heads": 2, "n_layers": 2, "d_ff": 6}
STORED = FIXTURES / "weights_v1"


class Batch(NamedTuple):
    inputs: tuple  # of forward, as are the options
    options: dict
    scored: int  # what the loss is a mean over

    def images(self):
        return {key: value for key, value in self.options.items() if key == "images"}


def padded(ids, lengths):
    return np.where(np.arange(ids.shape[1]) < lengths[:, None], ids, -1)


def running_text(xs, ts, lengths):
    return Batch((xs, padded(ts, lengths)), {}, lengths.sum())


def texts(xs, ts, lengths):
    return running_text(xs, ts, lengths)._replace(options={"lengths": lengths})


def pairs(xs, ts, lengths):
    return Batch((padded(xs, lengths), padded(ts, lengths)), {}, (lengths - 1).sum())


def tagged(xs, ts, lengths):
    return Batch((xs, padded(ts, lengths), padded(xs, lengths) >= 0), {}, lengths.sum())


def permuted(xs, ts, lengths):
    real = padded(xs, lengths) >= 0
    order = np.array([2, 1, 0, 3, 1])[: xs.shape[1]] * real
    return Batch((xs, padded(ts, lengths), real, xs % 2), {"order": order}, np.count_nonzero(order))


def classified(xs, ts, lengths):
    return Batch((xs, xs[:, 0].copy(), padded(xs, lengths) >= 0), {}, len(xs))


def ended(xs, ts, lengths):
    """For a classifier whose sequences must end with the id 2."""
    return classified(np.where(padded(xs, lengths - 1) < 0, 2, xs), ts, lengths)


def windows(xs, ts, lengths):
    return Batch((xs[:, :2].copy(), ts[:, 0].copy()), {}, len(xs))


def as_floats(ids, *shape):
    """(N, T) -> (N, *shape)"""
    return np.cos(ids.sum(axis=1)[:, None] + np.arange(np.prod(shape)) ** 2).reshape(len(ids), *shape)


def pictures(xs, ts, lengths):
    return Batch((as_floats(xs, 3, 4, 4), ts[:, 0].copy()), {}, len(xs))


def illustrated(xs, ts, lengths):
    """Each text begins with an image of one token."""
    with_image = np.where(np.arange(xs.shape[1]), xs, V)
    return texts(with_image, ts, lengths)._replace(options={"lengths": lengths, "images": as_floats(xs, 3, 4, 4)})


def recordings(xs, ts, lengths):
    return Batch((as_floats(xs, 3, 6), padded(ts, lengths)), {}, (lengths - 1).sum())


def scenes(xs, ts, lengths):
    real = np.arange(19) < 4 * lengths[:, None, None]
    labels = padded(ts, lengths - 2)[:, :3]
    boxes = 0.4 + as_floats(ts, 3, 4) / 5
    return Batch((as_floats(xs, 3, 11, 19), labels, boxes, real.repeat(11, axis=1)), {}, len(xs))


class Family(NamedTuple):
    make: Callable
    lay_out: Callable  # ids, labels and lengths -> a Batch
    on_any_device: bool = True

    def model(self, seed=0, **options):
        np.random.seed(seed)
        return lively(self.make(**options))

    def has_two_sides(self):
        return self.lay_out in (pairs, recordings)

    def batch(self):
        return self.lay_out(XS, TS, LENGTHS)


def llama_style(**options):
    fresh = fastseq.Fresh(4, bias=False, **options)

    def block():
        attention = fresh.attention(4, causal=True, n_kv_heads=2, head_width=6, rotary=fastseq.RotaryPositions(6))
        layers = attention, fresh.gated_feed_forward(6)
        return fastseq.Sequential(*(fastseq.Residual(layer, fresh.rms_norm(), 0.1) for layer in layers))

    body = fastseq.Stack([block(), block()], fresh.rms_norm())
    return fastseq.LanguageModel(fresh.table(V), body, fresh.affine(4, V))


def alibi(**options):
    fresh = fastseq.Fresh(4, **options)
    attention = fresh.attention(2, causal=True, dropout=0.1, n_kv_heads=1, score_bias=fastseq.ALiBi(2))
    block = fastseq.EncoderBlock(attention, fresh.feed_forward(6, fastseq.Tanh()), [fresh.norm(), None], 0.1)
    return fastseq.LanguageModel(fresh.table(V, output_bias=True), block)


def own_parts(**options):
    fresh = fastseq.Fresh(4, **options)
    gains = [Gain(np.full(4, 0.5, fresh.dtype)) for _ in range(2)]
    block = fastseq.EncoderBlock(fastseq.OverTime(RunningSum()), fresh.feed_forward(6, SquaredReLU()), gains, 0.1)
    return fastseq.LanguageModel(fresh.table(V), fastseq.Stack([block], fresh.norm()))


def whisper(**options):
    model = fastseq.Whisper(V, n_mels=3, n_positions=3, max_len=5, dropout=0.1, **SIZES, **options)
    model.unfreeze()  # its waves too
    return model


RESNET = {"stem_width": 3, "widths": [8, 8], "depths": [1, 1]}
VISION = {"vision": SIZES | {"image_size": 4, "patch_size": 2, "n_layers": 1}, "merge_size": 2}
BERT = partial(fastseq.Bert, V, max_len=5, **SIZES)
MODERNBERT = SIZES | {"local_attention": 2, "attention_dropout": 0.1, "activation_dropout": 0.1}
MIXED = "sliding_attention", "full_attention"
GEMMA = SIZES | {"d_model": 8}  # the norm of a narrower branch would magnify rounding errors
BART = SIZES | {"n_layers": 1, "max_len": 32, "pad_id": -1}
LLAMA = partial(fastseq.Llama, V, dropout=0.1, **SIZES)
FAMILIES = {
    "simple_rnnlm": Family(partial(fastseq.SimpleRnnlm, V, 3, 4), running_text),
    "rnnlm": Family(partial(fastseq.Rnnlm, V, 3, 4), running_text),
    "rnnlm_gen": Family(partial(fastseq.RnnlmGen, V, 3, 4), running_text),
    "better_rnnlm": Family(partial(fastseq.BetterRnnlm, V, 4, 4), running_text),
    "better_rnnlm_gen": Family(partial(fastseq.BetterRnnlmGen, V, 4, 4), running_text),
    "cbow": Family(partial(fastseq.CBOW, V, 3, 1, np.arange(V)), windows),
    "skip_gram": Family(partial(fastseq.SkipGram, V, 3, 1, np.arange(V)), windows),
    "seq2seq": Family(partial(fastseq.Seq2seq, V, 3, 4), pairs),
    "peeky_seq2seq": Family(partial(fastseq.PeekySeq2seq, V, 3, 4), pairs),
    "attention_seq2seq": Family(partial(fastseq.AttentionSeq2seq, V, 3, 4), pairs),
    "transformer": Family(partial(fastseq.Transformer, V, **SIZES), pairs),
    "transformer_two_tables": Family(partial(fastseq.Transformer, V, V + 1, pre_norm=True, **SIZES), pairs),
    "xl": Family(partial(fastseq.TransformerXL, V, mem_len=3, **SIZES), running_text),
    "gpt": Family(partial(fastseq.GPT, V, max_len=5, **SIZES), texts),
    "bert_masked": Family(BERT, tagged),
    "bert_token": Family(partial(BERT, head="token", n_classes=V), tagged),
    "bert_sequence": Family(partial(BERT, head="sequence", n_classes=V), classified),
    "roberta_sequence": Family(partial(BERT, model_type="roberta", head="sequence", n_classes=V), classified),
    "distilbert_masked": Family(partial(BERT, model_type="distilbert"), tagged),
    "mpnet": Family(partial(fastseq.MPNet, V, max_len=5, head="sequence", n_classes=V, **SIZES), classified),
    "modernbert": Family(
        partial(fastseq.ModernBert, V, head="sequence", n_classes=V, pooling="mean", **MODERNBERT), classified
    ),
    "llama": Family(partial(LLAMA, n_kv_heads=1), texts),
    "qwen2": Family(partial(LLAMA, model_type="qwen2"), texts),
    "qwen3": Family(partial(LLAMA, model_type="qwen3", n_kv_heads=1, head_width=4, tied=False), texts),
    "mistral": Family(partial(LLAMA, model_type="mistral", window=2), texts),
    "gemma3": Family(partial(fastseq.Gemma3, V, head_width=4, window=2, layer_types=MIXED, **GEMMA), texts),
    "t5": Family(partial(fastseq.T5, V, pad_id=-1, head_width=3, n_buckets=4, max_distance=3, **SIZES), pairs),
    "bart": Family(partial(fastseq.Bart, V, activation_dropout=0.1, **BART), pairs),
    "bart_sequence": Family(partial(fastseq.BartClassifier, V, n_classes=V, **BART | {"pad_id": 1}), ended),
    "xlnet": Family(partial(fastseq.XLNet, V, **SIZES), permuted),
    "vit": Family(partial(fastseq.ViT, V, image_size=4, patch_size=2, dropout=0.1, **SIZES), pictures),
    "smolvlm": Family(partial(fastseq.SmolVLM, V + 1, image_token_id=V, **VISION, **SIZES), illustrated),
    "whisper": Family(whisper, recordings),
    "detr": Family(
        partial(fastseq.DETR, V, n_queries=4, **RESNET, **SIZES | {"n_layers": 1, "n_decoder_layers": 2}), scenes
    ),
    "llama_style": Family(llama_style, texts),
    "alibi": Family(alibi, texts),
    "own_parts": Family(own_parts, texts, on_any_device=False),
}


def laid_out_as(*layouts):
    return [name for name, family in FAMILIES.items() if family.lay_out in layouts]


def forward(model, batch):
    """From no state, and with the same dropout and negatives every time."""
    np.random.seed(1)
    if hasattr(model, "reset_state"):
        model.reset_state()
    return model.forward(*batch.inputs, **batch.options)


def both_passes(model, batch):
    """-> the loss, and then each gradient"""
    loss = forward(model, batch)
    model.backward()
    return [loss, *(np.array(grad) for grad in model.grads)]


def digest(x, shift=0):
    return float(np.vdot(x, np.cos(shift + np.arange(x.size))))


def drawn_digest(model):
    return sum(digest(param, i) for i, param in enumerate(model.params))


def stored_results(model, family):
    """What is recorded beside a stored file."""
    ids = np.arange(10).reshape(2, 5) * 3 % V
    loss, *grads = both_passes(model, family.lay_out(ids, ids[::-1], np.array([5, 5])))
    return {"loss": float(loss), "grads": [digest(grad) for grad in grads]}
