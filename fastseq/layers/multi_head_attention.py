import math
from typing import NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem
from fastseq.backends.devices import array_module
from fastseq.layers.attention import broadcast_mask
from fastseq.layers.base import as_rows, as_weight
from fastseq.layers.dropout import DropoutLayer
from fastseq.layers.key_value_cache import KeyValueCache
from fastseq.layers.packing import Packing


class Scope(NamedTuple):
    """What some rows may attend to: their own sequences, or the same sequences of `memory`."""

    queries: Packing
    keys: Packing
    memory: Array | None = None  # rows
    mask: Array | None = None  # only where nothing is padded
    cache: KeyValueCache | None = None  # says which keys there are; with a memory, only for one step at a time

    @property
    def packed(self) -> bool:
        return not (self.queries.full and self.keys.full)

    def batched(self, rows: Array, packing: Packing) -> Array:
        """(R, D) -> (N, T, D), or (1, R, D) if the sequences are told apart by offsets. Always a view."""
        return rows[None] if self.packed else rows.reshape(*packing.shape, rows.shape[1])


class HeadedLayer(DropoutLayer):
    """An attention layer whose first weight is Wqkv (D, 3 D), and whose heads share the columns out."""

    def __init__(self, n_heads: int, dropout: float, seed: int | None, *params: Array) -> None:
        super().__init__("dropout", dropout, seed, *params)
        self.n_heads, D = checks.whole_number("n_heads", n_heads, 1), len(params[0])
        if D % n_heads or D == 0:
            raise ValueError(f"the width {D} cannot be divided equally among n_heads={n_heads}")

    def _other_shapes(self, D: int) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def _check_weights(self) -> list[Array]:
        Wqkv = as_weight("Wqkv", self.params[0], ("D", "3 D"))
        D = len(Wqkv)
        checks.shape("Wqkv", Wqkv, (D, 3 * D))
        others = zip(self._other_shapes(D).items(), self.params[1:], strict=True)
        return [Wqkv, *(as_weight(name, x, shape, Wqkv) for (name, shape), x in others)]

    def _heads(self, xs: Array, parts: int = 1) -> Array:
        """(N, T, parts * D) -> a view (parts, N, heads, T, D / heads)"""
        N, T, width = xs.shape
        return xs.reshape(N, T, parts, self.n_heads, width // parts // self.n_heads).transpose(2, 0, 3, 1, 4)


class MultiHeadAttention(HeadedLayer):
    """Attention in `n_heads` heads, of xs (N, T, D) to itself or to `memory` (N, S, D).

        q, k, v = xs Wq + bq, memory Wk + bk, memory Wv + bv
        out = [softmax(q k^T / sqrt(D / n_heads)) v, for each head's columns] Wo + bo

    Wqkv (D, 3 D) is Wq, Wk and Wv side by side, and Wo is (D, D). `causal` hides later keys. `dropout` applies to the
    attention weights while `train_flg` is set.
    """

    def __init__(
        self,
        Wqkv: Array,
        bqkv: Array,
        Wo: Array,
        bo: Array,
        n_heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(n_heads, dropout, seed, Wqkv, bqkv, Wo, bo)
        self.causal = checks.flag("causal", causal)

    def _other_shapes(self, D: int) -> dict[str, tuple[int, ...]]:
        return {"bqkv": (3 * D,), "Wo": (D, D), "bo": (D,)}

    def _project(self, x: Array, W: Array, b: Array, scope: Scope) -> tuple[Array, Array]:
        """-> q (N, T, D), and k beside v (N, S, 2 D)"""
        backend, D = backend_for(x), len(W)
        if scope.memory is not None:
            q, kv = backend.affine_forward(x, W[:, :D], b[:D]), backend.affine_forward(scope.memory, W[:, D:], b[D:])
            return scope.batched(q, scope.queries), scope.batched(kv, scope.keys)
        qkv = scope.batched(backend.affine_forward(x, W, b), scope.queries)
        q, kv = qkv[..., :D], qkv[..., D:]
        if (cache := scope.cache) is not None:
            cache.store(self, kv)
            kv = backend.embedding_forward(cache.tables[self], cache.places_beside(x).ravel())
            kv = kv.reshape(*cache.places.shape, 2 * D)
        return q, kv

    def _step(self, x: Array, memory: Array | None, cache: KeyValueCache) -> Array:
        """One step of each cached sequence. Nothing is kept for backward."""
        W, b, Wo, bo = self._weights()
        backend, D, self._saved = backend_for(x), len(W), None
        if memory is None:
            qkv = backend.affine_forward(x, W, b)
            cache.store(self, qkv[:, None, D:])
            q = qkv[:, :D]
        else:
            if self not in cache.tables:
                cache.tables[self] = backend.affine_forward(memory, W[:, D:], b[D:])
            q = backend.affine_forward(x, W[:, :D], b[:D])
        scale = 1 / math.sqrt(D // self.n_heads)
        mixed = backend.cached_attention(q, cache.tables[self], cache.places_beside(x), self.n_heads, scale)
        return backend.affine_forward(mixed, Wo, bo)

    def _forward(self, x: Array, scope: Scope, training: bool) -> Array:
        if scope.cache is not None and scope.queries.shape[1] == 1:
            return self._step(x, scope.memory, scope.cache)
        Wqkv, bqkv, Wo, bo = weights = self._weights()
        backend, self._saved = backend_for(x), None
        queries, kv = self._project(x, Wqkv, bqkv, scope)
        (q,), (k, v) = self._heads(queries), self._heads(kv, 2)
        problem = AttentionProblem(
            q, k, v, 1 / math.sqrt(q.shape[3]), self.causal, scope.mask, None, self._draw(training)
        )
        if scope.packed:
            problem = problem._replace(query_offsets=scope.queries.offsets, key_offsets=scope.keys.offsets)
        mixed = backend.empty(x.shape, x)
        saved = backend.attention_forward(problem, self._heads(scope.batched(mixed, scope.queries))[0])
        self._saved = backend, saved, problem, scope, x, mixed, weights
        return backend.affine_forward(mixed, Wo, bo)

    def _backward(self, dy: Array) -> tuple[Array, Array | None]:
        """-> dx, dmemory"""
        backend, saved, _, scope, x, mixed, weights = self._recall()
        (W, _, Wo, _), (dW, db, dWo, dbo), D = weights, self._checked_grads(weights), x.shape[1]
        (dmixed,) = self._heads(scope.batched(backend.affine_backward(mixed, Wo, dy, dWo, dbo), scope.queries))
        if scope.memory is None:
            dqkv = backend.empty((len(x), 3 * D), x)
            backend.attention_backward(saved, dmixed, *self._heads(scope.batched(dqkv, scope.queries), 3))
            return backend.affine_backward(x, W, dqkv, dW, db), None
        dq, dkv = backend.empty(x.shape, x), backend.empty((len(scope.memory), 2 * D), x)
        dheads = *self._heads(scope.batched(dq, scope.queries)), *self._heads(scope.batched(dkv, scope.keys), 2)
        backend.attention_backward(saved, dmixed, *dheads)
        dx = backend.affine_backward(x, W[:, :D], dq, dW[:, :D], db[:D])
        return dx, backend.affine_backward(scope.memory, W[:, D:], dkv, dW[:, D:], db[D:])

    def forward(self, xs: ArrayLike, memory: ArrayLike | None = None, mask: ArrayLike | None = None) -> Array:
        """`mask` is boolean, True where a query may attend, and broadcasts to (N, heads, T, S)."""
        W = self._weights()[0]
        xs = checks.floats("xs", xs, ("N", "T", len(W)), W)
        N, T, D = xs.shape
        keyed = xs if memory is None else checks.floats("memory", memory, (N, "S", D), W)
        mask = None if mask is None else broadcast_mask(mask, (N, self.n_heads, T, keyed.shape[1]), W)
        scope = Scope(Packing.of(xs.shape), Packing.of(keyed.shape), None if memory is None else as_rows(keyed), mask)
        return self._forward(as_rows(xs), scope, self.train_flg).reshape(xs.shape)

    def backward(self, dout: ArrayLike) -> Array | tuple[Array, Array]:
        """-> dxs, or dxs and dmemory if there was a memory"""
        *_, scope, x, _, _ = self._recall()
        dout = checks.floats("dout", dout, (*scope.queries.shape, x.shape[1]), x)
        dx, dmemory = self._backward(scope.queries.pack(dout))
        dxs = scope.queries.unpack(dx)
        return dxs if dmemory is None else (dxs, scope.keys.unpack(dmemory))

    def weights(self) -> Array:
        """The last forward's attention weights before dropout, (N, heads, T, S), computed on request."""
        backend, saved, whole, scope, x, *_ = self._recall("weights")
        if not scope.packed:
            return backend.attention_weights(saved)
        N, T = scope.queries.shape
        weights = array_module(x).zeros((N, self.n_heads, T, scope.keys.shape[1]), x.dtype)
        for n in range(N):  # all at once, every row would get a weight for every other
            q, keys = whole.q[:, :, scope.queries.span(n)], scope.keys.span(n)
            part = AttentionProblem(q, whole.k[:, :, keys], whole.v[:, :, keys], whole.scale, whole.causal)
            (found,) = backend.attention_weights(backend.attention_forward(part, backend.empty(q.shape, x)))
            weights[n, :, : found.shape[1], : found.shape[2]] = found
        return weights

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params[0])}, n_heads={self.n_heads}, causal={self.causal})"
