"""Rounds a float matrix to the nearest bfloat16, int8 or int4 codes."""

from typing import NamedTuple

import numpy as np

from fastseq.backends.compressed import BITS, GROUP_DEPTHS, LEVELS, STRIP, Arena, CompressedWeight, Format, as_words
from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import matrix
from fastseq.backends.cpu.threads import get_num_threads

PIECE = 1 << 16  # weights, which stay in cache through all the trials
# In each trial of 4 bits, a group is scaled so that its largest weight becomes this value.
TRIALS = -115, -127, -139, -151, 104, 116
REACH = 160  # past any of those
NEAREST = np.abs(np.arange(-REACH, REACH + 1)[:, None] + 0.5 - LEVELS).argmin(axis=1).astype(np.uint8)
NEAREST_LEVELS = LEVELS[NEAREST].astype(np.float32)


class Rounded(NamedTuple):
    codes: Array  # (N, group depth), a byte each
    scales: Array  # (N,)


def _inverse(x: Array) -> Array:
    return np.divide(1, x, out=np.zeros_like(x), where=np.abs(x) > 1e-30)


def _to_8_bits(groups: Array) -> Rounded:
    scales = np.abs(groups).max(axis=1) / 127
    return Rounded(np.rint(groups * _inverse(scales)[:, None]).astype(np.int8), scales)


def _to_4_bits(groups: Array) -> Rounded:
    """Each trial rounds, and fits a scale by least squares. A group keeps the trial that leaves the least error."""
    extremes = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
    unit = groups * _inverse(extremes)[:, None]

    def indices(stretch: Array) -> Array:
        return (unit * stretch + REACH).astype(np.intp)

    fits = np.empty((len(TRIALS), len(groups)), np.float32)
    explained = np.empty_like(fits)
    for i, trial in enumerate(TRIALS):
        levels = NEAREST_LEVELS.take(indices(np.array(trial, np.float32)))
        agreement = np.einsum("ij,ij->i", levels, unit)
        fits[i] = agreement / np.einsum("ij,ij->i", levels, levels)
        explained[i] = agreement * fits[i]
    best = explained.argmax(axis=0)
    codes = NEAREST.take(indices(np.array(TRIALS, np.float32)[best, None]))
    return Rounded(codes, fits[best, np.arange(len(groups))] * extremes)


def compressed(name: str, W: Array, kind: Format, arena: Arena | None = None) -> CompressedWeight:
    """W is (depth, columns), on the host."""
    bits = BITS[kind]
    depth, width = W.shape
    arena = arena or Arena(Arena.lines_for(depth, width, bits))
    if kind == "bfloat16":
        halves = arena.empty_bfloat16(depth, width)
        kernels.round_to_bfloat16(matrix(W), halves.words)
        return CompressedWeight(halves, width)
    group = GROUP_DEPTHS[bits]
    codes = arena.empty_codes(depth, width, bits)
    strips, groups, _ = codes.scales.shape
    step = max(PIECE // (STRIP * groups * group), 1)

    def round_strips(start: int) -> None:
        given = W.T[start * STRIP : (start + step) * STRIP]
        count = -(-len(given) // STRIP)
        columns = np.zeros((count * STRIP, groups * group), np.float32)
        columns[: len(given), :depth] = given
        if not np.isfinite(columns).all():
            raise ValueError(f"{name} holds NaN or inf, so it cannot be quantised")
        rounded = (_to_8_bits if bits == 8 else _to_4_bits)(columns.reshape(-1, group))
        codes.words[start : start + count] = as_words(rounded.codes.reshape(count, STRIP, groups, group), bits)
        codes.scales[start : start + count] = rounded.scales.reshape(count, STRIP, groups).swapaxes(1, 2)

    from concurrent.futures import ThreadPoolExecutor  # it brings `logging`, which would slow `import fastseq`

    with ThreadPoolExecutor(get_num_threads()) as pool:
        list(pool.map(round_strips, range(0, strips, step)))
    return CompressedWeight(codes, width)
