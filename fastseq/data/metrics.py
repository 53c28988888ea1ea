"""Corpus-level BLEU and chrF, computed by sacreBLEU."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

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
