import math

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem
from fastseq.layers.base import as_rows
from fastseq.layers.multi_head_attention import HeadedLayer, Scope
from fastseq.layers.packing import Packing
from fastseq.layers.positions import SinusoidalPositions


class RelativeAttention(HeadedLayer):
    """The causal attention of Transformer-XL (Dai et al., 2019), of xs (N, T, D) to `memory` and to itself.

        q = xs Wq;  keys, values = [memory, xs] Wk, [memory, xs] Wv;  r[s] = sinusoid(s) Wr
        score of step i for step j = ((q[i] + u) . keys[j] + (q[i] + v) . r[i - j]) / sqrt(D / n_heads)

    Wqkv (D, 3 D) is Wq, Wk and Wv side by side; Wr and Wo are (D, D); u, v and bo are (D,). `memory` holds the last
    `mem_len` inputs from one forward to the next, and gets no gradient. `mem_len` may change at any time.
    """

    def __init__(
        self,
        Wqkv: Array,
        Wr: Array,
        u: Array,
        v: Array,
        Wo: Array,
        bo: Array,
        n_heads: int,
        mem_len: int = 0,
        dropout: float = 0.0,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(n_heads, dropout, seed, Wqkv, Wr, u, v, Wo, bo)
        self.mem_len = checks.whole_number("mem_len", mem_len, 0)
        self.memory: Array | None = None
        self._sinusoids = SinusoidalPositions()

    def _other_shapes(self, D: int) -> dict[str, tuple[int, ...]]:
        return {"Wr": (D, D), "u": (D,), "v": (D,), "Wo": (D, D), "bo": (D,)}

    def _remember(self, xs: Array) -> Array:
        """-> the memory and then xs, (N, K, D)"""
        (N, T, D), kept = xs.shape, checks.whole_number("mem_len", self.mem_len, 0)
        memory = xs[:, :0] if self.memory is None else checks.floats("the memory", self.memory, ("N", "M", D), xs)
        if len(memory) != N and memory.shape[1]:
            raise ValueError(
                f"xs has batch size {N}, but the memory has {len(memory)}; "
                "call reset_state() before changing the batch size"
            )
        M = min(memory.shape[1], kept)
        context = backend_for(xs).empty((N, M + T, D), xs)
        if M:
            context[:, :M] = memory[:, -M:]
        context[:, M:] = xs
        self.memory = context[:, max(M + T - kept, 0) :]
        return context

    def _forward(self, x: Array, scope: Scope, training: bool) -> Array:
        if scope.packed:
            raise ValueError("RelativeAttention takes no lengths, since padding would stay in its memory")
        W, Wr, u, v, Wo, bo = weights = self._weights()
        backend, self._saved = backend_for(x), None
        shape = N, _, D = *scope.queries.shape, len(W)
        context = self._remember(x.reshape(shape))
        K = context.shape[1]
        distances = self._sinusoids._first(K, x)[:K][::-1]
        q = backend.affine_forward(x, W[:, :D], u)
        kv = backend.affine_forward(as_rows(context), W[:, D:], None).reshape(N, K, 2 * D)
        (queries,), (keys, values) = self._heads(q.reshape(shape)), self._heads(kv, 2)
        scale, mixed = 1 / math.sqrt(D // self.n_heads), backend.empty(shape, x)
        saved = backend.relative_attention_forward(
            AttentionProblem(queries, keys, values, scale, causal=True, dropout=self._draw(training)),
            q + (v - u),
            backend.affine_forward(distances, Wr, None),
            self._heads(mixed)[0],
        )
        self._saved = backend, saved, x, context, distances, mixed, weights
        return backend.affine_forward(as_rows(mixed), Wo, bo)

    def _backward(self, dy: Array) -> tuple[Array, None]:
        backend, saved, x, context, distances, mixed, weights = self._recall()
        (W, Wr, _, _, Wo, _), (dW, dWr, du, dv, dWo, dbo) = weights, self._checked_grads(weights)
        (N, K, D), T = context.shape, mixed.shape[1]
        dmixed = backend.affine_backward(as_rows(mixed), Wo, dy, dWo, dbo).reshape(mixed.shape)
        dq, dkv = backend.empty(mixed.shape, x), backend.empty((N, K, 2 * D), x)
        dprobes, dr = backend.relative_attention_backward(
            saved, *self._heads(dmixed), *self._heads(dq), *self._heads(dkv, 2)
        )
        backend.affine_backward(distances, Wr, dr, dWr, None)
        du[...], dv[...] = as_rows(dq).sum(axis=0), dprobes.sum(axis=0)
        backend.add_scaled(dprobes, as_rows(dq), 1.0)
        dxs = backend.affine_backward(x, W[:, :D], dprobes, dW[:, :D], None).reshape(mixed.shape)
        dcontext = backend.affine_backward(as_rows(context), W[:, D:], as_rows(dkv), dW[:, D:], None)
        dxs += dcontext.reshape(context.shape)[:, K - T :]
        return as_rows(dxs), None

    def forward(self, xs: ArrayLike) -> Array:
        W = self._weights()[0]
        xs = checks.floats("xs", xs, ("N", "T", len(W)), W)
        packing = Packing.of(xs.shape)
        return self._forward(as_rows(xs), Scope(packing, packing), self.train_flg).reshape(xs.shape)

    def backward(self, dout: ArrayLike) -> Array:
        *_, mixed, _ = self._recall()
        return self._backward(as_rows(checks.floats("dout", dout, mixed.shape, mixed)))[0].reshape(mixed.shape)

    def set_state(self, memory: Array | None) -> None:
        self.memory = memory

    def reset_state(self) -> None:
        self.memory = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params[0])}, n_heads={self.n_heads}, mem_len={self.mem_len})"
