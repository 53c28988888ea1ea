from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.affine import TimeAffine, affine_weights
from fastseq.layers.base import Layer, as_rows


class SoftmaxLossLayer(Layer):
    """The options and the label handling that the two losses share."""

    def __init__(self, params: tuple[Array, ...], ignore_label: int, label_smoothing: float) -> None:
        super().__init__(*params)
        self.ignore_label = checks.whole_number("ignore_label", ignore_label)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)

    def _targets(self, ts: ArrayLike, steps: tuple[int, ...], classes: int, like: Array) -> tuple[Array, float]:
        """-> the labels as a flat int64 copy with -1 where ignored, and the smoothing"""
        if classes == 0:
            raise ValueError("the scores have no classes: the last axis of xs or W is empty")
        ts = checks.array("ts", ts)
        if ts.shape == (*steps, classes) and ts.dtype.kind in "fiub":
            ts = ts.argmax(axis=2)
        elif ts.shape == (*steps, 1):
            ts = ts[:, :, 0]
        ts = checks.integers("ts", ts, steps)

        ignored = ts == checks.whole_number("ignore_label", self.ignore_label)
        if (bad := checks.outlier(ts[~ignored], 0, classes)) is not None:
            raise IndexError(
                f"ts holds label {bad}, which is neither a class (0 to {classes - 1}) "
                f"nor ignore_label ({self.ignore_label})"
            )
        labels = ts.astype(np.int64)
        labels[ignored] = -1
        return checks.index_copy("ts", labels, like), checks.number("label_smoothing", self.label_smoothing, 0, 1)


class TimeSoftmaxWithLoss(SoftmaxLossLayer):
    """Softmax cross-entropy of scores (N, T, V), averaged over the steps whose label is not `ignore_label`.

    Labels are ids (N, T) or one-hot (N, T, V). The target is 1 - `label_smoothing` on the label, plus
    `label_smoothing` spread over all V classes. `backward` reads the scores again, so leave them until then.
    """

    def __init__(self, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__((), ignore_label, label_smoothing)

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        xs = checks.floats("xs", xs, ("N", "T", "V"))
        return self._score(xs, *self._targets(ts, xs.shape[:2], xs.shape[2], xs))

    def _score(self, xs: Array, labels: Array, smoothing: float) -> np.float64:
        backend = backend_for(xs)
        loss, saved = backend.loss_forward(as_rows(xs), labels, smoothing)
        self._saved = backend, saved, xs.shape
        return np.float64(loss)

    def backward(self, dout: float = 1) -> Array:
        dout = checks.number("dout", dout)
        if isinstance(self._saved, FusedOutput):
            self._score(*self._saved.unfused())
        backend, saved, shape = self._recall()
        return backend.loss_backward(saved, dout).reshape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ignore_label={self.ignore_label}, label_smoothing={self.label_smoothing})"


class TimeAffineSoftmaxWithLoss(SoftmaxLossLayer):
    """`TimeAffine(W, b)` and `TimeSoftmaxWithLoss` as one layer: faster, and bounded in memory.

    W is (D, V), b is (V,), and xs is (N, T, D). Ignored steps cost no work. Scores of up to 256 MiB are
    kept for `backward`; larger ones are formed 128 MiB at a time, in both passes.
    """

    def __init__(self, W: Array, b: Array, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__((W, b), ignore_label, label_smoothing)

    def _weights(self) -> list[Array]:
        return affine_weights(*self.params)

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        W, b = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(W)), W)
        return self._score(xs, W, b, *self._targets(ts, xs.shape[:2], len(b), W))

    def _score(self, xs: Array, W: Array, b: Array, labels: Array, smoothing: float) -> np.float64:
        backend, self._saved = backend_for(W), None  # frees the last scores for reuse
        loss, saved = backend.affine_loss_forward(as_rows(xs), W, b, labels, smoothing)
        self._saved = backend, saved, xs.shape, W
        return np.float64(loss)

    def backward(self, dout: float = 1) -> Array:
        backend, saved, shape, W = self._recall()
        grads = self._checked_grads([W.shape, W.shape[1:]], W)
        return backend.affine_loss_backward(saved, checks.number("dout", dout), *grads).reshape(shape)

    def __repr__(self) -> str:
        return "{}({} -> {})".format(type(self).__name__, *self.params[0].shape)


class FusedOutput(TimeAffineSoftmaxWithLoss):
    """One step of a model's last affine layer and its loss layer, run as one.

    The book's models expose the two as separate parts, and programs may drive their backward passes by
    hand. So this waits in the loss layer, which redoes the step unfused if its own backward is called.
    """

    def __init__(self, affine: TimeAffine, loss_layer: TimeSoftmaxWithLoss, ts: Any, steps: tuple[int, ...]) -> None:
        self.params, self.grads = affine.params, affine.grads
        self._affine = affine
        self._W, self._b = self._weights()
        self._labels = loss_layer._targets(ts, steps, len(self._b), self._W)

    @staticmethod
    def pending(loss_layer: Any) -> "FusedOutput | None":
        saved = getattr(loss_layer, "_saved", None)
        return saved if isinstance(saved, FusedOutput) else None

    def run(self, xs: Array, loss_layer: TimeSoftmaxWithLoss) -> np.float64:
        self._xs = checks.floats("xs", xs, ("N", "T", len(self._W)), self._W)
        self._affine._remember(self._xs, self._W)
        loss_layer._saved = self
        return self._score(self._xs, self._W, self._b, *self._labels)

    def unfused(self) -> tuple[Array, Array, float]:
        return self._affine.forward(self._xs), *self._labels
