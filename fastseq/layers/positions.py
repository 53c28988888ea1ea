"""Layers that add a position encoding to each token."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, device_of, on_device_of
from fastseq.backends.tape import each_step
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, add, as_rows, copied, derived, list_entry
from fastseq.layers.sequences import Sequences, only_one_layout, steps_or_rows

LONGEST_TABLE = 1 << 16  # positions; beyond this, only the rows in use are computed
MakeRows = Callable[[int, int, Any], Array]  # (start, end, a setting) -> the rows for those positions, in float64


def sinusoids(start: int, end: int, width: int) -> Array:
    """Return the encodings (end - start, width), with sines in the even columns and cosines in the odd ones."""
    angles = np.arange(start, end)[:, None] / 10000 ** (np.arange(width) // 2 * 2 / max(width, 1))
    return np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles))


def rounded_length(count: int) -> int:
    """Round a length up. Position tables and the KV cache grow in these steps, so a replay stays valid in between."""
    return max(1 << (count - 1).bit_length(), 256)


@lru_cache(8)
def _shared_table(make: MakeRows, setting: Hashable, rows: int, dtype: str, xp: Any, device: str) -> Array:
    return xp.asarray(make(0, rows, setting).astype(dtype))


def position_table(make: MakeRows, setting: Hashable, count: int, like: Array) -> Array:
    """Return the encodings of at least the first `count` positions. Layers share the array, so do not change it."""
    return _shared_table(make, setting, rounded_length(count), like.dtype.char, array_module(like), device_of(like))


def table_and_rows(make: MakeRows, setting: Hashable, positions: Array, like: Array) -> tuple[Array, Array]:
    """Return a lookup table of encodings, and the index into it of each position, on the device of `like`."""
    end = int(positions.max(initial=0)) + 1
    if end > LONGEST_TABLE and (start := int(positions.min())) > end // 2:
        return on_device_of(like, make(start, end, setting).astype(like.dtype)), on_device_of(like, positions - start)
    return position_table(make, setting, end, like), on_device_of(like, positions)


def positions_of(xs: Array, start: int, seq: Sequences | None) -> Array:
    """Return the position of each token as an array (R,) on the host."""
    start = checks.whole_number("start", start, 0)
    only_one_layout(seq, start=start or None)
    return np.tile(np.arange(start, start + xs.shape[1]), len(xs)) if seq is None else seq.positions


class SinusoidalPositions(Layer):
    """The fixed sine and cosine position encoding of the original Transformer.

    The layer has no weights, and no limit on the length. For the token at position t::

        y[t, 2 * i]     = x[t, 2 * i]     + sin(t / 10000 ** (2 * i / D))
        y[t, 2 * i + 1] = x[t, 2 * i + 1] + cos(t / 10000 ** (2 * i / D))

    See Also
    --------
    LearnedPositions : Position embeddings that are trained.
    RotaryPositions : Positions that are applied inside attention.

    Examples
    --------
    >>> fastseq.SinusoidalPositions().forward(np.zeros((1, 2, 2))).round(2)
    array([[[0.  , 1.  ],
            [0.84, 0.54]]])
    """

    uses_cache = True
    replayable = True
    tokenwise = True

    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """Add each token's position encoding to it.

        Parameters
        ----------
        xs : array of shape (N, T, D)
        start : int, default 0
            The position of the first step. Do not pass it together with `seq`, which has its own positions.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result.

        Returns
        -------
        array of shape (N, T, D)
        """
        xs = steps_or_rows("xs", xs, seq, "D", None)
        table, rows = table_and_rows(sinusoids, xs.shape[-1], positions_of(xs, start, seq), xs)
        self.save_for_backward(Like.of(xs))
        return add(xs, each_step(backend_for(xs).embedding_forward, table, rows).reshape(xs.shape))

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `xs`, which is a copy of `dout`."""
        return copied(self.saved_for_backward().checked("dout", dout))


class LearnedPositions(Layer):
    """Learned position embeddings, as in GPT-2 and BERT.

    For the token at position t::

        y[t] = x[t] + W[offset + t]

    Parameters
    ----------
    W : array of shape (offset + max_len, D)
        One embedding for each position.
    offset : int, default 0
        The row of the first position. BART's is 2.
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    W = list_entry("params", 0)

    def __init__(self, W: Array, offset: int = 0) -> None:
        checks.weight("W", W, ("max_len", "D"))
        super().__init__(W=W)
        self.offset = checks.whole_number("offset", offset, 0, len(W))

    @derived
    def max_len(self) -> int:
        """The number of positions that have an embedding."""
        return len(self.W) - self.offset

    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """Add each token's position embedding to it.

        Parameters
        ----------
        xs : array of shape (N, T, D)
        start : int, default 0
            The position of the first step. Do not pass it together with `seq`, which has its own positions.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result.

        Returns
        -------
        array of shape (N, T, D)

        Raises
        ------
        ValueError
            If a position is `max_len` or more.
        """
        (W,) = self._weights()
        xs = steps_or_rows("xs", xs, seq, W.shape[1], W)
        positions = positions_of(xs, start, seq)
        vectors = each_step(_rows_at, W, positions, self.offset)
        self.save_for_backward((positions + self.offset, Like.of(xs)))
        return add(xs, vectors.reshape(xs.shape))

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `xs`, which is a copy of `dout`."""
        rows, xs = self.saved_for_backward()
        dout = xs.checked("dout", dout)
        (dW,) = self._gradients(1)
        if dW is not None:
            backend_for(dout).embedding_backward(on_device_of(dout, rows), as_rows(dout), dW)
        return copied(dout)


def _rows_at(W: Array, positions: Array, offset: int) -> Array:
    if (last := positions.max(initial=-1)) >= len(W) - offset:
        raise ValueError(f"xs reaches position {last}, but W has rows for only {len(W) - offset} positions")
    return backend_for(W).embedding_forward(W, on_device_of(W, positions + offset))
