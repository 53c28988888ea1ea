"""`Layer`: its lists and names, freezing, swapping parts, and the two modes."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import fastseq
from fastseq.backends import cpu
from tests.helpers import assert_close, assert_same_bits, normal
from tests.layers.own_parts import Gain, Linear, SquaredReLU
from tests.models.catalog import FAMILIES, TS, XS, both_passes

BATCH = FAMILIES["gpt"].batch()


def same_arrays(found, expected):
    return list(map(id, found)) == list(map(id, expected))


def affine():
    return fastseq.Affine(normal(4, 4), normal(4))


@pytest.fixture
def gpt():
    return FAMILIES["gpt"].model()


def test_weights_are_its_own_and_then_those_of_its_attributes():
    holder = fastseq.Layer(gain=normal(4), absent=None)
    holder.first = affine()
    holder.others = [Linear(normal(4, 4), normal(4)), {"deep": (fastseq.MatMul(normal(4, 4)),)}]
    holder.again = holder.first
    holder.parent = holder
    names = ["gain", "first.W", "first.b", "others.0.params.0", "others.0.params.1", "others.1.deep.0.W"]
    assert list(holder.named_params()) == names
    assert list(holder.named_layers()) == ["first", "others.0", "others.1.deep.0"]
    del holder.others
    assert same_arrays(holder.params[1:], holder.first.params)


def test_a_layer_in_a_books_style_gets_the_weight_that_is_assigned():
    chain = fastseq.Sequential(Linear(normal(4, 4), normal(4)))
    chain.params[0] = np.zeros((4, 4), np.float32)
    assert_close(chain.forward(normal(1, 4))[0], chain.params[1])


def test_a_stack_that_is_assigned_is_the_one_that_trains(gpt, compiled):
    old = gpt.stack
    gpt.stack = fastseq.EncoderStack.create(1, 4, 2, 6, causal=True, pre_norm=True)
    before = copy.deepcopy([*old.params, *gpt.stack.params])
    fastseq.fit(gpt, fastseq.Adam(), [BATCH.inputs], fastseq.TrainingPlan(max_steps=2), progress=False)
    moved = [(x != y).any() for x, y in zip([*old.params, *gpt.stack.params], before, strict=True)]
    assert moved == [False] * len(old.params) + [True] * len(gpt.stack.params)


class ListedByHand(fastseq.BaseModel):
    """As in the book: no super().__init__, lists built up by hand, and its own use of names that `Layer` has."""

    def __init__(self):
        self.layers = [affine(), Linear(normal(4, 4), normal(4))]
        self.unlisted = affine()
        self.params, self.grads = [], []
        for layer in reversed(self.layers):
            self.params += layer.params
            self.grads += layer.grads
        self.loss = fastseq.MeanSquaredError()
        self.trainable = True

    def freeze(self):
        raise AssertionError("fastseq called a method that is the user's own")

    set_training = named_params = replace = freeze

    def forward(self, x, t):
        for layer in self.layers:
            x = layer.forward(x)
        return self.loss.forward(x, t)

    def backward(self, dout=1):
        for layer in self.loss, *reversed(self.layers):
            dout = layer.backward(dout)


def test_a_model_in_the_books_style_keeps_its_lists_and_its_names(tmp_path, compiled):
    model = ListedByHand()
    assert same_arrays(model.params, [*model.layers[1].params, *model.layers[0].params])
    batch = normal(8, 4), normal(8, 4)
    before = model.forward(*batch)
    plan = fastseq.TrainingPlan(max_steps=20)
    fastseq.fit(model, fastseq.Adam(0.05), [batch], plan, valid=[batch], out=tmp_path, progress=False)
    other = ListedByHand()
    other.load_params(tmp_path / "model.safetensors")
    assert other.forward(*batch) == model.forward(*batch) < before / 2


def test_lists_that_were_made_by_hand_follow_a_part_that_is_frozen_by_itself():
    model = ListedByHand()
    for change in model.layers[0].freeze, model.layers[0].unfreeze:
        change()
        assert same_arrays(model.grads, [*model.layers[1].grads, *model.layers[0].grads])
    fastseq.Layer.freeze(model)
    model.layers[0].unfreeze()
    assert same_arrays(fastseq.Layer.trainable(model).params, model.layers[0].params)


def test_a_pattern_is_a_glob_or_a_layers_name(gpt):
    def trained():
        return [name for name, grad in gpt.named_grads().items() if any(grad is x for x in gpt.trainable().grads)]

    gpt.freeze()
    assert gpt.is_frozen() and trained() == []
    gpt.unfreeze("*.norms.1.gamma")
    gpt.unfreeze("stack.final_norm")
    assert trained() == [f"stack.blocks.{i}.norms.1.gamma" for i in (0, 1)] + [
        f"stack.final_norm.{name}" for name in ("gamma", "beta")
    ]
    with pytest.raises(ValueError, match=r"'stak' matches no weight; some of the names are table\.W"):
        gpt.freeze("stak")


def test_freezing_one_use_of_a_tied_weight_freezes_the_other():
    model = FAMILIES["better_rnnlm"].model()
    model.freeze("layers.0")
    assert [x.shape for x in model.trainable().params if 7 in x.shape] == [(7,)]


def test_trainable_may_be_asked_twice(compiled):
    model = FAMILIES["better_rnnlm"].model()
    both_passes(model, FAMILIES["better_rnnlm"].batch())
    first = copy.deepcopy(model.trainable().grads)
    assert_same_bits(model.trainable().grads, first)


def test_a_frozen_gradient_takes_no_memory_and_stays_frozen_in_a_copy(gpt):
    gpt.freeze("table")
    for model in gpt, copy.deepcopy(gpt), pickle.loads(pickle.dumps(gpt)):
        assert model.grads[0].strides == (0, 0) and not model.grads[0].any()
        assert len(model.trainable().params) == len(gpt.params) - 1


def test_what_a_layer_writes_to_a_frozen_gradient_is_dropped(compiled):
    chain = fastseq.Sequential(affine(), Linear(normal(4, 4), normal(4)))
    chain.freeze("layers.1")
    chain.backward(chain.forward(normal(3, 4)))
    assert [grad.any() for grad in chain.grads] == [True, True, False, False]


def test_backward_forms_no_frozen_product_and_stops_at_the_lowest_layer_that_trains(gpt, monkeypatch, compiled):
    wanted = []
    real = cpu.affine_backward

    def spy(x, W, dout, dW, *rest):
        wanted.append(dW is not None)
        return real(x, W, dout, dW, *rest)

    monkeypatch.setattr(cpu, "affine_backward", spy)
    gpt.freeze()
    gpt.unfreeze("stack.blocks.1.attention.qkv")
    both_passes(gpt, BATCH)
    assert wanted == [False, False, False, True]


def test_unfreezing_between_the_passes_is_refused(gpt):
    gpt.freeze("table")
    gpt.freeze("positions")
    gpt.forward(XS, TS)
    gpt.unfreeze()
    with pytest.raises(RuntimeError, match="TokenTable has since run again or been changed"):
        gpt.backward()


def test_replace_swaps_every_match_or_none(gpt, compiled):
    expected = both_passes(gpt, BATCH)
    params = list(gpt.params)
    made = iter([affine(), "no layer"])
    with pytest.raises(TypeError, match=r"what make gave for stack\.blocks\.1\.attention\.out_proj must be a layer"):
        gpt.replace("*.attention.out_proj", lambda old: next(made))
    assert same_arrays(gpt.params, params)

    for part in "attention.qkv", "attention.out_proj", "feed_forward.up", "feed_forward.down":
        gpt.replace(f"stack.blocks.*.{part}", lambda old: Linear(*old.params))
    assert sum(isinstance(layer, Linear) for layer in gpt.named_layers().values()) == 8
    for result, wanted in zip(both_passes(gpt, BATCH), expected, strict=True):
        assert_close(result, wanted)
    fastseq.check_decoding(gpt, XS)


def test_replace_mends_lists_that_were_made_by_hand():
    model = ListedByHand()
    fastseq.Layer.replace(model, "layers.0", lambda old: Gain(normal(4)))
    assert same_arrays(model.params, [*model.layers[1].params, *model.layers[0].params])
    assert same_arrays(model.grads, [*model.layers[1].grads, *model.layers[0].grads])


def test_a_part_that_ran_again_or_was_swapped_refuses_the_backward(gpt):
    block = gpt.stack.blocks[0]
    gpt.forward(XS, TS)
    block.feed_forward.forward(normal(15, 4))
    with pytest.raises(RuntimeError, match="its FeedForward has since run again or been changed"):
        gpt.backward()
    gpt.forward(XS, TS)
    block.feed_forward = SquaredReLU()
    with pytest.raises(RuntimeError, match="since run again or been changed"):
        gpt.backward()


def test_no_dropout_gives_each_part_its_own_flag_back(gpt):
    def flags():
        return [layer.train_flg for layer in (gpt, *gpt.named_layers().values()) if hasattr(layer, "train_flg")]

    gpt.stack.blocks[1].train_flg = False
    before = flags()
    assert set(before) == {True, False}
    with pytest.raises(ZeroDivisionError), fastseq.no_dropout(gpt):
        assert not any(flags())
        assert gpt.forward(XS, TS) == gpt.forward(XS, TS, train_flg=False)
        raise ZeroDivisionError
    assert flags() == before
    gpt.set_training(True)
    assert all(flags())


def test_no_backward_keeps_no_input_and_holds_for_one_thread(compiled):
    block = fastseq.EncoderBlock.create(4, 2, 6)
    other = affine()
    xs = normal(2, 3, 4)
    watched = weakref.ref(xs)
    with fastseq.no_backward():
        out = block.forward(xs)
        thread = threading.Thread(target=other.forward, args=[out])
        thread.start()
        thread.join()
    del xs
    assert watched() is None
    assert other.backward(out).shape == out.shape
    with pytest.raises(RuntimeError, match=r"outside no_backward\(\)"):
        block.backward(out)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_deleted_model_frees_its_weights_at_once(name):
    model = FAMILIES[name].model()
    both_passes(model, FAMILIES[name].batch())
    watched = weakref.ref(model.params[-1])
    gc.disable()
    try:
        del model
        assert watched() is None
    finally:
        gc.enable()
