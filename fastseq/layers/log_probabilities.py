"""An output layer fused with the log-probability of each token's label."""

from typing import Any

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.backends.reference.loss import log_probs_backward, log_softmax
from fastseq.layers.base import Layer, needs_backward
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import bias_of
from fastseq.layers.loss import class_labels
from fastseq.layers.modes import saves_for_backward
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer


class TokenLogProbabilities(Layer):
    """The wrapper that a language model puts around its output layer, for one pass of `log_probabilities`."""

    def __init__(self, output: AnyLayer) -> None:
        self.output: Any = output

    def forward(self, x: Array, ts: Array) -> Array:
        """Return log softmax(output(x))[ts], of shape (R,), for the hidden states `x` (R, D)."""
        if not fuses(self.output, "loss"):
            log_p = log_softmax(self.call(self.output, x, seq=Sequences([len(x)])))
            labels = class_labels("ts", ts, x.shape[:1], log_p.shape[1], x)
            self.save_for_backward((None, (log_p, labels)))
            return log_p[array_module(x).arange(len(x)), labels]
        weights = self.output._weights()
        labels = class_labels("ts", ts, x.shape[:1], weights[0].shape[1], x)
        backend = backend_for(x)
        is_frozen = saves_for_backward() and not needs_backward(self.output)
        log_probs, saved = backend.affine_log_probs(x, weights[0], bias_of(weights), labels, is_frozen)
        self.output.save_for_backward((x, weights, None, None, None))
        self.save_for_backward((backend, saved))
        return log_probs

    def backward(self, dout: Array) -> Array:
        backend, saved = self.saved_for_backward()
        if backend is None:
            log_p, labels = saved
            return self.output.backward(log_probs_backward(log_p, labels, dout))
        self.output.saved_for_backward()
        return backend.affine_log_probs_backward(saved, dout, *self.output._gradients(2))
