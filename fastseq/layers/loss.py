"""The softmax losses."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend, Saved
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.activation import softmax
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_loss, as_rows, bias_of
from fastseq.layers.loss_terms import Terms, note_terms
from fastseq.layers.sequences import Sequences, steps_or_rows


def class_labels(
    name: str, value: ArrayLike, shape: tuple[int, ...], classes: int, like: Array, ignore_label: int | None = None
) -> Array:
    """Ids of the given shape, or one-hot rows -> a flat int64 copy with -1 where ignored."""
    if classes == 0:
        raise ValueError("the logits have no classes: their last axis is empty")
    ts = checks.array(name, value)
    if ts.shape == (*shape, classes) and ts.dtype.kind in "fiub":
        ts = ts.argmax(axis=-1)
        if ignore_label is None and type(ts) is type(like) is np.ndarray:  # then there is nothing to check
            return ts.astype(np.int64, copy=False).ravel()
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


def _logits_and_labels(name: str, logits: Array, t: ArrayLike) -> tuple[Array, Array]:
    """Logits (N, V), or (V,) for one example -> (N, V) and the labels (N,)."""
    t = checks.array("t", t)
    if logits.ndim == 1:
        logits, t = logits[None], t.reshape(1, -1)
    if logits.ndim != 2:
        checks.shape(name, logits, ("N", "V"))
    return logits, class_labels("t", t, logits.shape[:1], logits.shape[1], logits)


def cross_entropy_error(y: ArrayLike, t: ArrayLike) -> np.float64:
    """The mean of -log(y[label] + 1e-7), for probabilities y (N, V) or (V,), and labels as ids or one-hot."""
    y, labels = _logits_and_labels("y", checks.floats("y", y), t)
    xp = array_module(y)
    chosen = y[xp.arange(len(y)), labels].astype(np.float64)
    return as_loss(-xp.log(chosen + 1e-7).sum() / max(len(y), 1))


class Targets(NamedTuple):
    labels: Array  # flat, with -1 where ignored
    terms: Terms  # their count, or the labels themselves, since counting on a GPU means waiting
    smoothing: float = 0.0


class LossPass(NamedTuple):
    backend: Backend
    saved: Saved
    logits: Array


class FusedLogits(NamedTuple):
    """What `OutputLoss` leaves in a loss layer, whose logits it never computed."""

    backend: Backend
    saved: Saved
    xs: Array
    weights: list[Array]
    targets: Targets

    def unfused(self) -> LossPass:
        logits = self.backend.affine_forward(as_rows(self.xs), self.weights[0], bias_of(self.weights))
        _, saved = self.backend.loss_forward(logits, self.targets.labels, self.targets.smoothing)
        return LossPass(self.backend, saved, logits.reshape(*self.xs.shape[:-1], logits.shape[1]))


class SoftmaxLossLayer(Layer):
    """A softmax loss that is given its logits. `backward` reads them again, so leave them until then."""

    def _loss(self, logits: Array, targets: Targets) -> np.float64:
        backend = backend_for(logits)
        loss, saved = backend.loss_forward(as_rows(logits), targets.labels, targets.smoothing)
        self.save_for_backward(LossPass(backend, saved, logits))
        note_terms(targets.terms)
        return as_loss(loss)

    def backward(self, dout: float = 1) -> Array:
        last = self.saved_for_backward()
        dloss = checks.number("dout", dout)
        if isinstance(last, FusedLogits):
            last = last.unfused()
        dlogits = last.backend.loss_backward(last.saved, dloss)
        return dlogits if last.logits.ndim == 2 else dlogits.reshape(last.logits.shape)


class SoftmaxWithLoss(SoftmaxLossLayer):
    """The mean softmax cross-entropy of logits (N, V). Labels are ids, (N,) or (N, 1), or one-hot (N, V)."""

    t: Array | None = None  # the last labels, as ids
    _logits: Array | None = None

    @property
    def y(self) -> Array | None:
        """The last probabilities, computed on request."""
        return None if self._logits is None else softmax(self._logits)

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        """-> the mean of -log softmax(x)[t]"""
        x = checks.floats("x", x)
        _, self.t = _logits_and_labels("x", x, t)
        self._logits = x
        return self._loss(x, Targets(self.t, len(self.t)))


class Simple_TimeSoftmaxWithLoss(SoftmaxLossLayer):
    """`TimeSoftmaxWithLoss` with no label ignored."""

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        """Logits (N, T, V) and labels (N, T) -> the mean of -log softmax(xs)[ts]"""
        xs = checks.floats("xs", xs, ("N", "T", "V"))
        labels = class_labels("ts", ts, xs.shape[:2], xs.shape[2], xs)
        return self._loss(xs, Targets(labels, len(labels)))


class TimeSoftmaxWithLoss(SoftmaxLossLayer):
    """Softmax cross-entropy of logits (N, T, V), averaged over the steps whose label is not `ignore_label`.

    Labels are ids (N, T) or one-hot (N, T, V). The target is 1 - `label_smoothing` on the label, plus
    `label_smoothing` spread over all V classes. `backward` reads the logits again, so leave them until then.
    """

    fuses = frozenset({"output"})  # `OutputLoss` may run it and a linear layer as one kernel

    def __init__(self, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.ignore_label = checks.whole_number("ignore_label", ignore_label)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)

    def _targets(self, ts: ArrayLike, steps: tuple[int, ...], classes: int, like: Array) -> Targets:
        ts = checks.array("ts", ts)
        ignored = checks.whole_number("ignore_label", self.ignore_label)
        labels = class_labels("ts", ts, steps, classes, ts if isinstance(ts, np.ndarray) else like, ignored)
        return Targets(on_device_of(like, labels), labels, checks.number("label_smoothing", self.label_smoothing, 0, 1))

    def forward(self, xs: ArrayLike, ts: ArrayLike, *, seq: Sequences | None = None) -> np.float64:
        """Logits (N, T, V) and labels (N, T), or with `seq` (R, V) and (R,) -> the loss"""
        xs = steps_or_rows("xs", xs, seq, "V", None)
        return self._loss(xs, self._targets(ts, xs.shape[:-1], xs.shape[-1], xs))
