import math
from collections.abc import Sequence

import numpy as np

from fastseq.backends.contract import AdamStep, Array, Decay, Descent, MomentumStep, RmsStep, Rows, Rule, States
from fastseq.backends.devices import array_module


def add_scaled(y: Array, x: Array, factor: float) -> None:
    y += factor * x


def scale(x: Array, factor: float) -> None:
    x *= factor


def _norm(x: Array) -> float:
    largest = float(abs(x).max()) if x.size else 0.0
    if largest == 0 or not math.isfinite(largest):
        return largest
    return largest * math.sqrt(float(((x / largest) ** 2).sum(dtype=float)))


def norms(arrays: Sequence[Array]) -> Array:
    return np.array([_norm(x) for x in arrays])


def _step(rule: Rule, param: Array, grad: Array, *state: Array) -> None:
    if rule.kept != 1:
        param *= rule.kept
    if isinstance(rule, Descent):
        param -= rule.rate * grad
    elif isinstance(rule, MomentumStep):
        (v,) = state
        v[...] = rule.momentum * v - rule.rate * grad
        param += rule.v_gain * v + rule.grad_gain * grad
    elif isinstance(rule, RmsStep):
        (h,) = state
        h[...] = rule.decay * h + rule.gain * grad * grad
        param -= rule.rate * grad / (array_module(h).sqrt(h) + rule.epsilon)
    elif isinstance(rule, AdamStep):
        m, v = state
        m += (1 - rule.beta1) * (grad - m)
        v += (1 - rule.beta2) * (grad * grad - v)
        param -= rule.rate * m / (array_module(v).sqrt(v) + rule.epsilon)


def update(
    rules: Sequence[Rule], params: Sequence[Array], grads: Sequence[Array], states: States, rows: Rows = None
) -> None:
    for i, (rule, param) in enumerate(zip(rules, params, strict=True)):
        grad = param if isinstance(rule, Decay) else grads[i]
        changed = [param, *(state[i] for state in states)]
        if rows is None or (chosen := rows[i]) is None:
            _step(rule, param, grad, *changed[1:])
            continue
        parts = [x[chosen] for x in changed]
        _step(rule, parts[0], grad[chosen], *parts[1:])
        for x, part in zip(changed, parts, strict=True):
            x[chosen] = part
