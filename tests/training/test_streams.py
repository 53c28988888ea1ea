import itertools

import numpy as np
import pytest

from fastseq.training import checkpoint_format, validation
from tests.helpers import assert_same_bits
from tests.training.small import BATCHES, Net, stop_at, train, trained

EPOCHS = {"max_steps": None, "max_epochs": 3}


class Loader:
    """Can be read again, but has no len."""

    def __iter__(self):
        return iter(BATCHES)


class SizedLoader(Loader):
    def __len__(self):
        return len(BATCHES)


class Spent:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


def in_order(epoch):
    return BATCHES


def refilling(epoch=0):
    x, t = (array.copy() for array in BATCHES[0])
    for x[...], t[...] in BATCHES:
        yield x, t


def noisy(epoch):
    return ((x + np.random.randn(*x.shape).astype("f"), t) for x, t in BATCHES)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("limit", [{}, EPOCHS])
@pytest.mark.parametrize("batches", [Loader(), SizedLoader(), refilling])
def test_a_stream_trains_as_a_list_in_its_order(batches, limit, accumulate):
    models, plan = (Net(), Net()), limit | {"accumulate": accumulate, "log_every": 5}
    streamed, listed = (
        train(model, None, given, plan) for model, given in zip(models, (batches, in_order), strict=True)
    )
    assert_same_bits(*(model.params for model in models))
    assert streamed[:4] == listed[:4]
    assert [(x["epoch"], x.get("loss")) for x in streamed.log] == [(x["epoch"], x.get("loss")) for x in listed.log]


def test_an_endless_iterator_is_not_read_ahead():
    counter, read = itertools.count(), []
    batches = (read.append(i) or BATCHES[i % 4] for i in counter)
    behind = []
    plan = {"accumulate": 2, "schedule": "cosine"}
    train(Net(), None, batches, plan, callback=lambda record, _: behind.append(len(read) - 2 * record["step"]))
    assert behind == [0] * 12 and next(counter) == 24


def test_a_list_that_makes_its_batches_is_asked_for_each_as_it_is_needed():
    asked = []

    class Lazy:
        def __len__(self):
            return 1000

        def __getitem__(self, i):
            asked.append(i)
            return BATCHES[i % 4]

    train(Net(), None, Lazy())
    assert len(set(asked)) == 12 and asked != sorted(asked)


def test_one_epoch_ends_with_its_iterator(capsys):
    result = train(Net(), None, iter(BATCHES), {"max_steps": None, "max_epochs": 1}, progress=True)
    assert result[:2] == (4, "steps") and "left" not in capsys.readouterr().err


def test_a_length_gives_a_schedule_its_end():
    plan = EPOCHS | {"schedule": "linear"}
    assert_same_bits(trained(None, SizedLoader(), plan), trained(None, in_order, plan))


@pytest.mark.parametrize("step", [2, 4, 7])
@pytest.mark.parametrize("batches", [Loader(), noisy])
def test_a_stream_that_can_be_read_again_resumes_exactly(tmp_path, batches, step):
    trained(None, batches, EPOCHS, out=tmp_path, callback=stop_at(step))
    assert_same_bits(trained(None, batches, EPOCHS, out=tmp_path, resume=True), trained(None, batches, EPOCHS))


def test_an_iterator_is_said_not_to_resume_exactly_and_is_read_from_where_it_stands(tmp_path, capsys):
    batches = itertools.cycle(BATCHES)
    trained(None, batches, out=tmp_path, callback=stop_at(5), progress=True)
    assert "cannot resume exactly: batches is an iterator" in capsys.readouterr().err
    with pytest.warns(RuntimeWarning, match="batches is an iterator"):
        assert_same_bits(trained(None, batches, out=tmp_path, resume=True), trained(None, in_order))


def test_an_iterator_that_runs_dry_keeps_its_steps(tmp_path):
    with pytest.raises(ValueError, match="is an iterator, exhausted after step 4"):
        train(Net(), None, iter(BATCHES), out=tmp_path)
    assert checkpoint_format.read(tmp_path / "checkpoints/last.safetensors").progress.step == 4


@pytest.mark.parametrize("make", [Loader, refilling, lambda: refilling, lambda: in_order, lambda: lambda: Loader()])
def test_valid_may_be_any_of_them(make):
    def losses(valid):
        return [record["valid_loss"] for record in train(Net(), valid=valid).log if "valid_loss" in record]

    assert losses(make()) == losses(BATCHES)


def test_an_endless_valid_is_refused(monkeypatch):
    monkeypatch.setattr(validation, "MAX_CACHED_BYTES", 10_000)
    with pytest.raises(ValueError, match="has not ended after"):
        train(Net(), valid=itertools.cycle(BATCHES))


@pytest.mark.parametrize(
    ("make", "plan", "message"),
    [
        (lambda: iter([]), {}, "holds no batch for epoch 1. An iterator is exhausted"),
        (lambda: iter(BATCHES), EPOCHS, "max_epochs is 3, but batches is an iterator"),
        (Loader, EPOCHS | {"schedule": "linear"}, "linear schedule needs to know the last step"),
        (lambda: lambda epoch: None, {}, r"batches\(0\) must be a list or another iterable"),
    ],
)
def test_bad_batches_are_named_and_leave_the_folder_free(tmp_path, make, plan, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(Net(), None, make(), plan, out=tmp_path)
    assert train(Net(), out=tmp_path).steps == 12


@pytest.mark.parametrize("argument", ["batches", "valid"])
def test_an_iterable_that_hides_a_spent_iterator_is_named(argument):
    with pytest.raises(ValueError, match=f"{argument} holds no batch.* iterator is exhausted"):
        train(Net(), **{argument: Spent()})
