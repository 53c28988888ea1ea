"""Trials of negative sampling and of the models. Both versions run on fastseq's layers, so they sample alike."""

from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.book.runner.verify.layer_trials import CALLS
from fastseq.book.runner.verify.trials import SETTINGS, Trial


def _corpus(trial: Trial) -> Array:
    """Returns a corpus in which every word occurs, and some far more often than others."""
    words = np.arange(trial.sizes["V"])
    return trial.rng.permutation(words.repeat(1 + 200 // (1 + words) ** 2))


def _step(trial: Trial, model: Any, grads: list[Array], *inputs: Any) -> None:
    """Trains for a step. A weight that is listed several times counts once, with the sum of its gradients."""
    trial.call(model, "forward", *inputs, results="the loss")
    trial.call(model, "backward", *([0.7 * trial.setting.gradients] if trial.when else []))
    weights = {id(weight): weight for weight in model.params}
    for i, weight in enumerate(weights.values()):
        total = sum(grad for param, grad in zip(model.params, grads, strict=True) if param is weight)
        trial.observe(f"the gradient of weight {i}", total)
    trial.observe_attributes(model)
    for weight in weights.values():
        weight += trial.floats(weight.shape, 0.05)


def _started(trial: Trial, model: Any) -> list[Array]:
    for i, weight in enumerate({id(weight): weight for weight in model.params}.values()):
        trial.observe(f"weight {i}", weight)
    return list(model.grads)


def sampler(trial: Trial) -> None:
    V, size = trial.sizes["V"], 3
    sampler = trial.create(_corpus(trial), 0.6, size)
    trial.observe("word_p", sampler.word_p)
    trial.observe("vocab_size", sampler.vocab_size)
    count = 400 if trial.setting is SETTINGS[0] else trial.sizes["N"]  # the book's sampler is slow
    samples = []
    for trial.when in CALLS:
        target = trial.rng.integers(V, size=count)
        sample = trial.call(sampler, "get_negative_sample", target, results="")
        samples.append(sample)
        trial.observe("the result's shape or type", np.zeros_like(sample))
        trial.observe("whether it samples the target", int((sample == target[:, None]).any()))
        trial.observe("whether it repeats a word", int((np.diff(np.sort(sample)) == 0).any()))
        trial.observe("word_p", sampler.word_p)
    if count > 100:
        trial.when = ""
        for column in np.concatenate(samples).T:
            trial.observe("the distribution", np.bincount(column, minlength=V) / len(column), margin=0.07)
        trial.observe("the independence of the samples", (samples[0] == samples[1]).mean(), margin=0.07)
    trial.observe_attributes(sampler)


def negative_sampling(trial: Trial) -> None:
    for options in ((), (0.4, 2)):
        loss = trial.create(trial.floats("V,H", 0.3), _corpus(trial), *options)
        grads = _started(trial, loss)
        for trial.when in CALLS:
            _step(trial, loss, grads, trial.floats("N,H"), trial.ids("N"))


def cbow(trial: Trial) -> None:
    for window in (1, 3):
        np.random.seed(window)
        model = trial.create(trial.sizes["V"], trial.sizes["H"], window, _corpus(trial))
        trial.observe("the sampler's word_p", _sampler_of(model).word_p)
        grads = _started(trial, model)
        trial.sizes["C"] = 2 * window
        for trial.when in CALLS:
            _step(trial, model, grads, trial.ids("N,C"), trial.ids("N"))


def skip_gram(trial: Trial) -> None:
    trial.sizes["V"] = 6  # the versions sample in another order, but five of the five other words leave no choice
    cbow(trial)


def _sampler_of(model: Any) -> Any:
    return (model.ns_loss if hasattr(model, "ns_loss") else model.loss_layers[0]).sampler


def language_model(has_dropout: bool, trial: Trial) -> None:
    V, D, H = trial.shape("V,D,H")
    model = trial.create(V, H, H, 0.3) if has_dropout else trial.create(V, D, H)
    grads = _started(trial, model)
    for trial.when in CALLS:
        _step(trial, model, grads, trial.ids("N,T"), trial.ids("N,T"))
    trial.call(model, "predict", trial.ids("N,T"))
    if has_dropout:
        trial.call(model, "predict", trial.ids("N,T"), True)
        trial.call(model, "forward", trial.ids("N,T"), trial.ids("N,T"), False)
    for lstm in model.lstm_layers if has_dropout else [model.lstm_layer]:
        trial.observe("the state", [lstm.h, lstm.c])
    trial.call(model, "reset_state")
    trial.when = " after reset_state, with ignored labels"
    labels = trial.ids("N,T")
    labels[1:, 0] = -1
    _step(trial, model, grads, trial.ids("N,T"), labels)
