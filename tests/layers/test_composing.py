"""Chains and blocks take any part: they fuse it when it is stock, and call it when it is not."""

import numpy as np
import pytest

import fastseq
from fastseq.backends.cpu import _fastseq_kernels as kernels
from tests.helpers import assert_close, lively, normal
from tests.layers.catalog import both_passes
from tests.layers.own_parts import Linear, Relay, RunningSum, SquaredReLU
from tests.models import catalog
from tests.models.catalog import FAMILIES, LENGTHS, XS

ROW_WISE = ["*.norms.0", "*.norms.1", "*.feed_forward", "*.feed_forward.up", "*.down", "*.qkv", "*.attention.out_proj"]


def assert_all_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-4)


@pytest.mark.parametrize("name", ["gpt", "bert_masked", "transformer", "transformer_two_tables", "xl"])
@pytest.mark.parametrize("pattern", ROW_WISE)
def test_a_part_that_is_called_gives_what_it_gives_fused(name, pattern, compiled):
    family = FAMILIES[name]
    model = family.model()
    expected = catalog.both_passes(model, family.batch())
    model.replace(pattern, Relay)
    assert_all_close(catalog.both_passes(model, family.batch()), expected)


@pytest.mark.parametrize("name", ["gpt", "bert_token", "transformer", "llama_style"])
def test_so_does_a_table_that_is_used_several_times(name, compiled):
    family = FAMILIES[name]
    model = family.model()
    expected = catalog.both_passes(model, family.batch())
    model.replace("table", Relay)
    assert_all_close(catalog.both_passes(model, family.batch()), expected)


@pytest.mark.parametrize("kind", [fastseq.LayerNorm, fastseq.Affine, fastseq.GELU])
def test_an_override_or_a_patch_is_never_ignored(kind, compiled):
    class Doubled(kind):
        def forward(self, x):
            return 2 * super().forward(x)

        def backward(self, dout):
            return super().backward(2 * dout)

    fresh = fastseq.Fresh(4)
    block = fastseq.Residual(fastseq.Sequential(fresh.affine(4, 6), fastseq.GELU(), fresh.affine(6, 4)), fresh.norm())
    xs = normal(2, 3, 4)
    stock = block.forward(xs)
    name, part = next(item for item in block.named_layers().items() if type(item[1]) is kind)
    part.forward = lambda x: 2 * kind.forward(part, x)
    patched = block.forward(xs)
    block.replace(name, lambda old: Doubled(*old.params))
    assert_close(block.forward(xs), patched)
    assert np.abs(patched - stock).max() > 0.01
    fastseq.check_gradients(block, xs)


def test_an_own_part_leaves_its_neighbours_on_their_fused_kernels():
    def calls(stack):
        before = kernels.call_count()
        both_passes(stack, [normal(2, 3, 4)])
        return kernels.call_count() - before

    stack = fastseq.EncoderStack.create(2, 4, 2, 6)
    stock = calls(stack)
    stack.replace("*.feed_forward", Relay)
    assert calls(stack) == stock


def test_a_stack_may_mix_its_kinds_of_block(compiled):
    fresh = fastseq.Fresh(4)
    blocks = [
        fastseq.EncoderBlock.create(4, 2, 6, pre_norm=True),
        fastseq.EncoderBlock.create(4, 2, 6),
        fastseq.Residual(fresh.gated_feed_forward(6, SquaredReLU()), None, 0.2),
        Linear(normal(4, 4), normal(4)),
        fastseq.Residual(fresh.affine(4, 4), fresh.rms_norm(), pre_norm=False),
    ]
    stack = lively(fastseq.Stack(blocks, fresh.norm()))
    xs = normal(3, 5, 4)
    fastseq.check_gradients(stack, xs, LENGTHS)
    stack.train_flg = False
    expected = stack.forward(xs)
    for layer in *blocks, stack.final_norm:
        xs = layer.forward(xs)
    assert_close(xs, expected)


def time_layers():
    def cell(gates, units=4):
        return normal(4, gates * units) / 2, normal(units, gates * units) / 2, normal(gates * units)

    class Subclassed(fastseq.TimeGRU):
        def forward(self, xs):
            return super().forward(xs)

    return {
        "rnn": fastseq.TimeRNN(*cell(1)),
        "gru": fastseq.TimeGRU(*cell(3)),
        "lstm": fastseq.TimeLSTM(*cell(4)),
        "affine": fastseq.TimeAffine(*cell(1)[1:]),
        "subclass": fastseq.OverTime(Subclassed(*cell(3))),
        "wrapped": fastseq.OverTime(RunningSum()),
        "two_way": fastseq.TimeBiLSTM(*cell(4, 2), *cell(4, 2)),
    }


@pytest.mark.parametrize("name", time_layers())
def test_a_layer_over_time_sees_each_sequence_alone(name, compiled):
    fresh = fastseq.Fresh(4)
    block = fastseq.Residual(time_layers()[name], fresh.norm())
    xs = normal(3, 5, 4)
    out = block.forward(xs, LENGTHS)
    for n, T in enumerate(LENGTHS):
        assert_close(out[n, :T], xs[n, :T] + block.layer.forward(block.norm.forward(xs[[n], :T]))[0])
    fastseq.check_gradients(block, xs, LENGTHS)
    if name != "two_way":
        fastseq.check_decoding(fastseq.LanguageModel(fresh.table(catalog.V), block), XS)


def test_cross_attention_may_be_a_layer_that_knows_nothing_of_rows(compiled):
    class OnBatches(Relay):
        def forward(self, xs, memory, mask=None):
            return self.layer.forward(xs, memory, mask)

    family = FAMILIES["transformer"]
    model = family.model()
    sources = catalog.padded(XS, LENGTHS)
    expected = catalog.both_passes(model, family.batch())
    found = fastseq.beam_search(model, sources, 0, 1, 5)
    model.replace("*.cross_attention", OnBatches)
    assert_all_close(catalog.both_passes(model, family.batch()), expected)
    assert model.start_decoding(sources).cache is None
    assert [best.ids for (best,) in fastseq.beam_search(model, sources, 0, 1, 5)] == [best.ids for (best,) in found]


def test_residuals_around_cross_attention_are_a_decoder_block(compiled):
    block = lively(fastseq.DecoderBlock.create(4, 2, 6, dropout=0.0, pre_norm=True))
    arguments = [normal(3, 5, 4), normal(3, 6, 4), LENGTHS, np.array([1, 6, 3])]
    expected = both_passes(block, arguments)
    layers = block.attention, fastseq.CrossAttention(block.cross_attention), block.feed_forward
    assert_all_close(
        both_passes(fastseq.DecoderStack(list(map(fastseq.Residual, layers, block.norms))), arguments), expected
    )


@pytest.mark.parametrize("name", ["gpt", "llama_style", "alibi"])
def test_stock_parts_decode_from_the_cache(name):
    assert FAMILIES[name].model().start_decoding(XS).cache is not None


def test_a_part_that_drifts_to_float64_leaves_the_block_on_the_kernels(compiled):
    block = fastseq.Residual(Linear(normal(4, 4, dtype=float), normal(4)), fastseq.Fresh(4).norm())
    assert [x.dtype for x in both_passes(block, [normal(2, 3, 4)])[:2]] == [np.float32] * 2


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("forward", lambda x: None, "SquaredReLU.forward returned None.*lack a return"),
        ("forward", lambda x: x[:, :1], r"SquaredReLU.forward has shape \(6, 1\), but \(6, 4\)"),
        ("backward", lambda dout: None, "SquaredReLU.backward is None"),
    ],
)
def test_a_parts_bad_result_is_named(method, fault, message):
    block = fastseq.Residual(SquaredReLU(), fastseq.Fresh(4).norm())
    setattr(block.layer, method, fault)
    with pytest.raises((TypeError, ValueError), match=message):
        both_passes(block, [normal(2, 3, 4)])


def test_a_layer_that_wants_steps_is_told_of_the_wrapper():
    class WantsSteps(SquaredReLU):
        def forward(self, xs):
            _, _, _ = xs.shape

    with pytest.raises(ValueError, match="WantsSteps got packed tokens"):
        fastseq.Residual(WantsSteps()).forward(normal(2, 3, 4))


def test_a_wrapped_layer_gets_its_lengths_even_without_padding():
    class Told(RunningSum):
        def forward(self, xs, lengths):
            return xs * lengths[:, None, None]

    assert_close(fastseq.Stack([fastseq.OverTime(Told())]).forward(np.ones((2, 3, 1))), np.full((2, 3, 1), 3))


def test_cross_attention_that_never_reads_the_memory_is_refused():
    model = FAMILIES["transformer"].model()
    scores = model.predict(XS, XS)
    model.replace("*.cross_attention", fastseq.Sequential)
    with pytest.raises(ValueError, match="never read the memory; wrap the attention inside it in CrossAttention"):
        model.predict(XS, XS)
    model.replace("*.cross_attention.layers.0", fastseq.CrossAttention)
    assert_close(model.predict(XS, XS), scores)


def test_the_books_attention_attends_to_the_memory(compiled):
    xs, memory, lengths = normal(3, 5, 4), normal(3, 6, 4), np.array([1, 6, 3])
    stack = fastseq.DecoderStack([fastseq.CrossAttention(fastseq.TimeAttention())])
    assert_close(stack.forward(xs, memory, None, lengths), fastseq.TimeAttention().forward(memory, xs, lengths))
    fastseq.check_gradients(stack, xs, memory, LENGTHS, lengths)


def test_backward_may_stop_inside_a_subclassed_block(compiled):
    class Passing(fastseq.EncoderBlock):
        def forward(self, x, **options):
            return super().forward(x, **options)

    family = FAMILIES["gpt"]
    model = family.model()
    model.replace("stack.blocks.1", lambda old: Passing(old.attention, old.feed_forward, old.norms, 0.1, True))
    expected = catalog.both_passes(model, family.batch())
    for pattern in "table", "positions", "stack.blocks.0":
        model.freeze(pattern)
    assert_all_close(catalog.both_passes(model, family.batch())[-14:], expected[-14:])


def test_an_override_does_not_inherit_the_cache(compiled):
    class Summing(fastseq.Tanh):
        def forward(self, x, *, seq):
            return seq.pack(seq.unpack(x).cumsum(axis=1))

    fastseq.check_decoding(fastseq.LanguageModel(fastseq.Fresh(4).table(catalog.V), Summing()), XS)


def test_relative_attention_with_no_memory_still_decodes_from_its_context(compiled):
    fresh = fastseq.Fresh(4)
    fastseq.check_decoding(fastseq.LanguageModel(fresh.table(catalog.V), fresh.relative_attention(2)), XS)


def test_slips_in_using_a_language_model_are_named():
    fresh = fastseq.Fresh(4)
    with pytest.raises(TypeError, match="train_flg must be True or False"):
        FAMILIES["gpt"].model().forward(XS, XS, [5, 2, 4])
    with pytest.raises(ValueError, match=r"output_layer has shape \(4, 9\), but \(D, 7\)"):
        fastseq.LanguageModel(fresh.table(7), fresh.norm(), fresh.affine(4, 9)).predict(XS)
    with pytest.raises(ValueError, match="a layer that pools goes after it"):
        fastseq.Stack([fastseq.MeanPooling()]).forward(normal(3, 5, 4))
    cache = fastseq.Cache(1)
    cache.states[fastseq.Tanh()] = {"last": np.ones(1)}
    with pytest.raises(TypeError, match=r"what Tanh keeps in cache\.states must be an array"):
        cache.select([0])
