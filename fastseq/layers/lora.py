"""Low-rank adaptation (Hu et al., 2021): two thin matrices that train, beside a large one that need not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, DropoutMask
from fastseq.layers.base import Remake
from fastseq.layers.declarations import fuses
from fastseq.layers.dropout import DropoutLayer, dropped
from fastseq.layers.helpers import Like, as_rows, checked_result, copied, list_entry
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer


class Pair(NamedTuple):
    """The columns that one pair of matrices occupies."""

    of_A: slice
    of_B: slice
    of_result: slice


class LowRankPass(NamedTuple):
    x: Array | Remake  # after dropout
    narrow: Array  # (R, pairs * rank): x A
    mask: DropoutMask | None
    weights: list[Array]
    out: Like


class LoRA(DropoutLayer):
    """base(x) + scale * dropout(x) A B. A is (D, rank) and B is (rank, H), where `base` maps (..., D) to (..., H).

    A fused `base`, such as that of the queries, keys and values, can have a pair of matrices for each of some `columns`
    of its result, which are ranges. The pairs then lie side by side in A, which is (D, pairs * rank), and in B.
    """

    uses_cache = True
    replayable = True
    fuses = frozenset({"remake", "overwrite"})
    A = list_entry("params", 0)
    B = list_entry("params", 1)

    def __init__(
        self,
        base: AnyLayer,
        A: Array,
        B: Array,
        scale: float = 1.0,
        dropout: float = 0.0,
        *,
        columns: Sequence[range] | None = None,
        seed: int | None = None,
    ) -> None:
        checks.layer("base", base)
        checks.weight("B", B, ("rank", "H"))
        columns = [range(B.shape[1])] if columns is None else list(columns)
        self._layout = _Layout(columns, len(B))
        last = self._layout.pairs[-1]
        checks.weight("A", A, ("D", last.of_A.stop))
        checks.weight("B", B, (len(B), last.of_B.stop), A)
        super().__init__("dropout", dropout, seed, A=A, B=B)
        self.base: Any = base
        self.scale = checks.number("scale", scale)

    @property
    def columns(self) -> list[range]:
        return self._layout.columns

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, remake: Remake | None = None) -> Array:
        """(..., D) -> (..., H): base(x) + scale * dropout(x) A B. If `remake()` gives x again, x is not kept."""
        A, B = weights = self._weights()
        x = checks.floats("x", x, None, A)
        if x.shape[-1:] != A.shape[:1]:
            checks.shape("x", x, (*x.shape[:-1], len(A)))
        self.save_for_backward(None)
        out = self.call(self.base, x, seq=seq, remake=remake)
        if not fuses(self.base, "overwrite"):
            out = copied(checked_result(self.base, "forward", out, (*x.shape[:-1], "H"), x))
        if out.shape[-1] < self.columns[-1].stop:
            raise ValueError(f"base gives {out.shape[-1]} columns, but B reaches to {self.columns[-1].stop}")

        backend = backend_for(x)
        mask = self._new_mask()
        rows = as_rows(x) if mask is None else dropped(as_rows(x), mask)
        narrow = backend.affine_forward(rows, A, None)
        out_rows = as_rows(out)
        for pair in self._layout.pairs:
            backend.matmul(narrow[:, pair.of_A], B[:, pair.of_B], out_rows[:, pair.of_result], self.scale, True)
        kept = rows if remake is None or mask is not None else remake
        self.save_for_backward(LowRankPass(kept, narrow, mask, weights, Like.of(out)))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        last: LowRankPass = self.saved_for_backward()
        A, B = last.weights
        dA, dB = self._gradients(2)
        dout = last.out.checked("dout", dout)
        backend = backend_for(A)
        drows = as_rows(dout)
        dnarrow = backend.empty(last.narrow.shape, A)
        for pair in self._layout.pairs:
            dpart = drows[:, pair.of_result]
            backend.matmul(dpart, B[:, pair.of_B].T, dnarrow[:, pair.of_A], self.scale, False)
            if dB is not None:
                backend.matmul(last.narrow[:, pair.of_A].T, dpart, dB[:, pair.of_B], self.scale, False)
        if dA is not None:
            x = as_rows(last.x()) if callable(last.x) else last.x
            backend.matmul(x.T, dnarrow, dA, 1.0, False)

        dx = checked_result(self.base, "backward", self.base.backward(dout), (*dout.shape[:-1], len(A)), dout)
        dx = dx if fuses(self.base, "overwrite") else copied(dx)
        if last.mask is None:
            backend.matmul(dnarrow, A.T, as_rows(dx), 1.0, True)
        else:
            backend.add_scaled(as_rows(dx), dropped(backend.affine_forward(dnarrow, A.T, None), last.mask), 1.0)
        return dx

    def matrices(self, columns: range) -> tuple[Array, Array]:
        """Views of the A (D, rank) and the B (rank, columns) that belong to one of its `columns`."""
        pair = self._layout.pairs[self.columns.index(columns)]
        return self.A[:, pair.of_A], self.B[:, pair.of_B]

    def add_to(self, W: Array) -> None:
        """W (D, H) += scale * A B"""
        A, B = self._weights()
        checks.target("W", W, (len(A), "H"), A)
        for pair in self._layout.pairs:
            backend_for(W).matmul(A[:, pair.of_A], B[:, pair.of_B], W[:, pair.of_result], self.scale, True)


class _Layout:
    """Where the pairs lie. It is an object, so that walking a model's attributes need not look inside it."""

    def __init__(self, columns: list[range], rank: int) -> None:
        self.columns = columns
        self.pairs: list[Pair] = []
        end_in_result = 0
        start = 0
        for i, span in enumerate(columns):
            if not isinstance(span, range) or span.step != 1 or not end_in_result <= span.start < span.stop:
                raise ValueError(f"columns must be ranges that rise and do not overlap, but columns[{i}] is {span!r}")
            of_A = slice(i * rank, (i + 1) * rank)
            self.pairs.append(Pair(of_A, slice(start, start + len(span)), slice(span.start, span.stop)))
            start += len(span)
            end_in_result = span.stop
        if not self.pairs or not rank:
            raise ValueError("B must have at least one row, and columns at least one range")
