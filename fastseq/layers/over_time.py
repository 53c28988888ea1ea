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
        """`train_flg` goes to a layer whose forward names it."""
        checks.layer("layer", layer)
        self.layer = layer
        self.train_flg = train_flg

    def _padding_of(self, batch: Sequences | None) -> dict[str, Any]:
        """The batch's `lengths` or else its `mask`, if the layer takes either."""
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
    """Runs a layer that mixes steps, and takes (N, T, D), among layers that pass packed tokens along.

    Padding is zeros at the end of each sequence. A forward that names `lengths` is told where that starts, and one that
    names `mask` gets (N, 1, 1, T). A model that holds this decodes without a KV cache.
    """

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(R, D) or ids (R,) -> (R, H), or (N, H) if the layer pools. Without `seq`, it gets x as it is."""
        batch = None if seq is None else checked_seq(seq)._left_aligned()
        xs = x if batch is None else _unpacked(batch, checks.array("x", x))
        out = self.call(self.layer, xs, **self._padding_of(batch))
        gave_steps = getattr(out, "ndim", 0) == 3
        self.save_for_backward(Unpacked(batch, gave_steps))
        return batch.pack(out) if batch is not None and gave_steps else out

    def backward(self, dout: ArrayLike) -> Array | None:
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
    """Points an attention layer at `seq.memory`, and adds the memory's gradient there.

    A layer that takes `seq` gets the `Memory` as `memory`, if it names that too. Any other is called as
    `forward(xs, memory)` on (N, T, D) and (N, S, D), with the memory's `lengths` or `mask`, and returns both gradients.
    """

    @property
    def uses_cache(self) -> bool:  # type: ignore[override]
        return "seq" in keywords_of(self.layer)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(R, D) -> (R, D)"""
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
        """The book's `TimeAttention` takes the encoder's hidden states first."""
        return pair[::-1] if "hs_enc" in keywords_of(self.layer) else pair

    def backward(self, dout: ArrayLike) -> Array:
        last: Unpacked = self.saved_for_backward()
        if last.batch is None or last.memory is None:
            return self.layer.backward(dout)
        dxs, dmemory = self._in_its_order(self.layer.backward(last.batch.unpack(dout)))
        last.memory.add_gradient(last.memory.seq._left_aligned().pack(dmemory))
        return last.batch.pack(dxs)
