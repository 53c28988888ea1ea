import numpy as np
import pytest

from fastseq import bleu, chrf
from fastseq.data.metrics import word_error_rate


def test_bleu_is_cased_and_signed():
    score = bleu(["a b c d e"], ["a b c d E"])
    assert score.score == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert str(score).startswith("BLEU 66.87 nrefs:1|case:mixed|eff:no|tok:13a|")


def test_japanese_is_scored_by_character():
    pair = ["吾輩は猫である。名前はまだ無い。"], ["吾輩は猫である。名前はまだない。"]
    assert bleu(*pair).score > 70 and "tok:char" in bleu(*pair).signature
    assert bleu(*pair, tokenize="13a").score == 0


def test_chrf():
    assert chrf(["a cat"], ["a cat"]).score == 100 > chrf(["a cat"], ["a cart"]).score > 0


@pytest.mark.parametrize("metric", [bleu, chrf])
@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [(["a"], ["a", "b"], "1 hypotheses but 2 references"), ([], [], "no text"), ("a", "a", "list of strings")],
)
def test_bad_input_is_named(metric, hypotheses, references, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metric(hypotheses, references)


@pytest.mark.parametrize(
    ("found", "wanted", "errors", "words"),
    [
        ("the cat sat", "The cat, sat!", 0, 3),
        ("dont  well known", "Don\u2019t well-known", 0, 3),
        ("a x c d e", "a b c d", 2, 4),
        ("", "a b", 2, 2),
        ("b c d a", "a b c d", 2, 4),
        ("吾輩は犬だ", "吾輩は猫だ。", 1, 5),
    ],
)
def test_the_word_error_rate_counts_the_fewest_edits(found, wanted, errors, words):
    assert word_error_rate([found, "x"], [wanted, ""]) == ((errors + 1) / words, errors + 1, words, 2)


def test_the_word_error_rate_is_that_of_jiwer():
    jiwer = pytest.importorskip("jiwer")
    found, wanted = ([" ".join(np.random.choice(list("abc"), n)) for n in np.random.randint(1, 20, 50)] for _ in "12")
    assert word_error_rate(found, wanted).rate == pytest.approx(jiwer.wer(wanted, found))
