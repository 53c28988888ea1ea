import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close, assert_same_bits, f32, normal
from tests.layers.catalog import EXAMPLES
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
    class Mine(fastseq.FeedForward):
        def forward(self, x):
            return -super().forward(x)

    block, wide = fastseq.EncoderBlock.create(4, 2, 8), fastseq.EncoderBlock.create(6, 2, 8)
    for make, message in [
        (lambda: fastseq.EncoderStack([block, block]), "given twice"),
        (lambda: fastseq.EncoderStack([block, wide]), "does not have the width 4"),
        (lambda: fastseq.EncoderStack([]), "one or more"),
        (lambda: fastseq.DecoderStack([block]), "must be a DecoderBlock"),
        (lambda: fastseq.EncoderStack([block, fastseq.EncoderBlock.create(4, 2, 8, pre_norm=True)]), "all pre-norm"),
        (lambda: fastseq.EncoderBlock(block.attention, block.feed_forward, block.norms[:1]), "list of 2 LayerNorms"),
        (lambda: fastseq.EncoderBlock(block.attention, Mine(*block.feed_forward.params), block.norms), "overrides"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()


def test_a_fused_part_cannot_be_swapped():
    with pytest.raises(AttributeError, match="build a new one"):
        fastseq.EncoderBlock.create(4, 2, 4).feed_forward = None
