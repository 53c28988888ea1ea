"""A part or a weight that stands in two places gives the right gradient, or is refused."""

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_same_bits, normal
from tests.layers.own_parts import Relay, SquaredReLU
from tests.models.catalog import FAMILIES, SIZES, TS, XS, V


def both_passes(model):
    model.forward(XS, TS)
    model.backward()


def test_each_block_gets_its_own_copy_of_an_activation(compiled):
    model = fastseq.GPT(V, activation=SquaredReLU(), init_std=0.5, **SIZES)
    both_passes(model)
    fastseq.check_gradients(model, XS, TS)


@pytest.mark.parametrize("path", ["feed_forward", "feed_forward.up", "attention.qkv"])
@pytest.mark.parametrize("share", [lambda part: [Relay(part), Relay(part)], lambda part: [Relay(part)] * 2])
def test_one_layer_in_two_blocks_is_refused(path, share):
    model = FAMILIES["gpt"].model()
    shared = iter(share(model.named_layers()[f"stack.blocks.0.{path}"]))
    model.replace(f"stack.blocks.?.{path}", lambda old: next(shared))
    with pytest.raises((RuntimeError, ValueError), match=r"only one (place|forward)"):
        both_passes(model)


def test_so_is_one_that_a_recurrent_model_lists_twice():
    model = FAMILIES["better_rnnlm"].model()
    model.layers[3] = model.layers[1]
    with pytest.raises(RuntimeError, match="stands twice"):
        both_passes(model)


def test_what_has_nothing_to_remember_may_be_shared():
    fresh = fastseq.Fresh(4)
    options = {"rotary": fastseq.RotaryPositions(2), "score_bias": fastseq.ALiBi(2)}
    blocks = [fastseq.Residual(fresh.attention(2, True, **options), fresh.norm()) for _ in range(2)]
    model = fastseq.LanguageModel(fresh.table(V), fastseq.Stack(blocks))
    fastseq.check_gradients(model, XS, TS)
    assert model.start_decoding(XS).cache is not None


def test_a_repeated_block_decodes_without_the_cache(compiled):
    model = FAMILIES["gpt"].model()
    model.stack.blocks.append(model.stack.blocks[0])
    fastseq.check_decoding(model, XS)


@pytest.mark.parametrize("kind", [fastseq.TokenTable, fastseq.Embedding])
def test_an_output_layer_may_hold_the_table(kind):
    table = kind(normal(V, 4))
    output = fastseq.Sequential(fastseq.Fresh(4).norm(), fastseq.TiedOutput(table))
    fastseq.check_gradients(fastseq.LanguageModel(table, fastseq.Tanh(), output), XS, TS)


def test_a_lookup_that_would_overwrite_the_tied_gradient_is_refused():
    table = fastseq.Embedding(normal(V, 4))
    with pytest.raises(RuntimeError, match="TiedLookup"):
        fastseq.check_gradients(fastseq.Sequential(table, fastseq.TiedOutput(table)), XS)
    fastseq.check_gradients(fastseq.Sequential(fastseq.TiedLookup(table), fastseq.TiedOutput(table)), XS)


def test_so_may_the_last_layer_of_a_chain():
    table = fastseq.TokenTable(normal(V, 4), normal(V))
    fastseq.check_gradients(fastseq.Sequential(table, fastseq.Tanh(), fastseq.TiedOutput(table)), XS)


def test_two_outputs_cannot_share_one_pass_of_a_loss(compiled):
    loss = fastseq.TimeSoftmaxWithLoss()
    first, second = (fastseq.OutputLoss(fastseq.Affine(normal(4, V)), loss) for _ in range(2))
    first.forward(normal(3, 5, 4), TS)
    second.forward(normal(3, 5, 4), TS)
    with pytest.raises(RuntimeError, match="TimeSoftmaxWithLoss has since run again"):
        first.backward()


def test_a_weight_stays_still_if_one_of_its_uses_is_frozen(compiled):
    model = FAMILIES["better_rnnlm"].model()
    before = model.params[0].copy()
    model.layers[0].freeze()
    both_passes(model)
    fastseq.SGD(1.0).update(model.params, model.grads)
    assert_same_bits(model.params[:1], [before])


class WithOwnHead(fastseq.Bert):
    def __init__(self):
        super().__init__(V, head="none", **SIZES)
        self.classifier = fastseq.Affine(normal(4, V), normal(V))
        self.loss = fastseq.TimeSoftmaxWithLoss()

    def forward(self, ids, ts):
        return self.loss.forward(self.classifier.forward(self.encode(ids)), ts)

    def backward(self, dout=1):
        self.encode_backward(self.classifier.backward(self.loss.backward(dout)))


def test_a_subclass_may_run_its_own_parts_between_the_passes(compiled):
    model = WithOwnHead()
    both_passes(model)
    both_passes(model)
    fastseq.check_gradients(model, XS, TS)


def test_a_file_from_before_a_subclasss_parts_were_listed_loads(tmp_path):
    plain = fastseq.Bert(V, head="none", **SIZES)
    plain.save_params(tmp_path / "old.safetensors")
    model = WithOwnHead()
    with pytest.warns(UserWarning, match="no weights for the layers added to this model, such as classifier.W"):
        model.load_params(tmp_path / "old.safetensors")
    assert_same_bits(model.params[:-2], plain.params)


def test_a_subclass_may_use_the_names_that_the_first_release_left_free(compiled):
    class Attention(fastseq.MultiHeadAttention):
        def forward(self, xs):
            self.head_width = self.n_kv_heads = "mine"
            self.out = super().forward(xs)
            return self.out

    layer = Attention(normal(4, 12), None, normal(4, 4), None, 2)
    assert np.isfinite(layer.backward(layer.forward(normal(2, 3, 4)))).all()
