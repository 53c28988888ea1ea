"""Trials of the optimizers, and of the book's functions."""

from collections.abc import Callable

import numpy as np

import fastseq
from fastseq.backends.contract import Array
from fastseq.book.runner.verify.layer_trials import CALLS
from fastseq.book.runner.verify.trials import Trial


def optimizer(options: tuple[float, ...], trial: Trial) -> None:
    for arguments in ((), (0.3, *options)):
        optimizer = trial.create(*arguments)
        params = [trial.floats(shape, 0) for shape in ("D,H", "H", "D,H")]  # zeros show even the smallest update
        for trial.when in (*CALLS, " after lr is changed", " after its state is cleared"):
            if "lr" in trial.when:
                optimizer.lr /= 4
            if "cleared" in trial.when and (state := [name for name in ("m", "v", "h") if hasattr(optimizer, name)]):
                setattr(optimizer, state[0], None)
            grads = [trial.floats(x.shape, trial.setting.gradients) for x in params]
            grads[0][trial.rng.integers(len(grads[0]))] = 0  # as for a word that is not in the batch
            trial.call(optimizer, "update", list(params), grads, arguments="params or grads")
            trial.observe("the update in place", params)
            trial.observe_attributes(optimizer)


def clip_grads(trial: Trial) -> None:
    for fraction in (1e-3, 0.5, 0.99, 1.01, 1000):
        grads = [trial.floats(shape, trial.setting.gradients) for shape in ("D,H", "H", "N,T,D")]
        norm = float(np.sqrt(sum(np.vdot(grad, grad) for grad in grads)))
        trial.call(None, "", list(grads), fraction * norm, arguments="grads")
        trial.observe("the update in place", grads)


def remove_duplicate(trial: Trial) -> None:
    W, U, b = trial.floats("D,H"), trial.floats("H,D"), trial.floats("H")
    for params in ([W, U, b], [b, W, W], [W, b, W, U, b, W], [W, W.copy(), b, b.copy(), U, W.T]):
        grads = [trial.floats(x.shape, trial.setting.gradients) for x in params]
        unique, _ = trial.call(None, "", params, grads, results="params, grads")
        trial.observe("the identity of params", [int(any(x is y for y in params)) for x in unique])


def activation(trial: Trial) -> None:
    for shape in ("D", "N,D", "N,T,D"):
        trial.call(None, "", trial.floats(shape))
    trial.when = " with extreme values"
    for value in (0, 1e4, -1e4):
        trial.call(None, "", np.array([value, 1], trial.setting.dtype))


def _on_three_axes(trial: Trial, expected: Callable[[Array], Array]) -> None:
    """The book's function ignores a 3-D array. The user's may too, or refuse it, but must not use another axis."""
    trial.when = " with three axes"
    x = trial.floats("N,T,D")
    try:
        out = trial.subject(x.copy())
    except Exception:
        out = x
    trial.observe("the result", expected(x) if np.array_equal(out, x) else out)


def softmax(trial: Trial) -> None:
    for shape in ("V", "N,V"):
        trial.when = ""
        trial.call(None, "", trial.floats(shape))
        trial.when = " with large logits"
        logits = trial.floats(shape)
        logits[0] += 1000
        trial.call(None, "", logits)
    _on_three_axes(trial, fastseq.softmax)


def cross_entropy_error(trial: Trial) -> None:
    y, labels = np.exp(-abs(trial.floats("N,V")) - 0.1), trial.ids("N")
    one_hot = np.eye(trial.sizes["V"], dtype=np.int32)[labels]
    for trial.when, arguments in {
        "": (y, labels),
        " with one-hot labels": (y, one_hot),
        " with one example": (y[0], one_hot[0]),
        " with one example's label": (y[0], labels[:1]),
        " with a probability of zero": (y * 0, labels),
    }.items():
        trial.call(None, "", *arguments)


def preprocess(trial: Trial) -> None:
    for text in ("You say goodbye and I say hello.", " Two  spaces, a\ttab.\nÉt 3.5... 猫 isn't it?", ""):
        trial.call(None, "", text, results="corpus, word_to_id, id_to_word")


def cos_similarity(trial: Trial) -> None:
    x, y = abs(trial.floats("D")), abs(trial.floats("D"))
    for arguments in ((x, y), (x, -y, 0.1), (x * 0, y), (trial.ids("D"), trial.ids("D"))):
        trial.call(None, "", *arguments)


def normalize(trial: Trial) -> None:
    for shape in ("D", "N,D"):
        trial.call(None, "", trial.floats(shape))
    _on_three_axes(trial, lambda x: fastseq.normalize(x.copy()))


def convert_one_hot(trial: Trial) -> None:
    for shape in ("N", "N,T"):
        trial.call(None, "", trial.ids(shape), trial.sizes["V"] + 1)


def create_co_matrix(trial: Trial) -> None:
    for window in ((), (2,), (5,)):
        trial.call(None, "", trial.ids("3V"), trial.sizes["V"] + 1, *window)


def create_contexts_target(trial: Trial) -> None:
    for window in ((), (2,), (5,)):
        trial.call(None, "", trial.ids("3V"), *window, results="contexts, target")


def ppmi(trial: Trial) -> None:
    size = min(trial.sizes["V"], 12)
    counts = trial.rng.integers(30, size=(size, size), dtype=np.int32) // 8
    counts[-1] = counts[:, -1] = 0  # a word that never occurs
    for options in ((), (True,), (False, 0.1)):
        trial.call(None, "", counts, *options)
