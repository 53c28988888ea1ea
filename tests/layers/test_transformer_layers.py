import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close, assert_same_bits, f32, normal
from tests.layers.catalog import EXAMPLES, both_passes
from tests.models import plain_transformer as plain


def test_layer_norm_keeps_small_differences_between_large_values(either_backend):
    out = fastseq.LayerNorm(np.ones(4, "f"), np.zeros(4, "f")).forward(f32([[10000, 10001, 10002, 10003], [0.1] * 4]))
    assert_close(out[0], [-1.342, -0.447, 0.447, 1.342], 1e-3)
    assert not out[1].any()


@pytest.mark.parametrize("activation", plain.ACTIVATIONS)
def test_activations_are_exact_enough_to_tell_the_gelus_apart(activation, each_isa):
    x, one, zero = np.linspace(-9, 9, 1001, dtype="f")[:, None], np.ones((1, 1), "f"), np.zeros(1, "f")
    out = fastseq.FeedForward(one, zero, one, zero, activation).forward(x)
    assert_close(out, plain.ACTIVATIONS[activation](x.astype(float)), 3e-7)


@pytest.mark.parametrize("width", [6, 7])
def test_sinusoids(width):
    layer = fastseq.SinusoidalPositions()
    for start, steps in (0, 3), (0, 40), (35, 5):
        out = layer.forward(np.zeros((2, steps, width), "f"), start)
        assert_close(out[1], plain.positions(40, width)[start : start + steps], 1e-6)


def test_learned_positions_end_where_their_table_does():
    layer = fastseq.LearnedPositions(normal(5, 2))
    assert_same_bits([layer.forward(np.zeros((1, 2, 2)), 3)[0]], [layer.W[3:]])
    with pytest.raises(ValueError, match="reaches position 5, but W has rows for only 5"):
        layer.forward(np.zeros((1, 3, 2)), 3)


@pytest.mark.parametrize(("cross", "causal"), [(False, False), (False, True), (True, False)])
def test_multi_head_attention_follows_its_equations(cross, causal, either_backend):
    weights, xs, memory = EXAMPLES["MultiHeadAttention"].weights(), normal(2, 3, 4), normal(2, 5, 4)
    layer = fastseq.MultiHeadAttention(*weights, 2, causal)
    out = layer.forward(xs, memory if cross else None)
    for n in range(2):
        expected, maps = plain.attention(xs[n], memory[n] if cross else xs[n], *weights, 2, causal)
        assert_close(out[n], expected)
        assert_close(layer.weights()[n], maps)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_a_stack_ignores_padding_even_if_it_is_nan(pre_norm, either_backend):
    stack = fastseq.DecoderStack.create(2, 8, 2, 16, pre_norm=pre_norm)
    stack.train_flg, lengths, memory_lengths = False, [4, 1, 0], [2, 5, 3]
    xs, memory, dout = normal(3, 4, 8), normal(3, 5, 8), normal(3, 4, 8)
    for n in range(3):
        xs[n, lengths[n] :] = dout[n, lengths[n] :] = memory[n, memory_lengths[n] :] = np.nan
    out, (dxs, dmemory) = stack.forward(xs, memory, lengths, memory_lengths), stack.backward(dout)
    maps, rest = stack.blocks[1].cross_attention.weights(), [grad.copy() for grad in stack.grads]
    for n, (T, S) in enumerate(zip(lengths, memory_lengths, strict=True)):
        alone = stack.forward(xs[[n], :T], memory[[n], :S]), *stack.backward(dout[[n], :T])
        for padded, (expected,) in zip((out, dxs, dmemory), alone, strict=True):
            assert_close(padded[n, : len(expected)], expected)
            assert not padded[n, len(expected) :].any()
        assert_close(maps[n, :, :T, :S], stack.blocks[1].cross_attention.weights()[0])
        rest = [total - grad for total, grad in zip(rest, stack.grads, strict=True)]
    assert max(np.abs(grad).max() for grad in rest) < 1e-4


@pytest.mark.parametrize("pre_norm", [False, True])
def test_a_stack_equals_its_blocks_in_turn(pre_norm, compiled):
    stack, xs = fastseq.EncoderStack.create(3, 8, 2, 16, dropout=0.3, pre_norm=pre_norm), normal(2, 5, 8)
    np.random.seed(1)
    expected = stack.forward(xs)
    np.random.seed(1)
    for layer in [*stack.blocks, stack.final_norm][: 3 + pre_norm]:
        xs = layer.forward(xs)
    assert_close(xs, expected)


def test_parts_that_cannot_be_joined_are_refused():
    block, wide = fastseq.EncoderBlock.create(4, 2, 8), fastseq.EncoderBlock.create(6, 2, 8)
    for make, message in [
        (lambda: fastseq.EncoderStack([block, block]), "given twice"),
        (lambda: fastseq.EncoderStack([block, wide]).forward(normal(2, 3, 4)), "xs has shape"),
        (lambda: fastseq.EncoderStack([]), "one or more"),
        (lambda: fastseq.EncoderBlock(block.attention, block.feed_forward, block.norms[:1]), "list of 2 LayerNorms"),
        (lambda: fastseq.EncoderBlock(block.attention, np.tanh, block.norms), "feed_forward must be a layer"),
        (lambda: fastseq.Sequential(fastseq.ReLU), "not the class ReLU"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()


def test_rms_norm_follows_its_equation(either_backend):
    x, gamma = 3 + normal(5, 19), normal(19)
    assert_close(fastseq.RMSNorm(gamma, 0.25).forward(x), gamma * x / np.sqrt((x**2).mean(1, keepdims=True) + 0.25))


@pytest.mark.parametrize("activation", plain.ACTIVATIONS)
def test_a_gated_layer_and_an_activation_layer_follow_their_equations(activation, either_backend):
    W1, b1, W2, b2 = EXAMPLES["GatedFeedForward"].weights()
    x = normal(3, 4)
    gate, values = np.hsplit(x @ W1 + b1, 2)
    activated = plain.ACTIVATIONS[activation](gate)
    assert_close(fastseq.Fresh(4).activation(activation).forward(gate), activated)
    assert_close(fastseq.GatedFeedForward(W1, b1, W2, b2, activation).forward(x), activated * values @ W2 + b2)


def test_alibis_slopes_are_the_papers():
    assert list(fastseq.ALiBi(8).slopes) == [2.0**-i for i in range(1, 9)]
    assert_close(fastseq.ALiBi(12).slopes[8:], [2**-0.5, 2**-1.5, 2**-2.5, 2**-3.5])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_grouped_attention_with_rotary_positions_and_alibi_follows_its_equations(causal, key_heads, either_backend):
    options = {"n_kv_heads": key_heads, "head_width": 6, "scale": 0.3}
    parts = {"rotary": fastseq.RotaryPositions(6, 100), "score_bias": fastseq.ALiBi(4)}
    layer = fastseq.Fresh(5, 0.5, bias=False).attention(4, causal, **options, **parts)
    xs, lengths = normal(2, 70, 5), [70, 9]
    seq = fastseq.Sequences.of(xs, lengths)
    out = seq.unpack(layer.forward(seq.pack(xs), seq=seq))
    for n, T in enumerate(lengths):
        expected = plain.grouped_attention(xs[n, :T], *layer.params, 4, key_heads, 0.3, 100, causal)
        assert_close(out[n, :T], expected)


def test_a_learned_score_bias_gets_its_gradient(compiled):
    class ByDistance(fastseq.Layer):
        def forward(self, distances):
            self.rows = np.clip(distances, -2, 2) + 2
            return self.params[0][self.rows].T

        def backward(self, dout):
            self.grads[0][...] = 0
            np.add.at(self.grads[0], self.rows, dout.T)

    fresh = fastseq.Fresh(4)
    block = fastseq.Residual(fresh.attention(2, True, score_bias=ByDistance(table=normal(5, 2))), fresh.norm())
    fastseq.check_gradients(block, normal(3, 6, 4), lengths=[6, 1, 4])
    fastseq.check_decoding(fastseq.LanguageModel(fresh.table(5), block), np.arange(12).reshape(2, 6) % 5)


@pytest.mark.parametrize("name", ["Affine", "LayerNorm", "FeedForward", "GatedFeedForward", "MultiHeadAttention"])
def test_a_bias_of_none_acts_as_zeros_and_is_no_weight(name, either_backend):
    example = EXAMPLES[name]
    is_bias = [weight_name.startswith("b") for weight_name in example.weight_shapes]
    weights = list(zip(is_bias, example.weights(), strict=True))
    zeroed = example.make(*(0 * weight if bias else weight for bias, weight in weights))
    expected = both_passes(zeroed, example.arguments())
    expected = expected[: -len(weights)] + [g for g, bias in zip(zeroed.grads, is_bias, strict=True) if not bias]
    results = both_passes(example.make(*(None if bias else weight for bias, weight in weights)), example.arguments())
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_mean_pooling_ignores_padding_even_if_it_is_nan(either_backend):
    xs, mask = normal(3, 4, 2), np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]])
    xs[mask == 0] = np.nan
    layer = fastseq.MeanPooling()
    assert_close(layer.forward(xs, mask), [xs[0, [0, 2, 3]].mean(axis=0), [0, 0], xs[2].mean(axis=0)])
    assert_close(layer.backward(np.full((3, 2), 12))[:, :, 0], [[4, 0, 4, 4], [0, 0, 0, 0], [3, 3, 3, 3]])


def test_the_squared_error_never_broadcasts_its_targets(either_backend):
    layer = fastseq.MeanSquaredError()
    assert_close(layer.forward(f32([[1], [4]]), [0, 1]), 5)
    with pytest.raises(ValueError, match=r"t has shape \(2, 1\), but \(2,\) is needed"):
        layer.forward(f32([1, 4]), [[0], [1]])
