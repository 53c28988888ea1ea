"""A gradient is this step's, and complete."""

import copy
from itertools import product

import numpy as np
import pytest

import fastseq
from tests.helpers import FIXTURES, assert_close, assert_same_bits, normal
from tests.layers.own_parts import Linear
from tests.models.catalog import FAMILIES, SIZES, TS, XS, V


def test_two_forwards_and_then_two_backwards_point_to_reuse(compiled):
    stack, bert = fastseq.EncoderStack.create(1, 4, 2, 8), fastseq.Bert(V, head="none", **SIZES)
    for forward, backward, x in (
        (stack.forward, stack.backward, normal(3, 5, 4)),
        (bert.encode, bert.encode_backward, XS),
    ):
        forward(x)
        forward(x)
        backward(normal(3, 5, 4))
        with pytest.raises(RuntimeError, match="its own Reuse"):
            backward(normal(3, 5, 4))


@pytest.mark.parametrize("name", ["bert_masked", "vit"])
def test_one_encoder_used_twice_gets_the_sum(name, compiled):
    encoder = FAMILIES[name].model()
    first = FAMILIES[name].batch().inputs[0]
    inputs = first, first[::-1][:2].copy()
    douts, expected = [], []
    for x in inputs:
        douts.append(normal(*encoder.encode(x).shape))
        encoder.encode_backward(douts[-1])
        expected.append(copy.deepcopy(encoder.grads))
    uses = [fastseq.Reuse(encoder) for _ in inputs]
    for use, x in zip(uses, inputs, strict=True):
        use.encode(x)
    for use, dout in zip(uses, douts, strict=True):
        use.encode_backward(dout)
    for grad, one, other in zip(encoder.grads, *expected, strict=True):
        assert_close(grad, one + other)


class PlainExperts:
    """The first runs only in the first step."""

    def __init__(self, kind):
        self.experts = [kind(normal(4, 3), normal(3)) for _ in range(2)]
        self.loss = fastseq.SoftmaxWithLoss()
        self.steps = 0
        self.list_weights()

    def list_weights(self):
        self.params = [param for expert in self.experts for param in expert.params]
        self.grads = [grad for expert in self.experts for grad in expert.grads]

    def forward(self, x, t):
        self.steps += 1
        if self.steps == 2:
            self.after_its_step = self.experts[0].params[0].copy()
        return self.loss.forward(self.experts[self.steps > 1].forward(x), t)

    def backward(self):
        self.experts[self.steps > 1].backward(self.loss.backward())


class TwoExperts(PlainExperts, fastseq.BaseModel):
    def list_weights(self):
        pass


class SavingExperts(TwoExperts):
    def forward(self, x, t):
        loss = super().forward(x, t)
        self.save_for_backward()
        return loss

    def backward(self):
        self.saved_for_backward()
        super().backward()


def with_no_optimizer(model, x, t):
    pairs = list(zip(model.params, model.grads, strict=True))
    for _ in range(20):
        model.forward(x, t)
        model.backward()
        for param, grad in pairs:
            param -= 0.01 * grad


def with_the_books_optimizer(model, x, t):
    params, grads = model.params, model.grads
    for _ in range(20):
        model.forward(x, t)
        model.backward()
        for i in range(len(params)):
            params[i] -= 0.01 * grads[i]


def by_hand(model, x, t):
    for _ in range(20):
        model.forward(x, t)
        model.backward()
        fastseq.SGD().update(model.params, model.grads)


def with_lists_read_once(model, x, t):
    params, grads = model.params, model.grads
    for _ in range(20):
        model.forward(x, t)
        model.backward()
        fastseq.SGD().update(params, grads)


def by_fit(model, x, t):
    fastseq.fit(model, fastseq.SGD(), [(x, t)], fastseq.TrainingPlan(max_steps=20), progress=False)


def by_trainer(model, x, t):
    fastseq.Trainer(model, fastseq.SGD()).fit(x, t, 20, len(x), eval_interval=None)


@pytest.mark.parametrize(
    ("holder", "kind", "train"),
    [
        *product([TwoExperts, PlainExperts], [fastseq.Affine, Linear], [by_fit, by_trainer]),
        *product([TwoExperts], [fastseq.Affine], [by_hand, with_lists_read_once, with_the_books_optimizer]),
        (SavingExperts, fastseq.Affine, with_no_optimizer),
    ],
)
def test_an_idle_expert_does_not_move(holder, kind, train, compiled):
    model = holder(kind)
    before = copy.deepcopy(model.params)
    train(model, normal(6, 4), np.arange(6) % 3)
    assert_same_bits([model.experts[0].params[0]], [model.after_its_step])
    assert all((now != old).any() for now, old in zip(model.params, before, strict=True))


def test_a_heads_gradient_survives_encode_backward(compiled):
    model = fastseq.Bert(V, head="token", n_classes=1, **SIZES)
    for _ in range(2):
        hs = model.encode(XS)
        model.output_layer.forward(hs)
        model.encode_backward(model.output_layer.backward(np.ones((*XS.shape, 1))))
        assert_close(model.named_grads()["output_layer.W"][:, 0], hs.sum(axis=(0, 1)))
    model.encode_backward(model.encode(XS))
    assert not model.named_grads()["output_layer.W"].any()


@pytest.mark.parametrize("name", ["bert_sequence", "vit", "detr"])
def test_a_new_head_trains_under_lora_and_a_loaded_one_does_not(name, tmp_path):
    FAMILIES[name].model().save_pretrained(tmp_path)
    for n_classes in 13, None:
        model = fastseq.from_pretrained(tmp_path, n_classes=n_classes)
        fastseq.add_lora(model)
        assert model.output_layer.is_frozen() == (n_classes is None)


def test_a_loss_of_the_users_own_weighs_batches_by_their_examples():
    class Given(fastseq.BaseModel):
        def __init__(self):
            self.params, self.grads = [np.zeros(1)], [np.zeros(1)]

        def forward(self, x, mask):
            return x.mean()

        def backward(self):
            pass

    valid = [(np.zeros(4), np.ones((4, 1), int)), (np.ones(4), np.ones((4, 9), int))]
    result = fastseq.fit(Given(), fastseq.SGD(), valid, fastseq.TrainingPlan(max_steps=1), valid=valid, progress=False)
    assert result.valid_loss == 0.5


def test_a_model_in_an_attribute_is_a_child():
    llama, vit = FAMILIES["llama"].model(), fastseq.from_pretrained(FIXTURES / "pretrained" / "vit")
    own = list(llama.named_params())
    llama.vision = vit
    assert list(llama.named_params()) == own + [f"vision.{name}" for name in vit.named_params()]


class Penalised(fastseq.Layer):
    """Passes x on, and adds the sum of its squares to the loss."""

    def forward(self, x):
        self.save_for_backward((x, fastseq.AuxiliaryLoss(0.1 * (x * x).sum())))
        return x.copy()

    def backward(self, dout):
        x, penalty = self.saved_for_backward()
        return dout + penalty.backward() * 0.2 * x


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert_masked", "transformer", "t5", "vit", "detr"])
def test_an_auxiliary_loss_joins_the_training_loss_and_its_gradient(name, recompute, compiled):
    model, batch = FAMILIES[name].model(), FAMILIES[name].batch()
    model.set_training(False)
    model.train_flg = True
    plain = model.forward(*batch.inputs, **batch.options)
    model.replace("*.0.feed_forward", lambda old: fastseq.Sequential(old, Penalised()))
    for stack in model.named_layers().values():
        if hasattr(stack, "recompute"):
            stack.recompute = recompute
    assert_close(model.forward(*batch.inputs, **batch.options, train_flg=False), plain)
    assert model.forward(*batch.inputs, **batch.options) > plain
    model.backward()
    whole = copy.deepcopy(model.grads)
    model.forward(*batch.inputs, **batch.options)
    model.backward(0.5)
    for half, grad in zip(model.grads, whole, strict=True):
        assert_close(2 * half, grad)
    fastseq.check_gradients(model, *batch.inputs, **batch.options)


def test_an_auxiliary_loss_that_nothing_collects_is_an_error():
    layer, x = Penalised(), normal(2, 3)
    layer.forward(x)
    with pytest.raises(RuntimeError, match="AuxiliaryLosses"):
        layer.backward(x)
    with fastseq.AuxiliaryLosses() as extra:
        layer.forward(x)
    assert_close(extra.total, 0.1 * (x * x).sum())
    assert_close(layer.backward(x), 1.2 * x)


def test_lists_that_were_read_once_follow_a_change_of_the_model(compiled):
    model = FAMILIES["llama"].model()
    params, grads = model.params, model.grads
    fastseq.add_lora(model)
    model.forward(XS, TS)
    model.backward()
    fastseq.SGD().update(params, grads)
    assert model.stack.blocks[0].feed_forward.up.B.any()


def test_fit_does_not_decay_a_teacher(compiled):
    model = FAMILIES["gpt"].model()
    model.teacher = FAMILIES["gpt"].model(seed=1)
    before, plan = copy.deepcopy(model.teacher.params), fastseq.TrainingPlan(max_steps=2)
    with pytest.raises(ValueError, match=r"freeze\('teacher'\)"):
        fastseq.fit(model, fastseq.AdamW(), [(XS, TS)], plan, progress=False)
    model.freeze("teacher")
    fastseq.fit(model, fastseq.AdamW(), [(XS, TS)], plan, progress=False)
    assert_same_bits(model.teacher.params, before)


def test_one_plain_layer_in_two_places_of_a_block_is_refused():
    model, layer = FAMILIES["gpt"].model(), Linear(normal(4, 4), normal(4))
    model.replace("stack.blocks.0.norms.*", lambda old: layer)
    with pytest.raises(ValueError, match="its own Reuse"):
        model.forward(XS, TS)


def test_a_layer_of_an_encoder_trains_whatever_its_name(compiled):
    class Adapted(fastseq.Transformer):
        def encoder_forward(self, x, seq, needs_dx):
            return self.output_adapter.forward(super().encoder_forward(x, seq, needs_dx))

        def encoder_backward(self, dmemory):
            return super().encoder_backward(self.output_adapter.backward(dmemory))

    model = Adapted(V, **SIZES)
    model.freeze()
    model.output_adapter = fastseq.Affine(normal(4, 4))
    model.forward(XS, TS)
    model.backward()
    assert model.output_adapter.grads[0].all()


def test_a_plain_model_follows_the_freezing_of_its_layers(compiled):
    model, batch = PlainExperts(fastseq.Affine), (normal(6, 4), np.arange(6) % 3)
    W, plan = model.experts[1].params[0], fastseq.TrainingPlan(max_steps=3)
    before = W.copy()
    model.experts[1].freeze()
    fastseq.fit(model, fastseq.AdamW(0.1), [batch], plan, progress=False)
    assert_same_bits([W], [before])
    model.experts[1].unfreeze()
    by_hand(model, *batch)
    assert (before != W).all()


def test_a_time_layer_of_the_books_keeps_its_summed_gradients(compiled):
    class TimeLinear:
        def __init__(self):
            self.params, self.grads, self.layers = [normal(4, 4)], [np.zeros((4, 4), "f")], []

        def forward(self, xs):
            self.layers = [fastseq.MatMul(*self.params) for _ in xs]
            return np.array([layer.forward(x) for layer, x in zip(self.layers, xs, strict=True)])

        def backward(self, dout):
            dxs = np.array([layer.backward(d) for layer, d in zip(self.layers, dout, strict=True)])
            self.grads[0][...] = sum(layer.grads[0] for layer in self.layers)
            return dxs

    model, xs = fastseq.Sequential(TimeLinear()), normal(3, 2, 4)
    names = list(model.named_params())
    model.backward(np.ones_like(model.forward(xs)))
    assert list(model.named_params()) == names
    assert_close(model.grads[0], xs.reshape(6, 4).T @ np.ones((6, 4)))


def test_two_entries_of_params_cannot_change_places():
    model = fastseq.Sequential(fastseq.Affine(normal(4, 4)), fastseq.Affine(normal(4, 4)))
    with pytest.raises(TypeError, match="moved"):
        model.params[0], model.params[1] = model.params[1], model.params[0]


def test_a_recomputed_block_updates_its_running_mean_once(compiled):
    class Centre(fastseq.Layer):
        def forward(self, x):
            self.params[0] += 0.1 * (x.mean(axis=0) - self.params[0])
            return x - self.params[0]

        def backward(self, dout):
            return dout

    layer, xs = Centre(mean=np.zeros(4, "f")), normal(2, 3, 4)
    layer.freeze()
    stack = fastseq.Stack([fastseq.Residual(layer)])
    stack.recompute = True
    stack.backward(stack.forward(xs))
    assert_close(layer.params[0], 0.1 * xs.mean(axis=(0, 1)))


def test_so_does_it_update_a_statistic_that_is_larger_than_its_input(compiled):
    class Counter(fastseq.Layer):
        def forward(self, x):
            self.params[0] += 1
            return x

        def backward(self, dout):
            return dout

    constant = np.ones(4, "f")
    constant.flags.writeable = False
    layer = Counter(counts=np.zeros(100, "f"), constant=constant)
    layer.freeze()
    stack = fastseq.Stack([fastseq.Residual(layer)])
    stack.recompute = True
    stack.backward(stack.forward(normal(2, 3, 4)))
    assert (layer.params[0] == 1).all()
