"""What a matmul does to its results while they are still in cache."""

from typing import NamedTuple

from fastseq.backends.contract import Activation, Array


class Epilogue(NamedTuple):
    """Mirrors fs_epilogue in fastseq.h."""

    activation: Activation
    backward: bool
    slopes: Array | None
    shortcut: Array | None = None
