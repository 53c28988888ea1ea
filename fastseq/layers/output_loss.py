"""An output layer and its loss, run as one: the scores are never kept whole, and ignored steps cost no work."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.backends.quantized import Quantized
from fastseq.layers.affine import Affine, ProductLayer, bias_of
from fastseq.layers.base import Layer, as_loss, as_rows
from fastseq.layers.loss import FusedScores, SoftmaxWithLoss, TimeSoftmaxWithLoss
from fastseq.layers.over_time import for_rows
from fastseq.layers.protocol.calling import is_stock, run
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.protocol.scoring import note_terms
from fastseq.layers.protocol.weights import trains
from fastseq.layers.sequences import Sequences, steps_or_rows


class OutputLoss(Layer):
    """`output`, and then `loss_layer`, which is a `TimeSoftmaxWithLoss` by default.

    A stock `Affine` or `TiedOutput` is fused with a stock loss; any other parts are called in turn. Each part is left
    as its own forward would leave it, so their backward passes can still be driven by hand.
    """

    _gave_rows = False

    def __init__(self, output: Any, loss_layer: Any = None, *, train_flg: bool = True) -> None:
        """`train_flg` goes to an output layer whose forward names it."""
        super().__init__()
        self.output = output
        self.loss_layer = TimeSoftmaxWithLoss() if loss_layer is None else loss_layer
        checks.layer("output", self.output)
        checks.layer("loss_layer", self.loss_layer)
        self.train_flg = train_flg

    def _is_fused(self) -> bool:
        return is_stock(self.output, ProductLayer) and is_stock(self.loss_layer, TimeSoftmaxWithLoss)

    def check_labels(self, ts: ArrayLike, steps: tuple[int, ...]) -> None:
        """Refuses now what `forward` would, as far as that is known, so that a model's state is left alone."""
        if self._is_fused():
            W = self.output._weights()[0]
            self.loss_layer._targets(ts, steps, W.shape[1], W)

    def forward(self, xs: ArrayLike, ts: ArrayLike, *, seq: Sequences | None = None) -> np.float64:
        """xs (N, T, D) and labels (N, T), or with `seq` (R, D) and (R,) -> loss_layer(output(xs), ts)"""
        loss = self._fused(xs, ts, seq) if self._is_fused() else self._in_turn(xs, ts, seq)
        self._keep(None)
        return loss

    def _fused(self, xs: ArrayLike, ts: ArrayLike, seq: Sequences | None) -> np.float64:
        weights = self.output._weights()
        W = weights[0]
        xs = steps_or_rows("xs", xs, seq, len(W), W)
        targets = self.loss_layer._targets(ts, xs.shape[:-1], W.shape[1], W)
        self.loss_layer._keep(None)  # frees the last scores for reuse
        self.output._take(xs, weights)
        backend = backend_for(W)
        for_dx_alone = saves_for_backward() and not trains(self.output)
        scoring = W, bias_of(weights), targets.labels, targets.smoothing
        loss, saved = backend.affine_loss_forward(as_rows(xs), *scoring, for_dx_alone)
        self.loss_layer._keep(FusedScores(backend, saved, xs, weights, targets))
        note_terms(targets.terms)
        return as_loss(loss)

    def _in_turn(self, xs: ArrayLike, ts: ArrayLike, seq: Sequences | None) -> np.float64:
        self._saved_call = self.output if seq is None else for_rows(self.output, self.train_flg)
        scores = run(self._saved_call, xs, seq, self.train_flg)
        self._gave_rows = seq is not None and not isinstance(self.loss_layer, SoftmaxWithLoss)
        if self._gave_rows:  # a loss over time sees them as one long sequence
            return self.loss_layer.forward(scores[None], checks.array("ts", ts)[None])
        return self.loss_layer.forward(scores, ts)

    def backward(self, dout: float = 1) -> Array:
        """-> dxs"""
        if getattr(self.output, "ran_at", 0) > getattr(self.loss_layer, "ran_at", 0) > 0:
            raise RuntimeError("backward needs forward just before it, but the output layer has run again since")
        last = getattr(self.loss_layer, "_saved", None)
        if not (isinstance(last, FusedScores) and self._is_fused()):
            dscores = self.loss_layer.backward(dout)
            return vars(self).get("_saved_call", self.output).backward(dscores[0] if self._gave_rows else dscores)
        if self.output._recall().weights is not last.weights:
            raise RuntimeError("backward needs forward just before it, but the loss has run again on another output")
        dW, db = self.output._gradients(last.weights, 2)
        return last.backend.affine_loss_backward(last.saved, checks.number("dout", dout), dW, db).reshape(last.xs.shape)

    def scores(self, x: ArrayLike) -> Array:
        """Rows (R, D), each the last step of its own sequence -> (R, V)"""
        if not getattr(self.output, "_needs_steps", False):
            return run(self.output, x, None, self.train_flg)
        return run(self.output, checks.floats("x", x, ("R", "D"))[:, None], None, self.train_flg)[:, 0]

    def likeliest(self, x: ArrayLike, count: int) -> tuple[Array, Array]:
        """Rows (R, D) -> the `count` greatest log-probabilities of each, and their ids.

        A stock output layer's scores are ranked while they are in cache, and never written out.
        """
        count = checks.whole_number("count", count, 1)
        stock = is_stock(self.output, ProductLayer)
        W = self.output._weights()[0] if stock else None
        if type(W) is Quantized or W is None or not W.flags.f_contiguous:  # the kernel reads a class's weights in a row
            return likeliest(self.scores(x), count)
        W, *bias = self.output._weights()
        x = checks.floats("x", x, ("R", len(W)), W)
        offsets = bias[0] if bias else array_module(W).zeros(W.shape[1], W.dtype)
        return backend_for(x).affine_likeliest(x, W, offsets, min(count, len(offsets)))


def likeliest(scores: Array, count: int) -> tuple[Array, Array]:
    """`OutputLoss.likeliest`, from scores (R, V)."""
    return backend_for(scores).likeliest(scores, min(count, scores.shape[1]))


def _of_loss_layer(name: str) -> Any:
    return property(
        lambda self: getattr(self.loss_layer, name), lambda self, value: setattr(self.loss_layer, name, value)
    )


class TimeAffineSoftmaxWithLoss(OutputLoss):
    """`TimeAffine(W, b)` and `TimeSoftmaxWithLoss` as one layer: faster, and bounded in memory.

    W is (D, V), b is (V,) or None, and xs is (N, T, D). Ignored steps cost no work. Scores of up to 256 MiB are
    kept for `backward`; larger ones are formed 128 MiB at a time, in both passes.
    """

    ignore_label = _of_loss_layer("ignore_label")
    label_smoothing = _of_loss_layer("label_smoothing")

    def __init__(self, W: Array, b: Array | None, ignore_label: int = -1, label_smoothing: float = 0.0) -> None:
        super().__init__(Affine(W, b), TimeSoftmaxWithLoss(ignore_label, label_smoothing))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.output})"
