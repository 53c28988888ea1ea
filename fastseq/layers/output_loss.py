"""An output layer fused with its loss, which bounds the memory for logits and skips ignored tokens."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.affine import Affine
from fastseq.layers.base import Layer, needs_backward
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import as_loss, as_rows, bias_of, delegated
from fastseq.layers.loss import FusedLogits, SoftmaxWithLoss, TimeSoftmaxWithLoss
from fastseq.layers.loss_terms import note_terms
from fastseq.layers.modes import saves_for_backward
from fastseq.layers.sequences import Sequences, steps_or_rows
from fastseq.layers.tree import AnyLayer


class OutputLoss(Layer):
    """An output layer and its loss, fused into one kernel where possible.

    ::

        loss = loss_layer(output(xs), ts)

    The two are fused if `output` is a built-in linear layer and `loss_layer` is a `TimeSoftmaxWithLoss`. Any other
    layers are called one after the other. In both cases, you can also call their own `backward` methods by hand after
    this layer's `forward`.

    Parameters
    ----------
    output : Layer
        A layer that maps hidden states (..., D) to logits (..., V), such as `Affine` or `TiedOutput`.
    loss_layer : Layer, optional
        A layer whose ``forward(logits, ts)`` returns the loss. The default is a new `TimeSoftmaxWithLoss`.
    train_flg : bool, default True
        Passed to `output` and `loss_layer`, if their `forward` takes it.

    Attributes
    ----------
    output, loss_layer : Layer
        The two children.

    See Also
    --------
    TimeAffineSoftmaxWithLoss : The fused pair, made from a weight matrix and a bias.
    """

    _gathers_weights = True

    def __init__(self, output: AnyLayer, loss_layer: AnyLayer | None = None, *, train_flg: bool = True) -> None:
        self.output: Any = output
        self.loss_layer: Any = TimeSoftmaxWithLoss() if loss_layer is None else loss_layer
        checks.layer("output", self.output)
        checks.layer("loss_layer", self.loss_layer)
        self.train_flg = train_flg

    def _is_fused(self) -> bool:
        return fuses(self.output, "loss") and fuses(self.loss_layer, "output")

    def check_labels(self, ts: ArrayLike, steps: tuple[int, ...]) -> None:
        """Raise an error if the labels are invalid, without running the layer.

        Call it at the start of a model's `forward`, so that bad labels are refused before the model's state changes. It
        checks nothing unless the two layers are fused.

        Parameters
        ----------
        ts : array
            The labels, as for `forward`.
        steps : tuple of int
            The shape that the labels should have as ids, such as (N, T).
        """
        if self._is_fused():
            W = self.output._weights()[0]
            self.loss_layer._targets(ts, steps, W.shape[1], W)

    def forward(self, xs: ArrayLike, ts: ArrayLike, *, seq: Sequences | None = None) -> np.float64:
        """Return the loss of the hidden states.

        Parameters
        ----------
        xs : array of shape (N, T, D), or (R, D) with `seq`
            The hidden states.
        ts : int array of shape (N, T), or (R,) with `seq`
            The labels, in any form that the loss layer takes.
        seq : Sequences, optional
            Says where each sequence lies, if the input is packed tokens.

        Returns
        -------
        float
        """
        as_one_sequence = False
        if self._is_fused():
            loss = self._fused_forward(xs, ts, seq)
        else:
            logits = self.call(self.output, xs, seq=seq)
            as_one_sequence = seq is not None and not isinstance(self.loss_layer, SoftmaxWithLoss)
            if as_one_sequence:  # a loss over time needs (N, T, V)
                logits = logits[None]
                ts = checks.array("ts", ts)[None]
            loss = self.call(self.loss_layer, logits, ts)
        self.save_for_backward(as_one_sequence)
        return loss

    def _fused_forward(self, xs: ArrayLike, ts: ArrayLike, seq: Sequences | None) -> np.float64:
        weights = self.output._weights()
        W = weights[0]
        xs = steps_or_rows("xs", xs, seq, len(W), W)
        targets = self.loss_layer._targets(ts, xs.shape[:-1], W.shape[1], W)
        self.loss_layer.save_for_backward(None)
        backend = backend_for(xs)
        is_frozen = saves_for_backward() and not needs_backward(self.output)
        loss, saved = backend.affine_loss_forward(
            as_rows(xs), W, bias_of(weights), targets.labels, targets.smoothing, for_dx_alone=is_frozen
        )
        self.output.save_for_backward((xs, weights, None, None, None))
        self.loss_layer.save_for_backward(FusedLogits(backend, saved, xs, weights, targets))
        note_terms(targets.terms)
        return as_loss(loss)

    def backward(self, dout: float = 1) -> Array:
        """Fill `grads`, and return the gradient of `xs`. `dout` is the gradient of the loss, a single number."""
        as_one_sequence = self.saved_for_backward()
        if not isinstance(getattr(self.loss_layer, "_saved", None), FusedLogits) or not self._is_fused():
            dlogits = self.loss_layer.backward(dout)
            return self.output.backward(dlogits[0] if as_one_sequence else dlogits)
        last: FusedLogits = self.loss_layer.saved_for_backward()
        self.output.saved_for_backward()
        dW, db = self.output._gradients(2)
        return last.backend.affine_loss_backward(last.saved, checks.number("dout", dout), dW, db).reshape(last.xs.shape)

    def scores(self, x: ArrayLike) -> Array:
        """Return the logits (R, V) for the hidden states `x` (R, D), such as each sequence's last one in decoding."""
        if not getattr(self.output, "_needs_steps", False):
            return self.call(self.output, x)
        return self.call(self.output, checks.floats("x", x, ("R", "D"))[:, None])[:, 0]

    def likeliest(self, x: ArrayLike, count: int) -> tuple[Array, Array]:
        """Return the most likely tokens for each hidden state.

        Where the layout of a linear layer's matrix allows it, the logits are ranked without being stored.

        Parameters
        ----------
        x : array of shape (R, D)
            The hidden states.
        count : int
            How many tokens to return for each. At most V are returned.

        Returns
        -------
        log_probabilities : array of shape (R, count)
            The largest log-probabilities, in falling order.
        ids : int array of shape (R, count)
            The ids of those tokens.
        """
        count = checks.whole_number("count", count, 1)
        W, *bias = self.output._weights() if fuses(self.output, "loss") else [None]
        if W is None or isinstance(W, CompressedWeight) or not W.flags.f_contiguous:  # the kernel reads W by columns
            return likeliest(self.scores(x), count)
        x = checks.floats("x", x, ("R", len(W)), W)
        b: Any = bias[0] if bias else array_module(W).zeros(W.shape[1], W.dtype)
        return backend_for(x).affine_likeliest(x, W, b, min(count, len(b)))


def likeliest(logits: Array, count: int) -> tuple[Array, Array]:
    """Return the same as `OutputLoss.likeliest`, from logits (R, V)."""
    return backend_for(logits).likeliest(logits, min(count, logits.shape[1]))


class TimeAffineSoftmaxWithLoss(OutputLoss):
    """A `TimeAffine` and a `TimeSoftmaxWithLoss`, fused into one layer.

    It gives the same loss and gradients as the two layers, but skips the ignored steps and limits the memory for
    logits. That matters most with a large vocabulary.

    ::

        loss = TimeSoftmaxWithLoss(xs @ W + b, ts)

    Parameters
    ----------
    W : array of shape (D, V)
        The weight matrix of the output layer.
    b : array of shape (V,), or None
        The bias.
    ignore_label : int, default -1
        The label of the steps that do not count.
    label_smoothing : float, default 0.0
        The share of the target probability, from 0 to 1, that is spread evenly over all V classes.

    Notes
    -----
    On the CPU, up to 256 MiB of logits are kept for `backward`. If there are more, both passes compute them 128 MiB at
    a time. If `W` is frozen and there is neither a bias nor label smoothing, a large batch keeps no logits at all.

    Examples
    --------
    >>> N, T, D, V = 2, 3, 8, 100
    >>> layer = fastseq.TimeAffineSoftmaxWithLoss(np.zeros((D, V), np.float32), np.zeros(V, np.float32))
    >>> loss = layer.forward(np.random.randn(N, T, D), [[5, 7, 9], [4, -1, -1]])
    >>> print(loss.round(3))  # log(100)
    4.605
    >>> layer.backward().shape
    (2, 3, 8)
    """

    #: The label of the steps that do not count.
    ignore_label = delegated("loss_layer", "ignore_label")
    #: The share of the target probability that is spread evenly over all classes.
    label_smoothing = delegated("loss_layer", "label_smoothing")

    def __init__(self, W: Array, b: Array | None, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__(Affine(W, b), TimeSoftmaxWithLoss(ignore_label, label_smoothing))
