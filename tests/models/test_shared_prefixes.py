"""A model computes a shared prefix once and skips unread tokens, with the loss and gradients of the plain pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastseq as fs
from fastseq.layers.shared_prefixes import find_shared_prefixes
from tests.helpers import assert_close, lively, normal

SIZES = {"d_model": 16, "n_heads": 4, "n_layers": 2, "d_ff": 24}
XS = np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8, 0], [9, 2, 3, 4, 0, 0], [1, 2, 3, 7, 8, 0], [1, 2, 0, 0, 0, 0]])
TS = np.array([[-1, 3, -1, 5, 6, 7], [-1, 3, 7, 8, 1, 0], [-1, -1, -1, 2, 0, 0], [-1, -1, -1, -1, 2, 0], [2, 4] * 3])
LENGTHS = np.array([6, 5, 4, 5, 2])
DISTINCT = 12  # of those 22 tokens


def with_lora():
    model = fs.Llama(10, n_kv_heads=2, **SIZES)
    fs.add_lora(model, rank=2)
    return model


def recomputed():
    model = fs.Llama(10, **SIZES)
    model.stack.recompute = True
    return model


def from_parts(*more):
    fresh = fs.Fresh(16)
    attention = fresh.attention(4, causal=True)
    attention.score_bias = fs.ALiBi(4)
    blocks = [fs.Residual(attention, fresh.norm()), fs.Residual(fresh.feed_forward(24), fresh.norm()), *more]
    return fs.LanguageModel(fresh.table(10), fs.Stack(blocks, fresh.norm()))


MODELS = {
    "llama": lambda: fs.Llama(10, n_kv_heads=2, **SIZES),
    "qwen3": lambda: fs.Llama(10, model_type="qwen3", tied=False, **SIZES),
    "gpt": lambda: fs.GPT(10, max_len=6, dropout=0.0, **SIZES),
    "lora": with_lora,
    "recomputed": recomputed,
    "parts": from_parts,
}


def loss_and_gradients(model, *batch):
    loss = model.forward(*batch)
    model.backward(0.5)
    return [loss, *(np.array(grad) for grad in model.grads)]


def assert_matches_the_plain_pass(model, *batch):
    model.tokenwise = False
    expected = loss_and_gradients(model, *batch)
    del model.tokenwise
    for result, wanted in zip(loss_and_gradients(model, *batch), expected, strict=True):
        assert_close(result, wanted)


def tokens_computed(model):
    return len(model.table._saved.ids)


@pytest.mark.parametrize("name", MODELS)
def test_each_prefix_is_computed_once(name, either_backend):
    model = lively(MODELS[name]())
    assert_matches_the_plain_pass(model, XS, TS, True, LENGTHS)
    assert tokens_computed(model) == DISTINCT


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 1), max_size=6), min_size=1, max_size=6), st.integers(0, 99))
def test_any_batch_gets_the_plain_result(texts, seed):
    xs = np.array([text + [0] * (6 - len(text)) for text in texts])
    ts = np.random.default_rng(seed).integers(-1, 2, xs.shape)
    model = lively(MODELS["llama"]())
    assert_matches_the_plain_pass(model, xs, ts, True, [len(text) for text in texts])
    prefixes = {tuple(text[: end + 1]) for text in texts for end in range(len(text))}
    assert tokens_computed(model) == len(prefixes)


def test_a_prefix_longer_than_a_tile_of_attention(compiled):
    xs = np.random.randint(0, 10, (3, 300))
    xs[1:, :200] = xs[0, :200]
    model = lively(MODELS["llama"]())
    assert_matches_the_plain_pass(model, xs, np.random.randint(-1, 10, xs.shape))
    assert tokens_computed(model) <= 500


def test_a_batch_with_almost_nothing_in_common_is_left_alone():
    ids = np.arange(60).reshape(2, 30)
    ids[1, 0] = 0
    assert find_shared_prefixes(ids.ravel(), fs.Sequences.of(ids)) is None


def test_attention_weights_cover_every_token():
    model = lively(MODELS["llama"]())
    model.predict(XS, LENGTHS)
    expected = [block.attention.weights() for block in model.stack.blocks]
    model.forward(XS, TS, True, LENGTHS)
    for block, wanted in zip(model.stack.blocks, expected, strict=True):
        assert_close(block.attention.weights(), wanted)


def test_dropout_gives_each_sequence_its_own_mask():
    model = fs.GPT(10, max_len=6, dropout=0.1, **SIZES)
    model.forward(XS, TS, True, LENGTHS)
    assert tokens_computed(model) == LENGTHS.sum()
    model.forward(XS, TS, False, LENGTHS)
    assert tokens_computed(model) == DISTINCT


class Centred(fs.Layer):
    """It takes no `seq`, but depends on the whole batch."""

    def forward(self, x):
        return x - x.mean(axis=0)

    def backward(self, dout):
        return dout - dout.mean(axis=0)


class Doubled(fs.Layer):
    tokenwise = True

    def forward(self, x):
        return 2 * x

    def backward(self, dout):
        return 2 * dout


class Clipped(Doubled):
    def backward(self, dout):
        return 2 * dout.clip(-1e-3, 1e-3)


@pytest.mark.parametrize(("kind", "count"), [(Centred, 22), (Doubled, DISTINCT), (Clipped, 22)])
def test_a_layer_of_your_own_must_declare_that_it_is_tokenwise(kind, count):
    block = fs.EncoderBlock.create(16, 4, 24, dropout=0.0, causal=True)
    model = lively(from_parts(block, kind()))
    assert_matches_the_plain_pass(model, XS, TS, True, LENGTHS)
    assert tokens_computed(model) == count
    assert (len(block.feed_forward.up.x) < count) == (kind is Doubled)


def test_check_gradients_accepts_shared_prefixes_and_finds_a_wrong_declaration():
    class Wrong(Centred):
        tokenwise = True

    xs = np.array([[1, 2, 3], [1, 5, 6]])
    fs.check_gradients(fs.Llama(8, d_model=4, n_heads=2, n_layers=1, d_ff=4), xs, xs + 1)
    with pytest.raises(AssertionError, match="declares that it is tokenwise"):
        fs.check_gradients(from_parts(Wrong()), xs, xs + 1)


def test_attention_that_is_not_causal_shares_nothing():
    model = lively(MODELS["llama"]())
    model.stack.blocks[0].attention.causal = False
    assert_matches_the_plain_pass(model, XS, TS, True, LENGTHS)
    assert tokens_computed(model) == LENGTHS.sum()


def test_a_subclass_that_reads_all_hidden_states_gets_them():
    class Mixing(fs.Llama):
        def decoder_forward(self, x, seq, needs_dx):
            self.states = super().decoder_forward(x, seq, needs_dx)
            return self.states

    model = lively(Mixing(10, **SIZES))
    model.predict(XS, LENGTHS)
    expected = model.states
    model.forward(XS, TS, True, LENGTHS)
    assert_close(model.states, expected)


@pytest.mark.parametrize("pattern", ["table", "stack", "stack.blocks.1", "stack.blocks.1.feed_forward", "*final_norm"])
def test_capture_records_every_token(pattern):
    model = lively(MODELS["llama"]())
    with fs.capture(model, pattern) as records:
        model.predict(XS, LENGTHS)
        (expected,) = records.values()
        model.forward(XS, TS, True, LENGTHS)
        (record,) = records.values()
    assert_close(record.output, expected.output)


def test_the_last_feed_forward_layer_gets_only_the_tokens_that_are_read(compiled):
    bert = lively(fs.Bert(10, head="sequence", n_classes=3, **SIZES))
    assert_matches_the_plain_pass(bert, XS, [0, 1, -1, 2, 1], XS > 0, None, False)
    assert [len(block.feed_forward.up.x) for block in bert.stack.blocks] == [22, 4]

    vit = lively(fs.ViT(image_size=8, patch_size=4, n_classes=3, **SIZES))
    pixels = normal(2, 3, 8, 8)
    assert_close(vit.predict(pixels), vit.output_layer.forward(vit.encode(pixels)[:, 0]))
    vit.forward(pixels, [0, 1])
    assert [len(block.feed_forward.up.x) for block in vit.stack.blocks] == [10, 2]


@pytest.mark.parametrize(("block", "shared"), [(0, 50), (1, 0)])
def test_an_auxiliary_loss_gets_every_token_or_is_refused(block, shared):
    class Penalty(fs.Layer):
        def forward(self, x):
            self.rows = len(x)
            fs.AuxiliaryLoss((x**2).mean())
            return x

    xs, ts = np.random.randint(23, size=(2, 4, 60))
    xs[:, :shared] = xs[0, :shared]
    ts[:, :52] = -1
    model = fs.Llama(23, d_model=16, n_heads=2, n_layers=2, d_ff=16)
    penalty = Penalty()
    model.replace(f"stack.blocks.{block}.feed_forward", lambda layer: fs.Sequential(layer, penalty))
    model.forward(xs, ts)
    assert penalty.rows == xs.size
    Penalty.tokenwise = True
    with pytest.raises(ValueError, match="must not set tokenwise"):
        model.forward(xs, ts)
