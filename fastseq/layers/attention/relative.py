"""Transformer-XL's attention, with relative positions and a memory of earlier segments."""

import math
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem, Backend, Saved
from fastseq.backends.devices import array_module
from fastseq.layers.affine import Affine
from fastseq.layers.attention.heads import HeadedLayer, Heads
from fastseq.layers.attention.projection import Pair, SplitProjection
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, as_rows, checked_result
from fastseq.layers.positions import position_table, sinusoids
from fastseq.layers.sequences import Sequences


class QueryBiases(Layer):
    """Holds u and v, which are added to a query before it is multiplied with the keys and with the distances."""


class RelativePass(NamedTuple):
    backend: Backend
    saved: Saved
    heads: Heads
    projection: SplitProjection
    batch: int
    steps: int
    keys: int  # the number of keys: the memory's steps plus the new ones


class RelativeAttention(HeadedLayer):
    """Causal attention with relative positions and a memory of earlier segments, as in Transformer-XL.

    The layer remembers its last `mem_len` inputs from one `forward` to the next, and attends to them as well as to
    `xs` (Dai et al., 2019). In each head, the attention score of step i for step j is::

        q = xs @ Wq
        keys = concatenate(memory, xs) @ Wk
        values = concatenate(memory, xs) @ Wv
        r[i - j] = sinusoid(i - j) @ Wr
        score[i, j] = ((q[i] + u) @ keys[j] + (q[i] + v) @ r[i - j]) / sqrt(D / n_heads)

    The softmax of the scores weights the values, and the joined heads are projected by `Wo` and `bo`.
    `Fresh.relative_attention` creates this layer with new weights.

    Parameters
    ----------
    Wqkv : array of shape (D, 3 * D)
        ``Wq``, ``Wk`` and ``Wv`` side by side.
    Wr : array of shape (D, D)
        The projection of the distance encodings.
    u, v : array of shape (D,)
        The query biases of the content term and of the distance term.
    Wo : array of shape (D, D)
        The output projection.
    bo : array of shape (D,) or None
        Its bias.
    n_heads : int
        The number of heads. It must divide D.
    mem_len : int, default 0
        The number of earlier steps to remember. The attribute of this name may be changed at any time.
    dropout : float, default 0.0
        The dropout probability of the attention weights, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.

    Attributes
    ----------
    memory : array of shape (N, M, D) or None
        The last M inputs, where M is at most `mem_len`. No gradient flows into them.
    qkv, distance, out_proj : Affine
        The linear layers that hold `Wqkv`, `Wr` and `Wo`.

    Notes
    -----
    The layer can be the attention of an `EncoderBlock`, but it does not accept padding. It keeps all its attention
    scores, so its memory use grows with ``T * (T + mem_len)``.
    """

    def __init__(
        self,
        Wqkv: Array,
        Wr: Array,
        u: Array,
        v: Array,
        Wo: Array,
        bo: Array | None,
        n_heads: int,
        mem_len: int = 0,
        dropout: float = 0.0,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(Wqkv, None, n_heads, None, None, dropout, seed)
        D = len(Wqkv)
        checks.weight("Wr", Wr, (D, D), Wqkv)
        checks.weight("u", u, (D,), Wqkv)
        checks.weight("v", v, (D,), Wqkv)
        self.distance: Any = Affine(Wr)
        self.biases = QueryBiases(u=u, v=v)
        self.out_proj = self._output_layer(Wo, bo)
        self.mem_len = checks.whole_number("mem_len", mem_len, 0)
        self.memory: Array | None = None

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Attend from `xs` to the memory and to `xs` itself, and then update the memory.

        Parameters
        ----------
        xs : array of shape (N, T, D)
            Call `reset_state` before changing the batch size.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result.
            It must have no padding. If it has a cache, the memory is kept there, and each step attends only to itself
            and to the `mem_len` steps before it.

        Returns
        -------
        array of shape (N, T, D)
        """
        given = self._input(xs, seq)
        if seq is not None and seq.padded:
            raise ValueError("RelativeAttention takes no lengths, since padding would stay in its memory")
        xs = given if seq is None else seq.unpack(given)
        if seq is not None and seq.cache is not None:
            return as_rows(self._from_cache(xs, seq.cache.states))
        context = self._after_memory(self.memory, xs)
        self.save_for_backward(None)  # frees its arrays for reuse
        self.memory = self._last_steps(context)
        out, last = self._attend(xs, context)
        out = out if seq is None else as_rows(out)
        self.save_for_backward((last, Like.of(out)))
        return out

    def _from_cache(self, xs: Array, states: dict[Any, Any]) -> Array:
        """Process steps together only while none of them would see further back than it would if decoded alone."""
        outs = []
        while xs.shape[1]:
            memory = states.get(self)
            count = max(self.mem_len + 1 - (0 if memory is None else memory.shape[1]), 1)
            context = self._after_memory(memory, xs[:, :count])
            states[self] = self._last_steps(context)
            outs.append(self._attend(xs[:, :count], context)[0])
            xs = xs[:, count:]
        self.save_for_backward(None)
        return outs[0] if len(outs) == 1 else array_module(xs).concatenate(outs, axis=1)

    def _last_steps(self, context: Array) -> Array:
        return context[:, max(context.shape[1] - self.mem_len, 0) :]

    def _after_memory(self, memory: Array | None, xs: Array) -> Array:
        """Return the memory followed by `xs`, as (N, K, D)."""
        N, T, D = xs.shape
        memory = xs[:, :0] if memory is None else checks.floats("the memory", memory, ("N", "M", D), xs)
        if len(memory) != N and memory.shape[1]:
            raise ValueError(
                f"xs has batch size {N}, but the memory has {len(memory)}; "
                "call reset_state() before changing the batch size"
            )
        M = min(memory.shape[1], checks.whole_number("mem_len", self.mem_len, 0))
        context = backend_for(xs).empty((N, M + T, D), xs)
        if M:
            context[:, :M] = memory[:, -M:]
        context[:, M:] = xs
        return context

    def _attend(self, xs: Array, context: Array) -> tuple[Array, RelativePass]:
        N, T, D = xs.shape
        K = context.shape[1]
        heads = self._heads()
        backend = backend_for(xs)
        u, v = (checks.floats("u and v", bias, (D,), xs) for bias in self.biases._weights())
        projection = self._split_projection(heads)
        projected = projection.forward(Pair(as_rows(xs), as_rows(context)))
        distances = position_table(sinusoids, D, K, xs)[:K][::-1]
        r = checked_result(self.distance, "forward", self.call(self.distance, distances), (K, D), xs)

        q = heads.split((projected.queries + u).reshape(N, T, D))
        kv = heads.split(projected.keys.reshape(N, K, 2 * D))
        scale = 1 / math.sqrt(heads.width)
        problem = AttentionProblem(q, kv[:, : heads.keys], kv[:, heads.keys :], scale, True, dropout=self._new_mask())
        mixed = backend.empty(xs.shape, xs)
        saved = backend.relative_attention_forward(problem, projected.queries + v, r, heads.split(mixed))
        out = self._project_out(as_rows(mixed), Sequences.of(xs))
        return out.reshape(N, T, out.shape[1]), RelativePass(backend, saved, heads, projection, N, T, K)

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape."""
        last, out = self.saved_for_backward()
        dout = out.checked("dout", dout)
        heads = last.heads
        shape = N, T, D = last.batch, last.steps, heads.query_columns
        dmixed = checked_result(self.out_proj, "backward", self.out_proj.backward(as_rows(dout)), (N * T, D), dout)
        dq = last.backend.empty(shape, dout)
        dkv = last.backend.empty((N, last.keys, 2 * D), dout)
        dk = heads.split(dkv)[:, : heads.keys]
        dv = heads.split(dkv)[:, heads.keys :]
        dprobes, dr = last.backend.relative_attention_backward(
            last.saved, heads.split(dmixed.reshape(shape)), heads.split(dq), dk, dv
        )
        self.distance.backward(dr)
        for dbias, dqueries in zip(self.biases._gradients(2), (dq, dprobes), strict=True):
            if dbias is not None:
                dbias[...] = as_rows(dqueries).sum(axis=0)
        last.backend.add_scaled(dprobes, as_rows(dq), 1.0)
        drows = last.projection.backward(Pair(dprobes, as_rows(dkv)))
        dxs = drows.queries.reshape(shape)
        dxs += drows.keys.reshape(N, last.keys, D)[:, last.keys - T :]
        return dxs.reshape(*dout.shape[:-1], D)

    def get_state(self) -> tuple[Array | None]:
        """Return ``(memory,)``, the arguments with which `set_state` restores the current state."""
        return (self.memory,)

    def set_state(self, memory: Array | None) -> None:
        """Set the memory to an array of shape (N, M, D), or to None."""
        self.memory = memory

    def reset_state(self) -> None:
        """Clear the memory."""
        self.memory = None

    @property
    def uses_cache(self) -> bool:  # type: ignore[override]
        """Whether the layer can decode from a `Cache`, which needs a `mem_len` above 0.

        Without a memory, a step that is decoded from the cache would see only itself.
        """
        return self.mem_len > 0
