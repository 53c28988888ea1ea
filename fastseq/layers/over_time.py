"""Wrappers that let a layer over (N, T, D) work on packed tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.base import Layer
from fastseq.layers.declarations import keywords_of
from fastseq.layers.helpers import checked_result
from fastseq.layers.sequences import Memory, Sequences, checked_seq
from fastseq.layers.tree import AnyLayer


class Wrapper(Layer):
    _gathers_weights = True

    def __init__(self, layer: AnyLayer, train_flg: bool = True) -> None:
        """Wrap `layer`, which gets `train_flg` if its forward takes it."""
        checks.layer("layer", layer)
        self.layer = layer
        self.train_flg = train_flg

    def _padding_of(self, batch: Sequences | None) -> dict[str, Any]:
        """Return the batch's `lengths`, or else its `mask`, as a keyword argument if the layer takes either."""
        keywords = keywords_of(self.layer)
        if batch is not None and "lengths" in keywords:
            return {"lengths": batch.lengths}
        if batch is not None and "mask" in keywords:
            return {"mask": (np.arange(batch.shape[1]) < batch.lengths[:, None])[:, None, None]}
        return {}


class Unpacked(NamedTuple):
    batch: Sequences | None
    gave_steps: bool = False
    memory: Memory | None = None


class OverTime(Wrapper):
    """A wrapper that lets a layer written for (N, T, D) run on packed tokens.

    Inside blocks and models, layers get packed tokens (R, D), which are the real tokens of all the sequences, end to
    end. Wrap any layer of your own that mixes time steps and expects (N, T, D). The wrapper unpacks the tokens, with
    zeros as padding at the end of each sequence, and packs the result again.

    ::

        y = pack(layer(unpack(x)))

    Parameters
    ----------
    layer : Layer
        A layer that takes (N, T, D) or ids (N, T). It returns (N, T, H), or (N, H) if it pools. If its `forward` has a
        `lengths` parameter, it gets the lengths (N,). Otherwise, if it has a `mask` parameter, it gets a boolean array
        (N, 1, 1, T) that is true at the real tokens.
    train_flg : bool, default True
        Passed to `layer`, if its `forward` takes it.

    Notes
    -----
    A model that contains this wrapper decodes without a KV cache, so it reads the whole sequence again for each token.
    :doc:`/docs/extending` shows how to write a layer that uses the cache.

    Examples
    --------
    >>> class RunningSum(fastseq.Layer):
    ...     def forward(self, xs):
    ...         return xs.cumsum(axis=1)
    ...
    ...     def backward(self, dout):
    ...         return dout[:, ::-1].cumsum(axis=1)[:, ::-1]
    >>> seq = fastseq.Sequences([3, 2])  # two sequences, of 3 and 2 tokens
    >>> fastseq.OverTime(RunningSum()).forward(np.ones((5, 1)), seq=seq).ravel()
    array([1., 2., 3., 1., 2.])
    """

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Run the layer on the unpacked batch.

        Parameters
        ----------
        x : array of shape (R, D), or int array of shape (R,)
            Packed tokens, or their ids.
        seq : Sequences, optional
            Says where each sequence lies. Without it, the layer gets `x` unchanged.

        Returns
        -------
        array of shape (R, H), or (N, H) if the layer pools
        """
        batch = None if seq is None else checked_seq(seq)._left_aligned()
        xs = x if batch is None else _unpacked(batch, checks.array("x", x))
        out = self.call(self.layer, xs, **self._padding_of(batch))
        gave_steps = getattr(out, "ndim", 0) == 3
        self.save_for_backward(Unpacked(batch, gave_steps))
        return batch.pack(out) if batch is not None and gave_steps else out

    def backward(self, dout: ArrayLike) -> Array | None:
        """Fill `grads`, and return the gradient of `x`, given `dout` of the output's shape.

        The result is None if the wrapped layer's is, as for an embedding.
        """
        last: Unpacked = self.saved_for_backward()
        if last.batch is None:
            return self.layer.backward(dout)
        if last.gave_steps:
            dout = last.batch.unpack(checks.floats("dout", dout, (last.batch.rows, "H")))
        dxs = self.layer.backward(dout)
        return dxs if dxs is None else last.batch.pack(dxs)


def _unpacked(batch: Sequences, x: Array) -> Array:
    if x.dtype.kind == "f":
        return batch.unpack(x)
    ids = np.zeros(batch.shape, np.int64)
    ids.flat[batch._indices] = to_cpu(checks.integers("x", x, (batch.rows,)))
    return ids


class CrossAttention(Wrapper):
    """A wrapper that makes an attention layer attend to the encoder's output, in a decoder block of your own.

    The encoder's output is ``seq.memory``, a `Memory`. Its gradient is added to that object, so `backward` returns only
    the gradient of `x`.

    ::

        y = layer(x, seq.memory)

    Parameters
    ----------
    layer : Layer
        The attention layer. How it is called depends on the parameters of its `forward`:

        - If it takes `seq`, as `MultiHeadAttention` does, it gets packed tokens. It also gets the `Memory` as `memory`,
          if it has that parameter.
        - Otherwise it is called as ``forward(xs, memory)``, with the shapes (N, T, D) and (N, S, D), and its `backward`
          must return both gradients. If the memory is padded, it must take `lengths` (N,) or `mask` (N, 1, 1, S).
          The book's `TimeAttention` gets the two inputs in its own order.
    train_flg : bool, default True
        Passed to `layer`, if its `forward` takes it.

    Notes
    -----
    An attention layer that is causal, or that has a `score_bias`, cannot attend to a memory while decoding from a KV
    cache.
    """

    @property
    def uses_cache(self) -> bool:  # type: ignore[override]
        """Whether the wrapped layer takes `seq`, which it must for decoding from a KV cache."""
        return "seq" in keywords_of(self.layer)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Map packed tokens `x` (R, D) to (R, D). `seq` is required, and must have a `memory`."""
        memory = None if seq is None else checked_seq(seq).memory
        if seq is None or memory is None:
            raise ValueError("seq must be given, and have a memory to attend to")
        keywords = keywords_of(self.layer)
        if "seq" in keywords:
            reads = memory._reads
            options: dict[str, Any] = {"memory": memory} if "memory" in keywords else {}
            out = self.call(self.layer, x, seq=seq, **options)
            if memory._reads == reads and seq.cache is None:
                raise ValueError(
                    f"{type(self.layer).__name__} is the cross-attention, but never read the memory; "
                    "wrap the attention inside it in CrossAttention"
                )
            self.save_for_backward(Unpacked(None))
            return out
        batch = seq._left_aligned()
        keys = memory.seq._left_aligned()
        if keys.padded and not keywords & {"lengths", "mask"}:
            raise ValueError(f"the memory is padded, so {type(self.layer).__name__}.forward must take lengths or mask")
        xs = batch.unpack(x)
        out = self.call(self.layer, *self._in_its_order([xs, keys.unpack(memory.rows)]), **self._padding_of(keys))
        self.save_for_backward(Unpacked(batch, True, memory))
        return batch.pack(checked_result(self.layer, "forward", out, (*batch.shape, "H"), xs))

    def _in_its_order(self, pair: Sequence[Array]) -> Sequence[Array]:
        """Swap the pair for the book's `TimeAttention`, which takes the encoder's hidden states first."""
        return pair[::-1] if "hs_enc" in keywords_of(self.layer) else pair

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, add to the memory's gradient, and return the gradient of `x`, given `dout` (R, D)."""
        last: Unpacked = self.saved_for_backward()
        if last.batch is None or last.memory is None:
            return self.layer.backward(dout)
        dxs, dmemory = self._in_its_order(self.layer.backward(last.batch.unpack(dout)))
        last.memory.add_gradient(last.memory.seq._left_aligned().pack(dmemory))
        return last.batch.pack(dxs)
