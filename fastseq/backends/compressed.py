"""Matrices stored in fewer bits than float32. The layout of int8 and int4 is also their file format.

In those two, each column is cut into groups along the depth, and a weight is its group's scale times an integer. With 8
bits that integer is the code itself. With 4 it is one of 16 `levels`, which lie closer together where weights are
common. bfloat16 is the upper half of a float32, so it needs no scales.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from fastseq.backends.contract import Array
from fastseq.backends.pages import paged_zeros

Kind = Literal["int8", "int4"]
Format = Literal["bfloat16", "int8", "int4"]
BITS: dict[Format, int] = {"bfloat16": 16, "int8": 8, "int4": 4}
GROUP_DEPTHS = {8: 64, 4: 32}  # by bits
STRIP = 16  # columns that lie side by side
# By Lloyd's algorithm, on groups from a t distribution with 12 degrees of freedom.
LEVELS = np.array([-127, -97, -77, -60, -46, -34, -23, -12, -1, 10, 21, 33, 46, 61, 80, 104], np.int8)
BYTE_ORDER = [0, 2, 1, 3]  # of four depths in a word, so that its even bytes are neighbours, as are its odd ones
READING_METHODS = frozenset(
    {"all", "any", "argmax", "argmin", "copy", "dot", "flatten", "max", "mean", "min", "ravel", "reshape", "std", "sum"}
    | {"tobytes", "tolist", "transpose", "var"}
)


class Codes(NamedTuple):
    """The codes of a matrix (depth, strips * STRIP). Past its real size, the last group and strip are undefined."""

    bits: int
    depth: int
    words: Array  # (strips, groups, lines, STRIP) of uint32: 4 depths, and with 4 bits 4 more in the high halves
    scales: Array  # (strips, groups, STRIP)
    levels: Array = LEVELS

    @property
    def format(self) -> str:
        return f"int{self.bits}"

    @property
    def arrays(self) -> dict[str, Array]:
        return {"words": self.words, "scales": self.scales, "levels": self.levels}

    def strips(self, chosen: slice) -> "Codes":
        """Returns a view of some of the strips."""
        return self._replace(words=self.words[chosen], scales=self.scales[chosen])

    def columns(self, columns: Array, dtype: DTypeLike) -> Array:
        """Returns the values of some columns, with shape (len(columns), depth)."""
        strips, lanes = np.divmod(columns, STRIP)
        words = np.ascontiguousarray(self.words[strips, :, :, lanes])
        fours = words[..., None].view(np.uint8)[..., BYTE_ORDER]
        integers = fours.view(np.int8) if self.bits == 8 else self.levels[np.stack([fours & 15, fours >> 4], axis=-2)]
        scales = self.scales[strips, :, lanes].astype(dtype)
        groups = integers.reshape(*scales.shape, GROUP_DEPTHS[self.bits]) * scales[..., None]
        return groups.reshape(len(columns), scales.shape[1] * GROUP_DEPTHS[self.bits])[:, : self.depth]


def as_bfloat16_pairs(first: Array, second: Array) -> Array:
    """Rounds two float arrays to bfloat16, with ties to even, into the upper and the lower halves of uint32 words."""
    halves = []
    for x in first, second:
        bits = np.where(np.isnan(x), np.nan, x).astype(np.float32).view(np.uint32)  # a carry could overflow other NaNs
        halves.append((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return halves[0] << 16 | halves[1]


def from_bfloat16_pairs(words: Array) -> tuple[Array, Array]:
    return (words >> 16 << 16).view(np.float32), (words << 16).view(np.float32)


class Bfloat16Codes(NamedTuple):
    """A matrix (depth, strips * STRIP) in bfloat16. Its depth is padded with zeros to a multiple of STRIP."""

    depth: int
    words: Array  # (strips, padded depth / 2, STRIP) of uint32: an even depth in the upper half, the next in the lower

    @property
    def format(self) -> str:
        return "bfloat16"

    @property
    def arrays(self) -> dict[str, Array]:
        return {"words": self.words}

    def strips(self, chosen: slice) -> "Bfloat16Codes":
        """Returns a view of some of the strips."""
        return self._replace(words=self.words[chosen])

    def columns(self, columns: Array, dtype: DTypeLike) -> Array:
        """Returns the values of some columns, with shape (len(columns), depth)."""
        strips, lanes = np.divmod(columns, STRIP)
        values = np.empty((len(columns), 2 * self.words.shape[1]), dtype)
        values[:, 0::2], values[:, 1::2] = from_bfloat16_pairs(self.words[strips, :, lanes])
        return values[:, : self.depth]


class Arena:
    """One block of memory for the codes of several matrices, so that it can have huge pages."""

    LINE = STRIP * 4  # bytes, of a line of words or of scales

    def __init__(self, lines: int) -> None:
        memory = paged_zeros(((lines + 1) * self.LINE,), np.uint8)
        self._free = memory[-memory.ctypes.data % self.LINE :]

    @staticmethod
    def lines_for(depth: int, width: int, bits: int) -> int:
        if bits == 16:
            return -(-width // STRIP) * -(-depth // STRIP) * STRIP // 2
        group = GROUP_DEPTHS[bits]
        return -(-width // STRIP) * -(-depth // group) * (group * bits // 32 + 1)

    def _take(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        taken = np.ndarray(shape, dtype, self._free)
        self._free = self._free[taken.nbytes :]
        return taken

    def empty_bfloat16(self, depth: int, width: int) -> Bfloat16Codes:
        lines = self.lines_for(depth, STRIP, 16)
        return Bfloat16Codes(depth, self._take((-(-width // STRIP), lines, STRIP), np.uint32))

    def empty_codes(self, depth: int, width: int, bits: int) -> Codes:
        group = GROUP_DEPTHS[bits]
        strips = -(-width // STRIP)
        groups = -(-depth // group)
        words = self._take((strips, groups, group * bits // 32, STRIP), np.uint32)
        return Codes(bits, depth, words, self._take((strips, groups, STRIP), np.float32))


def as_words(codes: Array, bits: int) -> Array:
    """Packs one-byte codes of shape (strips, STRIP, groups, group depth) into `Codes.words`."""
    strips, _, groups, _ = codes.shape
    fours = codes.view(np.uint8).reshape(strips, STRIP, groups, -1, 8 // bits, 4)
    joined = fours[..., 0, :] if bits == 8 else fours[..., 0, :] | fours[..., 1, :] << 4
    return np.ascontiguousarray(joined[..., BYTE_ORDER]).view(np.uint32)[..., 0].transpose(0, 2, 3, 1)


class CompressedWeight(NDArrayOperatorsMixin):
    """A read-only matrix that is stored in 16, 8 or 4 bits a weight.

    `quantize` and the `weights` argument of `from_pretrained` create these, so you do not need the constructor. A
    compressed weight keeps the place and the shape of the original matrix in `params`, and is frozen. It runs only on
    the CPU.

    It is not a NumPy array, but ``np.asarray(W)``, NumPy's functions, arithmetic, and reading methods such as `sum` and
    `tolist` all work on its float32 values. ``W[:, a:b]`` of a linear layer's matrix stays compressed, and any other
    index gives floats. Writing to it raises `ValueError`.

    Parameters
    ----------
    codes : object
        The stored values, with any scales.
    width : int
        The number of columns of `codes` that the matrix uses.
    first : int, default 0
        The first of those columns.
    is_transposed : bool, default False
        Whether the rows of the matrix are the columns of `codes`, as in an embedding matrix.

    Attributes
    ----------
    shape : tuple of int
        The shape of the original matrix.
    size : int
        The number of weights.
    dtype : numpy.dtype
        The type of its values, which is float32.
    """

    ndim = 2
    dtype = np.dtype(np.float32)  # of its values
    float_checksum: int | None = None  # of the floats that it was rounded from, if they are known

    def __init__(self, codes: Codes | Bfloat16Codes, width: int, first: int = 0, is_transposed: bool = False) -> None:
        self.codes = codes
        self.width = width  # how many columns of the codes it has
        self.first = first  # the column at which it begins
        self.is_transposed = is_transposed  # as an embedding is, whose rows are the columns of the codes
        self.shape = (width, codes.depth) if is_transposed else (codes.depth, width)
        self.size = width * codes.depth

    @property
    def format(self) -> str:
        """The storage format: "bfloat16", "int8" or "int4"."""
        return self.codes.format

    @property
    def nbytes(self) -> int:
        """The memory that the codes and their scales take, in bytes."""
        return sum(array.nbytes for array in self.codes.arrays.values())

    @property
    def T(self) -> "CompressedWeight":
        """The transpose, which shares the same codes."""
        return CompressedWeight(self.codes, self.width, self.first, not self.is_transposed)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Array:
        """Return the values as a new array of type `dtype`. It is always a copy, whatever `copy` says."""
        columns = self.codes.columns(np.arange(self.first, self.first + self.width), np.result_type(dtype, np.float32))
        return (columns if self.is_transposed else columns.T).astype(dtype, copy=False)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"a matrix in {self.format} has no float array to view")
        return self.astype(dtype or self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, CompressedWeight) for x in (*options.get("out", ()), *inputs[: method == "at"])):
            raise ValueError(f"a matrix in {self.format} cannot be changed; load the model in float32")
        return getattr(ufunc, method)(*(floats_of(x, self.dtype) for x in inputs), **options)

    def __getattr__(self, name: str) -> Any:
        """The methods of an array that only read, such as `tolist`, `sum` and `copy`, work on its values."""
        if name not in READING_METHODS:
            raise AttributeError(f"a CompressedWeight has no {name}; np.asarray gives its values")
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return iter(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        """[:, a:b] gives some of its columns, still compressed. Any other index gives floats."""
        if not self.is_transposed and isinstance(key, tuple) and list(map(type, key)) == [slice, slice]:
            columns: slice = key[1]
            chosen = range(self.first, self.first + self.width)[columns]
            if key[0] == slice(None) and chosen.step == 1:
                codes = self.codes.strips(slice(chosen.start // STRIP, -(-chosen.stop // STRIP)))
                return CompressedWeight(codes, len(chosen), chosen.start % STRIP)
        if self.is_transposed and type(key) is np.ndarray and key.dtype.kind in "iu":  # an embedding lookup
            if key.size and not -self.width <= key.min() <= key.max() < self.width:
                raise IndexError(f"ids from {key.min()} to {key.max()} do not fit an embedding of {self.width} rows")
            rows = self.codes.columns(self.first + key.ravel().astype(np.int64) % self.width, self.dtype)
            return rows.reshape(*key.shape, self.codes.depth)
        return np.asarray(self)[key]

    def __setitem__(self, key: object, value: object) -> None:
        raise ValueError(f"a matrix in {self.format} cannot be changed; load the model in float32")

    def __deepcopy__(self, memo: object) -> "CompressedWeight":
        return self  # it never changes

    def __repr__(self) -> str:
        return f"CompressedWeight({self.shape[0]} x {self.shape[1]}, {self.format})"


def is_quantized_weight(W: object) -> bool:
    return isinstance(W, CompressedWeight) and isinstance(W.codes, Codes)


def is_bfloat16(W: object) -> bool:
    return isinstance(W, CompressedWeight) and isinstance(W.codes, Bfloat16Codes)


def floats_of(W: Array, dtype: DTypeLike) -> Array:
    return W.astype(dtype) if isinstance(W, CompressedWeight) else W
