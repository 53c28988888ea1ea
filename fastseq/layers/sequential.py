"""Containers that run layers in order: `Sequential`, and the stacks of Transformer blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.base import Layer, needs_backward
from fastseq.layers.declarations import are_tokenwise, can_use_cache, fused_arguments
from fastseq.layers.helpers import Like, copied
from fastseq.layers.modes import SharedTrainFlag, no_backward, saves_for_backward
from fastseq.layers.recompute import Recompute
from fastseq.layers.reuse import refuse_repeats
from fastseq.layers.sequences import Packing, Sequences, pack_batch
from fastseq.layers.tree import AnyLayer


class InTurnPass(NamedTuple):
    layers: Sequence[AnyLayer]  # those that backward has to reach
    out: Like | None
    needs_dx: bool


class InTurn(Layer):
    """The loop that `Sequential` and the stacks share."""

    train_flg: Any = SharedTrainFlag()
    _gathers_weights = True

    def _forward_in_turn(
        self, layers: Sequence[AnyLayer], x: Any, seq: Sequences | None, needs_dx: bool, needed: Sequences | None = None
    ) -> tuple[Any, InTurnPass]:
        """`needed` goes to the last layer that mixes tokens, since those after it cannot spread what it leaves out."""
        options: list[dict[str, Any]] = [{} for _ in layers]
        for i in reversed(range(len(layers))) if needed is not None else ():
            if not are_tokenwise(layers[i]):
                options[i] = fused_arguments(layers[i], needed=needed)
                break
        self.save_for_backward(None)
        given = x
        first = 0  # the lowest layer that backward has to reach
        goes_through = needs_dx or (seq is not None and seq.memory is not None and seq.memory.needs_gradient)
        if saves_for_backward():
            if not goes_through:
                first = next((i for i, layer in enumerate(layers) if needs_backward(layer)), len(layers))
            refuse_repeats(layers[first:])
        if first:
            with no_backward():
                for i in range(first):
                    x = self.call(layers[i], x, seq=seq, needs_dx=False, **options[i])
        for i in range(first, len(layers)):
            x = self.call(layers[i], x, seq=seq, needs_dx=goes_through or i > first, **options[i])
        if x is given and is_array(x):
            x = x.copy() if x.dtype.kind != "f" else copied(x)
        return x, InTurnPass(layers[first:], Like.of(x) if is_array(x) and x.dtype.kind == "f" else None, needs_dx)

    def _backward_in_turn(self, last: InTurnPass, dout: Any) -> Any:
        dx = dout if last.out is None else last.out.checked("dout", dout)
        for layer in reversed(last.layers):
            if dx is None:
                raise TypeError(f"{type(layer).__name__} got no gradient: the backward above it returned None")
            dx = layer.backward(dx)
        if not last.needs_dx:
            return None
        return dout.copy() if dx is dout and is_array(dout) else dx


class Sequential(InTurn):
    """A container that runs any layers in order, and runs their backward passes in reverse.

    ::

        y = layers[-1](... layers[1](layers[0](x)))

    Parameters
    ----------
    *layers : layer
        Any objects with `forward`, `backward`, `params` and `grads`. To use a layer more than once, wrap each use in a
        `Reuse`.
    train_flg : bool, default True
        Passed to each layer whose `forward` has a parameter of this name. Assigning to the attribute later sets the
        flag of every layer inside.

    Attributes
    ----------
    layers : list
        The layers. You may edit this list.

    See Also
    --------
    Stack : A container that also takes `lengths`, and skips the padding.

    Examples
    --------
    >>> fresh = fastseq.Fresh(8)
    >>> net = fastseq.Sequential(fresh.affine(8, 16), fastseq.ReLU(), fresh.affine(16, 3))
    >>> y = net.forward(np.random.randn(5, 8))
    >>> y.shape
    (5, 3)
    >>> net.backward(np.ones_like(y)).shape
    (5, 8)
    """

    uses_cache = True
    replayable = True
    tokenwise = True

    def __init__(self, *layers: AnyLayer, train_flg: bool = True) -> None:
        self.train_flg = train_flg
        for i, layer in enumerate(layers):
            checks.layer(f"layers[{i}]", layer)
        self.layers: list[Any] = list(layers)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, needs_dx: bool = True) -> Array:
        """Pass `x` through each layer in order.

        Parameters
        ----------
        x : array
            The input of the first layer.
        seq : Sequences, optional
            If given, `x` holds packed tokens (R, D) or ids (R,). It is passed on to each layer that takes it.
        needs_dx : bool, default True
            If false, `backward` stops at the lowest layer that trains, and returns None. The same happens if the first
            layer is an `Embedding`, a `TimeEmbedding` or a `TokenTable`, because ids have no gradient.

        Returns
        -------
        array
            The output of the last layer.
        """
        takes_ids = bool(self.layers) and getattr(self.layers[0], "takes_ids", False)
        out, last = self._forward_in_turn(self.layers, x, seq, needs_dx and not takes_ids)
        self.save_for_backward(last)
        return out

    def backward(self, dout: Any) -> Any:
        """Fill `grads`, and return the gradient of `x` given `dout`, which has the shape of the output."""
        return self._backward_in_turn(self.saved_for_backward(), dout)

    def can_use_cache(self, ragged: bool = False) -> bool:
        """Return whether every layer inside can decode from a `Cache`, given only the newest tokens.

        If `ragged` is true, the layers must also support sequences that get different numbers of new tokens.
        """
        return can_use_cache([self], ragged)


class BlockStack(InTurn):
    """Runs `blocks` in order, and then `final_norm` if there is one."""

    recompute = False  # gradient checkpointing: each block keeps only its input, and runs again in backward

    def __init__(self, blocks: Sequence[AnyLayer], final_norm: AnyLayer | None = None) -> None:
        self.train_flg = True
        if not isinstance(blocks, list | tuple) or not blocks:
            raise ValueError("blocks must be a list of one or more layers")
        for i, block in enumerate(blocks):
            checks.layer(f"blocks[{i}]", block)
        if final_norm is not None:
            checks.layer("final_norm", final_norm)
        refuse_repeats([*blocks, final_norm])
        self.blocks: list[Any] = list(blocks)
        self.final_norm: Any = final_norm

    def _forward_packed(self, x: Array, packing: Packing, needs_dx: bool, needed: Sequences | None = None) -> Array:
        layers = list(self.blocks)
        if self.recompute and saves_for_backward():
            refuse_repeats(layers)
            layers = [Recompute(block, self.train_flg) for block in layers]
        if self.final_norm is not None:
            layers.append(self.final_norm)
        out, last = self._forward_in_turn(layers, x, packing.seq, needs_dx, needed)
        if packing.was_batch and packing.seq is not None and len(out) != packing.seq.rows:
            raise ValueError(f"a {type(self).__name__} keeps every token, so a layer that pools goes after it")
        self.save_for_backward((last, packing))
        return packing.unpack(out)

    def backward(self, dout: ArrayLike) -> Any:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape.

        In a `DecoderStack` whose `memory` was given as an array, the result is ``(dxs, dmemory)``.
        """
        last, packing = self.saved_for_backward()
        return packing.unpack_gradient(self._backward_in_turn(last, packing.pack_gradient(dout)))


class Stack(BlockStack):
    """A stack of blocks, followed by an optional final norm.

    The stack drops the padding once, and runs all its blocks on packed tokens (R, D). Any layer can be a block, as
    explained in :doc:`/docs/extending`. A layer that pools over time must go after the stack, not inside it. ::

        y = final_norm(blocks[-1](... blocks[0](xs)))

    Parameters
    ----------
    blocks : list of layers
        One or more layers, each of which keeps the shape of its input.
    final_norm : layer, optional
        A norm that is applied after the last block.

    Attributes
    ----------
    recompute : bool
        Set it to True for gradient checkpointing. Each block then keeps only its input, and runs again during
        `backward`. A block that carries a state between calls is refused, and each `forward` allows one `backward`.
    train_flg : bool
        Whether dropout is on. Assigning to it sets the flag of every layer inside.

    See Also
    --------
    EncoderStack : A stack that can create standard Transformer blocks.
    DecoderStack : A stack whose blocks attend to an encoder's output.

    Examples
    --------
    >>> fresh = fastseq.Fresh(16)
    >>> blocks = [fastseq.Residual(layer, fresh.norm()) for layer in (fresh.attention(4), fresh.feed_forward(32))]
    >>> stack = fastseq.Stack(blocks, fresh.norm())
    >>> stack.forward(np.random.randn(2, 5, 16), lengths=[5, 3]).shape
    (2, 5, 16)
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    fuses = frozenset({"needed"})

    def forward(
        self,
        xs: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
        needs_dx: bool = True,
        needed: Sequences | None = None,
    ) -> Array:
        """Apply the blocks in order, and then the final norm.

        Parameters
        ----------
        xs : array of shape (N, T, D)
        lengths : int array of shape (N,), optional
            The number of real tokens in each sequence. The padding after them is skipped: it costs no work, has no
            effect, and gives zeros in the output.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result. Do not also pass `lengths`.
        needs_dx : bool, default True
            If false, `backward` stops at the lowest block that trains, and returns None.

        Returns
        -------
        array of shape (N, T, D)

        Other Parameters
        ----------------
        needed : Sequences, optional
            For the built-in models. It says which of the packed tokens will be read. The output of the others is
            undefined, because the last block may skip them.
        """
        x, packing = pack_batch(xs, lengths, seq)
        return self._forward_packed(x, packing, needs_dx, needed)
