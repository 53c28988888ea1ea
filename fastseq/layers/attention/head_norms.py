"""Norms each head of the queries and of the keys, as Qwen3 does."""

from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer, Like
from fastseq.layers.protocol.calling import result_of, run
from fastseq.layers.sequences import Sequences


class HeadNorms(Layer):
    """The first `n_heads` heads of each row go through the norm `queries`, and the others through `keys`.

    It gets the queries and keys side by side as an attention layer's `rotary`, alone or before `RotaryPositions`.
    """

    uses_cache = True

    def __init__(self, queries: Any, keys: Any, n_heads: int, head_width: int) -> None:
        super().__init__()
        checks.layer("queries", queries)
        checks.layer("keys", keys)
        self.queries = queries
        self.keys = keys
        self.n_heads = checks.whole_number("n_heads", n_heads, 1)
        self.head_width = checks.whole_number("head_width", head_width, 1)

    def _through(self, x: Array, method: str) -> Array:
        results = []
        edge = self.n_heads * self.head_width
        for norm, columns in (self.queries, x[..., :edge]), (self.keys, x[..., edge:]):
            heads = columns.reshape(-1, self.head_width)
            result = run(norm, heads) if method == "forward" else norm.backward(heads)
            results.append(result_of(norm, method, result, heads.shape, x).reshape(columns.shape))
        return array_module(x).concatenate(results, axis=-1)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., (n_heads + key heads) head_width) -> the same"""
        x = checks.floats("x", x, like=next(iter(getattr(self.queries, "params", ())), None))
        if x.ndim == 0 or x.shape[-1] % self.head_width or x.shape[-1] <= self.n_heads * self.head_width:
            raise ValueError(f"x has shape {x.shape}, but needs over {self.n_heads} whole heads of {self.head_width}")
        out = self._through(x, "forward")
        self._keep(Like.of(out), [self.queries, self.keys])
        return out

    def backward(self, dout: ArrayLike) -> Array:
        out: Like = self._recall(parts_now=[self.queries, self.keys])
        return self._through(out.checked("dout", dout), "backward")
