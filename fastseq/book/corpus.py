"""Converts text to word ids, and word ids to co-occurrence counts and training pairs."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, to_cpu
from fastseq.book.phrases import phrases

LARGEST_CO_MATRIX = 100_000  # words; the dense matrix is then 40 GB
_CELLS_AT_ONCE = 1 << 20


def preprocess(text: str) -> tuple[Array, dict[str, int], dict[int, str]]:
    """Split a text into words, and give each word an id.

    The text is lower-cased, and split at each space and before each full stop. Ids are assigned in order of first
    appearance.

    Parameters
    ----------
    text : str

    Returns
    -------
    corpus : int array of shape (words,)
        The text as ids.
    word_to_id : dict of str to int
    id_to_word : dict of int to str

    Examples
    --------
    >>> corpus, word_to_id, id_to_word = fastseq.preprocess("The cat saw the dog.")
    >>> corpus
    array([0, 1, 2, 0, 3, 4])
    >>> word_to_id
    {'the': 0, 'cat': 1, 'saw': 2, 'dog': 3, '.': 4}
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    words = text.lower().replace(".", " .").split(" ")
    id_to_word = dict(enumerate(dict.fromkeys(words)))
    word_to_id = {word: i for i, word in id_to_word.items()}
    return np.fromiter(map(word_to_id.__getitem__, words), int, len(words)), word_to_id, id_to_word


def _word_ids(corpus: ArrayLike, vocab_size: int, shape: checks.Shape | None = None) -> Array:
    corpus = checks.integers("corpus", corpus, shape)
    checks.ids("corpus", corpus, checks.whole_number("vocab_size", vocab_size, 0), limit=f"vocab_size is {vocab_size}")
    return corpus.astype(np.int64) % max(vocab_size, 1)


def convert_one_hot(corpus: ArrayLike, vocab_size: int) -> Array:
    """Convert ids to one-hot vectors.

    Parameters
    ----------
    corpus : int array of any shape
    vocab_size : int
        The vocabulary size, V.

    Returns
    -------
    int32 array of shape (..., V)

    Examples
    --------
    >>> fastseq.convert_one_hot([2, 0], 3)
    array([[0, 0, 1],
           [1, 0, 0]], dtype=int32)
    """
    ids = _word_ids(corpus, vocab_size)
    xp = array_module(ids)
    one_hot = xp.zeros((ids.size, vocab_size), np.int32)
    one_hot[xp.arange(ids.size), ids.ravel()] = 1
    return one_hot.reshape(*ids.shape, vocab_size)


def create_co_matrix(corpus: ArrayLike, vocab_size: int, window_size: int = 1) -> Array:
    """Count how often each pair of words occurs close together.

    Parameters
    ----------
    corpus : int array of shape (words,)
    vocab_size : int
        The vocabulary size, V. The matrix is dense, so V is limited to 100,000.
    window_size : int, default 1
        The number of words on each side that count as close.

    Returns
    -------
    int32 array of shape (V, V)
        The symmetric co-occurrence matrix.

    Examples
    --------
    >>> fastseq.create_co_matrix([0, 1, 0, 2], 3)
    array([[0, 2, 1],
           [2, 0, 0],
           [1, 0, 0]], dtype=int32)
    """
    ids = _word_ids(corpus, vocab_size, ("words",))
    if vocab_size > LARGEST_CO_MATRIX:
        raise ValueError(f"vocab_size is {vocab_size:,}, but a dense matrix is limited to {LARGEST_CO_MATRIX:,} words")
    xp = array_module(ids)
    counts = xp.zeros(int(vocab_size) ** 2, np.int32)
    for gap in range(1, min(checks.whole_number("window_size", window_size, 0), len(ids)) + 1):
        for row, column in (ids[:-gap], ids[gap:]), (ids[gap:], ids[:-gap]):
            xp.add.at(counts, row * vocab_size + column, np.int32(1))
    return counts.reshape(vocab_size, vocab_size)


def ppmi(C: ArrayLike, verbose: bool = False, eps: float = 1e-8) -> Array:
    """Return the positive pointwise mutual information (PPMI) of co-occurrence counts, in bits.

    ::

        totals = C.sum(axis=0)
        ppmi[i, j] = max(0, log2(C[i, j] * C.sum() / (totals[i] * totals[j]) + eps))

    Parameters
    ----------
    C : array of shape (V, V)
        The counts, as from `create_co_matrix`.
    verbose : bool, default False
        Whether to print the progress.
    eps : float, default 1e-8
        Added inside the logarithm.

    Returns
    -------
    float32 array of shape (V, V)
        A word that never occurs gets zeros.
    """
    C = checks.reals("C", C, ("V", "V"))
    checks.shape("C", C, (len(C), len(C)))
    counts, eps = to_cpu(C), checks.number("eps", eps, 0, 1)
    sums, result = counts.sum(axis=0, dtype=np.float64), np.zeros(C.shape, np.float32)
    next_report = between_reports = C.size // 100 + 1
    total, at_once = sums.sum(), _CELLS_AT_ONCE // max(len(C), 1) + 1
    for start in range(0, len(C), at_once):
        block = counts[start : start + at_once]
        rows, columns = np.nonzero(block != 0)  # a zero count gives log2(eps), which is clipped to 0
        rows += start
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = counts[rows, columns] * total / (sums[rows] * sums[columns])
            result[rows, columns] = np.fmax(0, np.log2(ratios + eps))
        while verbose and next_report <= start * len(C) + block.size:
            print(phrases().percent_done.format(100 * next_report / C.size))
            next_report += between_reports
    return on_device_of(C, result)


def create_contexts_target(corpus: ArrayLike, window_size: int = 1) -> tuple[Array, Array]:
    """Return the training examples of word2vec: each word, and the words around it.

    The first and last `window_size` words are not used as targets, because their context is incomplete.

    Parameters
    ----------
    corpus : int array of shape (words,)
    window_size : int, default 1
        The number of context words on each side of the target.

    Returns
    -------
    contexts : int array of shape (N, 2 * window_size)
        The neighbours of each target, from left to right. N is ``len(corpus) - 2 * window_size``.
    target : int array of shape (N,)

    Examples
    --------
    >>> contexts, target = fastseq.create_contexts_target([5, 6, 7, 8])
    >>> contexts
    array([[5, 7],
           [6, 8]])
    >>> target
    array([6, 7])
    """
    corpus = checks.integers("corpus", corpus, ("words",))
    width = 2 * checks.whole_number("window_size", window_size, 1)
    xp, count = array_module(corpus), max(len(corpus) - width, 0)
    if count == 0:
        return xp.empty((0, width), corpus.dtype), corpus[:0].copy()
    columns = [corpus[offset : offset + count] for offset in range(width + 1)]
    target = columns.pop(window_size)
    return xp.stack(columns, axis=1), target.copy()
