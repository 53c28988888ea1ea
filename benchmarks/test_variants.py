"""fastseq against itself: what your own layers cost, and what freezing and batching save."""

import copy
import functools
from contextlib import nullcontext

import numpy as np
import pytest

import fastseq
from tests.layers.written_out import with_own_blocks, with_subclassed_norms


class Gain:
    """A layer in the book's style, on NumPy. Its first weights change nothing."""

    def __init__(self, width):
        self.params = [np.ones(width, np.float32)]
        self.grads = [np.zeros(width, np.float32)]

    def forward(self, x):
        self.x = x
        return x * self.params[0]

    def backward(self, dout):
        self.grads[0][...] = (dout * self.x).sum(axis=0)
        return dout * self.params[0]


@pytest.fixture
def sizes(pytestconfig):
    np.random.seed(0)
    return {"n_layers": 3, "d_ff": 64} if pytestconfig.getoption("tiny") else {}


def compare(benchmark, title, step, expected, rounds, tolerance=1e-4):
    benchmark.group = title
    found = benchmark.pedantic(step, rounds=rounds, warmup_rounds=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    benchmark.extra_info["checked"] = True


@pytest.mark.parametrize("library", ["Built-in layers", "A NumPy layer in each block"])
def test_own_layer(benchmark, library):
    xs = np.random.default_rng(0).standard_normal((16, 128, 256), np.float32)
    stack = fastseq.EncoderStack.create(4, 256, 4, 1024, dropout=0, pre_norm=True)
    expected = stack.backward(stack.forward(xs))
    if "NumPy" in library:
        stack.replace("blocks.*.feed_forward", lambda old: fastseq.Sequential(old, Gain(256)))
        assert sum(isinstance(layer, Gain) for layer in stack.named_layers().values()) == 4
    title = "Forward and backward through four blocks of width 256, on 16x128 tokens"
    compare(benchmark, title, lambda: stack.backward(stack.forward(xs)), expected, 15)


@pytest.mark.parametrize("library", ["All weights train", "The top two blocks and the head train"])
def test_freezing(benchmark, library, sizes):
    model = fastseq.Bert(30522, head="sequence", n_classes=2, **sizes)
    ids = np.random.randint(model.vocab_size, size=(4, 128))

    def step():
        model.forward(ids, [0, 1, 1, 0], train_flg=False)
        model.backward()
        return model.stack.blocks[-2].grads[0].copy()

    expected = step()
    if "top" in library:
        model.freeze()
        for layer in *model.stack.blocks[-2:], model.head_layer, model.output_layer:
            layer.unfreeze()
        assert model.stack.blocks[0].is_frozen()
    compare(benchmark, "Forward and backward through BERT-base, on 4x128 tokens", step, expected, 3)


@functools.lru_cache(maxsize=1)
def llama(**sizes):
    """It has the shape of SmolLM2-135M."""
    return fastseq.Llama(1000 if sizes else 49152, n_kv_heads=3, **sizes)


def decode(model, batch_size, steps):
    """Feeds every sequence the same tokens, one at a time, and returns the last sequence's last logits."""
    decoding = model.start_decoding(np.ones((batch_size, 1), int))
    for token in range(steps):
        logits = decoding.step(np.full(batch_size, token))
    return logits[-1]


def last_logits(model, steps):
    return model.predict([[1, *range(steps)]])[0, -1]


BLOCKS = {"Built-in blocks": lambda x: x, "Your own blocks": with_own_blocks, "Subclassed norms": with_subclassed_norms}


@pytest.mark.parametrize("library", BLOCKS)
def test_own_blocks(benchmark, library, sizes):
    model = BLOCKS[library](copy.deepcopy(llama(**sizes)))
    fastseq.quantize(model, "int8")
    title = "64 decoding steps of a Llama of SmolLM2-135M's shape, in int8"
    compare(benchmark, title, lambda: decode(model, 1, 64), last_logits(llama(**sizes), 64), 9, tolerance=0.15)


@pytest.mark.parametrize("library", ["1 sequence", "4 sequences", "16 sequences"])
@pytest.mark.parametrize("weights", ["float32", "packed float32", "int8", "int4"])
def test_batch_size(benchmark, weights, library, sizes):
    model = copy.deepcopy(llama(**sizes))
    if is_quantised := weights.startswith("int"):
        fastseq.quantize(model, weights)
    expected = last_logits(model, 32)
    step = functools.partial(decode, model, int(library.split()[0]), 32)
    with fastseq.packed(model) if "packed" in weights else nullcontext():
        compare(benchmark, weights, step, expected, 3, tolerance=0.15 if is_quantised else 1e-4)
