"""Low-rank adaptation (Hu et al., 2021), which trains two small matrices in place of a large one."""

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
    """A low-rank adapter around a linear layer (Hu et al., 2021).

    It adds a low-rank term to the output of `base`, so that two small matrices can be trained in place of a large one.
    It does not freeze `base`. To adapt a whole model and freeze the rest of it, use `add_lora`.

    ::

        y = base(x) + scale * dropout(x) @ A @ B

    Parameters
    ----------
    base : Layer
        A layer that maps (..., D) to (..., H).
    A : array of shape (D, rank)
        The down projection.
    B : array of shape (rank, H)
        The up projection. If it starts as zeros, the layer starts with the same output as `base`.
    scale : float, default 1.0
        The factor of the low-rank term. `add_lora` uses ``alpha / rank``.
    dropout : float, default 0.0
        The dropout probability for the input of `A`, in training.
    columns : sequence of range, optional
        Ranges of the output's columns that each get their own pair of matrices. They must be in rising order, and must
        not overlap. Use this if `base` joins several projections, such as the queries, keys and values. The pairs lie
        side by side, so `A` has ``len(columns) * rank`` columns, and `B` has one for each column in the ranges.
    seed : int, optional
        The seed of the layer's own random generator. By default, the masks follow ``np.random.seed``.

    Attributes
    ----------
    base : Layer
        The adapted layer.
    train_flg : bool
        Whether dropout is applied. It starts as True.

    See Also
    --------
    add_lora : Add adapters to the linear layers of a model.
    merge_lora : Merge a model's adapters into its weights.

    Examples
    --------
    >>> base = fastseq.Affine(np.random.randn(64, 64).astype(np.float32))
    >>> base.freeze()
    >>> A = np.random.randn(64, 2).astype(np.float32)
    >>> layer = fastseq.LoRA(base, A, np.zeros((2, 64), np.float32))
    >>> [param.shape for param in layer.trainable().params]
    [(64, 2), (2, 64)]
    """

    uses_cache = True
    replayable = True
    tokenwise = True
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
        """The ranges of the output's columns that each have a pair of matrices."""
        return self._layout.columns

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, remake: Remake | None = None) -> Array:
        """Return the output of `base` plus the low-rank term.

        Parameters
        ----------
        x : array of shape (..., D)
        seq : Sequences, optional
            Passed to `base`, if its `forward` takes it.
        remake : callable, optional
            A function that computes `x` again. If it is given and there is no dropout, `x` is not kept for `backward`.

        Returns
        -------
        array of shape (..., H)
        """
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
        """Fill `grads`, and return the gradient of `x` (..., D), given `dout` (..., H)."""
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
        """Return views of the parts of `A` and `B` that belong to one of the ranges in `columns`.

        :meta private:
        """
        pair = self._layout.pairs[self.columns.index(columns)]
        return self.A[:, pair.of_A], self.B[:, pair.of_B]

    def add_to(self, W: Array) -> None:
        """Merge the adapter into a matrix `W` (D, H), by adding ``scale * A @ B`` to it in place."""
        A, B = self._weights()
        checks.target("W", W, (len(A), "H"), A)
        for pair in self._layout.pairs:
            backend_for(W).matmul(A[:, pair.of_A], B[:, pair.of_B], W[:, pair.of_result], self.scale, True)


class _Layout:
    """Where each pair of matrices lies. It is an object, so that walking a model's attributes skips its contents."""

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
