import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors import safe_open

import fastseq
from fastseq.io import weight_files
from fastseq.training import checkpoint_format
from tests.cuda.conftest import chosen_cupy, cupy  # noqa: F401
from tests.helpers import FIXTURES, assert_close, assert_same_bits
from tests.training.small import BATCHES, BookMomentum, Dense, Net, stop_at, train, trained, wave

LAST = "checkpoints/last.safetensors"


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", [fastseq.AdamW, BookMomentum])
def test_only_what_trains_changes_and_has_state(kind, accumulate):
    model, optimizer = Net("body"), kind(0.05)
    train(model, optimizer, plan={"accumulate": accumulate, "max_grad": 0.1}, valid=BATCHES)
    assert_same_bits(model.body.params, Net().body.params)
    assert (model.head.params[0] != Net().head.params[0]).all()
    assert [v.shape for v in optimizer.v if v is not None] == [(6, 3), (3,)]


def test_a_frozen_weight_is_never_copied():
    model = Net()
    model.table = fastseq.Embedding(np.ones((2000, 1000), "f"))
    model.freeze("table")
    train(Net())  # for the imports
    tracemalloc.start()
    try:
        result = train(model, plan={"accumulate": 2, "average": 3})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.weights == "average" and peak < model.table.W.nbytes / 8


def test_checkpoints_hold_what_trains_and_the_model_file_is_whole(tmp_path):
    model, loaded = Net("body"), Net()
    train(model, out=tmp_path, valid=BATCHES)
    with safe_open(tmp_path / LAST, "numpy") as file:
        assert set(file.keys()) == {f"{name}.{i}" for name in ("param", "optimizer.m", "optimizer.v") for i in (2, 3)}
        assert file.metadata()["version"] == "3"
        assert [weight["name"] for weight in json.loads(file.metadata()["frozen"])] == ["body.W", "body.b"]
    assert len(weight_files.read(tmp_path / "checkpoints/step-12.safetensors", model.params).arrays) == 2
    loaded.body.params[0][...] = 0
    loaded.load_params(tmp_path / "model.safetensors")
    assert_same_bits(loaded.params, model.params)


def test_a_frozen_run_resumes_exactly(tmp_path):
    options = {"frozen": "body", "valid": BATCHES}
    trained(out=tmp_path, callback=stop_at(7), **options)
    assert_same_bits(trained(out=tmp_path, resume=True, **options), trained(**options))


def test_the_earlier_weights_of_a_frozen_run_come_back(tmp_path):
    first, second = Net("body"), Net("body")
    train(first, out=tmp_path, plan={"max_steps": 2}, valid=lambda: 0.0)

    def distance():
        return float(np.abs(first.head.params[0] - second.head.params[0]).sum())

    assert train(second, out=tmp_path, resume=True, valid=distance).weights == "earlier"
    assert_same_bits(second.params, first.params)


def other_values():
    model = Net("body")
    model.body.params[1][0] += 1e-3
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (other_values, r"other values of the frozen body\.b;"),
        (lambda: Net("body.W"), r"it had body\.b frozen"),
        (lambda: Net("*.b"), r"it had body\.W frozen"),
        (Net, r"it had body\.W, body\.b frozen"),
    ],
)
def test_resuming_over_other_frozen_weights_is_refused_by_name(tmp_path, make, message):
    train(Net("body"), out=tmp_path)
    model, before = make(), (tmp_path / LAST).read_bytes()
    with pytest.raises(ValueError, match=message):
        train(model, out=tmp_path, resume=True)
    assert (tmp_path / LAST).read_bytes() == before
    assert_same_bits(model.params, make().params)


@pytest.mark.parametrize(("version", "frozen"), [(1, None), (2, "body"), (3, "body")])
def test_a_stored_checkpoint_resumes(tmp_path, version, frozen):
    """Each is `trained(plan={"max_steps": 6}, valid=BATCHES, frozen=frozen, out=...)`."""
    out = shutil.copytree(FIXTURES / f"run_v{version}", tmp_path / "run")
    assert checkpoint_format.FORMAT.read(out / LAST)[1]["version"] == str(version)
    model, steps = Net(frozen), []
    train(model, valid=BATCHES, out=out, resume=True, callback=lambda record, _: steps.append(record["step"]))
    assert steps == list(range(7, 13))
    for actual, expected in zip(model.params, trained(frozen=frozen, valid=BATCHES), strict=True):
        assert_close(actual, expected)


def test_a_checkpoint_of_version_1_had_nothing_frozen(tmp_path):
    with pytest.raises(ValueError, match=r"it trained body\.W, body\.b"):
        trained(frozen="body", out=shutil.copytree(FIXTURES / "run_v1", tmp_path / "run"), resume=True)


def test_tied_weights_freeze_and_resume(tmp_path):
    def run(**options):
        np.random.seed(0)
        model = fastseq.BetterRnnlm(7, 4, 4)
        model.freeze("layers.0")
        table = model.layers[0].W.copy()
        train(model, batches=fastseq.TextBatches(np.arange(99) % 7, 2, 4), **options)
        assert_same_bits([model.layers[0].W], [table])
        return model.params

    run(out=tmp_path, callback=stop_at(5))
    assert_same_bits(run(out=tmp_path, resume=True), run())


@pytest.mark.parametrize("kind", [fastseq.AdamW, fastseq.Momentum])
def test_a_frozen_run_goes_on_from_the_host_on_a_gpu(tmp_path, kind, cupy):  # noqa: F811
    def run(move, **options):
        np.random.seed(0)
        model = move(fastseq.Rnnlm(7, 4, 4))
        model.freeze("layers.0")
        text, plan = fastseq.TextBatches(np.arange(99) % 7, 2, 4), {"accumulate": 2, "max_grad": 1.0}
        train(model, kind(0.05), text, plan, valid=text, lr_scale={"*": 0.5}, weight_decay={"*": 0.1}, **options)
        return fastseq.to_cpu(model).params

    run(fastseq.to_cpu, out=tmp_path, callback=stop_at(5))
    for actual, expected in zip(run(fastseq.to_gpu, out=tmp_path, resume=True), run(fastseq.to_cpu), strict=True):
        assert_close(actual, expected, 1e-4)


def test_a_model_with_nothing_to_train_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Net has nothing to train: every weight is frozen"):
        train(Net("*"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_one_optimizer_serves_a_second_run_with_more_unfrozen():
    model, optimizer = Net("body"), fastseq.Adam(0.05)
    train(model, optimizer)
    model.unfreeze()
    train(model, optimizer, plan={"max_steps": 1, "average": 1})
    assert optimizer.iter == 13
    assert_close(np.abs(model.body.params[1] - Net().body.params[1]), np.full(6, 0.05), 1e-2)  # as any first step


def swap_head(model):
    model.head = Dense(wave(6, 3), wave(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.unfreeze("body.b"), r"freezing was changed for body\.b"),
        (lambda model: model.freeze("head.W"), r"freezing was changed for head\.W"),
        (swap_head, r"head\.W was replaced"),
        (lambda model: setattr(model, "more", fastseq.MatMul(wave(2, 2))), "params went from 4 arrays to 5"),
    ],
)
def test_a_callback_that_changes_what_trains_is_refused_and_the_steps_are_kept(tmp_path, change, message):
    with pytest.raises(RuntimeError, match=message):
        train(Net("body"), out=tmp_path, callback=lambda record, model: record["step"] == 5 and change(model))
    assert checkpoint_format.read(tmp_path / LAST).progress.step == 5
    assert_same_bits(trained(frozen="body", out=tmp_path, resume=True), trained(frozen="body"))


def test_a_swap_behind_a_list_made_by_hand_is_refused():
    class Book:
        predict, forward, backward = Net.predict, Net.forward, Net.backward

        def __init__(self):
            net = Net()
            self.body, self.head, self.loss = net.body, net.head, net.loss
            self.params, self.grads = list(net.params), list(net.grads)

    with pytest.raises(RuntimeError, match=r"head\.W, head\.b left the model"):
        train(Book(), callback=lambda _, model: swap_head(model))


def test_a_swap_from_anywhere_else_is_refused_too():
    model = Net()

    def batches():
        yield BATCHES[0]
        swap_head(model)
        yield BATCHES[1]

    with pytest.raises(RuntimeError, match=r"head\.W was replaced"):
        train(model, batches=batches())
