"""A ResNet (He et al., 2016) with no batch norms. Frozen ones only scale and shift, so they are folded in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastseq import Convolution2D, Fresh, Layer, MaxPooling2D, Sequential, checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.sequential import InTurn

NARROWING = 4  # of a bottleneck's middle


class Design(NamedTuple):
    stem_width: int
    widths: list[int]  # of each stage
    depths: list[int]  # its blocks
    bottleneck: bool

    @classmethod
    def checked(cls, stem_width: Any, widths: Any, depths: Any, bottleneck: Any) -> "Design":
        are_lists = isinstance(widths, list | tuple) and isinstance(depths, list | tuple)
        if not are_lists or not 0 < len(widths) == len(depths) <= 10:
            raise ValueError("a ResNet's widths and depths must be lists, with a number for each of up to 10 stages")
        least = NARROWING if checks.flag("bottleneck", bottleneck) else 1
        return cls(
            checks.whole_number("stem_width", stem_width, 1),
            [checks.whole_number("a stage's width", width, least) for width in widths],
            [checks.whole_number("a stage's depth", depth, 1, 1000) for depth in depths],
            bottleneck,
        )

    def weights(self) -> int:
        """Estimate the number of weights."""
        blocks = sum(depth * width**2 for depth, width in zip(self.depths, self.widths, strict=True))
        return (147 + self.widths[0]) * self.stem_width + blocks * (1 if self.bottleneck else 13)


class ResidualBlock(Layer):
    """A chain of convolutions. The last adds x, or `shortcut` of x if the shapes differ, before its activation."""

    def __init__(self, convolutions: Sequence[Any], shortcut: Any) -> None:
        self.convolutions = list(convolutions)
        self.shortcut = shortcut

    def forward(self, x: Array) -> Array:
        *others, last = self.convolutions
        h = x
        for convolution in others:
            h = convolution.forward(h)
        return last.forward(h, x if self.shortcut is None else self.shortcut.forward(x))

    def backward(self, dout: Array) -> Array:
        *others, last = self.convolutions
        dh, dshortcut = last.backward(dout)
        for convolution in reversed(others):
            dh = convolution.backward(dh)
        return dh + (dshortcut if self.shortcut is None else self.shortcut.backward(dshortcut))


class ResNet(InTurn):
    """(N, H, W, 3) -> (N, H', W', its last width). The stem quarters each side, and each later stage halves it."""

    def __init__(self, design: Design, initialised: bool = True, dtype: DTypeLike = np.float32) -> None:
        """Its weights are random if `initialised`, and otherwise zero."""
        self.train_flg = True
        self.design = design

        def convolution(
            inputs: int, outputs: int, size: int, stride: int = 1, activation: Activation | None = "relu"
        ) -> Convolution2D:
            rows = size * size * inputs
            std = ((2 if activation else 1) / rows) ** 0.5 if initialised else 0
            W = Fresh(1, std, dtype=dtype).matrix(rows, outputs)
            return Convolution2D(W, np.zeros(outputs, W.dtype), size, stride, size // 2, activation)

        def block(inputs: int, outputs: int, stride: int) -> ResidualBlock:
            if design.bottleneck:
                middle = outputs // NARROWING
                layers = [convolution(inputs, middle, 1), convolution(middle, middle, 3, stride)]
                layers.append(convolution(middle, outputs, 1))
            else:
                layers = [convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)]
            if initialised:  # or the sums would grow with every block
                layers[-1].params[0][...] /= sum(design.depths) ** 0.5
            keeps_shape = inputs == outputs and stride == 1
            return ResidualBlock(layers, None if keeps_shape else convolution(inputs, outputs, 1, stride, None))

        self.stem = convolution(3, design.stem_width, 7, 2)
        self.pooling = MaxPooling2D(3, 2, 1)
        self.stages = []
        inputs = design.stem_width
        for stage, width in enumerate(design.widths):
            first = block(inputs, width, 2 if stage else 1)
            self.stages.append(Sequential(first, *(block(width, width, 1) for _ in range(design.depths[stage] - 1))))
            inputs = width

    def forward(self, x: Array, *, needs_dx: bool = True) -> Array:
        """`needs_dx` is as in `Sequential`."""
        out, last = self._forward_in_turn([self.stem, self.pooling, *self.stages], x, None, needs_dx)
        self.save_for_backward(last)
        return out

    def backward(self, dout: Array) -> Array | None:
        return self._backward_in_turn(self.saved_for_backward(), dout)
