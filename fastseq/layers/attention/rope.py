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


def _cosines_and_sines(start: int, end: int, setting: tuple[tuple[float, ...], bool]) -> Array:
    frequencies, float32_angles = setting
    angles = np.outer(np.arange(start, end), frequencies)
    if float32_angles:
        angles = angles.astype(np.float32).astype(np.float64)
    return np.hstack([np.cos(angles), np.sin(angles)])


class RotaryPositions(Layer):
    """Rotary position embeddings (RoPE).

    Each head is rotated by angles that are proportional to its token's position t. The dot product of a query and a key
    then depends on their positions only through the distance between them. Pass this layer as the `rotary` of a
    `MultiHeadAttention`. The attention layers of a model may share one instance.

    Column i of a head is paired with column j, as in Llama::

        j = i + head_width / 2
        angle = t * frequencies[i]
        y[i] = x[i] * cos(angle) - x[j] * sin(angle)
        y[j] = x[j] * cos(angle) + x[i] * sin(angle)

    Parameters
    ----------
    head_width : int
        The width of one head. It must be even.
    base : float, default 10000.0
        Sets the default frequencies, ``base ** (-2 * i / head_width)``.
    frequencies : array of shape (head_width / 2,), optional
        The angle by which each pair rotates for each position. If it is given, `base` is ignored.
    float32_angles : bool, default False
        Whether to round the frequencies and the angles as `transformers` does. That is less exact, but it is how
        pretrained models were trained, and some magnify the difference.

    Examples
    --------
    >>> rope = fastseq.RotaryPositions(2)
    >>> rope.forward(np.array([[[1.0, 0.0], [1.0, 0.0]]])).round(2)
    array([[[1.  , 0.  ],
            [0.54, 0.84]]])
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    fuses = frozenset({"rotate"})

    def __init__(
        self,
        head_width: int,
        base: float = 10000.0,
        *,
        frequencies: ArrayLike | None = None,
        float32_angles: bool = False,
    ) -> None:
        if checks.whole_number("head_width", head_width, 2) % 2:
            raise ValueError(
                f"head_width is {head_width}, but must be even, since RoPE rotates columns in pairs; "
                "in a model it is usually d_model / n_heads"
            )
        self.float32_angles = checks.flag("float32_angles", float32_angles)
        if frequencies is None and float32_angles:
            periods = checks.positive("base", base) ** (np.arange(0, head_width, 2) / head_width)
            frequencies = 1 / periods.astype(np.float32)
        elif frequencies is None:
            frequencies = checks.positive("base", base) ** (-np.arange(0, head_width, 2) / head_width)
        self.frequencies = tuple(to_cpu(checks.floats("frequencies", frequencies, (head_width // 2,))).tolist())

    @property
    def head_width(self) -> int:
        """The width of one head."""
        return 2 * len(self.frequencies)

    def rotate(self, x: Array, positions: Array, out: Array, inverse: bool = False) -> Array:
        """Rotate `x` (R, heads * head_width) into `out`, which may be `x` itself.

        The inverse rotation is the backward pass. Nothing is saved, so attention layers can share this layer.

        :meta private:
        """
        table, rows = table_and_rows(_cosines_and_sines, (self.frequencies, self.float32_angles), positions, x)
        backend_for(x).rotate(x, table, rows, inverse, out)
        return out

    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """Rotate each head of `xs` by its token's position.

        Parameters
        ----------
        xs : array of shape (N, T, D)
            D must be a multiple of `head_width`.
        start : int, default 0
            The position of the first step. Do not pass it together with `seq`, which has its own positions.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result.

        Returns
        -------
        array of shape (N, T, D)
        """
        xs = steps_or_rows("xs", xs, seq, "D", None)
        if xs.shape[-1] % self.head_width:
            raise ValueError(f"xs has width {xs.shape[-1]}, which is no whole number of heads of {self.head_width}")
        positions = positions_of(xs, start, seq)
        self.save_for_backward((positions, Like.of(xs)))
        x = as_rows(xs)
        return self.rotate(x, positions, backend_for(x).empty(x.shape, x)).reshape(xs.shape)

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `xs` given `dout` of the same shape."""
        positions, xs = self.saved_for_backward()
        drows = as_rows(xs.checked("dout", dout))
        dx = backend_for(drows).empty(drows.shape, drows)
        return self.rotate(drows, positions, dx, inverse=True).reshape(xs.shape)
