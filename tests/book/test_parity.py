"""Holds the models against numbers recorded from the book's code (842ae31), run with these settings."""

import json
import runpy

import numpy as np
import pytest

import fastseq
from fastseq.book.trainer import train_step
from tests.helpers import FIXTURES, ROOT

BOOK = json.loads((FIXTURES / "book_results.json").read_text())
TINY_RUNS = {
    "SimpleRnnlm": ((23, 6, 9), lambda: fastseq.SGD(0.5)),
    "Rnnlm": ((23, 6, 9), lambda: fastseq.Adam(0.02)),
    "BetterRnnlm": ((23, 8, 8, 0.0), lambda: fastseq.SGD(5.0)),
}


@pytest.fixture(scope="module")
def ptb(data_folder):
    return runpy.run_path(ROOT / "examples" / "train_rnnlm_ptb.py")["load_ptb"](data_folder / "ptb")


@pytest.mark.parametrize("name", TINY_RUNS)
def test_a_seeded_run_follows_the_book(name, either_backend):
    (sizes, make_optimizer), corpus = TINY_RUNS[name], np.arange(400) ** 2 % 23
    np.random.seed(7)
    model = getattr(fastseq, name)(*sizes)
    trainer = fastseq.RnnlmTrainer(model, make_optimizer())
    trainer.fit(corpus[:-1], corpus[1:], 2, 4, 9, 0.25, 4)
    assert trainer.ppl_list == pytest.approx(BOOK[name]["ppl_list"], rel=1e-4)
    model.reset_state()
    assert fastseq.eval_perplexity(model, corpus, 7, 19) == pytest.approx(BOOK[name]["perplexity"], rel=1e-4)


def test_the_first_20_losses_on_ptb(ptb, compiled):
    train = ptb[0]
    trainer = fastseq.RnnlmTrainer(fastseq.Rnnlm(), fastseq.SGD(20.0))
    batches = (trainer.get_batch(train[:-1], train[1:], 20, 35) for _ in range(20))
    losses = [train_step(trainer.model, trainer.optimizer, *batch, 0.25) for batch in batches]
    assert losses == pytest.approx(BOOK["ptb_first_losses"], rel=1e-3)


def test_the_books_weights_score_136_08(ptb, data_folder, compiled):
    train, test, vocab_size = ptb
    assert (len(train), len(test), vocab_size) == (929589, 82430, 10000)
    model = fastseq.Rnnlm()
    model.load_params(data_folder / "book" / "Rnnlm.pkl")
    assert fastseq.eval_perplexity(model, test) == pytest.approx(136.0776, abs=0.001)
