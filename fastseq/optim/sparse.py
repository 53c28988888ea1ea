"""The gradient of an embedding matrix of which each step reads only a few rows."""

from typing import Any

import numpy as np

from fastseq.backends.contract import Array, Backend


class SparseGradient(np.ndarray):
    """A gradient that is known to be zero outside its `rows`, so that only those rows need clearing or updating.

    An assignment, `fill`, `copyto` or a ufunc may write to it, and it then forgets `rows` until the next backward. It
    is read-only to everything else, because a write that it did not see would never be cleared.
    """

    rows: Array | None = None  # in ascending order

    def __setitem__(self, key: Any, value: Any) -> None:
        opened(self)[key] = value

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.get("out", ())
        if method == "at":
            opened(inputs[0])
        if targets:
            options["out"] = tuple(map(opened, targets))
        result = getattr(ufunc, method)(*map(plain, inputs), **options)
        return targets[0] if len(targets) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.copyto and args:
            return np.copyto(opened(args[0]), *map(plain, args[1:]), **options)
        return super().__array_function__(function, types, args, options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_sparse, (np.array(self),)

    def __deepcopy__(self, memo: Any) -> "SparseGradient":
        return as_sparse(np.array(self))

    def scatter(self, backend: Backend, ids: Array, weights: Array, x: Array) -> None:
        """Overwrites the gradient as `bag_scatter` does. The ids count from 0."""
        stale = self.rows
        dense = opened(self)
        if stale is None:
            backend.bag_scatter(ids, weights, x, dense)
        else:
            backend.sparse_scatter(ids, weights, x, dense, stale)
        is_read = np.zeros(len(self), bool)
        is_read[ids] = True
        self.rows = is_read.nonzero()[0].astype(np.int64, copy=False)


def as_sparse(grad: Array, rows: Array | None = None) -> SparseGradient:
    """Returns a sparse view of a dense gradient."""
    sparse = np.require(grad, requirements="W").view(SparseGradient)
    sparse.flags.writeable = False
    sparse.rows = rows
    return sparse


def with_nonzero_rows(grad: Array) -> SparseGradient:
    return as_sparse(grad, np.flatnonzero(grad.any(axis=1)).astype(np.int64, copy=False))


def rows_of(grad: Any) -> Array | None:
    return grad.rows if type(grad) is SparseGradient else None


def plain(value: Any) -> Any:
    """Returns a dense view for reading, or for a write that leaves zeros as they are."""
    if type(value) is not SparseGradient:
        return value
    view = value.view(np.ndarray)
    view.flags.writeable = True
    return view


def opened(value: Any) -> Any:
    """Returns a dense view for arbitrary writes, and forgets which rows are nonzero."""
    owner = value
    while type(owner) is SparseGradient:  # it may be a view
        owner.rows = None
        owner = owner.base
    return plain(value)
