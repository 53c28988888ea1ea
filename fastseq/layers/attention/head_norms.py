"""A norm over each head of the queries and of the keys (QK-norm), as in Qwen3."""

from collections.abc import Callable

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.backends.tape import each_step
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, checked_result
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer


class HeadNorms(Layer):
    """Normalisation of each head of the queries and the keys (QK-norm), as in Qwen3.

    Pass it as the `rotary` of a `MultiHeadAttention`, either alone or in a `Sequential` before `RotaryPositions`. Its
    input holds each token's query heads, followed by its key heads. ::

        y[head] = queries(x[head])    for the first n_heads heads
        y[head] = keys(x[head])       for the remaining heads

    Parameters
    ----------
    queries : layer
        The norm of the query heads, such as an `RMSNorm` of width `head_width`.
    keys : layer
        The norm of the key heads.
    n_heads : int
        The number of query heads.
    head_width : int
        The width of one head.
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    _gathers_weights = True

    def __init__(self, queries: AnyLayer, keys: AnyLayer, n_heads: int, head_width: int) -> None:
        checks.layer("queries", queries)
        checks.layer("keys", keys)
        self.queries = queries
        self.keys = keys
        self.n_heads = checks.whole_number("n_heads", n_heads, 1)
        self.head_width = checks.whole_number("head_width", head_width, 1)

    def _by_heads(self, method: str, run: Callable[[AnyLayer, Array], Array], x: Array) -> Array:
        results = []
        edge = self.n_heads * self.head_width
        for norm, columns in (self.queries, x[..., :edge]), (self.keys, x[..., edge:]):
            heads = columns.reshape(-1, self.head_width)
            results.append(checked_result(norm, method, run(norm, heads), heads.shape, x).reshape(columns.shape))
        return array_module(x).concatenate(results, axis=-1)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Normalise each head of `x` (..., D), and return an array of the same shape.

        D is ``(n_heads + n_kv_heads) * head_width``. `seq` has no effect.
        """
        x = checks.floats("x", x, like=next(iter(getattr(self.queries, "params", ())), None))
        if x.ndim == 0 or x.shape[-1] % self.head_width or x.shape[-1] <= self.n_heads * self.head_width:
            raise ValueError(f"x has shape {x.shape}, but needs over {self.n_heads} whole heads of {self.head_width}")
        out = each_step(self._by_heads, "forward", self.call, x)
        self.save_for_backward(Like.of(out))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `x` given `dout` of the same shape."""
        out: Like = self.saved_for_backward()
        return self._by_heads("backward", lambda norm, dheads: norm.backward(dheads), out.checked("dout", dout))
