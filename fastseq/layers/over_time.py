"""Wrappers that let a layer over (N, T, D) work on packed rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.base import Layer
from fastseq.layers.protocol.calling import call, keywords_of, lacks_seq, result_of
from fastseq.layers.sequences import Memory, Sequences, checked_seq


class Wrapper(Layer):
    def __init__(self, layer: Any, train_flg: bool = True) -> None:
        """`train_flg` goes to a layer whose forward names it."""
        super().__init__()
        checks.layer("layer", layer)
        self.layer = layer
        self.train_flg = train_flg

    def _options(self, keys: Sequences | None) -> dict[str, Any]:
        """Whichever the layer takes of `train_flg`, and of the `lengths` or else the `mask` of the batch."""
        keywords = keywords_of(self.layer)
        options: dict[str, Any] = {"train_flg": self.train_flg} if "train_flg" in keywords else {}
        if keys is not None:
            if "lengths" in keywords:
                options["lengths"] = keys.lengths
            elif "mask" in keywords:
                options["mask"] = (np.arange(keys.shape[1]) < keys.lengths[:, None])[:, None, None]
        return options

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layer})"


class Unpacked(NamedTuple):
    batch: Sequences | None
    gave_steps: bool = False
    memory: Memory | None = None


class OverTime(Wrapper):
    """Runs a layer that mixes steps, and takes (N, T, D), among layers that pass packed rows along.

    Padding is zeros at the end of each sequence. A forward that names `lengths` is told where that starts, and one that
    names `mask` gets (N, 1, 1, T). A model that holds this decodes without a cache.
    """

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(R, D) or ids (R,) -> (R, H), or (N, H) if the layer pools. Without `seq`, it gets x as it is."""
        batch = None if seq is None else checked_seq(seq)._closed_up()
        xs = x if batch is None else _unpacked(batch, checks.array("x", x))
        out = call(self.layer, xs, **self._options(batch))
        gave_steps = getattr(out, "ndim", 0) == 3
        self._keep(Unpacked(batch, gave_steps), [self.layer])
        return batch.pack(out) if batch is not None and gave_steps else out

    def backward(self, dout: ArrayLike) -> Array | None:
        saved: Unpacked = self._recall(parts_now=[self.layer])
        if saved.batch is None:
            return self.layer.backward(dout)
        if saved.gave_steps:
            dout = saved.batch.unpack(checks.floats("dout", dout, (saved.batch.rows, "H")))
        dxs = self.layer.backward(dout)
        return dxs if dxs is None else saved.batch.pack(dxs)


def _unpacked(batch: Sequences, rows: Array) -> Array:
    if rows.dtype.kind == "f":
        return batch.unpack(rows)
    ids = np.zeros(batch.shape, np.int64)
    ids.flat[batch._places] = to_cpu(checks.integers("x", rows, (batch.rows,)))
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
            options = self._options(None) | ({"memory": memory} if "memory" in keywords else {})
            reads = memory._reads
            out = call(self.layer, x, seq=seq, **options)
            if memory._reads == reads and seq.cache is None:
                raise ValueError(
                    f"{type(self.layer).__name__} stands where the memory is attended to, but never read it; "
                    "wrap the attention inside it in CrossAttention"
                )
            self._keep(Unpacked(None), [self.layer])
            return out
        batch = seq._closed_up()
        keys = memory.seq._closed_up()
        if keys.padded and not keywords & {"lengths", "mask"}:
            raise ValueError(f"the memory is padded, so {type(self.layer).__name__}.forward must take lengths or mask")
        xs = batch.unpack(x)
        out = call(self.layer, *self._in_its_order([xs, keys.unpack(memory.rows)]), **self._options(keys))
        self._keep(Unpacked(batch, True, memory), [self.layer])
        return batch.pack(result_of(self.layer, "forward", out, (*batch.shape, "H"), xs))

    def _in_its_order(self, pair: Sequence[Array]) -> Sequence[Array]:
        """The book's `TimeAttention` takes the encoder's states first."""
        return pair[::-1] if "hs_enc" in keywords_of(self.layer) else pair

    def backward(self, dout: ArrayLike) -> Array:
        saved: Unpacked = self._recall(parts_now=[self.layer])
        if saved.batch is None or saved.memory is None:
            return self.layer.backward(dout)
        dxs, dmemory = self._in_its_order(self.layer.backward(saved.batch.unpack(dout)))
        saved.memory.add_gradient(saved.memory.seq._closed_up().pack(dmemory))
        return saved.batch.pack(dxs)


def for_rows(part: Any, train_flg: bool) -> Any:
    """The part, wrapped if it is known to need (N, T, D)."""
    return OverTime(part, train_flg) if lacks_seq(part) else part
