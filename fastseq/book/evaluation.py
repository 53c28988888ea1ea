import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.devices import fetched
from fastseq.book.batches import batch_positions, count_batches
from fastseq.book.phrases import phrases
from fastseq.layers.modes import inferring
from fastseq.training.steps import evaluation_options


def eval_perplexity(model: Any, corpus: ArrayLike, batch_size: int = 10, time_size: int = 35) -> np.float64:
    """Return a language model's perplexity on a corpus, and print the progress.

    The corpus is read as `batch_size` parallel streams, in as many whole batches as it holds. Dropout is off. The
    model's state is not cleared, so call ``model.reset_state()`` first. ::

        perplexity = exp(mean of the batches' losses)

    Parameters
    ----------
    model : model
        Its ``forward(xs, ts)`` must return the mean loss. It is also given ``train_flg=False`` if it takes that.
    corpus : int array of shape (words,)
    batch_size : int, default 10
    time_size : int, default 35
        The number of time steps in a batch.

    Returns
    -------
    float

    Raises
    ------
    ValueError
        If the corpus is too short for one batch.
    """
    corpus = checks.integers("corpus", corpus, ("words",))
    targets = max(len(corpus) - 1, 0)
    batches = count_batches("corpus", targets, batch_size, time_size)
    options = evaluation_options(model)

    print(phrases().evaluating)
    total = 0.0
    with inferring(model):
        for batch in range(batches):
            positions = batch_positions(targets, batch * time_size, batch_size, time_size)
            total += float(*fetched(model.forward(corpus[positions], corpus[positions + 1], **options)))
            print(f"\r{batch} / {batches}", end="", flush=True)
    print()
    return np.float64(np.exp(total / batches))


def _text(ids: Any, id_to_char: Mapping[int, str]) -> str:
    try:
        return "".join([id_to_char[int(i)] for i in ids])
    except LookupError as error:
        raise IndexError(f"id_to_char lacks an id of the question, the answer or the guess: {error}") from None


def eval_seq2seq(
    model: Any,
    question: ArrayLike,
    correct: ArrayLike,
    id_to_char: Mapping[int, str],
    verbose: bool = False,
    is_reverse: bool = False,
    *,
    verbos: bool = False,
) -> int:
    """Check whether a sequence-to-sequence model answers one question correctly.

    Parameters
    ----------
    model : model
        A model with ``generate(xs, start_id, sample_size)``, such as `Seq2seq` or `Transformer`.
    question : int array of shape (1, S)
        The source sequence.
    correct : int array of shape (1, T) or (T,)
        The start id, followed by the expected answer.
    id_to_char : dict of int to str
        The character of each id.
    verbose : bool, default False
        Whether to print the question, the expected answer and the model's answer.
    is_reverse : bool, default False
        Whether `question` is stored back to front. If so, it is reversed again for printing.
    verbos : bool, default False
        The Korean edition's spelling of `verbose`.

    Returns
    -------
    int
        1 if the whole answer is correct, and otherwise 0.
    """
    question = checks.integers("question", question, (1, "S"))
    correct = checks.integers("correct", correct).ravel().tolist()
    if not correct:
        raise ValueError("correct is empty, but has to begin with the start id")
    start_id, *answer = correct
    wanted = _text(answer, id_to_char)
    with inferring(model):
        guessed = _text(model.generate(question, start_id, len(answer)), id_to_char)
    if verbose or verbos:
        asked = _text(question[0], id_to_char)
        wrong, right = ("X", "O") if os.name == "nt" else ("\033[91m☒\033[0m", "\033[92m☑\033[0m")
        symbol = right if guessed == wanted else wrong
        print(f"Q {asked[::-1] if is_reverse else asked}\nT {wanted}\n{symbol} {guessed}\n---")
    return int(guessed == wanted)
