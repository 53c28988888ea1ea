"""An output layer and its loss, run as one: the logits are never kept whole, and ignored tokens cost no work."""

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
    """`output`, and then `loss_layer`, which is a `TimeSoftmaxWithLoss` by default.

    A linear layer and a softmax loss run as one kernel; any other layers are called in turn. Either way, each is left
    as its own forward would leave it, so their backward passes can also be called by hand.
    """

    _gathers_weights = True

    def __init__(self, output: AnyLayer, loss_layer: AnyLayer | None = None, *, train_flg: bool = True) -> None:
        """`train_flg` goes to an output layer whose forward names it."""
        self.output: Any = output
        self.loss_layer: Any = TimeSoftmaxWithLoss() if loss_layer is None else loss_layer
        checks.layer("output", self.output)
        checks.layer("loss_layer", self.loss_layer)
        self.train_flg = train_flg

    def _is_fused(self) -> bool:
        return fuses(self.output, "loss") and fuses(self.loss_layer, "output")

    def check_labels(self, ts: ArrayLike, steps: tuple[int, ...]) -> None:
        """Refuses bad labels before a model's forward starts, so that the model's state is left alone."""
        if self._is_fused():
            W = self.output._weights()[0]
            self.loss_layer._targets(ts, steps, W.shape[1], W)

    def forward(self, xs: ArrayLike, ts: ArrayLike, *, seq: Sequences | None = None) -> np.float64:
        """xs (N, T, D) and labels (N, T), or with `seq` (R, D) and (R,) -> loss_layer(output(xs), ts)"""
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
        """-> dxs"""
        as_one_sequence = self.saved_for_backward()
        if not isinstance(getattr(self.loss_layer, "_saved", None), FusedLogits) or not self._is_fused():
            dlogits = self.loss_layer.backward(dout)
            return self.output.backward(dlogits[0] if as_one_sequence else dlogits)
        last: FusedLogits = self.loss_layer.saved_for_backward()
        self.output.saved_for_backward()
        dW, db = self.output._gradients(2)
        return last.backend.affine_loss_backward(last.saved, checks.number("dout", dout), dW, db).reshape(last.xs.shape)

    def scores(self, x: ArrayLike) -> Array:
        """The hidden state (R, D) of each sequence's last token -> the logits (R, V)"""
        if not getattr(self.output, "_needs_steps", False):
            return self.call(self.output, x)
        return self.call(self.output, checks.floats("x", x, ("R", "D"))[:, None])[:, 0]

    def likeliest(self, x: ArrayLike, count: int) -> tuple[Array, Array]:
        """(R, D) -> the `count` greatest log-probabilities of each row, and their ids.

        A linear layer's logits are ranked while they are in cache, and never written out.
        """
        count = checks.whole_number("count", count, 1)
        W, *bias = self.output._weights() if fuses(self.output, "loss") else [None]
        if W is None or isinstance(W, CompressedWeight) or not W.flags.f_contiguous:  # the kernel reads W by columns
            return likeliest(self.scores(x), count)
        x = checks.floats("x", x, ("R", len(W)), W)
        b: Any = bias[0] if bias else array_module(W).zeros(W.shape[1], W.dtype)
        return backend_for(x).affine_likeliest(x, W, b, min(count, len(b)))


def likeliest(logits: Array, count: int) -> tuple[Array, Array]:
    """`OutputLoss.likeliest`, from logits (R, V)."""
    return backend_for(logits).likeliest(logits, min(count, logits.shape[1]))


class TimeAffineSoftmaxWithLoss(OutputLoss):
    """`TimeAffine(W, b)` and `TimeSoftmaxWithLoss` as one layer: faster, and bounded in memory.

    W is (D, V), b is (V,) or None, and xs is (N, T, D). Ignored steps cost no work. Logits of up to 256 MiB are
    kept for `backward`; larger ones are computed 128 MiB at a time, in both passes.
    """

    ignore_label = delegated("loss_layer", "ignore_label")
    label_smoothing = delegated("loss_layer", "label_smoothing")

    def __init__(self, W: Array, b: Array | None, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__(Affine(W, b), TimeSoftmaxWithLoss(ignore_label, label_smoothing))
