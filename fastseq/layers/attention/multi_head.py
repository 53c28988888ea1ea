"""Multi-head attention: self-attention and cross-attention, in training and from the KV cache."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem, Backend, Saved
from fastseq.backends.devices import array_module, on_device_of
from fastseq.backends.tape import each_step
from fastseq.layers.attention.dot_product import broadcast_mask, checked_window, saved_for_weights
from fastseq.layers.attention.heads import HeadedLayer, Heads
from fastseq.layers.attention.kv_cache import CachedStep, new_buffer
from fastseq.layers.attention.projection import Pair, SplitProjection
from fastseq.layers.base import Remake, needs_backward
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import Like, as_rows, checked_result, copied
from fastseq.layers.sequences import Memory, Sequences
from fastseq.layers.shared_prefixes import SharedPrefixes
from fastseq.layers.tree import AnyLayer


class Scope(NamedTuple):
    """The sequences of the queries, and those of the keys that they may attend to."""

    queries: Sequences
    keys: Sequences

    @property
    def packed(self) -> bool:
        """Whether the attention op needs offsets to tell the sequences apart."""
        return self.queries.padded or self.keys.padded

    def by_head(self, heads: Heads, x: Array, side: Sequences) -> Array:
        """Return a view (N, heads, T, width) of `x` (R, heads * width), or (1, heads, R, width) if it is packed."""
        return heads.split(x[None] if self.packed else x.reshape(*side.shape, x.shape[1]))

    def split(self, heads: Heads, projected: Pair) -> list[Array]:
        """Return views of q, k and v."""
        kv = self.by_head(heads, projected.keys, self.keys)
        return [self.by_head(heads, projected.queries, self.queries), kv[:, : heads.keys], kv[:, heads.keys :]]


class AttentionPass(NamedTuple):
    backend: Backend
    saved: Saved
    problem: AttentionProblem
    heads: Heads
    scope: Scope
    rotated_in_place: bool
    memory: Memory | None
    projection: SplitProjection | None  # if there is a memory
    out: Like
    own_keys: Array | None  # with shared prefixes: the keys and values of the tokens that were computed


class MultiHeadAttention(HeadedLayer):
    """Multi-head self-attention or cross-attention, with its input and output projections.

    In self-attention, `memory` is `xs` itself. ::

        q = xs @ Wq + bq
        k = memory @ Wk + bk
        v = memory @ Wv + bv
        head[h] = softmax(scale * q[h] @ k[h].T + score_bias[h]) @ v[h]
        out = concatenate(head) @ Wo + bo

    `Fresh.attention` creates this layer with new weights.

    Parameters
    ----------
    Wqkv : array of shape (D, 3 * D)
        ``Wq``, ``Wk`` and ``Wv`` side by side. In general, its width is ``(n_heads + 2 * n_kv_heads) * head_width``.
    bqkv : array of shape (3 * D,) or None
        The bias, with one value for each column of `Wqkv`.
    Wo : array of shape (n_heads * head_width, D)
        The output projection.
    bo : array of shape (D,) or None
        Its bias.
    n_heads : int
        The number of query heads.
    causal : bool, default False
        Whether each token is kept from seeing later tokens. The last query is aligned with the last key.
    dropout : float, default 0.0
        The dropout probability of the attention weights, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.
    n_kv_heads : int, optional
        The number of key and value heads, which must divide `n_heads`. If it is smaller, neighbouring query heads share
        their keys and values (grouped-query attention). The default is `n_heads`.
    head_width : int, optional
        The width of one head. The default is ``D / n_heads``.
    scale : float, optional
        The factor of the attention scores. The default is ``1 / sqrt(head_width)``.
    rotary : layer, optional
        A layer that transforms the queries and keys, which it receives side by side. It is usually `RotaryPositions`.
        A layer that has one can only do self-attention.
    score_bias : layer, optional
        A layer that maps K distances to biases of shape (n_heads, K), such as `ALiBi` or `BucketBias`. A distance is
        the key's position minus the query's. If the layer has weights, they are trained.
    window : int, optional
        Makes it sliding-window attention, in which a query sees only the keys that are fewer than `window` positions
        away. If it is also causal, those are the last `window` tokens, including the query's own. The time is then
        linear in the length, and a `Cache` keeps only the window. A layer that has one can only do self-attention.

    Attributes
    ----------
    qkv : Affine
        The input projection. Any layer may replace it.
    out_proj : Affine
        The output projection. Any layer may replace it.

    See Also
    --------
    ScaledDotProductAttention : The same attention without the projections.
    EncoderBlock : Attention and a feed-forward layer, with their residual connections.

    Notes
    -----
    Cross-attention cannot use a `Cache` if it is causal or has a `score_bias`.

    Examples
    --------
    >>> attention = fastseq.Fresh(16).attention(n_heads=4)
    >>> xs, memory = np.random.randn(2, 5, 16), np.random.randn(2, 7, 16)
    >>> attention.forward(xs, memory).shape
    (2, 5, 16)
    >>> attention.weights().shape
    (2, 4, 5, 7)
    """

    uses_cache = True
    replayable = True
    fuses = frozenset({"remake", "memory", "shared_prefixes"})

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
        rotary: AnyLayer | None = None,
        score_bias: AnyLayer | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(Wqkv, bqkv, n_heads, n_kv_heads, head_width, dropout, seed)
        self.out_proj = self._output_layer(Wo, bo)
        self.causal = checks.flag("causal", causal)
        self.scale = None if scale is None else checks.number("scale", scale)  # None means 1 / sqrt(head_width)
        self.window = checked_window(window)
        for name, layer in ("rotary", rotary), ("score_bias", score_bias):
            if layer is not None:
                checks.layer(name, layer)
        self.rotary: Any = rotary
        self.score_bias: Any = score_bias

    def forward(
        self,
        xs: ArrayLike,
        memory: ArrayLike | Memory | None = None,
        mask: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
        remake: Remake | None = None,
    ) -> Array:
        """Attend from `xs` to `memory`, or to `xs` itself.

        Parameters
        ----------
        xs : array of shape (N, T, D)
        memory : array of shape (N, S, D) or Memory, optional
            The source of the keys and values in cross-attention. With `seq`, it must be a `Memory`.
        mask : bool array, optional
            True where a query may attend to a key. It must broadcast to (N, n_heads, T, S), as in
            `ScaledDotProductAttention`. It cannot be combined with a `seq` that has padding or a cache.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result.
        remake : callable, optional
            A function that recomputes the packed `xs`, so that the layer need not keep it for `backward`. Blocks pass
            this to save memory.

        Returns
        -------
        array of shape (N, T, D)
        """
        xs = self._input(xs, seq)
        seq, memory = self._checked_layout(xs, seq, memory)
        scope = Scope(seq, seq if memory is None else memory.seq)
        if mask is not None:
            if scope.packed or seq.cache is not None:
                raise ValueError("mask cannot be given with a seq that is padded or has a cache; use a score_bias")
            mask = broadcast_mask(mask, (seq.shape[0], self.n_heads, seq.shape[1], scope.keys.shape[1]), xs)
        self.save_for_backward(None)
        x = as_rows(xs)
        heads = self._heads()
        if isinstance(seq, CachedStep):
            return self._project_out(self._attend_from_cache(x, heads, seq, memory), seq)

        projection = None
        if memory is None:
            projected = self._project(x, heads, seq, remake if xs.ndim == 2 else None)
        else:
            projection = self._split_projection(heads)
            projected = projection.forward(Pair(x, checks.floats("memory", memory.rows, like=x)))
        own_keys = None
        if isinstance(seq, SharedPrefixes):
            own_keys = projected.keys
            projected = projected._replace(keys=seq.whole_keys(own_keys))
            scope = Scope(seq, seq.whole)
        backend = backend_for(x)
        problem = self._problem(heads, scope, projected)._replace(mask=mask, dropout=self._new_mask())
        mixed = backend.empty((len(x), heads.query_columns), x)
        saved = backend.attention_forward(problem, scope.by_head(heads, mixed, seq))
        out = self._project_out(mixed, seq)
        out = out.reshape(*xs.shape[:-1], out.shape[1])
        in_place = fuses(self.rotary, "rotate")
        last = AttentionPass(
            backend, saved, problem, heads, scope, in_place, memory, projection, Like.of(out), own_keys
        )
        self.save_for_backward(last)
        return out

    def backward(self, dout: ArrayLike) -> Array | tuple[Array, Array]:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape.

        If `memory` was an array, the result is ``(dxs, dmemory)``. A `Memory` accumulates its own gradient instead.
        """
        last: AttentionPass = self.saved_for_backward()
        queries, keys = last.scope
        heads = last.heads
        dout = last.out.checked("dout", dout)
        shape = queries.rows, heads.query_columns
        dmixed = checked_result(self.out_proj, "backward", self.out_proj.backward(as_rows(dout)), shape, dout)

        if last.memory is None or last.projection is None:
            dqkv = last.backend.empty((queries.rows, heads.columns), dout)
            dprojected = Pair(dqkv[:, : heads.query_columns], dqkv[:, heads.query_columns :])
            if isinstance(queries, SharedPrefixes) and last.own_keys is not None:
                dwhole = last.backend.empty(queries.whole_keys(last.own_keys).shape, dout)  # which also refills them
                self._attend_backward(last, dmixed, dprojected._replace(keys=dwhole))
                queries.gather.backward(dwhole, dprojected.keys)
            else:
                self._attend_backward(last, dmixed, dprojected)
            dqk = dqkv[:, : heads.query_columns + heads.key_columns]
            if last.rotated_in_place:
                self.rotary.rotate(dqk, queries.positions, dqk, inverse=True)
            elif self.rotary is not None:
                dqk[...] = checked_result(self.rotary, "backward", self.rotary.backward(dqk), dqk.shape, dout)
            dx = checked_result(self.qkv, "backward", self.qkv.backward(dqkv), (len(dqkv), "D"), dout)
            return dx.reshape(*dout.shape[:-1], dx.shape[1])

        dprojected = Pair(last.backend.empty(shape, dout), last.backend.empty((keys.rows, 2 * heads.key_columns), dout))
        self._attend_backward(last, dmixed, dprojected)
        dx, dmemory = last.projection.backward(dprojected)
        if dout.ndim == 3:
            return queries.unpack(dx), keys.unpack(dmemory)
        last.memory._take_over_gradient(dmemory)
        return dx

    def _checked_layout(self, xs: Array, seq: Sequences | None, memory: Any) -> tuple[Sequences, Memory | None]:
        if seq is None:
            seq = Sequences.of(xs)
            if memory is not None:
                states = checks.floats("memory", memory, (len(xs), "S", xs.shape[2]), xs)
                memory = Memory(as_rows(states), Sequences.of(states))
        if memory is None:
            return seq, None
        if not isinstance(memory, Memory):
            raise TypeError(f"memory must be a Memory when seq is given, not {type(memory).__name__}")
        if self.rotary is not None:
            raise ValueError("memory cannot be given to a layer with rotary positions, which are for self-attention")
        if self.window is not None:
            raise ValueError("memory cannot be given to a layer with a window, which is for self-attention")
        checks.same_device("memory", memory.rows, xs)
        checks.shape("memory", memory.rows, (len(memory.rows), xs.shape[-1]))
        if seq.cache is None and memory.seq.shape[0] != seq.shape[0]:
            raise ValueError(f"memory has {memory.seq.shape[0]} sequences, but xs has {seq.shape[0]}")
        return seq, memory

    def _project(self, x: Array, heads: Heads, seq: Sequences, remake: Remake | None = None) -> Pair:
        """Project `x` (R, D) for self-attention. Return the queries, and the keys and values, with any RoPE applied."""
        qkv = self.call(self.qkv, x, seq=seq, remake=remake)
        qkv = checked_result(self.qkv, "forward", qkv, (len(x), heads.columns), x)
        if self.rotary is not None:
            columns = slice(0, heads.query_columns + heads.key_columns)
            qk = qkv[:, columns]
            in_place = fuses(self.rotary, "rotate")
            if not (in_place and fuses(self.qkv, "overwrite")):  # either layer may keep this array for backward
                qkv = copied(qkv)
            if not in_place:
                rotated = checked_result(self.rotary, "forward", self.call(self.rotary, qk, seq=seq), qk.shape, qkv)
                each_step(qkv[:, columns].__setitem__, ..., rotated)
            elif self.rotary.head_width == heads.width:
                self.rotary.rotate(qk, seq.positions, qkv[:, columns])
            else:
                raise ValueError(f"rotary is for heads of {self.rotary.head_width}, but these have {heads.width}")
        return Pair(qkv[:, : heads.query_columns], qkv[:, heads.query_columns :])

    def _scale(self, heads: Heads) -> float:
        return 1 / math.sqrt(heads.width) if self.scale is None else checks.number("scale", self.scale)

    def _distance_bias(self, longest: int, like: Array) -> Array | None:
        """Return the bias (heads, 2 * longest - 1), ordered from the earliest possible key to the latest."""
        if self.score_bias is None:
            return None
        distances = np.arange(1 - max(longest, 1), max(longest, 1))
        # A bias without weights has no backward, so the layers of a model may share it.
        has_weights = bool(getattr(self.score_bias, "params", None))
        bias = self.call(self.score_bias, distances) if has_weights else self.score_bias.forward(distances)
        bias = checks.floats("the result of score_bias", bias, (self.n_heads, len(distances)))
        return on_device_of(like, bias).astype(like.dtype, copy=False)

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
            window=checked_window(self.window),
        )

    def _attend_backward(self, last: AttentionPass, dmixed: Array, dprojected: Pair) -> None:
        """Write the gradients of the queries, keys and values into `dprojected`."""
        bias = last.problem.distance_bias
        dbias = last.backend.empty(bias.shape, bias) if bias is not None and needs_backward(self.score_bias) else None
        dq, dk, dv = last.scope.split(last.heads, dprojected)
        dheads = last.scope.by_head(last.heads, dmixed, last.scope.queries)
        last.backend.attention_backward(last.saved, dheads, dq, dk, dv, None, dbias)
        if dbias is not None:
            self.score_bias.backward(dbias)

    def _attend_from_cache(self, x: Array, heads: Heads, seq: CachedStep, memory: Memory | None) -> Array:
        """Attend from the newest tokens (R, D), and return (R, n_heads * head_width). There is no backward pass."""
        if seq.number != seq.cache.changes:
            raise ValueError("seq must be the one that its cache's advance gave last")
        if memory is not None:
            return self._attend_to_cached_memory(x, heads, seq, memory)
        backend = backend_for(x)
        q, kv = self._project(x, heads, seq)
        window = checked_window(self.window)
        keys = seq.keys_within(window)
        buffer = seq.cache.buffer_for(self, kv, heads.width, window)
        backend.store_in_cache(buffer, keys.new_slots.on_device_of(x), kv)
        slots = keys.slots.on_device_of(x)
        if seq.rows == len(slots):  # one token for each sequence
            bias = self._distance_bias(slots.shape[1], q)
            return backend.cached_attention(q, buffer, slots, heads.queries, self._scale(heads), bias)
        scope = Scope(seq, Sequences(keys.lengths, slots.shape[1]))
        if scope.keys.rows > seq.rows:  # for a prefill that continues a text, it pays to gather the keys first
            kv = backend.read_from_cache(buffer, scope.keys.pack(slots))
        problem = self._problem(heads, scope, Pair(q, kv))
        mixed = backend.empty(q.shape, q)
        backend.attention_forward(problem, scope.by_head(heads, mixed, seq))
        return mixed

    def _attend_to_cached_memory(self, x: Array, heads: Heads, seq: CachedStep, memory: Memory) -> Array:
        if self.causal or self.score_bias is not None:
            raise ValueError("attention to a memory cannot use a cache if it is causal or has a score_bias")
        buffers = seq.cache.buffers
        projection = self._split_projection(heads)
        if self not in buffers:
            kv = projection.only(checks.floats("memory", memory.rows, like=x), projection.key_columns)
            buffers[self] = new_buffer(self, len(kv), kv, heads.width)
            backend_for(x).store_in_cache(buffers[self], on_device_of(x, np.arange(len(kv))), kv)
        q = projection.only(x, projection.query_columns)
        slots = seq.memory_slots.on_device_of(x)
        if seq.shape[1] > 1:
            slots = on_device_of(x, seq.memory_slots.on_host.repeat(seq.lengths, axis=0))
        return backend_for(x).cached_attention(q, buffers[self], slots, heads.queries, self._scale(heads), None)

    def weights(self) -> Array:
        """Compute the attention weights (N, n_heads, T, S) of the last `forward`, before dropout.

        In self-attention, S equals T. That `forward` must have run outside `no_backward`, and without a cache.
        """
        last: AttentionPass = saved_for_weights(self)
        backend = last.backend
        queries, keys = last.scope
        if not last.scope.packed:
            return backend.attention_weights(last.saved)
        whole = last.problem._replace(dropout=None, query_offsets=None, key_offsets=None)
        if isinstance(queries, SharedPrefixes) and last.own_keys is not None:
            queries.whole_keys(last.own_keys)
            whole = whole._replace(q=whole.q[:, :, on_device_of(whole.q, queries.gather.rows)])
            queries = keys
        N, T = queries.shape
        weights = array_module(whole.q).zeros((N, last.heads.queries, T, keys.shape[1]), whole.q.dtype)
        for n in range(N):  # all at once would give every token a weight for every other sequence's tokens
            own = keys.span(n)
            one = whole._replace(q=whole.q[:, :, queries.span(n)], k=whole.k[:, :, own], v=whole.v[:, :, own])
            (found,) = backend.attention_weights(backend.attention_forward(one, backend.empty(one.q.shape, one.q)))
            weights[n, :, : found.shape[1], : found.shape[2]] = found
        return weights
