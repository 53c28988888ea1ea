"""What stands in `grads` for a table of which a step reads only a few rows."""

from typing import Any

import numpy as np

from fastseq.backends.contract import Array


class SparseGradient(np.ndarray):
    """A gradient that knows that it is zero outside its `rows`. So only those need clearing or updating.

    It forgets them, until the next backward, as soon as it sees anything else write to it.
    """

    rows: Array | None = None  # rising

    def __setitem__(self, key: Any, value: Any) -> None:
        forget_rows(self)
        super().__setitem__(key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.get("out", ())
        for target in inputs[:1] if method == "at" else targets:
            forget_rows(target)
        if targets:
            options["out"] = tuple(map(plain, targets))
        result = getattr(ufunc, method)(*map(plain, inputs), **options)
        return targets[0] if len(targets) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        forget_rows(args[0] if function is np.copyto else options.get("out"))
        return super().__array_function__(function, types, args, options)

    def cleared_for(self, ids: Array) -> Array:
        """Ids that count from 0 -> a plain view of it, all zeros, into which those rows are about to be added"""
        table = plain(self)
        table[slice(None) if self.rows is None else self.rows] = 0
        is_read = np.zeros(len(self), bool)
        is_read[ids] = True
        self.rows = is_read.nonzero()[0].astype(np.int64, copy=False)
        return table


def sparse_copy(grad: Array) -> SparseGradient:
    copy = SparseGradient(grad.shape, grad.dtype)
    copy[...] = grad
    return copy


def plain(value: Any) -> Any:
    return value.view(np.ndarray) if type(value) is SparseGradient else value


def rows_of(grad: Any) -> Array | None:
    return grad.rows if type(grad) is SparseGradient else None


def forget_rows(grad: Any) -> None:
    while type(grad) is SparseGradient:  # it may be a view
        grad.rows = None
        grad = grad.base
