import re
import sys

import numpy as np
import pytest

from fastseq import SGD, AdamW, Dropout, Rnnlm, RnnlmTrainer, Trainer, eval_perplexity, eval_seq2seq
from fastseq.layers.modes import saves_for_backward
from tests.training.small import BATCHES, BookMomentum, Net

CORPUS = np.arange(100) % 7


class Recorder:
    def __init__(self):
        self.calls = []

    def forward(self, xs, ts):
        self.calls.append((xs.tolist(), ts.tolist()))
        return np.log(3)


def trained(**options):
    trainer = RnnlmTrainer(Rnnlm(7, 4, 4), SGD(1))
    trainer.fit(CORPUS[:-1], CORPUS[1:], max_epoch=2, batch_size=2, time_size=10, **options)
    return trainer


def test_batches_continue_each_row_and_wrap():
    trainer = RnnlmTrainer(None, None)
    batches = [trainer.get_batch(np.arange(7), -np.arange(7), 2, 3) for _ in range(2)]
    assert [xs.tolist() for xs, _ in batches] == [[[0, 1, 2], [3, 4, 5]], [[3, 4, 5], [6, 0, 1]]]
    assert all((ts == -xs).all() for xs, ts in batches)


def test_fit_reports_at_each_interval(capsys, compiled):
    trainer = trained(eval_interval=3)
    pattern = r"\| epoch (\d) \|  iter (\d) / 4 \| time \d+\[s\] \| perplexity ([\d.]+)"
    lines = [re.fullmatch(pattern, line).groups() for line in capsys.readouterr().out.splitlines()]
    assert [line[:2] for line in lines] == [("1", "1"), ("1", "4"), ("2", "1"), ("2", "4")]
    assert [line[2] for line in lines] == [f"{ppl:.2f}" for ppl in trainer.ppl_list]
    assert trainer.current_epoch == 2


def test_fit_can_be_silent(capsys):
    assert trained(eval_interval=None).ppl_list == [] and capsys.readouterr().out == ""


def test_less_data_than_a_batch_gives_both_sizes():
    with pytest.raises(ValueError, match="xs has 99 words to predict, but one batch takes 700"):
        RnnlmTrainer(None, None).fit(CORPUS[:-1], CORPUS[1:])
    with pytest.raises(ValueError, match="corpus has 99 words to predict, but one batch takes 350"):
        eval_perplexity(None, CORPUS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ts", CORPUS[1:]),
        ("xs", CORPUS / 2),
        ("batch_size", 0),
        ("max_epoch", 1.5),
        ("max_grad", -1),
        ("eval_interval", 0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        RnnlmTrainer(None, None).fit(**{"xs": CORPUS, "ts": CORPUS, "batch_size": 2, name: value})


def test_evaluation_reads_the_corpus_in_rows():
    model = Recorder()
    assert eval_perplexity(model, list(range(11)), 2, 2) == pytest.approx(3)
    assert model.calls == [([[0, 1], [5, 6]], [[1, 2], [6, 7]]), ([[2, 3], [7, 8]], [[3, 4], [8, 9]])]


def test_a_type_error_inside_the_model_is_raised():
    class Broken:
        def forward(self, xs, ts, train_flg=True):
            if not train_flg:
                raise TypeError("inside the model")
            return 0.0

    with pytest.raises(TypeError, match="inside the model"):
        eval_perplexity(Broken(), CORPUS, 2, 2)


def test_plot_draws_the_perplexities(monkeypatch):
    from matplotlib import pyplot

    shown, trainer = [], trained(eval_interval=2)
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gca()))
    trainer.plot(ylim=(0, 50))
    pyplot.close()
    assert shown[0].lines[0].get_ydata().tolist() == trainer.ppl_list and shown[0].get_ylim() == (0, 50)


def test_plot_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="needs matplotlib"):
        RnnlmTrainer(None, None).plot()


@pytest.mark.parametrize("kind", [AdamW, BookMomentum])
def test_the_trainers_leave_frozen_weights_alone(kind):
    model, optimizer = Rnnlm(7, 4, 4), kind(0.1)
    model.freeze("layers.0")
    before = [param.copy() for param in model.params]
    RnnlmTrainer(model, optimizer).fit(CORPUS[:-1], CORPUS[1:], 1, 2, 10, max_grad=0.1)
    assert [(param == old).all() for param, old in zip(model.params, before, strict=True)] == [True] + [False] * 5
    assert sum(v is not None for v in optimizer.v) == 5


def test_a_trainer_follows_freezing_unless_that_would_shift_an_optimizers_state():
    model = Net("body")
    ours, books = Trainer(model, AdamW()), Trainer(model, BookMomentum())
    for trainer in ours, books:
        trainer.fit(*BATCHES[0], 1, 5)
    model.unfreeze()
    ours.fit(*BATCHES[0], 1, 5)
    assert (model.body.params[0] != Net().body.params[0]).all()
    with pytest.raises(ValueError, match="use a new BookMomentum"):
        books.fit(*BATCHES[0], 1, 5)
    model.freeze()
    with pytest.raises(ValueError, match="nothing to train"):
        ours.fit(*BATCHES[0], 1, 5)


def test_evaluation_runs_without_dropout_or_saving():
    class Watcher:
        def __init__(self):
            self.dropout, self.modes = Dropout(), set()

        def forward(self, *_):
            self.modes.add((saves_for_backward(), self.dropout.train_flg))
            return 0.0

        def generate(self, *_):
            return [self.forward()]

    for evaluate in lambda x: eval_perplexity(x, CORPUS, 2, 5), lambda x: eval_seq2seq(x, [[0]], [0, 0], {0: "a"}):
        evaluate(model := Watcher())
        assert model.modes == {(False, False)} and model.dropout.train_flg
