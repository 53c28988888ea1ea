"""On tiny arrays, one compiled loop is faster than several NumPy calls. A kernel returns None for larger arrays."""

from collections.abc import Sequence

from fastseq.backends import reference
from fastseq.backends.contract import Array, Descent, Rows, Rule, Saved, Scalar, States
from fastseq.backends.cpu import _fastseq_kernels as kernels


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    y = kernels.small_affine(x, W, b, True)
    return reference.affine_forward(x, W, b) if y is None else y


def affine_backward(x: Array, W: Array, dy: Array, dW: Array | None, db: Array | None, slopes: Saved = None) -> Array:
    dx = kernels.small_affine_backward(x, W, dy, dW, db, True) if slopes is None else None
    return reference.affine_backward(x, W, dy, dW, db, slopes) if dx is None else dx


def sigmoid(x: Array) -> Array:
    y = kernels.small_sigmoid(x)
    return reference.sigmoid(x) if y is None else y


def loss_forward(logits: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
    """The kernel saves the gradient itself."""
    found = None if smoothing else kernels.small_loss(logits, labels)
    return found or reference.loss_forward(logits, labels, smoothing)


def loss_backward(saved: Saved, dloss: float) -> Array:
    return reference.loss_backward(saved, dloss) if type(saved) is tuple else saved * dloss


def update(
    rules: Sequence[Rule], params: Sequence[Array], grads: Sequence[Array], states: States, rows: Rows = None
) -> None:
    done = kernels.small_descents(rules, params, grads) if params and type(rules[0]) is Descent and rows is None else 0
    if done < len(params):
        reference.update(rules[done:], params[done:], grads[done:], states, rows)
