"""Rotary position embeddings (RoPE; Su et al., 2021)."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, as_rows
from fastseq.layers.positions import positions_of, table_and_rows
from fastseq.layers.sequences import Sequences, steps_or_rows


def _cosines_and_sines(start: int, end: int, frequencies: tuple[float, ...]) -> Array:
    angles = np.outer(np.arange(start, end), frequencies)
    return np.hstack([np.cos(angles), np.sin(angles)])


class RotaryPositions(Layer):
    """Rotates each head by its token's position t, so that q . k depends on their distance alone.

    Column i of a head pairs with column i + head_width / 2, as in Llama, and the pair rotates by the angle
    t * frequencies[i]. Those are base^(-2i / head_width), unless they are given. It is an attention layer's `rotary`.
    """

    uses_cache = True
    replayable = True
    fuses = frozenset({"rotate"})

    def __init__(self, head_width: int, base: float = 10000.0, *, frequencies: ArrayLike | None = None) -> None:
        if checks.whole_number("head_width", head_width, 2) % 2:
            raise ValueError(
                f"head_width is {head_width}, but must be even, since RoPE rotates columns in pairs; "
                "in a model it is usually d_model / n_heads"
            )
        if frequencies is None:
            frequencies = checks.positive("base", base) ** (-np.arange(0, head_width, 2) / head_width)
        self.frequencies = tuple(to_cpu(checks.floats("frequencies", frequencies, (head_width // 2,))).tolist())

    @property
    def head_width(self) -> int:
        return 2 * len(self.frequencies)

    def rotate(self, x: Array, positions: Array, out: Array, inverse: bool = False) -> Array:
        """(R, heads * head_width) -> `out`, which may be x itself. The inverse rotation is the backward pass.

        It saves nothing, so the attention layers of a model may share one `RotaryPositions`.
        """
        table, rows = table_and_rows(_cosines_and_sines, self.frequencies, positions, x)
        backend_for(x).rotate(x, table, rows, inverse, out)
        return out

    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """(N, T, heads * head_width), or with `seq` (R, heads * head_width) -> the same"""
        xs = steps_or_rows("xs", xs, seq, "D", None)
        if xs.shape[-1] % self.head_width:
            raise ValueError(f"xs has width {xs.shape[-1]}, which is no whole number of heads of {self.head_width}")
        positions = positions_of(xs, start, seq)
        self.save_for_backward((positions, Like.of(xs)))
        x = as_rows(xs)
        return self.rotate(x, positions, backend_for(x).empty(x.shape, x)).reshape(xs.shape)

    def backward(self, dout: ArrayLike) -> Array:
        positions, xs = self.saved_for_backward()
        drows = as_rows(xs.checked("dout", dout))
        dx = backend_for(drows).empty(drows.shape, drows)
        return self.rotate(drows, positions, dx, inverse=True).reshape(xs.shape)
