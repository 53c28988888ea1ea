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
    """A layer made of residual connections. Dropout is applied to the output of each branch."""

    train_flg: Any = SharedTrainFlag()
    _gathers_weights = True

    def __init__(self, dropout: float, pre_norm: bool, seed: int | None) -> None:
        super().__init__("dropout", dropout, seed)
        self.pre_norm = checks.flag("pre_norm", pre_norm)

    def residual(self, layer: AnyLayer, norm: Any, x: Array, seq: Sequences | None) -> tuple[Array, Branch]:
        """Apply one residual connection to `x` (R, D). Return the result, and what `residual_backward` needs.

        :meta private:
        """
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
        """Return the gradient of `x`.

        The branch gets a copy of the gradient, because a layer in the book's style may overwrite it.

        :meta private:
        """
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
    """A residual connection around any layer, with an optional norm and dropout.

    ::

        y = x + dropout(layer(norm(x)))    by default
        y = norm(x + dropout(layer(x)))    with pre_norm=False

    Parameters
    ----------
    layer : layer
        The branch. It must keep the shape of its input. It receives packed tokens (R, D), as explained in
        :doc:`/docs/extending`.
    norm : layer, optional
        Usually a `LayerNorm` or an `RMSNorm`.
    dropout : float, default 0.0
        The dropout probability of the branch's output, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    pre_norm : bool, default True
        Whether the norm comes before the layer, instead of after the addition.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.

    Attributes
    ----------
    train_flg : bool
        Whether dropout is on. Assigning to it sets the flag of every layer inside.

    Examples
    --------
    >>> residual = fastseq.Residual(fastseq.Scale(2.0))
    >>> residual.forward(np.array([[[1.0, 2.0]]]))
    array([[[3., 6.]]])
    """

    uses_cache = True
    replayable = True
    tokenwise = True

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
        """Apply the residual connection to a batch of sequences.

        Parameters
        ----------
        xs : array of shape (N, T, D)
        lengths : int array of shape (N,), optional
            The number of real tokens in each sequence. The padding after them is skipped: it costs no work, has no
            effect, and gives zeros in the output.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result. Do not also pass `lengths`.
        needs_dx : bool, default True
            If false, `backward` returns None in place of the gradient of `xs`.

        Returns
        -------
        array of shape (N, T, D)
        """
        refuse_repeats([self.layer, self.norm])
        x, packing = pack_batch(xs, lengths, seq)
        self.save_for_backward(None)
        out, branch = self.residual(self.layer, self.norm, x, packing.seq)
        self.save_for_backward((branch, packing, needs_dx))
        return packing.unpack(out)

    def backward(self, dout: ArrayLike) -> Any:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape."""
        branch, packing, needs_dx = self.saved_for_backward()
        dx = self.residual_backward(branch, packing.pack_gradient(dout))
        return packing.unpack_gradient(dx if needs_dx else None)
