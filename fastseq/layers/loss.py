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
    """Return labels, given as ids of that shape or as one-hot vectors, as a flat int64 copy with -1 where ignored."""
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
    """Return the logits as (N, V) and the labels as (N,). The logits may be (V,) for one example."""
    t = checks.array("t", t)
    if logits.ndim == 1:
        logits, t = logits[None], t.reshape(1, -1)
    if logits.ndim != 2:
        checks.shape(name, logits, ("N", "V"))
    return logits, class_labels("t", t, logits.shape[:1], logits.shape[1], logits)


def cross_entropy_error(y: ArrayLike, t: ArrayLike) -> np.float64:
    """Return the mean cross-entropy of predicted probabilities.

    ::

        loss = mean(-log(y[n, t[n]] + 1e-7) over n)

    Parameters
    ----------
    y : array of shape (N, V), or (V,) for one example
        Probabilities, such as the output of `softmax`.
    t : array of shape (N,), (N, 1) or (N, V)
        The labels, as class ids or one-hot vectors.

    Returns
    -------
    float

    See Also
    --------
    SoftmaxWithLoss : The loss as a layer. It takes logits, and needs no 1e-7.
    """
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
    """What `OutputLoss` saves in a loss layer, in place of the logits that the fused kernel never returns."""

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
    """The base class of softmax losses. `backward` reads the logits again, so they must not change until then."""

    def _loss(self, logits: Array, targets: Targets) -> np.float64:
        backend = backend_for(logits)
        loss, saved = backend.loss_forward(as_rows(logits), targets.labels, targets.smoothing)
        self.save_for_backward(LossPass(backend, saved, logits))
        note_terms(targets.terms)
        return as_loss(loss)

    def backward(self, dout: float = 1) -> Array:
        """Return the gradient of the logits, which has their shape.

        `dout` is the gradient of the loss, a single number. This method reads the logits again, so do not change them
        after `forward`.
        """
        last = self.saved_for_backward()
        dloss = checks.number("dout", dout)
        if isinstance(last, FusedLogits):
            last = last.unfused()
        dlogits = last.backend.loss_backward(last.saved, dloss)
        return dlogits if last.logits.ndim == 2 else dlogits.reshape(last.logits.shape)


class SoftmaxWithLoss(SoftmaxLossLayer):
    """The softmax followed by the cross-entropy loss, averaged over a batch.

    ::

        loss = mean(-log(softmax(x[n])[t[n]]) over n)

    Attributes
    ----------
    t : int array of shape (N,), or None
        The labels of the last `forward`, as class ids.

    See Also
    --------
    TimeSoftmaxWithLoss : The same for a batch of sequences, with padding and label smoothing.

    Examples
    --------
    >>> loss_layer = fastseq.SoftmaxWithLoss()
    >>> print(loss_layer.forward(np.zeros((1, 4)), [2]).round(3))  # log(4)
    1.386
    >>> loss_layer.backward()
    array([[ 0.25,  0.25, -0.75,  0.25]])
    """

    t: Array | None = None  # the last labels, as ids
    _logits: Array | None = None

    @property
    def y(self) -> Array | None:
        """The probabilities of the last `forward`, or None before the first. They are computed at each read."""
        return None if self._logits is None else softmax(self._logits)

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        """Return the mean loss of a batch.

        Parameters
        ----------
        x : array of shape (N, V), or (V,) for one example
            The logits.
        t : array of shape (N,), (N, 1) or (N, V)
            The labels, as class ids or one-hot vectors. The largest entry of a one-hot vector is taken as the class.

        Returns
        -------
        float

        Raises
        ------
        IndexError
            If a label is not from 0 to V - 1.
        """
        x = checks.floats("x", x)
        _, self.t = _logits_and_labels("x", x, t)
        self._logits = x
        return self._loss(x, Targets(self.t, len(self.t)))


class Simple_TimeSoftmaxWithLoss(SoftmaxLossLayer):
    """The softmax cross-entropy loss over a batch of sequences, with no label ignored.

    ::

        loss = mean(-log(softmax(xs[n, t])[ts[n, t]]) over n and t)

    See Also
    --------
    TimeSoftmaxWithLoss : The same, but it can ignore padding.
    """

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        """Return the mean loss of the logits `xs` (N, T, V), given `ts` as ids (N, T) or one-hot (N, T, V)."""
        xs = checks.floats("xs", xs, ("N", "T", "V"))
        labels = class_labels("ts", ts, xs.shape[:2], xs.shape[2], xs)
        return self._loss(xs, Targets(labels, len(labels)))


class TimeSoftmaxWithLoss(SoftmaxLossLayer):
    """The softmax followed by the cross-entropy loss, averaged over a batch of sequences.

    This is the loss of a language model. Steps whose label is `ignore_label`, such as padding, are left out of the mean
    and get a zero gradient. If every label is ignored, the loss is 0.

    ::

        target[n, t] = (1 - label_smoothing) * one_hot(ts[n, t]) + label_smoothing / V
        step_loss[n, t] = -sum(target[n, t] * log(softmax(xs[n, t])))
        loss = mean(step_loss[n, t] where ts[n, t] != ignore_label)

    Parameters
    ----------
    ignore_label : int, default -1
        The label of the steps that do not count.
    label_smoothing : float, default 0.0
        The share of the target probability, from 0 to 1, that is spread evenly over all V classes.

    See Also
    --------
    TimeAffineSoftmaxWithLoss : The output layer and this loss in one, which is faster and needs less memory.
    SoftmaxWithLoss : The loss for one label in each example.

    Examples
    --------
    One sequence has two steps, and the second is padding. With four equally likely words, the loss is log(4):

    >>> loss_layer = fastseq.TimeSoftmaxWithLoss()
    >>> logits = np.zeros((1, 2, 4), np.float32)
    >>> print(loss_layer.forward(logits, [[2, -1]]).round(3))
    1.386
    >>> loss_layer.backward()
    array([[[ 0.25,  0.25, -0.75,  0.25],
            [ 0.  ,  0.  ,  0.  ,  0.  ]]], dtype=float32)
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
        """Return the mean loss of the steps that are not ignored.

        Parameters
        ----------
        xs : array of shape (N, T, V), or (R, V) with `seq`
            The logits. Do not change them before `backward`, which reads them again.
        ts : int array of shape (N, T), or (R,) with `seq`
            The labels, as class ids. They may have an extra last axis of length 1. They may also be one-hot vectors of
            the shape of `xs`, in which case the largest entry is taken as the class.
        seq : Sequences, optional
            Says where each sequence lies, if the input is packed tokens.

        Returns
        -------
        float

        Raises
        ------
        IndexError
            If a label is neither a class from 0 to V - 1 nor `ignore_label`.
        """
        xs = steps_or_rows("xs", xs, seq, "V", None)
        return self._loss(xs, self._targets(ts, xs.shape[:-1], xs.shape[-1], xs))
