"""A mean is over what was scored, in the mode that was asked for."""

import numpy as np
import pytest

import fastseq
from fastseq import Batch, TrainingPlan, fit
from fastseq.training.report import as_text
from tests.helpers import assert_close, assert_same_bits, normal
from tests.models import catalog
from tests.models.catalog import FAMILIES, LENGTHS, TS, XS, laid_out_as
from tests.training.small import BATCHES, Net, train


def one_step(model, batches, **plan):
    plan = TrainingPlan(**{"max_steps": 1, "accumulate": len(batches)} | plan)
    return fit(model, fastseq.SGD(0.5), batches, plan, valid=batches, progress=False)


def assert_like_one_batch(make, parts, whole):
    apart, together = make(), make()
    assert_close(one_step(apart, parts).valid_loss, one_step(together, [whole]).valid_loss)
    for param, wanted in zip(apart.params, together.params, strict=True):
        assert_close(param, wanted)


@pytest.mark.parametrize("name", laid_out_as(catalog.texts, catalog.pairs, catalog.tagged))
def test_tuples_are_weighted_by_the_labels_that_their_model_scores(name, compiled):
    family = FAMILIES[name]

    def make():
        model = family.model()
        model.set_training(False)
        return model

    def batch(rows):
        return family.lay_out(XS[rows], TS[rows], LENGTHS[rows]).inputs

    assert_like_one_batch(make, [batch([0, 2]), batch([1])], batch([0, 1, 2]))


class OwnLoss(Net):
    """On NumPy alone, so that only the labels tell how many are scored."""

    def forward(self, x, t):
        self.errors = (self.predict(x) - np.eye(3, dtype="f")[t]) * (t >= 0)[:, None]
        self.count = (t >= 0).sum()
        with np.errstate(invalid="ignore"):
            return (self.errors**2).sum() / self.count

    def backward(self):
        self.body.backward(self.head.backward(2 * self.errors / self.count))


def test_so_are_those_of_a_model_with_its_own_loss():
    x, t = normal(48, 4), np.arange(48) % 3
    t[16:] = [2] + [-1] * 31
    parts = [fastseq.Batch((x[i : i + 16], t[i : i + 16]), count) for i, count in ((0, 16), (16, 1), (32, 0))]
    assert_like_one_batch(OwnLoss, parts, (x, t))


def test_and_those_with_another_padding_id(compiled):
    def make():
        np.random.seed(0)
        return fastseq.Transformer(7, pad_id=0, dropout=0.0, **catalog.SIZES)

    ts = np.array([[1, 2, 3, 4, 5], [1, 2, 0, 0, 0]])
    assert_like_one_batch(make, [(ts[:1], ts[:1]), (ts[1:], ts[1:])], (ts, ts))


@pytest.mark.parametrize("wrap", [tuple, lambda inputs: Batch(inputs, 0)])
def test_a_batch_with_nothing_to_score_adds_nothing(wrap, compiled):
    full, empty = (XS, TS), wrap((XS, 0 * TS - 1))
    alone, beside = FAMILIES["bert_masked"].model(), FAMILIES["bert_masked"].model()
    for model, batches in (alone, [full, empty]), (beside, [full, empty, empty, empty]):
        model.set_training(False)
        plan = TrainingPlan(max_epochs=1, accumulate=len(batches) // 2, log_every=1)
        assert fit(model, fastseq.AdamW(0.1, eps=1), batches, plan, valid=batches, progress=False).steps == 2
    for param, wanted in zip(beside.params, alone.params, strict=True):
        assert_close(param, wanted)
    with pytest.raises(ValueError, match="no label that counts in the loss"):
        one_step(alone, [empty])


class AroundAStack(fastseq.BaseModel):
    def __init__(self):
        self.stack = fastseq.EncoderStack.create(1, 4, 2, 6, dropout=0.5)
        self.loss = fastseq.MeanSquaredError()

    def forward(self, x, t):
        return self.loss.forward(self.stack.forward(x), t)

    def backward(self):
        self.stack.backward(self.loss.backward())


@pytest.mark.parametrize("as_function", [False, True])
def test_a_forward_with_no_flag_is_validated_without_dropout(as_function, compiled):
    model, batch = AroundAStack(), (normal(2, 3, 4), normal(2, 3, 4))
    result = train(model, batches=[batch], valid=(lambda: model.forward(*batch)) if as_function else [batch])
    assert model.stack.train_flg
    model.set_training(False)
    assert result.valid_loss == pytest.approx(model.forward(*batch))


@pytest.mark.parametrize("schedule", ["constant", "inverse_sqrt", "cosine", "linear", lambda step: 1])
@pytest.mark.parametrize("total", [None, 100_000])
def test_the_warm_up_shrinks_to_fit_the_clock(schedule, total):
    plan = TrainingPlan(max_minutes=1, warmup_steps=40_000, schedule=schedule)
    rates = [plan._lr_factor(1 + second, total, second) for second in range(60)]
    assert rates[1] < 0.01 and np.argmax(rates) == 12 and max(rates) >= 0.8


def test_a_run_that_keeps_its_pace_never_sees_the_clock():
    plan = TrainingPlan(max_minutes=1, warmup_steps=40, schedule="cosine")
    rates = [plan._lr_factor(step, 100, 0.6 * step) for step in range(1, 101)]
    assert_same_bits(rates, [fastseq.cosine_schedule(step, 40, 100) for step in range(1, 101)])


def test_the_message_names_the_limit_of_epochs_and_small_losses_keep_their_digits(capfd):
    result = train(Net(), batches=BATCHES, plan={"max_epochs": 1}, progress=True)
    assert result.stopped_by == "steps" and "stopped by epochs after step 4" in capfd.readouterr().err
    assert [as_text(loss, 3) for loss in (2.34567, 0.1, 0.00456789, 1.2e-7)] == [
        "2.346",
        "0.100",
        "0.00457",
        "1.20e-07",
    ]


def test_labels_that_are_signs_are_all_scored():
    class Hinge(Net):
        def forward(self, x, t):
            self.slopes = -t * (t * self.predict(x)[:, 0] < 9) / len(t)
            return np.maximum(9 - t * self.predict(x)[:, 0], 0).mean()

        def backward(self):
            self.body.backward(self.head.backward(self.slopes[:, None] * np.array([1, 0, 0], "f")))

    x, t = normal(8, 4), np.array([-1, -1, -1, 1, -1, 1, 1, -1])
    assert_like_one_batch(Hinge, [(x[:3], t[:3]), (x[3:], t[3:])], (x, t))
