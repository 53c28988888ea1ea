"""Compares word vectors. The arithmetic uses the vectors' own float type, so the results match the book's."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, to_cpu
from fastseq.book.phrases import phrases


def _norms(x: Array) -> Array:
    return array_module(x).sqrt((x * x).sum(axis=-1, keepdims=True))


def normalize(x: Array) -> Array:
    """Scale vectors to length 1, in place.

    Parameters
    ----------
    x : float array of shape (..., D)
        The vectors lie along the last axis.

    Returns
    -------
    array of shape (..., D)
        `x` itself.
    """
    checks.target("x", x)
    x /= _norms(np.asarray(x) if isinstance(x, np.ndarray) else x)
    return x


def _cosines(vectors: Array, y: Array, eps: float = 1e-8) -> Any:
    return (vectors / (_norms(vectors) + eps)) @ (y / (_norms(y) + eps))


def cos_similarity(x: ArrayLike, y: ArrayLike, eps: float = 1e-8) -> Any:
    """Return the cosine of the angle between two vectors.

    ::

        similarity = (x @ y) / ((norm(x) + eps) * (norm(y) + eps))

    Parameters
    ----------
    x, y : array of shape (D,)
    eps : float, default 1e-8
        Added to each norm, so that a vector of zeros does not divide by zero.

    Returns
    -------
    float

    Examples
    --------
    >>> round(float(fastseq.cos_similarity([1, 0], [1, 1])), 3)
    0.707
    """
    x = checks.floats("x", x, ("D",))
    return _cosines(x, checks.floats("y", y, x.shape), checks.number("eps", eps, 0))


def _has_words(word_to_id: Mapping[str, int], *words: str) -> bool:
    for word in words:
        if word not in word_to_id:
            print(phrases().not_found.format(word))
            return False
    return True


def _vectors(word_matrix: ArrayLike, id_to_word: Mapping[int, str]) -> Array:
    vectors = to_cpu(checks.floats("word_matrix", word_matrix, ("V", "D")))
    if len(vectors) < len(id_to_word):
        raise ValueError(f"word_matrix has {len(vectors)} rows, but id_to_word has {len(id_to_word)} words")
    return vectors[: len(id_to_word)]


def _print_best(scores: Array, id_to_word: Mapping[int, str], excluded: Collection[str], top: int) -> None:
    ranking = (i for i in (-scores).argsort() if id_to_word[i] not in excluded and not np.isnan(scores[i]))
    for i in islice(ranking, top):
        print(f" {id_to_word[i]}: {scores[i]}")


def most_similar(
    query: str, word_to_id: Mapping[str, int], id_to_word: Mapping[int, str], word_matrix: ArrayLike, top: int = 5
) -> None:
    """Print the words that have the highest cosine similarity to `query`, with their similarities.

    Parameters
    ----------
    query : str
        The word to look up. If it is not in the vocabulary, a message says so.
    word_to_id : dict of str to int
    id_to_word : dict of int to str
    word_matrix : array of shape (V, D)
        The word vectors, indexed by id.
    top : int, default 5
        The number of words to print.

    See Also
    --------
    analogy : Print the words that complete an analogy.
    """
    vectors, top = _vectors(word_matrix, id_to_word), checks.whole_number("top", top, 0)
    if _has_words(word_to_id, query):
        print(f"\n[query] {query}")
        _print_best(_cosines(vectors, vectors[word_to_id[query]]).astype(np.float64), id_to_word, [query], top)


def analogy(
    a: str,
    b: str,
    c: str,
    word_to_id: Mapping[str, int],
    id_to_word: Mapping[int, str],
    word_matrix: ArrayLike,
    top: int = 5,
    answer: str | None = None,
) -> None:
    """Print the words that best complete "`a` is to `b` as `c` is to ...".

    Words are ranked by the dot product below, and `a`, `b` and `c` themselves are left out. ::

        similarity[word] = vector[word] @ normalize(vector[b] - vector[a] + vector[c])

    Parameters
    ----------
    a, b, c : str
        The three given words. If one is not in the vocabulary, a message says so.
    word_to_id : dict of str to int
    id_to_word : dict of int to str
    word_matrix : array of shape (V, D)
        The word vectors, indexed by id.
    top : int, default 5
        The number of words to print.
    answer : str, optional
        The expected word. If it is given, its similarity is printed too.
    """
    vectors, top = _vectors(word_matrix, id_to_word), checks.whole_number("top", top, 0)
    if not _has_words(word_to_id, a, b, c, *([] if answer is None else [answer])):
        return
    print(f"\n[analogy] {a}:{b} = {c}:?")
    scores = vectors @ normalize(vectors[word_to_id[b]] - vectors[word_to_id[a]] + vectors[word_to_id[c]])
    if answer is not None:
        print(f"==>{answer}:{scores[word_to_id[answer]]!s}")
    _print_best(scores, id_to_word, [a, b, c], top)
