import errno
import os
import shutil
import signal

import numpy as np
import pytest

import fastseq
from fastseq import AdamW, TrainingPlan, fit
from fastseq.training.report import read_log
from tests.helpers import assert_close, assert_same_bits, f32

RANDOM = np.random.default_rng(0)
SOURCES = [RANDOM.integers(2, 9, RANDOM.integers(1, 6)).tolist() for _ in range(60)]
BATCHES = fastseq.TokenBatches(SOURCES, [[0, *ids[::-1], 1] for ids in SOURCES], 50)
PLAN = {"max_steps": 20, "schedule": "cosine", "warmup_steps": 3, "checkpoint_every": 4, "average": 3, "log_every": 2}


class Model(fastseq.Transformer):
    """Calls `before(n)` ahead of its nth training forward."""

    def __init__(self, before=lambda n: None, dropout=0.2):
        np.random.seed(1)
        super().__init__(9, d_model=16, n_heads=2, n_layers=1, d_ff=16, dropout=dropout)
        self.before, self.calls = before, 0

    def forward(self, xs, ts, train_flg=True):
        if train_flg:
            self.calls += 1
            self.before(self.calls)
        return super().forward(xs, ts, train_flg)


class Line:
    """One weight, whose gradient is always -1."""

    def __init__(self):
        self.params, self.grads = [f32([0])], [f32([-1])]

    def forward(self, _):
        return 1.0

    def backward(self):
        pass


def run(model, out, resume=False, **changes):
    return fit(model, AdamW(0.01), BATCHES, TrainingPlan(**PLAN | changes), valid=BATCHES, out=out, resume=resume)


def climb(valid=None, **plan):
    """-> the result, and the weight, which is the sum of the rates"""
    model, check = Line(), valid and (lambda: valid(float(model.params[0][0])))
    result = fit(model, fastseq.SGD(1.0), [(np.ones(1),)] * 3, TrainingPlan(**plan), valid=check, progress=False)
    return result, model.params[0][0]


def timeless(log):
    return [{key: value for key, value in record.items() if "second" not in key} for record in log]


@pytest.fixture(scope="module")
def left_alone(tmp_path_factory):
    model = Model()
    return run(model, tmp_path_factory.mktemp("run")), model.params


def test_it_learns_logs_and_saves(tmp_path, capsys, compiled):
    model, loaded, state = Model(), Model(), np.random.get_state()[1].copy()
    result = run(model, tmp_path)
    losses = [record["valid_loss"] for record in result.log if "valid_loss" in record]
    assert (result.steps, result.stopped_by, len(losses)) == (20, "steps", 5) and result.valid_loss < losses[0]
    assert result.log == read_log(tmp_path / "log.jsonl")
    assert (np.random.get_state()[1] == state).all()
    loaded.load_params(tmp_path / "model.safetensors")
    assert_same_bits(loaded.params, model.params)
    assert "tokens/s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("inverse_sqrt", [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5, 0.4**0.5]),
        ("cosine", [0.5, 1, 0.853553, 0.5, 0.146447]),
        ("linear", [0.5, 1, 0.75, 0.5, 0.25]),
        (lambda step: 1 / step, [0.5, 1 / 2, 1 / 3, 1 / 4, 1 / 5]),
    ],
)
def test_schedules(schedule, rates):
    result, weight = climb(max_steps=5, schedule=schedule, warmup_steps=2, log_every=1)
    assert_close([record["lr"] for record in result.log if "lr" in record], rates)
    assert weight == pytest.approx(sum(rates))


def test_limits():
    assert climb(max_epochs=2, max_steps=100)[0][:2] == (6, "steps")
    assert climb(max_epochs=2, accumulate=2)[0][:2] == (4, "steps")
    assert climb(max_minutes=1e-9, schedule="cosine")[0].stopped_by == "minutes"
    assert climb(max_steps=4, max_grad=0.5)[1] == pytest.approx(2, rel=1e-4)


def test_early_stopping_keeps_the_best_weights():
    result, weight = climb(lambda w: abs(w - 4), max_steps=100, checkpoint_every=2, patience=3)
    assert result[:4] == (10, "patience", "best", 0) and weight == 4


def test_the_average_of_the_last_checkpoints_is_kept_only_if_it_is_better():
    plan = {"max_steps": 8, "checkpoint_every": 2, "average": 2}
    for target, kept in (7, "average"), (8, "last"):
        result, weight = climb(lambda w, target=target: abs(w - target), **plan)
        assert (result.weights, weight) == (kept, target)


def test_accumulating_equals_one_large_batch(compiled):
    xs, ts = np.random.randint(0, 9, (2, 6, 5))
    ts[:2, 2:] = -1
    parts = [fastseq.Batch((xs[rows], ts[rows]), (ts[rows, 1:] >= 0).sum()) for rows in (slice(2), slice(2, 6))]
    models = Model(dropout=0), Model(dropout=0)
    for model, batches in zip(models, (parts, [(xs, ts)]), strict=True):
        fit(model, fastseq.SGD(0.1), batches, TrainingPlan(max_steps=3, accumulate=len(batches)))
    for actual, expected in zip(*(model.params for model in models), strict=True):
        assert_close(actual, expected)


def test_it_trains_a_book_model_with_tied_weights(compiled):
    model, ids = fastseq.BetterRnnlm(7, 8, 8, 0.1), np.arange(41).reshape(1, 41) % 7
    batches = [(ids[:, :-1], ids[:, 1:])]
    assert fit(model, fastseq.Adam(0.05), batches, TrainingPlan(max_steps=60), valid=batches).valid_loss < 0.5


@pytest.mark.parametrize("step", [1, 8, 13])
def test_ctrl_c_finishes_the_step_and_the_run_resumes_exactly(tmp_path, left_alone, step, compiled):
    with pytest.raises(KeyboardInterrupt):
        run(Model(lambda n: n == step and signal.raise_signal(signal.SIGINT)), tmp_path)
    model = Model()
    assert run(model, tmp_path, resume=True)[:4] == left_alone[0][:4] and model.calls == 20 - step
    assert_same_bits(model.params, left_alone[1])


def test_a_run_resumes_exactly_from_before_any_change_to_its_folder(tmp_path, left_alone, monkeypatch, compiled):
    copies = []

    def copying_first(change):
        def changed(*arguments, **options):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(os, name, copying_first(getattr(os, name)))
        run(Model(), tmp_path / "run")
    assert len(copies) > 20
    for folder in copies:
        model = Model()
        assert timeless(run(model, folder, resume=True).log) == timeless(left_alone[0].log)
        assert_same_bits(model.params, left_alone[1])
        assert not list(folder.rglob("*.partial"))


def fill_the_disk(model, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)


def spoil_a_weight(model, monkeypatch):
    model.params[1][0, 0] = np.nan


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (fill_the_disk, OSError, "No space"),
        (spoil_a_weight, FloatingPointError, "after step 9: the training loss is nan"),
    ],
)
def test_a_fault_leaves_the_last_checkpoint_whole(tmp_path, left_alone, monkeypatch, fault, error, message):
    with monkeypatch.context() as patch, pytest.raises(error, match=message):
        model = Model(lambda n: n == 10 and fault(model, patch))
        run(model, tmp_path)
    model = Model()
    run(model, tmp_path, resume=True)
    assert model.calls == 12
    assert_same_bits(model.params, left_alone[1])


def test_a_finished_run_goes_on_under_a_higher_limit(tmp_path, compiled):
    short, extended, whole = Model(), Model(), Model()
    run(short, tmp_path, max_steps=10, schedule="inverse_sqrt")
    run(extended, tmp_path, resume=True, schedule="inverse_sqrt")
    run(whole, None, schedule="inverse_sqrt")
    assert_same_bits(extended.params, whole.params)


def test_a_folder_that_does_not_fit_is_refused_and_left_alone(tmp_path):
    run(Model(), tmp_path, max_steps=4)
    plan, last = TrainingPlan(max_steps=5), tmp_path / "checkpoints" / "last.safetensors"
    before = last.read_bytes()
    with pytest.raises(FileExistsError, match="already holds a run"):
        run(Model(), tmp_path)
    with pytest.raises(ValueError, match="trained with AdamW, not SGD"):
        fit(Model(), fastseq.SGD(), BATCHES, plan, out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="other weights, or has them in another order"):
        fit(Line(), AdamW(), BATCHES, plan, out=tmp_path, resume=True)
    assert last.read_bytes() == before
    last.write_bytes(before[:-9])
    with pytest.raises(ValueError, match="cannot be resumed"):
        run(Model(), tmp_path, resume=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TrainingPlan(), "needs a limit"),
        (lambda: TrainingPlan(max_steps=0), "max_steps must be at least 1"),
        (lambda: TrainingPlan(max_steps=1, schedule="square"), "schedule must be one of"),
        (lambda: TrainingPlan(max_steps=1, schedule=fastseq.cosine_schedule), r"schedule must be a function of \(step"),
        (lambda: climb(max_steps=1, schedule=lambda step: -1), r"schedule\(1\) must be at least 0"),
        (lambda: climb(max_steps=1, patience=1), "patience needs valid"),
        (lambda: fit(Line(), AdamW, [], TrainingPlan(max_steps=1)), "optimizer must be an instance"),
        (lambda: fit(Line(), AdamW(), [], TrainingPlan(max_steps=1)), "holds no batch"),
        (lambda: fit(Line(), AdamW(), 3, TrainingPlan(max_steps=1)), "must be a list or another iterable"),
        (lambda: fit(Line(), AdamW(), [np.ones(2)], TrainingPlan(max_steps=1)), "a batch must be a tuple"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def line_run(out, steps, valid=None, batches=((1,),), **plan):
    model = Line()
    check = valid and (lambda: valid(float(model.params[0][0])))
    plan = TrainingPlan(max_steps=steps, **plan)
    return fit(model, fastseq.SGD(1.0), batches, plan, valid=check, out=out, resume=True), model.params[0][0]


def test_taking_a_finished_run_further_never_loses_its_weights_to_worse_ones(tmp_path):
    for steps, weights, weight in (3, "last", 3), (3, "last", 3), (12, "earlier", 3), (20, "earlier", 3):
        result, found = line_run(tmp_path, steps, lambda w: abs(w - 3), checkpoint_every=5)
        assert (result.weights, found) == (weights, weight)


def test_a_fault_in_validation_keeps_the_steps(tmp_path):
    with pytest.raises(ZeroDivisionError):
        line_run(tmp_path, 9, lambda w: 1 / 0, checkpoint_every=5)
    assert line_run(tmp_path, 1)[1] == 5


def test_epochs_may_differ_in_length_and_shuffle_by_the_global_stream(tmp_path):
    draws = []

    def batches(epoch):
        draws.append(np.random.random())
        return [(np.ones(1),)] * (2 + 10 * epoch)

    line_run(tmp_path, 5, batches=batches)
    assert line_run(tmp_path, None, batches=batches, max_epochs=3)[1] == 36
    assert len(draws) == 4 and draws[1] == draws[2] != draws[3]


@pytest.mark.parametrize("name", ["log.jsonl", "checkpoints/step-500.safetensors"])
def test_resuming_leaves_someone_elses_files_alone(name, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises((ValueError, FileExistsError), match=r"not a training log|would be lost"):
        line_run(tmp_path, 3)
    assert (tmp_path / name).read_text() == "mine"


def test_validation_leaves_a_carried_state_alone():
    def trained(valid):
        np.random.seed(0)
        model, plan = fastseq.Rnnlm(9, 4, 4), TrainingPlan(max_steps=12, checkpoint_every=2, log_every=1)
        log = fit(model, AdamW(0.1), fastseq.TextBatches(np.arange(99) % 9, 3, 4), plan, valid=valid).log
        return [record["loss"] for record in log if "loss" in record]

    assert trained(None) == trained(fastseq.TextBatches(np.arange(30) % 7, 2, 4))


def test_a_run_goes_on_without_its_step_files(tmp_path):
    line_run(tmp_path, 6, lambda w: abs(w - 2), checkpoint_every=2, average=3)
    for path in tmp_path.glob("checkpoints/step-*"):
        path.unlink()
    assert line_run(tmp_path, 9, lambda w: abs(w - 2), checkpoint_every=2, average=3)[1] == 2
