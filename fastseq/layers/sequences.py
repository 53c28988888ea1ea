"""Packed tokens: the sequences of a batch laid end to end as (R, D), so that padding costs no work."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.helpers import as_rows, copied

if TYPE_CHECKING:
    from fastseq.layers.attention.kv_cache import Cache

_HOST = np.empty(0)


class Sequences:
    """The layout of a batch of packed tokens, which layers receive as `seq`.

    Inside a block or a model, the padding is dropped and the sequences are laid end to end. A batch (N, T, D) thus
    becomes an array (R, D), where R is the number of real tokens. A `Sequences` records where each sequence lies in
    that array, and converts between the two forms. See :doc:`/docs/extending` for layers that use it.

    Parameters
    ----------
    lengths : int array of shape (N,)
        The number of real tokens in each sequence.
    steps : int, optional
        The length T of the padded batch. The default is the longest of `lengths`.
    memory : Memory, optional
        An encoder's output, for a decoder to attend to.

    Attributes
    ----------
    lengths : int array of shape (N,)
        The number of packed tokens of each sequence. Like the other arrays here, it is always on the host.
    offsets : int array of shape (N + 1,)
        The tokens of sequence n are ``x[offsets[n]:offsets[n + 1]]``.
    shape : tuple of int
        The (N, T) of the padded batch.
    rows : int
        The number of packed tokens, R.
    padded : bool
        Whether the batch has any padding.
    cache : Cache or None
        The KV cache during decoding, and otherwise None. With a cache, the packed tokens are only the newest ones.
        The built-in decoding gives every sequence the same number of them, unless the layers are `replayable`.
    memory : Memory or None
        In a decoder, the encoder's output.

    Examples
    --------
    >>> ids = np.array([[4, 5, 6], [7, 0, 0]])
    >>> seq = fastseq.Sequences.of(ids, lengths=[3, 1])
    >>> seq.pack(ids)
    array([4, 5, 6, 7])
    >>> seq.positions
    array([0, 1, 2, 0])
    >>> seq.offsets
    array([0, 3, 4])
    """

    cache: "Cache | None" = None  # while decoding, when the input holds only the newest tokens
    memory: "Memory | None" = None  # what a decoder attends to
    _needed: "Sequences | None" = None  # the tokens whose last hidden states the model reads, if not all; see `subset`

    def __init__(self, lengths: ArrayLike, steps: int | None = None, *, memory: "Memory | None" = None) -> None:
        lengths = to_cpu(checks.integers("lengths", lengths, ("N",)))
        steps = int(lengths.max(initial=0)) if steps is None else checks.whole_number("steps", steps, 0)
        self._lay_out(checks.lengths(lengths, len(lengths), steps, _HOST), steps)
        if memory is not None and not isinstance(memory, Memory):
            raise TypeError(f"memory must be a Memory, not {type(memory).__name__}")
        self.memory = memory

    def _lay_out(self, lengths: Array, steps: int) -> None:
        self.lengths = lengths
        self.shape = len(lengths), steps
        self.offsets = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=self.offsets[1:])
        self.rows = int(self.offsets[-1])
        self.padded = self.rows < len(lengths) * steps

    @classmethod
    def _unchecked(cls, lengths: Array, steps: int) -> Self:
        seq = cls.__new__(cls)
        seq._lay_out(lengths, steps)
        return seq

    @classmethod
    def of(cls, xs: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Return the layout of a batch whose padding is at the end of each sequence.

        Parameters
        ----------
        xs : array of shape (N, T, ...)
            The batch. Only its shape is used.
        lengths : int array of shape (N,), optional
            The number of real tokens in each sequence. By default there is no padding.

        Returns
        -------
        Sequences
        """
        return cls._of_batch(checks.array("xs", xs), lengths, "lengths")

    @classmethod
    def _of_batch(cls, xs: Array, lengths: ArrayLike | None, name: str) -> Self:
        if xs.ndim < 2:
            raise ValueError(f"xs has shape {xs.shape}, but (N, T, ...) is needed")
        N, T = xs.shape[:2]
        if lengths is None:
            return cls._unchecked(np.full(N, T), T)
        return cls._unchecked(checks.lengths(to_cpu(checks.array(name, lengths)), N, T, _HOST, name), T)

    @classmethod
    def masked(cls, mask: ArrayLike, *, keep_positions: bool = False) -> Self:
        """Return the layout of a batch whose padding may be anywhere.

        Parameters
        ----------
        mask : array of shape (N, T)
            True or 1 at real tokens, and false or 0 at padding.
        keep_positions : bool, default False
            If true, a token's position is its index in the padded sequence. By default, only real tokens are counted.

        Returns
        -------
        Sequences
        """
        flags = to_cpu(checks.array("mask", mask))
        checks.shape("mask", flags, ("N", "T"))
        if flags.size and (flags.dtype.kind not in "biu" or checks.outlier(flags, 0, 2) is not None):
            raise ValueError("mask must hold booleans, or the integers 0 and 1, with True or 1 at real tokens")
        seq = cls._unchecked(np.count_nonzero(flags, axis=1), flags.shape[1])
        seq._indices = np.flatnonzero(flags)
        if keep_positions:
            seq.positions = flags.nonzero()[1]
        return seq

    @cached_property
    def positions(self) -> Array:
        """The position of each token in its sequence, as an array (R,).

        During decoding, the tokens in the cache are counted too.
        """
        return self._steps

    @cached_property
    def _steps(self) -> Array:
        return np.arange(self.rows) - self.offsets[:-1].repeat(self.lengths)

    @cached_property
    def _indices(self) -> Array:
        """Each token's index in the flattened batch (N T,)."""
        N, T = self.shape
        return self._steps + (np.arange(N) * T).repeat(self.lengths)

    def _left_aligned(self) -> "Sequences":
        """Return the same sequences, with all their padding at the end."""
        return Sequences._unchecked(self.lengths, self.shape[1]) if self.padded else self

    def subset(self, rows: Array) -> "Sequences | None":
        """Return the layout of some packed tokens, given by indices or a mask, for the `needed` of a `Stack`.

        It treats all the packed tokens as one padded sequence (1, R). It is None if no token is left out.
        """
        is_chosen = np.zeros(self.rows, bool)
        is_chosen[rows] = True
        chosen = Sequences.masked(is_chosen[None])
        chosen.positions = self.positions[is_chosen]
        return chosen if chosen.padded else None

    def span(self, n: int) -> slice:
        """Return the slice of the packed tokens that belongs to sequence `n`."""
        return slice(self.offsets[n], self.offsets[n + 1])

    def pack(self, xs: ArrayLike) -> Array:
        """Drop the padding from `xs` (N, T, ...), and return the packed tokens (R, ...).

        `xs` may hold hidden states, ids or labels. The result may be a view of it.
        """
        xs = checks.array("xs", xs)
        checks.shape("xs", xs, (*self.shape, *xs.shape[2:]))
        steps = xs.reshape(xs.shape[0] * xs.shape[1], *xs.shape[2:])
        if not self.padded:
            return steps
        if steps.ndim == 2 and steps.dtype.kind == "f":
            return backend_for(steps).embedding_forward(steps, on_device_of(steps, self._indices))
        return steps[on_device_of(steps, self._indices)]

    def unpack(self, rows: ArrayLike) -> Array:
        """Return the packed tokens `rows` (R, D) as a batch (N, T, D), with zeros for padding.

        The result may be a view of `rows`.
        """
        rows = checks.floats("rows", rows, (self.rows, "D"))
        shape = *self.shape, rows.shape[1]
        if not self.padded:
            return rows.reshape(shape)
        backend = backend_for(rows)
        xs = backend.empty(shape, rows)
        backend.embedding_backward(on_device_of(rows, self._indices), rows, as_rows(xs))
        return xs

    def __repr__(self) -> str:
        return f"Sequences({len(self.lengths)} of up to {self.shape[1]} steps, in {self.rows} rows)"


class Memory:
    """An encoder's packed output, which a decoder's layers find in ``seq.memory``.

    Every layer that attends to the memory adds its gradient here. After the decoder's `backward`, call `take_gradient`
    and pass the result to the encoder.

    Parameters
    ----------
    rows : array of shape (R, D)
        The encoder's output, as packed tokens.
    seq : Sequences
        The layout of those tokens.
    needs_gradient : bool, default True
        Whether the encoder needs a gradient. If false, a decoder that is run with ``needs_dx=False`` may stop its
        backward pass at the lowest layer that trains.

    See Also
    --------
    CrossAttention : Makes an attention layer attend to the memory.
    """

    def __init__(self, rows: ArrayLike, seq: Sequences, needs_gradient: bool = True) -> None:
        self.seq = checked_seq(seq)
        self._rows = checks.floats("rows", rows, (seq.rows, "D"))
        self.needs_gradient = checks.flag("needs_gradient", needs_gradient)
        self._gradient: Array | None = None
        self._reads = 0  # lets `CrossAttention` check that its layer really read the memory

    @property
    def rows(self) -> Array:
        """The encoder's output, as packed tokens (R, D)."""
        self._reads += 1
        return self._rows

    def add_gradient(self, drows: ArrayLike) -> None:
        """Add `drows` (R, D) to the accumulated gradient."""
        self._take_over_gradient(copied(checks.floats("drows", drows, self.rows.shape, self.rows)))

    def _take_over_gradient(self, drows: Array) -> None:
        """Do the same as `add_gradient` without a copy, for an array that nothing else refers to."""
        if self._gradient is None:
            self._gradient = drows
        else:
            backend_for(drows).add_scaled(self._gradient, drows.astype(self._gradient.dtype, copy=False), 1.0)

    def clear_gradient(self) -> None:
        """Reset the accumulated gradient to zero."""
        self._gradient = None

    def take_gradient(self) -> Array:
        """Return the accumulated gradient (R, D), and reset it to zero."""
        gradient = self._gradient
        self.clear_gradient()
        if gradient is None:
            gradient = backend_for(self.rows).empty(self.rows.shape, self.rows)
            gradient.fill(0)
        return gradient


def checked_seq(seq: object) -> Sequences:
    if not isinstance(seq, Sequences):
        raise TypeError(f"seq must be a Sequences, not {type(seq).__name__}")
    return seq


def steps_or_rows(name: str, xs: ArrayLike, seq: Sequences | None, width: int | str, like: Array | None) -> Array:
    """Check and return the input of a layer over time: a batch (N, T, D), or with `seq` packed tokens (R, D)."""
    if seq is not None:
        return checks.floats(name, xs, (checked_seq(seq).rows, width), like)
    xs = checks.floats(name, xs, like=like)
    if xs.ndim == 2:
        raise ValueError(
            f"{name} has shape {xs.shape}, but (N, T, {width}) is needed; if these are packed tokens, pass their seq"
        )
    checks.shape(name, xs, ("N", "T", width))
    return xs


def only_one_layout(seq: Sequences | None, **others: object) -> None:
    for name, value in others.items():
        if seq is not None and value is not None:
            raise ValueError(f"{name} cannot be given with seq, which already says where the sequences are")


class Packing(NamedTuple):
    """The form in which a block or a stack got its input. If that was a padded batch, its results are unpacked."""

    seq: Sequences | None
    was_batch: bool = False

    def unpack(self, x: Array) -> Array:
        return self.seq.unpack(x) if self.seq is not None and self.was_batch else x

    def pack_gradient(self, dout: ArrayLike) -> ArrayLike:
        if self.seq is None or not self.was_batch:
            return dout
        if self.seq.memory is not None:
            self.seq.memory.clear_gradient()  # a backward that failed may have left one
        return self.seq.pack(checks.floats("dout", dout, (*self.seq.shape, "D")))

    def unpack_gradient(self, dx: Array | None) -> Array | tuple[Array | None, Array] | None:
        """Return dxs, or ``(dxs, dmemory)`` if the memory was given as an array."""
        dxs = None if dx is None else self.unpack(dx)
        if self.seq is None or not self.was_batch or self.seq.memory is None:
            return dxs
        return dxs, self.seq.memory.seq.unpack(self.seq.memory.take_gradient())


def pack_batch(xs: ArrayLike, lengths: ArrayLike | None, seq: Sequences | None) -> tuple[Array, Packing]:
    """Return the packed tokens (R, D) of a padded batch (N, T, D). Tokens that are already packed are kept."""
    if seq is not None:
        only_one_layout(seq, lengths=lengths)
        return steps_or_rows("xs", xs, seq, "D", None), Packing(seq)
    xs = checks.floats("xs", xs)
    if xs.ndim == 2 and lengths is None:
        return xs, Packing(None)
    seq = Sequences.of(steps_or_rows("xs", xs, None, "D", None), lengths)
    return seq.pack(xs), Packing(seq, was_batch=True)


def pack_batch_and_memory(
    xs: ArrayLike,
    memory: ArrayLike | None,
    lengths: ArrayLike | None,
    memory_lengths: ArrayLike | None,
    seq: Sequences | None,
) -> tuple[Array, Packing]:
    """`pack_batch` for a decoder. The memory (N, S, D) is packed too, and becomes `seq.memory`."""
    if seq is not None:
        only_one_layout(seq, memory=memory, memory_lengths=memory_lengths)
        return pack_batch(xs, lengths, seq)
    xs = steps_or_rows("xs", xs, None, "D", None)
    states = checks.floats("memory", memory, (len(xs), "S", xs.shape[2]), xs)
    keys = Sequences._of_batch(states, memory_lengths, "memory_lengths")
    seq = Sequences.of(xs, lengths)
    seq.memory = Memory(keys.pack(states), keys)
    return seq.pack(xs), Packing(seq, was_batch=True)
