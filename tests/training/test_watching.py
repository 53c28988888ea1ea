"""Callbacks, metrics, and the modes that validation runs in."""

import json

import numpy as np
import pytest

import fastseq
from fastseq.layers.modes import saves_for_backward
from tests.helpers import assert_same_bits
from tests.training.small import BATCHES, Net, stop_at, train, trained

X, T = BATCHES[0]


def accuracy(model):
    return (model.predict(X).argmax(axis=1) == T).mean()


def test_a_callback_sees_each_step_and_each_validation():
    model, seen = Net(), []
    result = train(
        model,
        valid=BATCHES,
        metrics={"accuracy": accuracy},
        callback=lambda record, given: seen.append(record) or (given is model and 17),  # only True stops
    )
    assert [record["step"] for record in seen] == list(range(1, 13))
    assert seen[0].keys() == {"version", "step", "epoch", "seconds", "loss", "tokens", "lr"}
    assert result.log[0]["loss"] == pytest.approx((seen[0]["loss"] + seen[1]["loss"]) / 2)
    validations = [[(x["valid_loss"], x["metrics"]) for x in log if "metrics" in x] for log in (seen, result.log)]
    assert validations[0] == validations[1] and len(validations[0]) == 4


def test_a_callback_stops_the_run_which_ends_as_usual(tmp_path):
    model, loaded = Net(), Net()
    result = train(model, valid=BATCHES, out=tmp_path, callback=lambda record, _: np.int64(record["step"]) == 5)
    assert result[:2] == (5, "callback") and result.log[-1]["stopped_by"] == "callback"
    assert [record["step"] for record in result.log if "loss" in record] == [2, 4, 5]
    loaded.load_params(tmp_path / "model.safetensors")
    assert_same_bits(loaded.params, model.params)
    assert_same_bits(model.params, trained(plan={"max_steps": 5}, valid=BATCHES))


def test_a_callbacks_change_of_rate_is_followed_and_resumed(tmp_path):
    def run(last, **options):
        optimizer = fastseq.SGD(1.0)

        def callback(record, _):
            if record["step"] == 3:
                optimizer.lr /= 4
            return record["step"] == last

        log = train(Net(), optimizer, plan={"warmup_steps": 4}, callback=callback, **options).log
        assert optimizer.lr == 1
        return [record["lr"] for record in log if "lr" in record]

    run(6, out=tmp_path)
    assert run(None, out=tmp_path, resume=True) == run(None) == [0.5, *[0.25] * 5]


@pytest.mark.parametrize("step", [3, 4])
def test_a_fault_in_a_callback_keeps_the_steps(tmp_path, step):
    with pytest.raises(ZeroDivisionError):
        trained(out=tmp_path, valid=BATCHES, callback=lambda record, _: 1 / (record["step"] - step))
    steps = []
    resumed = trained(out=tmp_path, resume=True, valid=BATCHES, callback=lambda record, _: steps.append(record["step"]))
    assert steps[0] == step + 1
    assert_same_bits(resumed, trained(valid=BATCHES))


def test_watching_leaves_training_alone():
    def run(**options):
        np.random.seed(0)
        model = fastseq.BetterRnnlm(7, 4, 4)
        train(model, batches=fastseq.TextBatches(np.arange(99) % 7, 2, 4), **options)
        return model.params

    def look(model):
        return model.predict(np.random.randint(0, 7, (3, 2))).sum()

    assert_same_bits(run(metrics={"sum": look}, callback=lambda _, model: look(model)), run())


@pytest.mark.parametrize("valid", [None, BATCHES])
def test_metrics_are_shown_and_logged_under_any_name(tmp_path, capsys, valid):
    model, metrics = Net(), {"step": accuracy, "{odd}": lambda _: np.nan, "sum": lambda model: model.params[2].sum()}
    result = train(model, valid=valid, metrics=metrics, out=tmp_path, callback=stop_at(7), progress=True)
    assert [record["step"] for record in result.log if "metrics" in record] == [3, 6, 7]
    assert result.log[-1]["final_metrics"] == {"step": accuracy(model), "{odd}": None, "sum": model.params[2].sum()}
    assert capsys.readouterr().err.count("{odd} nan") == 3
    for line in (tmp_path / "log.jsonl").read_text().splitlines():
        assert json.loads(line, parse_constant=pytest.fail)["version"] == 1


class Dropped(Net):
    """Its forward has no train_flg."""

    def __init__(self):
        super().__init__()
        self.dropout, self.modes = fastseq.Dropout(0.5), []

    def predict(self, x):
        self.modes.append((saves_for_backward(), self.dropout.train_flg))
        return super().predict(self.dropout.forward(x))


def test_batches_and_metrics_are_validated_without_dropout_or_saving():
    model = Dropped()
    train(model, plan={"max_steps": 4, "average": 1}, valid=BATCHES[:1], metrics={"accuracy": accuracy})
    assert model.modes[:6] == [(True, True)] * 3 + [(False, False)] * 2 + [(True, True)]
    assert model.dropout.train_flg


def test_a_stack_under_a_users_forward_is_validated_without_dropout():
    class Tagger(Net):
        def __init__(self):
            super().__init__()
            self.stack = fastseq.EncoderStack.create(d_model=4, n_heads=2, d_ff=8, n_layers=1, dropout=0.5)

        def predict(self, x):
            return super().predict(self.stack.forward(x[None])[0])

    model = Tagger()
    result = train(model, valid=BATCHES[:1])
    assert model.forward(X, T) != model.forward(X, T)
    with fastseq.no_dropout(model):
        assert result.valid_loss == pytest.approx(model.forward(X, T))


def test_a_valid_function_may_call_backward():
    model = Net()

    def gradient_size():
        model.forward(X, T)
        model.backward()
        return np.abs(model.grads[0]).sum()

    assert train(model, valid=gradient_size).valid_loss == gradient_size()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callback": lambda record: None}, r"callback must be a function of \(record, model\)"),
        ({"metrics": [accuracy]}, "metrics must be a dict from names"),
        ({"metrics": {"a": "accuracy"}}, r"metrics\['a'\] must be a function of \(model\)"),
        ({"metrics": {"a": lambda model: model.predict(X)}}, r"metrics\['a'\] must return one number"),
        ({"metrics": {"a": lambda model: None}}, r"metrics\['a'\] must return one number, not NoneType"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(TypeError, match=message):
        train(Net(), **options)
