import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem, Backend, Saved
from fastseq.backends.devices import array_module, on_device_of
from fastseq.backends.tape import Tape, each_time
from fastseq.layers.affine import ProductLayer
from fastseq.layers.attention.dot_product import broadcast_mask
from fastseq.layers.attention.heads import HeadedLayer, Heads
from fastseq.layers.attention.kv_cache import Cache, Step
from fastseq.layers.attention.projection import Pair, SplitProjection
from fastseq.layers.base import Like, as_rows, copied
from fastseq.layers.lora import LoRA
from fastseq.layers.positions import RotaryPositions, Turn
from fastseq.layers.protocol.calling import fusable, is_stock, result_of, run
from fastseq.layers.protocol.weights import trains
from fastseq.layers.sequences import Memory, Sequences


class Scope(NamedTuple):
    """The sequences of the queries, and those of the keys that they may attend to."""

    queries: Sequences
    keys: Sequences

    @property
    def packed(self) -> bool:
        """Whether the op has to tell the sequences apart by offsets."""
        return self.queries.padded or self.keys.padded

    def batched(self, rows: Array, side: Sequences) -> Array:
        """(R, D) -> a view (N, T, D), or (1, R, D) if packed"""
        return rows[None] if self.packed else rows.reshape(*side.shape, rows.shape[1])

    def split(self, heads: Heads, projected: Pair) -> list[Array]:
        """-> views of q, k and v, each (N, heads, T, width)"""
        kv = heads.split(self.batched(projected.keys, self.keys))
        return [heads.split(self.batched(projected.queries, self.queries)), kv[:, : heads.keys], kv[:, heads.keys :]]


class AttentionPass(NamedTuple):
    backend: Backend
    saved: Saved
    problem: AttentionProblem
    heads: Heads
    scope: Scope
    turn: Turn | None  # if a stock `rotary` was applied in place
    memory: Memory | None
    projection: SplitProjection | None  # with a memory
    out: Like  # as the caller got it


class MultiHeadAttention(HeadedLayer):
    """Attention in `n_heads` heads of `head_width`, of xs (N, T, D) to itself or to `memory` (N, S, D).

        q, k, v = xs Wq + bq, memory Wk + bk, memory Wv + bv
        out = [softmax(scale * q k^T + score_bias) v, for each head] Wo + bo

    Wqkv is Wq, Wk and Wv side by side: (D, 3 D), or in general (D, (n_heads + 2 n_kv_heads) head_width). Wo is
    (n_heads head_width, D), and a bias may be None. With fewer `n_kv_heads`, neighbouring heads share keys and values.
    `causal` hides later keys. `dropout` applies to the attention weights while `train_flg` is set.

    Its parts may be any layers. `qkv` and `out_proj` are the two products. `rotary` gets the queries and keys of
    self-attention side by side. `score_bias` turns distances (K,), from a query to a key, into (n_heads, K).
    """

    def __init__(
        self,
        Wqkv: Array,
        bqkv: Array | None,
        Wo: Array,
        bo: Array | None,
        n_heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        *,
        seed: int | None = None,
        n_kv_heads: int | None = None,
        head_width: int | None = None,
        scale: float | None = None,
        rotary: Any = None,
        score_bias: Any = None,
    ) -> None:
        super().__init__(Wqkv, bqkv, n_heads, n_kv_heads, head_width, dropout, seed)
        self.out_proj = self._output_layer(Wo, bo)
        self.causal = checks.flag("causal", causal)
        self.scale = None if scale is None else checks.number("scale", scale)  # None is 1 / sqrt(head_width)
        for name, part in ("rotary", rotary), ("score_bias", score_bias):
            if part is not None:
                checks.layer(name, part)
        self.rotary = rotary
        self.score_bias = score_bias

    def _parts(self) -> list[Any]:
        """Those whose backward it calls."""
        learned_bias = self.score_bias if self.score_bias is not None and trains(self.score_bias) else None
        return [self.qkv, self.out_proj, self.rotary, learned_bias]

    @fusable
    def forward(
        self,
        xs: ArrayLike,
        memory: ArrayLike | Memory | None = None,
        mask: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
    ) -> Array:
        """(N, T, D) -> (N, T, D). `mask` is boolean, True where a query may attend, and broadcasts to (N, heads, T, S).

        With `seq`, xs is its rows, and any memory is a `Memory`, which gathers its own gradient.
        """
        xs = self._input(xs, seq)
        if seq is None:
            seq = Sequences.of(xs)
            if memory is not None:
                states = checks.floats("memory", memory, (len(xs), "S", xs.shape[2]), xs)
                memory = Memory(as_rows(states), Sequences.of(states))
        elif memory is not None and not isinstance(memory, Memory):
            raise TypeError(f"memory must be a Memory when seq is given, not {type(memory).__name__}")
        if memory is not None:
            self._check_memory(memory, xs, seq)
        if seq.cache is not None and mask is None:
            return self._from_cache(xs, seq, memory)
        scope = Scope(seq, seq if memory is None else memory.seq)
        if mask is not None:
            if scope.packed or seq.cache is not None:
                raise ValueError("mask cannot be given with a seq that is padded or has a cache; use a score_bias")
            mask = broadcast_mask(mask, (seq.shape[0], self.n_heads, seq.shape[1], scope.keys.shape[1]), xs)
        self._saved = None  # frees its arrays for reuse
        return self._attend(xs, scope, memory, mask)

    def _check_memory(self, memory: Memory, xs: Array, seq: Sequences) -> None:
        if self.rotary is not None:
            raise ValueError("memory cannot be given to a layer with rotary positions, which are for self-attention")
        checks.same_device("memory", memory.rows, xs)
        checks.shape("memory", memory.rows, (len(memory.rows), xs.shape[-1]))
        if seq.cache is None and memory.seq.shape[0] != seq.shape[0]:
            raise ValueError(f"memory has {memory.seq.shape[0]} sequences, but xs has {seq.shape[0]}")

    def _scale(self, heads: Heads) -> float:
        return 1 / math.sqrt(heads.width) if self.scale is None else checks.number("scale", self.scale)

    def _distance_bias(self, longest: int, like: Array) -> Array | None:
        """(heads, 2 longest - 1), from the furthest key back to the furthest ahead"""
        if self.score_bias is None:
            return None
        distances = np.arange(1 - max(longest, 1), max(longest, 1))
        bias = checks.floats("the result of score_bias", run(self.score_bias, distances, None, self.train_flg))
        checks.shape("the result of score_bias", bias, (self.n_heads, len(distances)))
        return on_device_of(like, bias).astype(like.dtype, copy=False)

    def _projected(self, x: Array, heads: Heads, seq: Sequences) -> Array:
        return result_of(self.qkv, "forward", run(self.qkv, x, seq, self.train_flg), (len(x), heads.columns), x)

    def _turned(self, qkv: Array, heads: Heads, seq: Sequences, step: Step | None = None) -> tuple[Pair, Turn | None]:
        """-> the queries, and the keys beside the values, with any rotary positions; and a stock layer's turn"""
        turn = None
        if self.rotary is not None:
            turned = slice(0, heads.query_columns + heads.key_columns)
            given = qkv[:, turned]
            stock = is_stock(self.rotary, RotaryPositions)
            if not (stock and is_stock(self.qkv, ProductLayer | LoRA)):  # either part may have kept that array
                qkv = copied(qkv)
            if stock:
                if self.rotary.head_width != heads.width:
                    raise ValueError(f"rotary is for heads of {self.rotary.head_width}, but these have {heads.width}")
                turn = self.rotary._turn(seq.positions if step is None else step.positions, qkv)
                turn.apply(given, qkv[:, turned])
            else:
                out = run(self.rotary, given, seq, self.train_flg)
                qkv[:, turned] = result_of(self.rotary, "forward", out, given.shape, qkv)
        return Pair(qkv[:, : heads.query_columns], qkv[:, heads.query_columns :]), turn

    def _attend(self, xs: Array, scope: Scope, memory: Memory | None, mask: Array | None) -> Array:
        x = as_rows(xs)
        heads = self._heads()
        backend = backend_for(x)
        turn = projection = None
        if memory is None:
            projected, turn = self._turned(self._projected(x, heads, scope.queries), heads, scope.queries)
        else:
            projection = self._split_projection(heads)
            projected = projection.forward(Pair(x, checks.floats("memory", memory.rows, like=x)))
        problem = self._problem(heads, scope, projected)._replace(mask=mask, dropout=self._draw())
        mixed = backend.empty((len(x), heads.query_columns), x)
        saved = backend.attention_forward(problem, heads.split(scope.batched(mixed, scope.queries)))
        out = self._project_out(mixed, scope.queries)
        out = out.reshape(*xs.shape[:-1], out.shape[1])
        last = AttentionPass(backend, saved, problem, heads, scope, turn, memory, projection, Like.of(out))
        self._keep(last, self._parts())
        return out

    def _problem(self, heads: Heads, scope: Scope, projected: Pair) -> AttentionProblem:
        q, k, v = scope.split(heads, projected)
        return AttentionProblem(
            q,
            k,
            v,
            self._scale(heads),
            self.causal,
            query_offsets=scope.queries.offsets if scope.packed else None,
            key_offsets=scope.keys.offsets if scope.packed else None,
            distance_bias=self._distance_bias(max(scope.queries.shape[1], scope.keys.shape[1]), q),
        )

    def _taped_parts(self) -> list[Any] | None:
        return [self.qkv, self.out_proj]

    def _from_cache(self, x: Array, seq: Sequences, memory: Memory | None) -> Array:
        """The newest steps of each cached sequence. There is no backward."""
        assert seq.cache is not None
        heads = self._heads()
        if seq is not seq.cache._newest:
            raise ValueError("seq must be the one that its cache's advance gave last")
        has_stock_parts = self.score_bias is None and (self.rotary is None or is_stock(self.rotary, RotaryPositions))
        if memory is None and has_stock_parts and Tape.is_recording():
            mixed = self._attend_on_tape(self._projected(x, heads, seq), heads, seq.cache)
        elif memory is None:
            # A tape outlives this step's seq, and must not keep the cache alive.
            mixed = each_time(self._attend_to_past, self._projected(x, heads, seq), heads, weakref.ref(seq.cache))
        else:
            mixed = self._attend_to_cached_memory(x, heads, seq, memory)
        self._keep(None)
        return self._project_out(mixed, seq)

    def _attend_on_tape(self, qkv: Array, heads: Heads, cache: Cache) -> Array:
        """`_attend_to_past` for one step, by calls that need no Python when they are made again."""
        step = cache._step
        assert step is not None
        q, kv = self._turned(qkv, heads, cache._newest, step)[0]
        table = cache._table_for(self, kv)
        each_time(table.__setitem__, step.new_rows, kv)
        return backend_for(q).cached_attention(q, table, step.places, heads.queries, self._scale(heads), None)

    def _attend_to_past(self, qkv: Array, heads: Heads, cache_of: Callable[[], Any]) -> Array:
        cache: Cache = cache_of()
        seq = cache._newest
        backend = backend_for(qkv)
        q, kv = self._turned(qkv, heads, seq)[0]
        table = cache._table_for(self, kv)
        table[cache._new_rows.beside(kv)] = kv
        places = cache._places.beside(q)
        if seq.rows == len(places):
            bias = self._distance_bias(places.shape[1], q)
            return backend.cached_attention(q, table, places, heads.queries, self._scale(heads), bias)
        scope = Scope(seq, Sequences(cache._lengths))  # a prompt is worth gathering its keys for
        problem = self._problem(heads, scope, Pair(q, backend.embedding_forward(table, scope.keys.pack(places))))
        mixed = backend.empty(q.shape, q)
        backend.attention_forward(problem, heads.split(scope.batched(mixed, seq)))
        return mixed

    def _attend_to_cached_memory(self, x: Array, heads: Heads, seq: Sequences, memory: Memory) -> Array:
        cache = seq.cache
        assert cache is not None
        if self.causal or self.score_bias is not None:
            raise ValueError("attention to a memory cannot use a cache if it is causal or has a score_bias")
        projection = self._split_projection(heads)
        if self not in cache._tables:
            cache._tables[self] = projection.only(checks.floats("memory", memory.rows, like=x), projection.key_columns)
        q = projection.only(x, projection.query_columns)
        places = cache._memory_places.beside(x)
        if seq.shape[1] > 1:
            places = on_device_of(x, cache._memory_places.on_host.repeat(seq.lengths, axis=0))
        return backend_for(x).cached_attention(q, cache._tables[self], places, heads.queries, self._scale(heads), None)

    @fusable
    def backward(self, dout: ArrayLike) -> Array | tuple[Array, Array]:
        """-> dxs, or dxs and dmemory if the memory was an array"""
        last: AttentionPass = self._recall(parts_now=self._parts())
        scope = last.scope
        heads = last.heads
        dout = last.out.checked("dout", dout)
        shape = scope.queries.rows, heads.query_columns
        dmixed = result_of(self.out_proj, "backward", self.out_proj.backward(as_rows(dout)), shape, dout)

        if last.memory is None or last.projection is None:
            dqkv = last.backend.empty((scope.queries.rows, heads.columns), dout)
            self._backward_to_heads(last, dmixed, Pair(dqkv[:, : heads.query_columns], dqkv[:, heads.query_columns :]))
            turned = dqkv[:, : heads.query_columns + heads.key_columns]
            if last.turn is not None:
                last.turn.apply(turned, turned, inverse=True)
            elif self.rotary is not None:
                turned[...] = result_of(self.rotary, "backward", self.rotary.backward(turned), turned.shape, dout)
            dx = result_of(self.qkv, "backward", self.qkv.backward(dqkv), (len(dqkv), "D"), dout)
            return dx.reshape(*dout.shape[:-1], dx.shape[1])

        dkv = last.backend.empty((scope.keys.rows, 2 * heads.key_columns), dout)
        dprojected = Pair(last.backend.empty(shape, dout), dkv)
        self._backward_to_heads(last, dmixed, dprojected)
        drows = last.projection.backward(dprojected)
        if dout.ndim == 3:
            return scope.queries.unpack(drows.queries), scope.keys.unpack(drows.keys)
        last.memory._take_over_gradient(drows.keys)
        return drows.queries

    def _backward_to_heads(self, last: AttentionPass, dmixed: Array, dprojected: Pair) -> None:
        bias = last.problem.distance_bias
        dbias = last.backend.empty(bias.shape, bias) if bias is not None and trains(self.score_bias) else None
        dq, dk, dv = last.scope.split(last.heads, dprojected)
        dheads = last.heads.split(last.scope.batched(dmixed, last.scope.queries))
        last.backend.attention_backward(last.saved, dheads, dq, dk, dv, None, dbias)
        if dbias is not None:
            self.score_bias.backward(dbias)

    def weights(self) -> Array:
        """The last forward's attention weights before dropout, (N, heads, T, S), computed on request."""
        last: AttentionPass = self._recall("weights")
        backend = last.backend
        queries, keys = last.scope
        if not last.scope.packed:
            return backend.attention_weights(last.saved)
        whole = last.problem._replace(dropout=None, query_offsets=None, key_offsets=None)
        N, T = queries.shape
        weights = array_module(whole.q).zeros((N, last.heads.queries, T, keys.shape[1]), whole.q.dtype)
        for n in range(N):  # all at once, every row would get a weight for every other
            own = keys.span(n)
            one = whole._replace(q=whole.q[:, :, queries.span(n)], k=whole.k[:, :, own], v=whole.v[:, :, own])
            (found,) = backend.attention_weights(backend.attention_forward(one, backend.empty(one.q.shape, one.q)))
            weights[n, :, : found.shape[1], : found.shape[2]] = found
        return weights

    def __repr__(self) -> str:
        options = [f"{self._query_columns}, n_heads={self.n_heads}, causal={self.causal}"]
        options += [f"n_kv_heads={self.n_kv_heads}"] * (self._group > 1)
        options += [repr(part) for part in (self.rotary, self.score_bias) if part is not None]
        return f"{type(self).__name__}({', '.join(options)})"
