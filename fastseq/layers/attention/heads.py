"""The base of the attention layers that have projections: the head layout, and the layers `qkv` and `out_proj`."""

from functools import lru_cache
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.affine import Affine, Linear, check_affine
from fastseq.layers.attention.projection import SplitProjection
from fastseq.layers.dropout import DropoutLayer
from fastseq.layers.helpers import checked_result, derived
from fastseq.layers.sequences import Sequences, steps_or_rows


class Heads(NamedTuple):
    """How the columns of a projection are divided: all queries, then all keys, then all values."""

    queries: int
    keys: int
    width: int
    query_columns: int
    key_columns: int
    columns: int

    @classmethod
    @lru_cache(256)
    def of(cls, queries: int, keys: int, width: int) -> "Heads":
        return cls(queries, keys, width, queries * width, keys * width, (queries + 2 * keys) * width)

    def split(self, xs: Array) -> Array:
        """Return a view (N, heads, T, width) of `xs` (N, T, heads * width)."""
        N, T, columns = xs.shape
        return xs.reshape(N, T, columns // self.width, self.width).swapaxes(1, 2)


def checked_head_width(head_width: int | None, d_model: int, n_heads: int) -> int:
    """Return the width of a head. By default, the heads divide the model's width equally."""
    if head_width is not None:
        return checks.whole_number("head_width", head_width, 1)
    if d_model % n_heads or d_model == 0:
        raise ValueError(f"the width {d_model} cannot be divided equally among n_heads={n_heads}")
    return d_model // n_heads


class HeadedLayer(DropoutLayer):
    _gathers_weights = True
    qkv: Any
    out_proj: Any

    def __init__(
        self,
        Wqkv: Array,
        bqkv: Array | None,
        n_heads: int,
        n_kv_heads: int | None,
        head_width: int | None,
        dropout: float,
        seed: int | None,
    ) -> None:
        super().__init__("dropout", dropout, seed)
        checks.weight("Wqkv", Wqkv, ("D", "3 D"))
        self.n_heads = checks.whole_number("n_heads", n_heads, 1)
        self._group = 1  # query heads for each key head
        if n_kv_heads is not None:
            if n_heads % checks.whole_number("n_kv_heads", n_kv_heads, 1):
                raise ValueError(f"n_heads={n_heads} cannot be divided equally among n_kv_heads={n_kv_heads}")
            self._group = n_heads // n_kv_heads
        self._query_columns = n_heads * checked_head_width(head_width, len(Wqkv), n_heads)
        check_affine("Wqkv", Wqkv, "bqkv", bqkv, (len(Wqkv), self._heads().columns))
        self.qkv = Affine(Wqkv, bqkv)

    @derived
    def n_kv_heads(self) -> int:
        """The number of key and value heads."""
        return self.n_heads // self._group

    @derived
    def head_width(self) -> int:
        """The width of one head."""
        return self._query_columns // self.n_heads

    def _heads(self) -> Heads:
        return Heads.of(self.n_heads, self.n_heads // self._group, self._query_columns // self.n_heads)

    def _output_layer(self, Wo: Array, bo: Array | None) -> Affine:
        Wqkv = self.qkv._own_params[0]
        check_affine("Wo", Wo, "bo", bo, (self._query_columns, len(Wqkv)))
        checks.same_device("Wo", Wo, Wqkv)
        return Affine(Wo, bo)

    def _input(self, xs: ArrayLike, seq: Sequences | None) -> Array:
        """Return the checked input. Its width and type can be checked only if `qkv` is a built-in linear layer."""
        if not isinstance(self.qkv, Linear):
            return steps_or_rows("xs", xs, seq, "D", None)
        W = self.qkv._weights()[0]
        return steps_or_rows("xs", xs, seq, len(W), W)

    def _split_projection(self, heads: Heads) -> SplitProjection:
        return SplitProjection(self, self.qkv, heads.query_columns, heads.columns)

    def _project_out(self, mixed: Array, seq: Sequences) -> Array:
        out = self.call(self.out_proj, mixed, seq=seq)
        return checked_result(self.out_proj, "forward", out, (len(mixed), *getattr(out, "shape", ("D",))[-1:]), mixed)
