"""The softmax losses."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.activation import softmax
from fastseq.layers.affine import TimeAffine, affine_weights
from fastseq.layers.base import Layer, as_loss, as_rows


def class_labels(
    name: str, value: ArrayLike, shape: tuple[int, ...], classes: int, like: Array, ignore_label: int | None = None
) -> Array:
    """Ids of the given shape, or one-hot rows -> a flat int64 copy with -1 where ignored."""
    if classes == 0:
        raise ValueError("the scores have no classes: their last axis is empty")
    ts = checks.array(name, value)
    if ts.shape == (*shape, classes) and ts.dtype.kind in "fiub":
        ts = ts.argmax(axis=-1)
    elif ts.shape == (*shape, 1):
        ts = ts[..., 0]
    ts = checks.integers(name, ts, shape)
    known = f"a class (0 to {classes - 1})"
    wanted = f"not {known}" if ignore_label is None else f"neither {known} nor ignore_label ({ignore_label})"
    if not isinstance(ts, np.ndarray):
        return checks.later(
            name, ts, like, 0, classes, IndexError, f"holds label {{}}, which is {wanted}", ignore_label
        )
    labels = checks.index_copy(ts)
    if ignore_label is not None:
        ignored = (ts == ignore_label).reshape(-1)
        labels[ignored] = -1
        ts = ts.reshape(-1)[~ignored]
    if (bad := checks.outlier(ts, 0, classes)) is not None:
        raise IndexError(f"{name} holds label {bad}, which is {wanted}")
    return on_device_of(like, labels)


def _scores_and_labels(name: str, scores: Array, t: ArrayLike) -> tuple[Array, Array]:
    """Scores (N, V), or (V,) for one example -> (N, V) and the labels (N,)."""
    t = checks.array("t", t)
    if scores.ndim == 1:
        scores, t = scores[None], t.reshape(1, -1)
    checks.shape(name, scores, ("N", "V"))
    return scores, class_labels("t", t, scores.shape[:1], scores.shape[1], scores)


def cross_entropy_error(y: ArrayLike, t: ArrayLike) -> np.float64:
    """The mean of -log(y[label] + 1e-7), for probabilities y (N, V) or (V,), and labels as ids or one-hot."""
    y, labels = _scores_and_labels("y", checks.floats("y", y), t)
    xp = array_module(y)
    chosen = y[xp.arange(len(y)), labels].astype(np.float64)
    return as_loss(-xp.log(chosen + 1e-7).sum() / max(len(y), 1))


class ScoreLossLayer(Layer):
    """A softmax loss that is given its scores. `backward` reads them again, so leave them until then."""

    def _score(self, scores: Array, labels: Array, smoothing: float = 0.0) -> np.float64:
        backend = backend_for(scores)
        loss, saved = backend.loss_forward(as_rows(scores), labels, smoothing)
        self._saved = backend, saved, scores
        return as_loss(loss)

    def backward(self, dout: float = 1) -> Array:
        backend, saved, scores = self._recall()
        return backend.loss_backward(saved, checks.number("dout", dout)).reshape(scores.shape)


class SoftmaxWithLoss(ScoreLossLayer):
    """The mean softmax cross-entropy of scores (N, V). Labels are ids, (N,) or (N, 1), or one-hot (N, V)."""

    t: Array | None = None  # the last labels, as ids

    def __init__(self) -> None:
        super().__init__()

    @property
    def y(self) -> Array | None:
        """The last probabilities, computed on request."""
        return None if self._saved is None else softmax(self._saved[2])

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        x = checks.floats("x", x)
        _, self.t = _scores_and_labels("x", x, t)
        return self._score(x, self.t)


class Simple_TimeSoftmaxWithLoss(ScoreLossLayer):
    """`TimeSoftmaxWithLoss` with no label ignored."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        xs = checks.floats("xs", xs, ("N", "T", "V"))
        return self._score(xs, class_labels("ts", ts, xs.shape[:2], xs.shape[2], xs))


class SoftmaxLossLayer(Layer):
    """The options that the two time losses share."""

    def __init__(self, params: tuple[Array, ...], ignore_label: int, label_smoothing: float) -> None:
        super().__init__(*params)
        self.ignore_label = checks.whole_number("ignore_label", ignore_label)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)

    def _targets(self, ts: ArrayLike, steps: tuple[int, ...], classes: int, like: Array) -> tuple[Array, float]:
        """-> the labels, and the smoothing"""
        labels = class_labels("ts", ts, steps, classes, like, checks.whole_number("ignore_label", self.ignore_label))
        return labels, checks.number("label_smoothing", self.label_smoothing, 0, 1)


class TimeSoftmaxWithLoss(SoftmaxLossLayer, ScoreLossLayer):
    """Softmax cross-entropy of scores (N, T, V), averaged over the steps whose label is not `ignore_label`.

    Labels are ids (N, T) or one-hot (N, T, V). The target is 1 - `label_smoothing` on the label, plus
    `label_smoothing` spread over all V classes. `backward` reads the scores again, so leave them until then.
    """

    def __init__(self, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__((), ignore_label, label_smoothing)

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        xs = checks.floats("xs", xs, ("N", "T", "V"))
        return self._score(xs, *self._targets(ts, xs.shape[:2], xs.shape[2], xs))

    def backward(self, dout: float = 1) -> Array:
        if isinstance(self._saved, FusedOutput):
            checks.number("dout", dout)
            self._score(*self._saved.unfused())
        return super().backward(dout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ignore_label={self.ignore_label}, label_smoothing={self.label_smoothing})"


class TimeAffineSoftmaxWithLoss(SoftmaxLossLayer):
    """`TimeAffine(W, b)` and `TimeSoftmaxWithLoss` as one layer: faster, and bounded in memory.

    W is (D, V), b is (V,), and xs is (N, T, D). Ignored steps cost no work. Scores of up to 256 MiB are
    kept for `backward`; larger ones are formed 128 MiB at a time, in both passes.
    """

    def __init__(self, W: Array, b: Array, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__((W, b), ignore_label, label_smoothing)

    def _check_weights(self) -> list[Array]:
        return affine_weights(*self._own_params)

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        W, b = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(W)), W)
        return self._score(xs, W, b, *self._targets(ts, xs.shape[:2], len(b), W))

    def _score(self, xs: Array, W: Array, b: Array, labels: Array, smoothing: float) -> np.float64:
        backend, self._saved = backend_for(W), None  # frees the last scores for reuse
        loss, saved = backend.affine_loss_forward(as_rows(xs), W, b, labels, smoothing)
        self._saved = backend, saved, xs.shape, [W, b]
        return as_loss(loss)

    def backward(self, dout: float = 1) -> Array:
        backend, saved, shape, weights = self._recall()
        grads = self._checked_grads(weights)
        return backend.affine_loss_backward(saved, checks.number("dout", dout), *grads).reshape(shape)

    def __repr__(self) -> str:
        return "{}({} -> {})".format(type(self).__name__, *self.params[0].shape)


class FusedOutput(TimeAffineSoftmaxWithLoss):
    """One step of a model's last affine layer and its loss layer, run as one.

    The book's models expose the two as separate parts, and programs may drive their backward passes by
    hand. So this waits in the loss layer, which redoes the step unfused if its own backward is called.
    """

    def __init__(self, affine: TimeAffine, loss_layer: TimeSoftmaxWithLoss, ts: Any, steps: tuple[int, ...]) -> None:
        self._own_params, self._own_grads = affine.params, affine.grads
        self._affine = affine
        self._W, self._b = self._weights()
        self._labels = loss_layer._targets(ts, steps, len(self._b), self._W)

    @staticmethod
    def pending(loss_layer: Any) -> "FusedOutput | None":
        saved = getattr(loss_layer, "_saved", None)
        return saved if isinstance(saved, FusedOutput) else None

    def run(self, xs: Array, loss_layer: TimeSoftmaxWithLoss) -> np.float64:
        self._xs = checks.floats("xs", xs, ("N", "T", len(self._W)), self._W)
        self._affine._remember(self._xs, [self._W, self._b])
        loss_layer._saved = self
        return self._score(self._xs, self._W, self._b, *self._labels)

    def unfused(self) -> tuple[Array, Array, float]:
        return self._affine.forward(self._xs), *self._labels
