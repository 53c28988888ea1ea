import re
import sys

import numpy as np
import pytest

from fastseq import SGD, Rnnlm, RnnlmTrainer, eval_perplexity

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
