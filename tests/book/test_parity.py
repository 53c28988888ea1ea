"""Holds fastseq against numbers recorded from the book's code (842ae31), run with these settings."""

import json
import runpy

import numpy as np
import pytest

import fastseq
from fastseq.book.trainer import train_step
from tests.book.parity_cases import CASES, digests
from tests.helpers import FIXTURES, ROOT, slow

BOOK = json.loads((FIXTURES / "book_results.json").read_text())
RECORDED = json.loads((FIXTURES / "book_cases.json").read_text())
TINY_RUNS = {
    "SimpleRnnlm": ((23, 6, 9), lambda: fastseq.SGD(0.5)),
    "Rnnlm": ((23, 6, 9), lambda: fastseq.Adam(0.02)),
    "BetterRnnlm": ((23, 8, 8, 0.0), lambda: fastseq.SGD(5.0)),
}


@pytest.fixture(scope="module")
def ptb(data_folder):
    return runpy.run_path(ROOT / "examples" / "train_rnnlm_ptb.py")["load_ptb"](data_folder / "ptb")


@pytest.mark.parametrize("name", CASES)
def test_a_small_case_gives_the_books_results(name, request):
    if name not in ("counting", "similarity"):  # plain NumPy
        request.getfixturevalue("compiled")
    tolerance = 1e-3 if name.endswith(("Seq2seq", "CBOW", "SkipGram")) else 1e-5  # Adam magnifies rounding
    for result, wanted in zip(digests(CASES[name], fastseq), RECORDED[name], strict=True):
        if isinstance(wanted, str):
            assert result == wanted
        else:
            assert result[0] == wanted[0]
            assert result[1] == pytest.approx(wanted[1], abs=tolerance * wanted[1][0])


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


@pytest.fixture(scope="module")
def dates(data_folder):
    """Reversed questions and their answers, numbered and split as the book does: (training pair), (test pair)."""
    lines = (data_folder / "book" / "date.txt").read_text().splitlines()
    ids = {char: i for i, char in enumerate(dict.fromkeys("".join(lines)))}
    rows = np.array([[ids[char] for char in line] for line in lines])[np.random.RandomState(1984).permutation(50000)]
    return [(part[:, :29][:, ::-1], part[:, 29:]) for part in (rows[:45000], rows[45000:])]


def right_answers(model, xs, ts):
    batches = np.array_split(np.arange(len(xs)), 10)
    return sum((model.generate_batch(xs[rows], ts[0, 0], 10) == ts[rows, 1:]).all(axis=1).sum() for rows in batches)


def test_the_books_attention_weights_get_every_date(dates, data_folder, compiled):
    model, (xs, ts) = fastseq.AttentionSeq2seq(59, 16, 256), dates[1]
    model.load_params(data_folder / "book" / "AttentionSeq2seq.pkl")
    assert right_answers(model, xs, ts) == 5000
    assert [model.generate(xs[[i]], ts[0, 0], 10) for i in range(200)] == ts[:200, 1:].tolist()


@slow
def test_attention_learns_the_dates_within_five_epochs(dates, compiled):
    trainer = fastseq.Trainer(fastseq.AttentionSeq2seq(59, 16, 256), fastseq.Adam())
    for epoch in range(1, 6):
        trainer.fit(*dates[0], 1, 128, 5.0, None)
        print(f"epoch {epoch}: {(right := right_answers(trainer.model, *dates[1]))} of 5000")
        if right > 4950:
            break
    assert right > 4950


@slow
def test_cbow_puts_month_and_week_near_year(ptb, data_folder, compiled):
    words = list(dict.fromkeys((data_folder / "ptb" / "ptb.train.txt").read_text().replace("\n", "<eos>").split()))
    model = fastseq.CBOW(10000, 100, 5, ptb[0])
    fastseq.Trainer(model, fastseq.Adam()).fit(*fastseq.create_contexts_target(ptb[0], 5), 3, 100, None, None)
    vectors = fastseq.normalize(model.word_vecs.copy())
    nearest = [words[i] for i in np.argsort(-vectors @ vectors[words.index("year")])[1:6]]
    print(nearest)
    assert {"month", "week"} <= set(nearest)
