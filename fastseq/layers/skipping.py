"""Runs a layer on only those tokens whose result will be read, such as a classifier's first token."""

from fastseq.backends.contract import Array
from fastseq.layers.base import Layer
from fastseq.layers.declarations import is_tokenwise
from fastseq.layers.loss_terms import skipping_tokens
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer, layers_in


def has_dropout(layer: object) -> bool:
    return bool(getattr(layer, "dropout_ratio", 0) and getattr(layer, "train_flg", True))


def can_skip_tokens(*roots: object) -> bool:
    """Return whether leaving tokens out changes nothing for the others. It would change their dropout masks."""
    return all(is_tokenwise(layer) and not has_dropout(layer) for layer in layers_in(*roots))


class OnlyNeeded(Layer):
    """The wrapper that a block puts around its feed-forward layer, for one pass. Skipped tokens get zeros."""

    def __init__(self, layer: AnyLayer, needed: Sequences) -> None:
        self.layer = layer
        self.needed = needed

    def forward(self, x: Array) -> Array:
        with skipping_tokens():
            out = self.call(self.layer, self.needed.pack(x[None]), seq=self.needed)
        return self.needed.unpack(out)[0]

    def backward(self, dout: Array) -> Array:
        dx = self.layer.backward(self.needed.pack(dout[None]))
        return self.needed.unpack(dx)[0]
