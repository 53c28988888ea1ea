"""Corpus-level BLEU and chrF, computed by sacreBLEU, and the word error rate."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastseq.data.lines import checked_pairs
from fastseq.extras import require

UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f]")
UNSPACED_FRACTION = 0.2  # above this fraction of such characters, a text counts as written without spaces
MAX_MEAN_WORD_LENGTH = 20  # so does a text in any script whose words average more characters than this


class Score(NamedTuple):
    name: str
    score: float  # from 0 to 100
    signature: str  # sacreBLEU's record of how it was computed

    def __str__(self) -> str:
        return f"{self.name} {self.score:.2f} {self.signature}"


class WordErrors(NamedTuple):
    rate: float  # errors per word of the references, which may exceed 1
    errors: int
    words: int
    rows: int

    def __str__(self) -> str:
        return f"word error rate {self.rate:.2%}: {self.errors:,} of {self.words:,} words, in {self.rows:,} examples"


def _checked(hypotheses: Iterable[str], references: Iterable[str]) -> tuple[list[str], list[str]]:
    hypotheses, references = checked_pairs(("hypotheses", "references"), hypotheses, references)
    if not any(line.strip() for line in references):
        raise ValueError("the references hold no text to score against")
    return hypotheses, references


def _score(metric: Any, hypotheses: list[str], references: list[str]) -> Score:
    result = metric.corpus_score(hypotheses, [references])
    return Score(result.name, result.score, str(metric.get_signature()))


def bleu(hypotheses: Iterable[str], references: Iterable[str], tokenize: str | None = None) -> Score:
    """Compute the case-sensitive BLEU score of a corpus of translations, with sacreBLEU.

    This function needs the ``text`` extra.

    Parameters
    ----------
    hypotheses : list of str
        The translations, as plain text.
    references : list of str
        One correct translation for each hypothesis.
    tokenize : str, optional
        The name of a sacreBLEU tokenizer, such as "none" for text that is already tokenised. The default is "13a", or
        "char" if the references are in a script without spaces, such as Japanese.

    Returns
    -------
    name : str
        The name of the metric. The result is a named tuple of these three fields.
    score : float
        From 0 to 100.
    signature : str
        sacreBLEU's record of the settings, to report with the score.

    See Also
    --------
    chrf : Compares characters instead of words.

    Examples
    --------
    >>> round(fastseq.bleu(["the cat sat on a mat"], ["the cat sat on the mat"]).score, 1)
    53.7
    """
    hypotheses, references = _checked(hypotheses, references)
    if tokenize is None:
        unspaced = sum(len(UNSPACED.findall(line)) for line in references)
        characters = sum(map(len, references))
        has_long_words = characters > MAX_MEAN_WORD_LENGTH * sum(len(line.split()) for line in references)
        tokenize = "char" if has_long_words or unspaced > UNSPACED_FRACTION * characters else "13a"
    return _score(require("sacrebleu").BLEU(tokenize=tokenize, force=True), hypotheses, references)


def chrf(hypotheses: Iterable[str], references: Iterable[str]) -> Score:
    """Compute chrF, the character n-gram F-score of a corpus of translations, with sacreBLEU.

    This function needs the ``text`` extra.

    Parameters
    ----------
    hypotheses : list of str
        The translations, as plain text.
    references : list of str
        One correct translation for each hypothesis.

    Returns
    -------
    named tuple
        The `name`, the `score` from 0 to 100, and the `signature`, as for `bleu`.
    """
    return _score(require("sacrebleu").CHRF(), *_checked(hypotheses, references))


def split_words(text: str) -> list[str]:
    """Returns the words that the word error rate compares."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(" " if unicodedata.category(character)[0] == "P" else character for character in text)
    return UNSPACED.sub(r" \g<0> ", spaced).split()


def _edit_distance(hypothesis: list[str], reference: list[str]) -> int:
    """Levenshtein's table, with one row for each word of the hypothesis."""
    numbers = {word: i for i, word in enumerate(reference)}
    wanted = np.array([numbers[word] for word in reference], np.int64)
    columns = np.arange(len(reference) + 1)
    row = columns
    for word in hypothesis:
        matched_or_inserted = np.minimum(row[:-1] + (wanted != numbers.get(word, -1)), row[1:] + 1)
        row = np.concatenate([row[:1] + 1, matched_or_inserted])
        row = np.minimum.accumulate(row - columns) + columns  # each deleted word then costs 1
    return int(row[-1])


def word_error_rate(hypotheses: Iterable[str], references: Iterable[str]) -> WordErrors:
    """Compute the word error rate (WER) of a corpus of transcripts.

    It is the fewest substitutions, deletions and insertions that turn the hypotheses into the references, divided by
    the number of words in the references. Letter case and punctuation are ignored, but "7" and "seven" differ. In a
    script without spaces, such as Japanese, each character counts as a word.

    Parameters
    ----------
    hypotheses : list of str
        The model's transcripts.
    references : list of str
        The correct transcript for each hypothesis.

    Returns
    -------
    named tuple
        It has the `rate`, the number of `errors`, the number of `words` in the references, and that of `rows`.
    """
    hypotheses, references = _checked(hypotheses, references)
    pairs = [(split_words(found), split_words(wanted)) for found, wanted in zip(hypotheses, references, strict=True)]
    if not (words := sum(len(wanted) for _, wanted in pairs)):
        raise ValueError("the references hold only punctuation")
    errors = sum(_edit_distance(*pair) for pair in pairs)
    return WordErrors(errors / words, errors, words, len(pairs))
