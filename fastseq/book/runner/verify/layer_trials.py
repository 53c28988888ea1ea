"""Trials of the layers. They avoid the inputs on which fastseq corrects the book, which docs/book.md lists."""

from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.book.runner.verify.trials import Trial

CALLS = "", " in the second call", " in the third call"


class Driver:
    """Creates a layer from weights described as "W=D,H b=H", and trains it as a model would."""

    def __init__(self, trial: Trial, weights: str, *options: Any) -> None:
        self.trial = trial
        self.weights = {name: trial.floats(shape, 0.3) for name, shape in _described(weights)}
        self.layer = trial.create(*self.weights.values(), *options)
        self.grads = list(self.layer.grads)  # a model collects these arrays once
        trial.observe("params", self.layer.params)
        trial.observe("grads", self.grads)

    def inputs(self, inputs: str) -> list[Array]:
        trial = self.trial
        return [trial.ids(shape) if name == "ids" else trial.floats(shape) for name, shape in _described(inputs)]

    def step(self, inputs: str, outputs: str, arrays: list[Array] | None = None) -> None:
        trial = self.trial
        out = trial.call(self.layer, "forward", *(arrays or self.inputs(inputs)), results=outputs)
        douts = [trial.floats(x.shape, trial.setting.gradients) for x in (out if "," in outputs else [out])]
        gradients = ", ".join(f"d{name}" for name, _ in _described(inputs) if name != "ids")
        trial.call(self.layer, "backward", *douts, results=gradients or "the result")
        for name, grad in zip(self.weights, self.grads, strict=True):
            trial.observe(f"d{name}", grad)
        trial.observe("grads", self.layer.grads)
        trial.observe("params", self.layer.params)
        trial.observe_attributes(self.layer)
        for weight in self.weights.values():
            weight += trial.floats(weight.shape, 0.05)


def _described(text: str) -> list[list[str]]:
    return [item.split("=") for item in text.split()]


def layer(weights: str, inputs: str, outputs: str, trial: Trial) -> None:
    driver = Driver(trial, weights)
    for trial.when in CALLS:
        driver.step(inputs, outputs)
    trial.when = " after a forward without a backward"
    trial.call(driver.layer, "forward", *driver.inputs(inputs), results=outputs)
    trial.sizes["N"] += 1
    driver.step(inputs, outputs)
    trial.when = " with zeros and the id -1"
    arrays = driver.inputs(inputs)
    for array in arrays:
        array[0] = 0 if array.dtype.kind == "f" else -1
    driver.step(inputs, outputs, arrays)


def recurrent(weights: str, states: int, trial: Trial) -> None:
    """`states` is the number of arrays that `set_state` takes, or 0 if there is no such method."""
    for stateful in (False, True):
        driver = Driver(trial, weights, *([True] if stateful else []))
        for when in CALLS[: 2 + stateful]:
            trial.when = when + " if stateful" * stateful
            driver.step("xs=N,T,D", "hs")
        if not states:
            continue
        trial.sizes["T"] = min(trial.sizes["T"], 2)
        for count in range(states, -1, -1):
            method = "set_state" if count else "reset_state"
            trial.call(driver.layer, method, *[trial.floats("N,H", 0.5) for _ in range(count)])
            trial.when = f" after {method}"
            driver.step("xs=N,T,D", "hs")
        trial.sizes["T"] = trial.setting.sizes[1]


def _loss_step(trial: Trial, loss: Any, logits: Array, labels: Array) -> None:
    for dout in ((), (0.7 * trial.setting.gradients,)):
        trial.call(loss, "forward", logits.copy(), labels.copy(), results="the loss")
        trial.call(loss, "backward", *dout, results="dx")
    trial.observe_attributes(loss)


def softmax_loss(shape: str, ignores: bool, trial: Trial) -> None:
    loss = Driver(trial, "").layer
    scale = min(trial.setting.inputs, 0.5)  # the book's loss is capped, so the label must keep a fair probability
    for trial.when in CALLS:
        _loss_step(trial, loss, trial.floats(f"{shape},V", scale), trial.ids(shape))
    logits, labels = trial.floats(f"{shape},V", scale), trial.ids(shape)
    one_hot = np.eye(trial.sizes["V"], dtype=np.int32)[labels]
    trial.when = " with one-hot labels"
    _loss_step(trial, loss, logits, one_hot)
    trial.when = " with large logits"
    far = np.where((logits > 0) & (one_hot == 0), logits - 100, logits)
    far[0] += 1000
    _loss_step(trial, loss, far, labels)
    if ignores and labels.size > 1:
        trial.when = " with ignored labels"
        labels[0], labels[-1, 0], labels[-1, -1] = -1, -1, 1
        _loss_step(trial, loss, logits, labels)
        loss.ignore_label = 2
        _loss_step(trial, loss, logits, np.where(labels < 0, 2, labels))


def sigmoid_loss(shape: str, trial: Trial) -> None:
    loss = Driver(trial, "").layer
    for trial.when in CALLS:
        logits = trial.floats(shape)
        labels = np.where(abs(logits) > 2, logits > 0, trial.ids(shape) % 2)  # the book's loss is capped
        logits.flat[0] = 0.5
        _loss_step(trial, loss, logits, labels.astype(np.int32))


def dropout(has_flag: bool, trial: Trial) -> None:
    """`has_flag` says whether training is switched by an attribute, and not by an argument."""
    layer = Driver(trial, "", 0.3).layer
    masks = []
    for trial.when, ratio in zip(CALLS, (0.3, 0.3, 0.8), strict=True):
        if ratio != 0.3:
            layer.dropout_ratio = ratio
        x, dout = trial.floats((20, 25, 30)), trial.floats((20, 25, 30), trial.setting.gradients)
        out = trial.call(layer, "forward", x, results="")
        mask, scale = out != 0, 1 / (1 - ratio) if has_flag else 1
        masks.append(mask)
        trial.observe("the fraction dropped", mask.mean(), margin=0.025)
        trial.observe("the fraction dropped", mask[x > 0].mean(), margin=0.035)
        trial.observe("the scale of out", np.where(mask, out, x * scale))
        for axis in range(3):
            trial.observe("the independence of the mask", np.diff(mask, axis=axis).mean(), margin=0.035)
        dx = trial.call(layer, "backward", dout, results="")
        trial.observe("dx", np.where(mask, dx, dx + dout * scale))
    trial.observe("the independence of the mask", (masks[0] != masks[1]).mean(), margin=0.035)
    trial.when = " when not training"
    if has_flag:
        layer.train_flg = False
    trial.call(layer, "forward", trial.floats("N,T,D"), *([] if has_flag else [False]), results="out")
    trial.observe_attributes(layer)
