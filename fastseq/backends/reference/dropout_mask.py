"""Dropout's counter-based random number generator. csrc/kernels/dropout.h generates the same bits."""

from fastseq.backends.contract import DROPOUT_BITS, Array, DropoutMask
from fastseq.backends.devices import array_module


def dropout(x: Array, mask: DropoutMask) -> Array:
    xp = array_module(x)
    rows, cols = x.shape
    seed = xp.arange(rows, dtype=xp.uint64)[:, None] * 0x9E3779B97F4A7C15 + mask.key  # SplitMix64
    seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9
    seed = (seed ^ seed >> 27) * 0x94D049BB133111EB
    seed ^= seed >> 31

    bits = xp.arange(cols, dtype=xp.uint32) + seed.astype(xp.uint32)
    bits = (bits ^ bits >> 16) * 0x7FEB352D ^ (seed >> 32).astype(xp.uint32)
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return xp.where(bits >> (32 - DROPOUT_BITS) >= mask.threshold, x, 0) * mask.scale
