"""Residual connections, with their norm and dropout."""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, DropoutMask
from fastseq.layers.base import backward_through
from fastseq.layers.declarations import fuses
from fastseq.layers.dropout import DropoutLayer, dropped
from fastseq.layers.helpers import Like, add, checked_result
from fastseq.layers.modes import SharedTrainFlag
from fastseq.layers.reuse import refuse_repeats
from fastseq.layers.sequences import Sequences, pack_batch
from fastseq.layers.tree import AnyLayer


class Branch(NamedTuple):
    """What the backward pass of one residual connection needs."""

    layer: Any
    norm: Any
    mask: DropoutMask | None
    is_pre_norm: bool
    is_fused: bool  # whether the norm's kernel also does the addition
    out: Like


class ResidualLayer(DropoutLayer):
    """A layer made of residual connections. Its dropout falls on the output of each branch."""

    train_flg: Any = SharedTrainFlag()
    _gathers_weights = True

    def __init__(self, dropout: float, pre_norm: bool, seed: int | None) -> None:
        super().__init__("dropout", dropout, seed)
        self.pre_norm = checks.flag("pre_norm", pre_norm)

    def residual(self, layer: AnyLayer, norm: Any, x: Array, seq: Sequences | None) -> tuple[Array, Branch]:
        """(R, D) -> (R, D): x + dropout(layer(norm(x))), or without `pre_norm` norm(x + dropout(layer(x)))"""
        is_fused = fuses(norm, "residual")
        if not self.pre_norm:
            branch = self.call(layer, x, seq=seq)
        elif is_fused:
            normed = norm.forward(x, seq=seq)
            x = x.astype(normed.dtype, copy=False)
            branch = self.call(layer, normed, seq=seq, remake=norm.last_output)
        else:
            normed = checked_result(norm, "forward", self.call(norm, x, seq=seq), x.shape, x)
            branch = self.call(layer, normed, seq=seq)
        branch = checked_result(layer, "forward", branch, x.shape, x)
        mask = self._new_mask()

        if self.pre_norm:
            out = backend_for(x).add_dropped(x, branch, mask)
        elif is_fused:
            out = norm.forward(branch, seq=seq, residual=x, dropout=mask)
        else:
            total = backend_for(x).add_dropped(x, branch, mask)
            out = checked_result(norm, "forward", self.call(norm, total, seq=seq), x.shape, x)
        return out, Branch(layer, norm, mask, self.pre_norm, is_fused, Like.of(out))

    def residual_backward(self, branch: Branch, dout: ArrayLike) -> Array:
        """-> dx. The branch gets a copy of the gradient, since a layer in the book's style may overwrite it."""
        layer, norm, mask, is_pre_norm, is_fused, out = branch
        dout = out.checked("dout", dout)
        if is_pre_norm:
            dnormed = checked_result(layer, "backward", layer.backward(dropped(dout, mask)), dout.shape, dout)
            if is_fused:
                return norm.backward(dnormed, plus=dout)
            return add(dout, checked_result(norm, "backward", backward_through(dnormed, norm), dout.shape, dout))
        if is_fused:
            dbranch, dx = norm.backward(dout)
        else:
            dx = checked_result(norm, "backward", backward_through(dout, norm), dout.shape, dout)
            dbranch = dropped(dx, mask)
        return add(dx, checked_result(layer, "backward", layer.backward(dbranch), dout.shape, dout))


class Residual(ResidualLayer):
    """x + dropout(layer(norm(x))), or without `pre_norm` norm(x + dropout(layer(x))). The norm may be None."""

    uses_cache = True
    replayable = True

    def __init__(
        self,
        layer: AnyLayer,
        norm: AnyLayer | None = None,
        dropout: float = 0.0,
        pre_norm: bool = True,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        checks.layer("layer", layer)
        if norm is not None:
            checks.layer("norm", norm)
        refuse_repeats([layer, norm])
        self.layer = layer
        self.norm = norm

    def forward(
        self, xs: ArrayLike, lengths: ArrayLike | None = None, *, seq: Sequences | None = None, needs_dx: bool = True
    ) -> Array:
        """(N, T, D) -> (N, T, D), or with `seq` (R, D) -> (R, D). Padding costs no work, and gives zeros."""
        refuse_repeats([self.layer, self.norm])
        x, packing = pack_batch(xs, lengths, seq)
        self.save_for_backward(None)
        out, branch = self.residual(self.layer, self.norm, x, packing.seq)
        self.save_for_backward((branch, packing, needs_dx))
        return packing.unpack(out)

    def backward(self, dout: ArrayLike) -> Any:
        branch, packing, needs_dx = self.saved_for_backward()
        dx = self.residual_backward(branch, packing.pack_gradient(dout))
        return packing.unpack_gradient(dx if needs_dx else None)
