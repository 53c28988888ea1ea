"""Low-rank adaptation (Hu et al., 2021): a small product that trains, beside a large one that need not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, DropoutDraw
from fastseq.layers.affine import ProductLayer
from fastseq.layers.base import Like, Remake, as_rows, as_weight, copied, list_entry, offer_remake
from fastseq.layers.dropout import DropoutLayer, dropped
from fastseq.layers.protocol.calling import fusable, is_stock, result_of, run
from fastseq.layers.sequences import Sequences


class Pair(NamedTuple):
    """Where one pair of matrices lies."""

    of_A: slice  # these three are columns
    of_B: slice
    of_result: slice


class LowRankPass(NamedTuple):
    x: Array | Remake  # (R, D), after dropout
    narrow: Array  # (R, pairs * rank): x A
    draw: DropoutDraw | None
    weights: list[Array]
    out: Like


class LoRA(DropoutLayer):
    """base(x) + scale * dropout(x) A B. A is (D, rank) and B is (rank, H), where `base` turns (..., D) into (..., H).

    A fused `base`, such as that of the queries, keys and values, can have a pair of matrices for each of some `columns`
    of its result, which are ranges. The pairs then lie side by side in A, which is (D, pairs * rank), and in B.
    """

    uses_cache = True
    A = list_entry("params", 0)
    B = list_entry("params", 1)

    def __init__(
        self,
        base: Any,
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
        self.columns = [range(B.shape[1])] if columns is None else list(columns)
        self._pairs = _pairs(self.columns, len(B))
        super().__init__("dropout", dropout, seed)
        super(DropoutLayer, self).__init__(A=A, B=B)
        self.base = base
        self.scale = checks.number("scale", scale)

    def _check_weights(self) -> list[Array]:
        last = self._pairs[-1]
        A = as_weight("A", self._own_params[0], ("D", last.of_A.stop))
        return [A, as_weight("B", self._own_params[1], (last.of_A.stop - last.of_A.start, last.of_B.stop), A)]

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., D) -> (..., H): base(x) + scale * dropout(x) A B"""
        A, B = weights = self._weights()
        x = checks.floats("x", x, None, A)
        if x.shape[-1:] != A.shape[:1]:
            checks.shape("x", x, (*x.shape[:-1], len(A)))
        self._keep(None)
        if is_stock(self.base, ProductLayer):
            out = self.base.forward(x, seq=seq)
        else:  # it may have kept its result
            out = run(self.base, x, seq, self.train_flg)
            out = copied(result_of(self.base, "forward", out, (*x.shape[:-1], "H"), x))
        if out.shape[-1] < self.columns[-1].stop:
            raise ValueError(f"base gives {out.shape[-1]} columns, but B reaches to {self.columns[-1].stop}")

        backend = backend_for(x)
        draw = self._draw() if self.dropout_ratio else None
        rows = as_rows(x) if draw is None else dropped(as_rows(x), draw)
        narrow = backend.affine_forward(rows, A, None)
        out_rows = as_rows(out)
        for pair in self._pairs:
            backend.product(narrow[:, pair.of_A], B[:, pair.of_B], out_rows[:, pair.of_result], self.scale, True)
        self._keep(LowRankPass(rows, narrow, draw, weights, Like.of(out)), [self.base])
        return out

    def _taped_parts(self) -> list[Any] | None:
        return [self.base]

    def _let_go(self, x: Array, remake: Remake) -> None:
        offer_remake(self.base, x, remake)
        if isinstance(self._saved, LowRankPass) and self._saved.x is x:
            self._saved = self._saved._replace(x=remake)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        last: LowRankPass = self._recall(parts_now=[self.base])
        A, B = last.weights
        dA, dB = self._gradients(last.weights)
        dout = last.out.checked("dout", dout)
        backend = backend_for(A)
        drows = as_rows(dout)
        dnarrow = backend.empty(last.narrow.shape, A)
        for pair in self._pairs:
            dpart = drows[:, pair.of_result]
            backend.product(dpart, B[:, pair.of_B].T, dnarrow[:, pair.of_A], self.scale, False)
            if dB is not None:
                backend.product(last.narrow[:, pair.of_A].T, dpart, dB[:, pair.of_B], self.scale, False)
        if dA is not None:
            backend.product((last.x() if callable(last.x) else last.x).T, dnarrow, dA, 1.0, False)

        dx = result_of(self.base, "backward", self.base.backward(dout), (*dout.shape[:-1], len(A)), dout)
        dx = dx if is_stock(self.base, ProductLayer) else copied(dx)
        if last.draw is None:
            backend.product(dnarrow, A.T, as_rows(dx), 1.0, True)
        else:
            backend.add_scaled(as_rows(dx), dropped(backend.affine_forward(dnarrow, A.T, None), last.draw), 1.0)
        return dx

    def add_to(self, W: Array) -> None:
        """W (D, H) += scale * A B"""
        A, B = self._weights()
        checks.target("W", W, (len(A), "H"), A)
        for pair in self._pairs:
            backend_for(W).product(A[:, pair.of_A], B[:, pair.of_B], W[:, pair.of_result], self.scale, True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base}, rank={len(self._own_params[1])})"


def _pairs(columns: list[range], rank: int) -> list[Pair]:
    pairs = []
    end_in_result = 0
    start = 0
    for i, span in enumerate(columns):
        if not isinstance(span, range) or span.step != 1 or not end_in_result <= span.start < span.stop:
            raise ValueError(f"columns must be ranges that rise and do not overlap, but columns[{i}] is {span!r}")
        pairs.append(
            Pair(slice(i * rank, (i + 1) * rank), slice(start, start + len(span)), slice(span.start, span.stop))
        )
        start += len(span)
        end_in_result = span.stop
    if not pairs or not rank:
        raise ValueError("B must have a row, and columns a range, at least")
    return pairs
