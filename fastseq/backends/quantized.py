"""A matrix of 8 or 4 bits a weight, and the layout of its codes, which is also their stored format.

A column is cut into groups along the depth, and each weight is its group's scale times an integer. With 8 bits that is
the code itself. With 4 it is one of 16 `levels`, which lie closer together where weights are common.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.pages import paged_zeros

Kind = Literal["int8", "int4"]
BITS: dict[Kind, int] = {"int8": 8, "int4": 4}
GROUP_DEPTHS = {8: 64, 4: 32}  # by bits
STRIP = 16  # columns that lie side by side
# By Lloyd's algorithm, on groups from a t distribution with 12 degrees of freedom.
LEVELS = np.array([-127, -97, -77, -60, -46, -34, -23, -12, -1, 10, 21, 33, 46, 61, 80, 104], np.int8)
BYTE_ORDER = [0, 2, 1, 3]  # of four depths in a word, so that its even bytes are neighbours, as are its odd ones


class Codes(NamedTuple):
    """Of a matrix (depth, strips * STRIP). Past its real size, the last group and the last strip hold anything."""

    bits: int
    depth: int
    words: Array  # (strips, groups, lines, STRIP) of uint32: 4 depths, and with 4 bits 4 more in the high halves
    scales: Array  # (strips, groups, STRIP)
    levels: Array = LEVELS


class Shelf:
    """Memory for the codes of several matrices. In one piece it can have huge pages."""

    LINE = STRIP * 4  # bytes, of a line of words or of scales

    def __init__(self, lines: int) -> None:
        memory = paged_zeros(((lines + 1) * self.LINE,), np.uint8)
        self._free = memory[-memory.ctypes.data % self.LINE :]

    @staticmethod
    def lines_for(depth: int, width: int, bits: int) -> int:
        group = GROUP_DEPTHS[bits]
        return -(-width // STRIP) * -(-depth // group) * (group * bits // 32 + 1)

    def _take(self, shape: tuple[int, ...], dtype: Any) -> Array:
        taken = np.ndarray(shape, dtype, self._free)
        self._free = self._free[taken.nbytes :]
        return taken

    def empty_codes(self, depth: int, width: int, bits: int) -> Codes:
        group = GROUP_DEPTHS[bits]
        strips = -(-width // STRIP)
        groups = -(-depth // group)
        words = self._take((strips, groups, group * bits // 32, STRIP), np.uint32)
        return Codes(bits, depth, words, self._take((strips, groups, STRIP), np.float32))


def as_words(codes: Array, bits: int) -> Array:
    """(strips, STRIP, groups, group depth), a byte each -> `Codes.words`"""
    strips, _, groups, _ = codes.shape
    fours = codes.view(np.uint8).reshape(strips, STRIP, groups, -1, 8 // bits, 4)
    joined = fours[..., 0, :] if bits == 8 else fours[..., 0, :] | fours[..., 1, :] << 4
    return np.ascontiguousarray(joined[..., BYTE_ORDER]).view(np.uint32)[..., 0].transpose(0, 2, 3, 1)


def columns_of(codes: Codes, columns: Array, dtype: Any) -> Array:
    """-> (len(columns), depth)"""
    strips, places = np.divmod(columns, STRIP)
    words = np.ascontiguousarray(codes.words[strips, :, :, places])
    fours = words[..., None].view(np.uint8)[..., BYTE_ORDER]
    integers = fours.view(np.int8) if codes.bits == 8 else codes.levels[np.stack([fours & 15, fours >> 4], axis=-2)]
    scales = codes.scales[strips, :, places].astype(dtype)
    groups = integers.reshape(*scales.shape, GROUP_DEPTHS[codes.bits]) * scales[..., None]
    return groups.reshape(len(columns), scales.shape[1] * GROUP_DEPTHS[codes.bits])[:, : codes.depth]


class Quantized(np.ndarray):
    """Stands in `params` for a float32 matrix of its shape, and is always frozen. `np.asarray` cannot give its values.

    The ops for products and tables read its `codes`. Its own elements take no memory and are NaN, so that code which
    knows nothing of them cannot give a plausible result.
    """

    codes: Codes
    first: int  # the column of the codes at which it begins
    is_transposed: bool  # as a table is, whose rows are the columns of the codes

    def __new__(cls, codes: Codes, width: int, first: int = 0, is_transposed: bool = False, memory: Any = None) -> Any:
        """Its views share one `memory`, by which ties are found."""
        memory = np.full(1, np.nan, np.float32) if memory is None else memory
        shape = (width, codes.depth) if is_transposed else (codes.depth, width)
        matrix = super().__new__(cls, shape, np.float32, memory, strides=(0, 0))
        matrix.flags.writeable = False
        matrix.codes = codes
        matrix.first = first
        matrix.is_transposed = is_transposed
        return matrix

    @property
    def width(self) -> int:
        return self.shape[not self.is_transposed]

    @property
    def T(self) -> "Quantized":
        return Quantized(self.codes, self.width, self.first, not self.is_transposed, self.base)

    def __getitem__(self, key: Any) -> Any:
        """[:, a:b] gives some of its columns, still quantised. Anything else gives floats."""
        if not self.is_transposed and isinstance(key, tuple) and list(map(type, key)) == [slice, slice]:
            chosen: Any = range(self.first, self.first + self.width)[key[1]]
            if key[0] == slice(None) and chosen.step == 1:
                strips = slice(chosen.start // STRIP, -(-chosen.stop // STRIP))
                codes = self.codes._replace(words=self.codes.words[strips], scales=self.codes.scales[strips])
                return Quantized(codes, len(chosen), chosen.start % STRIP)
        if self.is_transposed and type(key) is np.ndarray and key.dtype.kind in "iu":
            rows = columns_of(self.codes, self.first + self._checked(key.ravel()), np.float32)
            return rows.reshape(*key.shape, self.codes.depth)
        return self.astype(np.float32)[key]

    def _checked(self, ids: Array) -> Array:
        if ids.size and not -self.width <= ids.min() <= ids.max() < self.width:
            raise IndexError(f"ids from {ids.min()} to {ids.max()} do not fit a table of {self.width} rows")
        return ids % self.width

    def transpose(self, *_: Any) -> "Quantized":
        return self.T

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Array:
        """Its values, as a plain array."""
        columns = columns_of(self.codes, np.arange(self.first, self.first + self.width), dtype)
        return columns if self.is_transposed else columns.T

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Quantized) for x in (*options.get("out", ()), *inputs[: method == "at"])):
            raise ValueError("a quantised matrix cannot be changed")
        return getattr(ufunc, method)(*(floats_of(x, np.float32) for x in inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Quantized, (self.codes, self.width, self.first, self.is_transposed)

    def __deepcopy__(self, memo: Any) -> "Quantized":
        return self  # it never changes

    def copy(self, order: Any = "C") -> "Quantized":
        return self

    def __repr__(self) -> str:
        return "Quantized({} x {}, int{})".format(*self.shape, self.codes.bits)

    __str__ = __repr__


def floats_of(W: Array, dtype: Any) -> Array:
    return W.astype(dtype) if isinstance(W, Quantized) else W
