"""A context for running one model many times."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.cpu.packing import keeping_packed
from fastseq.backends.devices import memory_of
from fastseq.layers.protocol.modes import no_backward
from fastseq.layers.protocol.weights import stored_params


@contextmanager
def packed(model: Any) -> Iterator[None]:
    """`no_backward`, in which each large float32 matrix is laid out for the kernels once, and not for every product.

    Those copies take as much memory again. The weights are read-only until it ends, so that none goes stale.
    """
    checks.layer("model", model)
    weights = [W for W in stored_params(model) if type(W) is np.ndarray]
    owners_first = [*map(memory_of, weights), *weights]  # a view cannot be made writeable before its owner
    writeable = [x for x in owners_first if x.flags.writeable]
    try:
        for x in writeable:
            x.flags.writeable = False
        with no_backward(), keeping_packed(weights):
            yield
    finally:
        for x in writeable:
            x.flags.writeable = True
