"""Converts a model's bfloat16 matrices to float32, which changes none of their values."""

from typing import Any

import numpy as np

from fastseq.backends.compressed import is_bfloat16
from fastseq.layers.arrays import rebind
from fastseq.layers.base import discard_forward
from fastseq.layers.tree import layers_in
from fastseq.optim.ties import untied


def widen(model: Any) -> None:
    """The new matrices are still frozen."""
    if old := [param for param in untied(model.params) if is_bfloat16(param)]:
        discard_forward(*layers_in(model))
        rebind(model, old, [np.ascontiguousarray(param) for param in old])
