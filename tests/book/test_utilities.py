"""Edges of the chapter utilities. test_parity.py holds their ordinary results against the book's."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastseq
from fastseq.book import corpus, korean
from tests.helpers import assert_close, normal

WORDS = {"a": 0, "b": 1, "c": 2}, dict(enumerate("abc"))


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(1, 8))
def test_counts_and_windows_equal_their_definitions(ids, window):
    counts = np.zeros((6, 6), int)
    for i, word in enumerate(ids):
        for other in ids[max(i - window, 0) : i] + ids[i + 1 : i + 1 + window]:
            counts[word, other] += 1
    assert (fastseq.create_co_matrix(ids, 6, window) == counts).all()

    contexts, target = fastseq.create_contexts_target(ids, window)
    centres = range(window, len(ids) - window)
    assert target.tolist() == [ids[i] for i in centres]
    assert contexts.tolist() == [ids[i - window : i] + ids[i + 1 : i + 1 + window] for i in centres]


def test_ppmi_in_blocks_with_large_counts_and_an_unseen_word(monkeypatch):
    monkeypatch.setattr(corpus, "_CELLS_AT_ONCE", 1)
    counts = np.array([[0, 2**30, 0], [2**30, 0, 0], [0, 0, 0]], np.int32)
    assert_close(fastseq.ppmi(counts), [[0, 1, 0], [1, 0, 0], [0, 0, 0]])


def test_normalize_works_in_place():
    x = normal(2, 3, 4)
    assert fastseq.normalize(x) is x
    assert_close(np.linalg.norm(x, axis=2), np.ones((2, 3)))


def test_to_cpu_and_to_gpu_without_cupy(monkeypatch):
    x = normal(2)
    assert fastseq.to_cpu(x) is x
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"needs cupy.*cuda12.*cuda13"):
        fastseq.to_gpu(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fastseq.preprocess(b"bytes"), "text must be a str"),
        (lambda: fastseq.convert_one_hot([3], 3), "corpus holds id 3, but vocab_size is 3"),
        (lambda: fastseq.create_co_matrix([0], 10**6), "limited to 100,000 words"),
        (lambda: fastseq.create_contexts_target([0, 1, 2], 0), "window_size must be at least 1"),
        (lambda: fastseq.ppmi(np.ones((2, 3))), "C has shape"),
        (lambda: fastseq.normalize(np.arange(3)), "x must hold floats"),
        (lambda: fastseq.cos_similarity([1, 2], [1]), "y has shape"),
        (lambda: fastseq.most_similar("a", *WORDS, normal(2, 2)), "word_matrix has 2 rows, but id_to_word has 3"),
        (lambda: fastseq.eval_seq2seq(None, [[0], [1]], [[0, 1]], WORDS[1]), "question has shape"),
        (lambda: fastseq.eval_seq2seq(None, [[0]], [[0, 7]], WORDS[1]), "id_to_char lacks an id"),
        (lambda: fastseq.Trainer(None, None).fit(normal(5, 2), normal(5)), "x has 5 examples, but one batch takes 32"),
        (lambda: fastseq.Trainer(None, None).fit(normal(5, 2), normal(4)), "x has 5 examples, but t has 4"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


def test_the_korean_edition_keeps_its_spelling_and_its_words(capsys, compiled):
    model = fastseq.Seq2seq(3, 2, 2)
    fastseq.eval_seq2seq(model, [[0, 1]], [[2, 0]], WORDS[1], verbos=True)
    korean.Trainer(model, fastseq.SGD()).fit([[0, 1]], [[2, 0]], 1, 1)
    korean.most_similar("z", *WORDS, normal(3, 2))
    fastseq.most_similar("z", *WORDS, normal(3, 2))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["Q ab", "T a"] and lines[4].startswith("| 에폭 1 |  반복 1 / 1 | 시간 0[s] | 손실 ")
    assert lines[5:] == ["z(을)를 찾을 수 없습니다.", "z is not found"]


def test_the_korean_gru_has_no_bias_and_named_gradients(compiled):
    Wx, Wh, xs = normal(3, 6), normal(2, 6), normal(1, 4, 3)
    layer, plain = korean.TimeGRU(Wx, Wh, True), fastseq.TimeGRU(Wx, Wh)
    assert_close(layer.backward(layer.forward(xs)), plain.backward(plain.forward(xs)))
    assert layer.stateful and layer.Wx is Wx and (layer.dWh == plain.grads[1]).all() and layer.dWh.any()
