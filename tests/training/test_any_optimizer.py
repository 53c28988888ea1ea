import numpy as np
import pytest

import fastseq
from fastseq import SGD, AdamW
from tests.helpers import assert_close, assert_same_bits
from tests.training.small import BATCHES, BookMomentum, Net, stop_at, train, trained

ONE_STEP = {"max_steps": 1}


class NoRate:
    def update(self, params, grads):
        for i in range(len(params)):
            params[i] -= 0.125 * grads[i]


class Rebinding:
    def update(self, params, grads):
        for i in range(len(params)):
            params[i] = params[i] - 0.125 * grads[i]


class Mixed:
    """State of every plain kind, in another optimizer too, and a rate that it changes itself."""

    def __init__(self):
        self.lr, self.inner, self.means, self.last = 0.1, fastseq.Adam(0.01), {}, (np.float32(0), np.inf)

    def update(self, params, grads):
        self.inner.update(params, grads)
        for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
            self.means[i] = self.means.get(i, 0) / 2 + grad
            param -= self.lr * self.means[i] * self.last[0]
        self.last = self.last[0] + np.float32(0.1), min(self.last[1], 1.0)
        self.lr *= 0.9


class Signum(fastseq.Optimizer):
    state_names = ("m",)

    def update_weight(self, param, grad, state, lr, step):
        (m,) = state
        m += (grad - m) / step
        param -= lr * np.sign(m)


@pytest.mark.parametrize("kind", [NoRate, Rebinding])
def test_a_plain_optimizer_gives_the_weights_of_ours(kind):
    model = Net()
    assert not any("lr" in record for record in train(model, kind()).log)
    for actual, expected in zip(model.params, trained(SGD(0.125)), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("make", [BookMomentum, Mixed, lambda: Signum(0.01)])
def test_plain_state_resumes_exactly(tmp_path, make):
    plan = {"schedule": "linear", "warmup_steps": 2}
    for step in 4, 8:
        trained(make(), plan=plan, out=tmp_path, resume=True, callback=stop_at(step))
    assert_same_bits(trained(make(), plan=plan, out=tmp_path, resume=True), trained(make(), plan=plan))


def test_our_optimizers_take_new_settings_on_resuming(tmp_path):
    trained(AdamW(0.05), out=tmp_path, callback=stop_at(4))
    optimizer = AdamW(0.25, beta2=0.5)
    assert train(Net(), optimizer, out=tmp_path, resume=True).log[-2]["lr"] == 0.25
    assert (optimizer.beta2, optimizer.iter) == (0.5, 12)


@pytest.mark.parametrize(
    "held", [lambda _: np.random.default_rng(0), lambda model: {id(model): 1.0}, lambda model: list(model.params)]
)
def test_state_that_is_not_plain_is_said_not_to_resume_exactly(tmp_path, capsys, held):
    def run(**options):
        model, optimizer = Net(), BookMomentum()
        optimizer.extra = extra = held(model)
        result = train(model, optimizer, out=tmp_path, resume=True, **options)
        assert optimizer.extra is extra
        return result

    run(callback=stop_at(7), progress=True)
    assert capsys.readouterr().err.count("cannot resume exactly: a checkpoint lacks optimizer.extra") == 1
    with pytest.warns(RuntimeWarning, match=r"lacks optimizer\.extra") as caught:
        assert run().steps == 12
    assert [warning.filename.endswith("small.py") for warning in caught] == [True]


def changes(optimizer, **options):
    return [
        after - before for after, before in zip(trained(optimizer, plan=ONE_STEP, **options), Net().params, strict=True)
    ]


@pytest.mark.parametrize("make", [lambda: SGD(0.5), lambda: AdamW(0.1, weight_decay=1), lambda: Signum(0.1)])
def test_the_last_pattern_that_matches_gives_a_weight_its_rate(make):
    optimizer = make()
    scaled = changes(optimizer, lr_scale={"*.W": 3, "body": 0.5, "body.b": 0})
    for actual, usual, scale in zip(scaled, changes(make()), [0.5, 0, 3, 1], strict=True):
        assert_close(actual, scale * usual)
    assert optimizer.lr_scales is None


@pytest.mark.parametrize(("kind", "usual"), [(AdamW, 0.01), (SGD, 0)])
def test_weight_decay_by_name_takes_the_place_of_the_usual_one(kind, usual):
    decayed = changes(kind(0.1), weight_decay={"body.*": 2})
    undecayed = changes(kind(0.1), weight_decay={"*": 0})
    for actual, plain, param, decay in zip(decayed, undecayed, Net().params, [2, 2, usual, 0], strict=True):
        assert_close(actual, plain - 0.1 * decay * param)


def test_a_tied_weight_answers_to_each_of_its_names():
    model = fastseq.BetterRnnlm(7, 4, 4)
    table, ids = model.layers[0].W.copy(), np.arange(8).reshape(2, 4) % 7
    _, second_name = (name for name, x in model.named_params().items() if np.shares_memory(x, model.layers[0].W))
    train(model, batches=[(ids, ids)], plan=ONE_STEP, lr_scale={second_name: 0})
    assert_same_bits([model.layers[0].W], [table])


class Dropping:
    def update(self, params, grads):
        params.pop()


class Flattening:
    def update(self, params, grads):
        params[0] = params[0].ravel()


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (BookMomentum, {}, r"must be an instance, such as BookMomentum\(\)"),
        ("adam", {}, r"must have a method update\(params, grads\)"),
        ({}, {}, r"must have a method update\(params, grads\)"),
        (NoRate(), {"plan": {"warmup_steps": 2}}, "NoRate has no number named lr"),
        (NoRate(), {"plan": {"schedule": "cosine"}}, "NoRate has no number named lr"),
        (Dropping(), {}, "was given 4 params, but left 3"),
        (Flattening(), {}, r"replaced params\[0\] with something that is not an array of \(4, 6\)"),
        (SGD(), {"lr_scale": {"bdy.*": 0.1}}, r"'bdy\.\*' matches no weight, in lr_scale"),
        (SGD(), {"lr_scale": {"body": -1}}, r"lr_scale\['body'\] must be at least 0"),
        (SGD(), {"weight_decay": 0.1}, "weight_decay must be a dict from name patterns"),
        (BookMomentum(), {"lr_scale": {"body": 0.1}}, "BookMomentum has an update of its own"),
    ],
)
def test_bad_input_is_named(optimizer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(Net(), optimizer, BATCHES, **options)
