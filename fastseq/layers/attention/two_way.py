"""XLNet's attention. Each of the N sequences has Q queries and K keys: M from the memory, followed by its T tokens."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.devices import array_module, on_device_of, to_cpu
from fastseq.layers.affine import Affine
from fastseq.layers.attention.heads import HeadedLayer, Heads
from fastseq.layers.attention.projection import Pair, SplitProjection
from fastseq.layers.attention.two_streams import TwoStreams
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, as_rows, checked_result, copied
from fastseq.layers.sequences import Sequences

MOST_SCORES = 1 << 31  # attention scores in one pass, which are all in memory at once


class TwoWayBiases(Layer):
    """Holds `segments` (2, D), and the query biases u, v and s of the content, distance and segment terms."""


class Past(NamedTuple):
    inputs: Array  # (N, M, D)
    real: Array  # (N, M), on the host


class Geometry(NamedTuple):
    """The relation between each query and each key, as arrays (N, Q, K)."""

    visible: Array
    apart: Array  # whether their segments differ
    indices: Array  # flat indices of their scores in the array (N Q, K + T) of scores by distance
    distances: Array  # (K + T,), on the host: the query's position minus the key's


class TwoWayPass(NamedTuple):
    saved: Saved
    heads: Heads
    projection: SplitProjection
    streams: TwoStreams
    geometry: Geometry
    q: Array  # (N Q, D)
    r: Array  # (K + T, D)
    out: Like


def _geometry(streams: TwoStreams, past: Past) -> Geometry:
    N, Q, T = streams.visible.shape
    M = past.real.shape[1]
    distances = np.arange(-T, M + T)
    visible = np.concatenate([np.broadcast_to(past.real[:, None], (N, Q, M)), streams.visible], axis=2)
    key_segments = np.pad(streams.segments[:, :T], [(0, 0), (M, 0)])  # the memory counts as segment 0
    apart = streams.segments[..., None] != key_segments[:, None]
    starts = len(distances) * np.arange(N * Q).reshape(N, Q)
    indices = (starts + T + M + streams.steps)[..., None] - np.arange(M + T)
    visible, apart, indices = (on_device_of(past.inputs, x) for x in (visible, apart, indices.ravel()))
    return Geometry(visible, apart, indices, distances)


def _columns_of(heads: Heads) -> list[slice]:
    return [slice(i * heads.width, (i + 1) * heads.width) for i in range(heads.queries)]


class TwoWayAttention(HeadedLayer):
    """Bidirectional attention with relative positions, segments and a memory, as in XLNet.

    Unlike `RelativeAttention`, this layer also sees later steps and accepts padding (Yang et al., 2019). In each head,
    the attention score of step i for step j is::

        q = xs @ Wq
        keys = concatenate(memory, xs) @ Wk
        values = concatenate(memory, xs) @ Wv
        r[i - j] = concatenate(sines(i - j), cosines(i - j)) @ Wr
        e = 1 if i and j are in different segments, else 0
        score[i, j] = ((q[i] + u) @ keys[j] + (q[i] + v) @ r[i - j] + (q[i] + s) @ segments[e]) / sqrt(D / n_heads)

    The softmax of the scores weights the values, and the joined heads are projected by `Wo`.
    `Fresh.two_way_attention` creates this layer with new weights.

    Parameters
    ----------
    Wqkv : array of shape (D, 3 * D)
        ``Wq``, ``Wk`` and ``Wv`` side by side. D must be even.
    Wr : array of shape (D, D)
        The projection of the distance encodings.
    u, v, s : array of shape (D,)
        The query biases of the content, distance and segment terms.
    segments : array of shape (2, D)
        The embeddings of "same segment" and "different segment".
    Wo : array of shape (D, D)
        The output projection.
    n_heads : int
        The number of heads. It must divide D.
    mem_len : int, default 0
        The number of earlier steps to remember from one `forward` to the next.
    dropout : float, default 0.0
        The dropout probability of the attention weights, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    max_distance : int, optional
        If given, larger distances are clipped to this size.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.

    Attributes
    ----------
    memory : array of shape (N, M, D) or None
        The last M inputs, where M is at most `mem_len`. They count as segment 0, and no gradient flows into them.
    qkv, distance, out_proj : Affine
        The linear layers that hold `Wqkv`, `Wr` and `Wo`.

    Notes
    -----
    The layer keeps all its attention scores, so its memory use grows with the square of the length. A batch with more
    than ``2 ** 31`` scores is refused. The layer cannot decode from a `Cache`.
    """

    def __init__(
        self,
        Wqkv: Array,
        Wr: Array,
        u: Array,
        v: Array,
        s: Array,
        segments: Array,
        Wo: Array,
        n_heads: int,
        mem_len: int = 0,
        dropout: float = 0.0,
        *,
        max_distance: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(Wqkv, None, n_heads, None, None, dropout, seed)
        D = len(Wqkv)
        if D % 2:
            raise ValueError(f"the width {D} must be even, to hold as many sines as cosines")
        checks.weight("Wr", Wr, (D, D), Wqkv)
        for name, bias in {"u": u, "v": v, "s": s}.items():
            checks.weight(name, bias, (D,), Wqkv)
        checks.weight("segments", segments, (2, D), Wqkv)
        self.distance: Any = Affine(Wr)
        self.biases = TwoWayBiases(u=u, v=v, s=s, segments=segments)
        self.out_proj = self._output_layer(Wo, None)
        self.mem_len = checks.whole_number("mem_len", mem_len, 0)
        self.max_distance = None if max_distance is None else checks.whole_number("max_distance", max_distance, 1)
        self.reset_state()

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Attend from `xs` to the memory and to `xs` itself, and then update the memory.

        Parameters
        ----------
        xs : array of shape (N, T, D)
            If there is a memory, call `reset_state` before changing the batch size.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result.
            Pass a `TwoStreams` to set the segments, and which tokens may see each other.

        Returns
        -------
        array of shape (N, T, D)
        """
        given = self._input(xs, seq)
        if seq is not None and seq.cache is not None:
            raise ValueError("TwoWayAttention sees later steps, so it cannot use a cache")
        streams = TwoStreams._from(Sequences.of(given) if seq is None else seq)
        xs = streams.unpack(as_rows(given))
        N, Q, D = xs.shape
        T = streams.targets.shape[1]
        heads = self._heads()
        backend = backend_for(xs)
        past = self._past(xs)
        K = past.real.shape[1] + T
        if (scores := N * heads.queries * Q * K) > MOST_SCORES:
            raise ValueError(f"this batch has {scores:,} attention scores, but {MOST_SCORES:,} is the limit")
        self.save_for_backward(None)
        geometry = _geometry(streams, past)
        context = array_module(xs).concatenate([past.inputs, xs[:, :T]], axis=1)

        projection = self._split_projection(heads)
        q, kv = projection.forward(Pair(as_rows(xs), as_rows(context)))
        r = self._projected_distances(geometry.distances, q)
        u = self._biases(q)[0]
        kv = heads.split(kv.reshape(N, K, 2 * D))
        problem = AttentionProblem(
            heads.split((q + u).reshape(N, Q, D)),
            kv[:, : heads.keys],
            kv[:, heads.keys :],
            1 / math.sqrt(heads.width),
            mask=array_module(xs).broadcast_to(geometry.visible[:, None], (N, heads.queries, Q, K)),
            bias=self._added_scores(q, r, geometry).swapaxes(0, 1),
            dropout=self._new_mask(),
        )
        mixed = backend.empty(xs.shape, xs)
        saved = backend.attention_forward(problem, heads.split(mixed))
        out = self._project_out(streams.pack(mixed), streams)
        out = out.reshape(*given.shape[:-1], out.shape[1])
        self._remember(Past(context, np.hstack([past.real, streams.real[:, :T]])))
        self.save_for_backward(TwoWayPass(saved, heads, projection, streams, geometry, q, r, Like.of(out)))
        return out

    def _biases(self, like: Array) -> list[Array]:
        return [checks.floats("a bias", bias, like=like) for bias in self.biases._weights()]

    def _projected_distances(self, distances: Array, like: Array) -> Array:
        D = like.shape[1]
        if self.max_distance is not None:
            distances = distances.clip(-self.max_distance, self.max_distance)
        angles = np.outer(distances, 10000.0 ** (-np.arange(0, D, 2) / D))
        sinusoids = on_device_of(like, np.hstack([np.sin(angles), np.cos(angles)]).astype(like.dtype))
        return checked_result(self.distance, "forward", self.call(self.distance, sinusoids), sinusoids.shape, like)

    def _added_scores(self, q: Array, r: Array, geometry: Geometry) -> Array:
        """Return the distance and segment terms, (heads, N, Q, K).

        Softmax ignores a constant that is added to all keys, so only the difference between the two segments matters.
        """
        heads = self._heads()
        backend = backend_for(q)
        scale = 1 / math.sqrt(heads.width)
        _, v, s, segments = self._biases(q)
        N, Q, _ = geometry.apart.shape
        probes = q + v
        if_apart = (scale * (q + s) * (segments[1] - segments[0])).reshape(N, Q, heads.queries, heads.width).sum(axis=3)
        added = backend.empty((heads.queries, *geometry.apart.shape), q)
        by_distance = backend.empty((len(q), len(r)), q)
        for head, columns in enumerate(_columns_of(heads)):
            backend.matmul(probes[:, columns], r[:, columns].T, by_distance, scale, False)
            added[head] = by_distance.reshape(-1)[geometry.indices].reshape(geometry.apart.shape)
            added[head] += geometry.apart * if_apart[:, :, head, None]
        return added

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape."""
        last: TwoWayPass = self.saved_for_backward()
        dout = last.out.checked("dout", dout)
        backend = backend_for(dout)
        heads = last.heads
        streams = last.streams
        N, Q, K = last.geometry.apart.shape
        T = streams.targets.shape[1]
        D = heads.query_columns
        dmixed = checked_result(
            self.out_proj, "backward", self.out_proj.backward(as_rows(dout)), (streams.rows, D), dout
        )
        dq = backend.empty((N, Q, D), dout)
        dkv = backend.empty((N, K, 2 * D), dout)
        dadded = backend.empty((heads.queries, N, Q, K), dout)
        dk = heads.split(dkv)[:, : heads.keys]
        dv = heads.split(dkv)[:, heads.keys :]
        dheads = heads.split(streams.unpack(dmixed))
        backend.attention_backward(last.saved, dheads, heads.split(dq), dk, dv, dadded.swapaxes(0, 1))

        dqueries = self._backward_to_biases(last, as_rows(dq), dadded)
        drows = last.projection.backward(Pair(dqueries, as_rows(dkv)))
        dxs = drows.queries.reshape(N, Q, D)
        dxs[:, :T] += drows.keys.reshape(N, K, D)[:, K - T :]
        return streams.pack(dxs).reshape(*dout.shape[:-1], D)

    def _backward_to_biases(self, last: TwoWayPass, dq_of_keys: Array, dadded: Array) -> Array:
        """Write the gradients of `biases` and `distance`, and return the total gradient of q."""
        q = last.q
        backend = backend_for(q)
        scale = 1 / math.sqrt(last.heads.width)
        _, v, s, segments = self._biases(q)
        probes = q + v
        dq_of_distances = backend.empty(q.shape, q)
        dif_apart = backend.empty(q.shape, q)  # each head's value, repeated across its columns
        dr = backend.empty(last.r.shape, q)
        dby_distance = array_module(q).zeros((len(q), len(last.r)), q.dtype)
        for head, columns in enumerate(_columns_of(last.heads)):
            dby_distance.reshape(-1)[last.geometry.indices] = dadded[head].reshape(-1)
            backend.matmul(dby_distance, last.r[:, columns], dq_of_distances[:, columns], scale, False)
            backend.matmul(dby_distance.T, probes[:, columns], dr[:, columns], scale, False)
            dif_apart[:, columns] = scale * (dadded[head] * last.geometry.apart).sum(axis=2).reshape(-1, 1)
        self.distance.backward(dr)

        parts = [dq_of_keys, dq_of_distances, dif_apart * (segments[1] - segments[0])]
        *dbiases, dsegments = self.biases._gradients(4)
        for dbias, part in zip(dbiases, parts, strict=True):
            if dbias is not None:
                dbias[...] = part.sum(axis=0)
        if dsegments is not None:
            dsegments[1] = (dif_apart * (q + s)).sum(axis=0)
            dsegments[0] = -dsegments[1]
        return parts[0] + parts[1] + parts[2]

    def _past(self, xs: Array) -> Past:
        N, _, D = xs.shape
        if self.memory is None or not checks.whole_number("mem_len", self.mem_len, 0):
            return Past(xs[:, :0], np.zeros((N, 0), bool))
        inputs = checks.floats("the memory", self.memory, ("N", "M", D), xs)
        if len(inputs) != N:
            raise ValueError(
                f"xs has batch size {N}, but the memory has {len(inputs)}; call reset_state() before changing it"
            )
        real = np.ones(inputs.shape[:2], bool) if self._real is None else np.asarray(self._real) > 0
        return Past(inputs[:, -self.mem_len :], real[:, -self.mem_len :])

    def _remember(self, past: Past) -> None:
        if self.mem_len:
            self.set_state(copied(past.inputs[:, -self.mem_len :]), past.real[:, -self.mem_len :])
        else:
            self.reset_state()

    def get_state(self) -> tuple[Array | None, Array | None]:
        """Return ``(memory, mask)``, the arguments with which `set_state` restores the current state."""
        return self.memory, self._real

    def set_state(self, memory: Array | None, mask: Array | None = None) -> None:
        """Set the memory to an array of shape (N, M, D), or to None.

        `mask` (N, M) is true at the memory's real steps. By default, all of them are real.
        """
        if memory is not None and mask is not None:
            checks.shape("mask", checks.array("mask", mask), checks.array("memory", memory).shape[:2])
        self.memory = memory
        self._real = None if mask is None else to_cpu(mask)

    def reset_state(self) -> None:
        """Clear the memory."""
        self.set_state(None)
