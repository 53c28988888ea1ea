import copy
import pickle

import numpy as np
import pytest

import fastseq
from fastseq import BetterRnnlm, Rnnlm, SimpleRnnlm
from tests.helpers import assert_close, assert_same_bits

XS, TS = np.random.default_rng(0).integers(0, 11, (2, 3, 4))


@pytest.fixture(params=[SimpleRnnlm, Rnnlm, BetterRnnlm])
def kind(request):
    return request.param


def make(kind):
    np.random.seed(1)  # for the dropout too
    return kind(11, 6, 6)


def step(model):
    loss = model.forward(XS, TS)
    model.backward()
    return [loss, *(grad.copy() for grad in model.grads)]


def forward_by_hand(model):
    xs = XS
    for layer in model.layers:
        xs = layer.forward(xs)
    return model.loss_layer.forward(xs, TS)


def backward_by_hand(model):
    dout = model.loss_layer.backward()
    for layer in reversed(model.layers):
        dout = layer.backward(dout)


@pytest.mark.parametrize("forward", [forward_by_hand, lambda model: model.forward(XS, TS)])
@pytest.mark.parametrize("backward", [backward_by_hand, lambda model: model.backward()])
def test_the_parts_can_be_driven_by_hand(kind, forward, backward, either_backend):
    expected, model = step(make(kind)), make(kind)
    loss = forward(model)
    backward(model)
    for result, wanted in zip([loss, *model.grads], expected, strict=True):
        assert_close(result, wanted, 1e-6)


def test_the_output_layer_remembers_the_fused_step(kind, compiled):
    fused, by_hand, dscores = make(kind), make(kind), np.ones((*XS.shape, 11))
    for model, forward in (fused, lambda model: model.forward(XS, TS)), (by_hand, forward_by_hand):
        np.random.seed(2)
        forward(model)
        model.layers[-1].backward(dscores)
    assert_same_bits(fused.grads[-2:], by_hand.grads[-2:])


def test_the_loss_layers_options_apply(kind, compiled):
    def configured():
        model = make(kind)
        model.loss_layer.ignore_label, model.loss_layer.label_smoothing = TS[0, 0], 0.2
        return model

    assert configured().forward(XS, TS) == pytest.approx(forward_by_hand(configured()), rel=1e-6)


def test_an_overridden_predict_is_used(kind, compiled):
    class Clueless(kind):
        def predict(self, *args):
            return 0 * super().predict(*args)

    assert make(Clueless).forward(XS, TS) == pytest.approx(np.log(11))


def test_a_replaced_loss_layer_is_used(kind, compiled):
    class Doubled(fastseq.TimeSoftmaxWithLoss):
        def backward(self, dout=1):
            return super().backward(2 * dout)

    expected, model = step(make(kind)), make(kind)
    model.loss_layer = Doubled()
    assert_close(step(model)[-1], 2 * expected[-1])


def test_bad_labels_leave_the_state_alone(kind):
    model = make(kind)
    with pytest.raises(IndexError, match="label 11"):
        model.forward(XS, np.full_like(TS, 11))
    assert all(getattr(layer, "h", None) is None for layer in model.layers)


def test_backward_before_forward(kind):
    with pytest.raises(RuntimeError, match="before forward"):
        make(kind).backward()


def test_dropout_follows_train_flg(compiled):
    model = make(BetterRnnlm)

    def twice(call):
        results = []
        for _ in range(2):
            model.reset_state()
            results.append(call())
        return np.array_equal(*results)

    assert twice(lambda: model.predict(XS)) and twice(lambda: model.forward(XS, TS, train_flg=False))
    assert not twice(lambda: model.predict(XS, train_flg=True)) and not twice(lambda: model.forward(XS, TS))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_alike_and_keeps_its_tie(clone, compiled):
    model = make(BetterRnnlm)
    step(model)
    other = clone(model)
    assert not np.shares_memory(other.params[0], model.params[0])
    for each in model, other:
        np.random.seed(2)
        for _ in range(2):
            step(each)
            fastseq.SGD(1).update(*fastseq.remove_duplicate(each.params, each.grads))
    assert_same_bits(other.params, model.params)
    assert np.shares_memory(other.params[0], other.layers[-1].params[0])


def test_a_model_with_an_added_layer_can_be_copied():
    model = make(BetterRnnlm)
    model.layers.append(fastseq.TimeDropout())
    other = copy.deepcopy(model)
    assert np.shares_memory(other.layers[0].W, other.layers[-2].params[0])


def test_a_subclass_that_passes_its_arguments_on_can_be_evaluated(kind, compiled):
    class Wrapped(kind):
        def forward(self, *args, **options):
            return super().forward(*args, **options)

    scores = [fastseq.eval_perplexity(make(each), XS.ravel(), 2, 2) for each in (kind, Wrapped)]
    assert scores[0] == scores[1]


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="vocab_size must be at least 1"):
        Rnnlm(0)
    with pytest.raises(TypeError, match="hidden_size must be an integer"):
        Rnnlm(10, 5, 2.5)
    with pytest.raises(ValueError, match=r"wordvec_size \(4\) must equal hidden_size \(5\)"):
        BetterRnnlm(10, 4, 5)
