"""The softmax losses."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend, Saved
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.activation import softmax
from fastseq.layers.affine import bias_of
from fastseq.layers.base import Layer, as_loss, as_rows
from fastseq.layers.protocol.calling import fusable
from fastseq.layers.protocol.scoring import Terms, note_terms
from fastseq.layers.sequences import Sequences, steps_or_rows


def class_labels(
    name: str, value: ArrayLike, shape: tuple[int, ...], classes: int, like: Array, ignore_label: int | None = None
) -> Array:
    """Ids of the given shape, or one-hot rows -> a flat int64 copy with -1 where ignored."""
    if classes == 0:
        raise ValueError("the scores have no classes: their last axis is empty")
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


def _scores_and_labels(name: str, scores: Array, t: ArrayLike) -> tuple[Array, Array]:
    """Scores (N, V), or (V,) for one example -> (N, V) and the labels (N,)."""
    t = checks.array("t", t)
    if scores.ndim == 1:
        scores, t = scores[None], t.reshape(1, -1)
    if scores.ndim != 2:
        checks.shape(name, scores, ("N", "V"))
    return scores, class_labels("t", t, scores.shape[:1], scores.shape[1], scores)


def cross_entropy_error(y: ArrayLike, t: ArrayLike) -> np.float64:
    """The mean of -log(y[label] + 1e-7), for probabilities y (N, V) or (V,), and labels as ids or one-hot."""
    y, labels = _scores_and_labels("y", checks.floats("y", y), t)
    xp = array_module(y)
    chosen = y[xp.arange(len(y)), labels].astype(np.float64)
    return as_loss(-xp.log(chosen + 1e-7).sum() / max(len(y), 1))


class Targets(NamedTuple):
    labels: Array  # flat, with -1 where ignored
    terms: Terms  # their count, or the same labels where they were given, since asking a GPU means waiting
    smoothing: float = 0.0


class Scored(NamedTuple):
    backend: Backend
    saved: Saved
    scores: Array


class FusedScores(NamedTuple):
    """What `OutputLoss` leaves in a loss layer, whose scores it never formed."""

    backend: Backend
    saved: Saved
    xs: Array
    weights: list[Array]
    targets: Targets

    def unfused(self) -> Scored:
        scores = self.backend.affine_forward(as_rows(self.xs), self.weights[0], bias_of(self.weights))
        _, saved = self.backend.loss_forward(scores, self.targets.labels, self.targets.smoothing)
        return Scored(self.backend, saved, scores.reshape(*self.xs.shape[:-1], scores.shape[1]))


class ScoreLossLayer(Layer):
    """A softmax loss that is given its scores. `backward` reads them again, so leave them until then."""

    def _score(self, scores: Array, targets: Targets) -> np.float64:
        backend = backend_for(scores)
        loss, saved = backend.loss_forward(as_rows(scores), targets.labels, targets.smoothing)
        self._keep(Scored(backend, saved, scores))
        note_terms(targets.terms)
        return as_loss(loss)

    @fusable
    def backward(self, dout: float = 1) -> Array:
        last = self._recall()
        dloss = checks.number("dout", dout)
        if isinstance(last, FusedScores):
            last = last.unfused()
        dscores = last.backend.loss_backward(last.saved, dloss)
        return dscores if last.scores.ndim == 2 else dscores.reshape(last.scores.shape)


class SoftmaxWithLoss(ScoreLossLayer):
    """The mean softmax cross-entropy of scores (N, V). Labels are ids, (N,) or (N, 1), or one-hot (N, V)."""

    t: Array | None = None  # the last labels, as ids
    _scores: Array | None = None

    def __init__(self) -> None:
        super().__init__()

    @property
    def y(self) -> Array | None:
        """The last probabilities, computed on request."""
        return None if self._scores is None else softmax(self._scores)

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        """-> the mean of -log softmax(x)[t]"""
        x = checks.floats("x", x)
        _, self.t = _scores_and_labels("x", x, t)
        self._scores = x
        return self._score(x, Targets(self.t, len(self.t)))


class Simple_TimeSoftmaxWithLoss(ScoreLossLayer):
    """`TimeSoftmaxWithLoss` with no label ignored."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        """Scores (N, T, V) and labels (N, T) -> the mean of -log softmax(xs)[ts]"""
        xs = checks.floats("xs", xs, ("N", "T", "V"))
        labels = class_labels("ts", ts, xs.shape[:2], xs.shape[2], xs)
        return self._score(xs, Targets(labels, len(labels)))


class TimeSoftmaxWithLoss(ScoreLossLayer):
    """Softmax cross-entropy of scores (N, T, V), averaged over the steps whose label is not `ignore_label`.

    Labels are ids (N, T) or one-hot (N, T, V). The target is 1 - `label_smoothing` on the label, plus
    `label_smoothing` spread over all V classes. `backward` reads the scores again, so leave them until then.
    """

    def __init__(self, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.ignore_label = checks.whole_number("ignore_label", ignore_label)
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, 0, 1)

    def _targets(self, ts: ArrayLike, steps: tuple[int, ...], classes: int, like: Array) -> Targets:
        ts = checks.array("ts", ts)
        ignored = checks.whole_number("ignore_label", self.ignore_label)
        labels = class_labels("ts", ts, steps, classes, ts if isinstance(ts, np.ndarray) else like, ignored)
        return Targets(on_device_of(like, labels), labels, checks.number("label_smoothing", self.label_smoothing, 0, 1))

    @fusable
    def forward(self, xs: ArrayLike, ts: ArrayLike, *, seq: Sequences | None = None) -> np.float64:
        """Scores (N, T, V) and labels (N, T), or with `seq` (R, V) and (R,) -> the loss"""
        xs = steps_or_rows("xs", xs, seq, "V", None)
        return self._score(xs, self._targets(ts, xs.shape[:-1], xs.shape[-1], xs))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ignore_label={self.ignore_label}, label_smoothing={self.label_smoothing})"
