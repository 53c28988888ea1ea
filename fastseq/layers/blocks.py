"""The standard Transformer blocks, and stacks of them. Any layer may replace any of their children."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.declarations import keywords_of
from fastseq.layers.fresh import Fresh
from fastseq.layers.over_time import CrossAttention
from fastseq.layers.residual import ResidualLayer
from fastseq.layers.reuse import refuse_repeats
from fastseq.layers.sequences import Sequences, pack_batch, pack_batch_and_memory
from fastseq.layers.sequential import BlockStack, Stack
from fastseq.layers.skipping import OnlyNeeded, can_skip_tokens
from fastseq.layers.tree import AnyLayer


class Block(ResidualLayer):
    def _hold(self, norms: Sequence[AnyLayer | None], **layers: AnyLayer) -> None:
        if not isinstance(norms, list | tuple) or len(norms) != len(layers):
            wanted = f"{len(layers)} LayerNorms or other layers"
            raise ValueError(f"norms must be a list of {wanted}, one for each of {', '.join(layers)}")
        for i, (name, layer) in enumerate(layers.items()):
            checks.layer(name, layer)
            if norms[i] is not None:
                checks.layer(f"norms[{i}]", norms[i])
        refuse_repeats([*layers.values(), *norms])
        vars(self).update(layers)
        self.norms: list[Any] = list(norms)
        self.train_flg = True  # which also sets it in the children

    @classmethod
    def create(
        cls,
        d_model: int,
        n_heads: int,
        d_ff: int,
        *,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: Activation = "relu",
        pre_norm: bool = False,
        causal: bool | None = None,
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """Create a block with new Glorot-uniform weights and `LayerNorm` layers.

        Parameters
        ----------
        d_model : int
            The width of the input and the output, D.
        n_heads : int
            The number of attention heads. It must divide `d_model`.
        d_ff : int
            The hidden width of the feed-forward layer, F.
        dropout : float, default 0.1
            The dropout probability of each branch's output.
        attention_dropout : float, default 0.0
            The dropout probability of the attention weights.
        activation : {"relu", "gelu", "gelu_tanh", "swish"} or layer, default "relu"
            The activation of the `FeedForward` layer.
        pre_norm : bool, default False
            Whether each norm comes before its layer, instead of after the residual addition.
        causal : bool, optional
            Whether self-attention is causal. By default it is in a `DecoderBlock`, and is not in an `EncoderBlock`.
        dtype : dtype, default np.float32
            The float type of the weights. Use ``np.float64`` for gradient checks.

        Returns
        -------
        EncoderBlock or DecoderBlock
        """
        is_decoder = issubclass(cls, DecoderBlock)
        fresh = Fresh(d_model, dtype=dtype)
        layers: list[Any] = [fresh.attention(n_heads, is_decoder if causal is None else causal, attention_dropout)]
        if is_decoder:
            layers.append(fresh.attention(n_heads, False, attention_dropout))
        layers.append(fresh.feed_forward(d_ff, activation))
        kind: Any = cls
        return kind(*layers, [fresh.norm() for _ in layers], dropout, pre_norm)


class EncoderBlock(Block):
    """A Transformer block: self-attention and then a feed-forward layer, each in a residual connection.

    For each of the two layers and its norm, the block computes::

        x = norm(x + dropout(layer(x)))    by default
        x = x + dropout(layer(norm(x)))    with pre_norm

    Use `create` for a block with new weights. With causal attention, this is also the block of a model such as `GPT`.

    Parameters
    ----------
    attention : layer
        Usually a `MultiHeadAttention`, but any layer will do.
    feed_forward : layer
        Usually a `FeedForward` or a `GatedFeedForward`, but any layer will do.
    norms : list of two layers
        The norm of `attention` and that of `feed_forward`. Either may be None.
    dropout : float, default 0.0
        The dropout probability of each branch's output, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    pre_norm : bool, default False
        Whether each norm comes before its layer, instead of after the residual addition.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.

    Attributes
    ----------
    train_flg : bool
        Whether dropout is on. Assigning to it sets the flag of every layer inside.

    See Also
    --------
    EncoderStack : Several blocks in sequence.
    Residual : A single residual connection, for building other blocks.

    Notes
    -----
    `params` lists the weights of each layer, followed by those of its norm.

    Examples
    --------
    >>> block = fastseq.EncoderBlock.create(d_model=16, n_heads=4, d_ff=32)
    >>> out = block.forward(np.random.randn(2, 5, 16), lengths=[5, 3])
    >>> out.shape
    (2, 5, 16)
    >>> bool(out[1, 3:].any())  # padding gives zeros
    False
    """

    uses_cache = True
    replayable = True
    tokenwise = True
    fuses = frozenset({"needed"})
    _child_order = "attention", "norms.0", "feed_forward", "norms.1"  # the order of `params`, and of older weight files
    attention: Any
    feed_forward: Any

    def __init__(
        self,
        attention: AnyLayer,
        feed_forward: AnyLayer,
        norms: Sequence[AnyLayer | None],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        self._hold(norms, attention=attention, feed_forward=feed_forward)

    def forward(
        self,
        xs: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
        needs_dx: bool = True,
        needed: Sequences | None = None,
    ) -> Array:
        """Apply the block to a batch of sequences.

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

        Other Parameters
        ----------------
        needed : Sequences, optional
            For the built-in models. It says which of the packed tokens will be read. The output of the others is
            undefined, because they may skip the feed-forward layer.
        """
        attention_norm, feed_forward_norm = self.norms
        refuse_repeats([self.attention, self.feed_forward, *self.norms])
        x, packing = pack_batch(xs, lengths, seq)
        self.save_for_backward(None)
        x, attention = self.residual(self.attention, attention_norm, x, packing.seq)
        layer = self.feed_forward
        if needed is not None and can_skip_tokens(self.feed_forward, feed_forward_norm):
            layer = OnlyNeeded(self.feed_forward, needed)
        x, feed_forward = self.residual(layer, feed_forward_norm, x, packing.seq)
        self.save_for_backward((attention, feed_forward, packing, needs_dx))
        return packing.unpack(x)

    def backward(self, dout: ArrayLike) -> Any:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape."""
        attention, feed_forward, packing, needs_dx = self.saved_for_backward()
        dx = packing.pack_gradient(dout)
        dx = self.residual_backward(feed_forward, dx)
        dx = self.residual_backward(attention, dx)
        return packing.unpack_gradient(dx if needs_dx else None)


class DecoderBlock(Block):
    """A Transformer decoder block: self-attention, cross-attention to an encoder's output, and a feed-forward layer.

    For each of the three layers and its norm, the block computes::

        x = norm(x + dropout(layer(x)))    by default
        x = x + dropout(layer(norm(x)))    with pre_norm

    Use `create` for a block with new weights.

    Parameters
    ----------
    attention : layer
        The self-attention, usually a causal `MultiHeadAttention`.
    cross_attention : layer
        The attention to the memory. It is called through `CrossAttention`, which describes the layers that fit.
    feed_forward : layer
        Usually a `FeedForward` or a `GatedFeedForward`, but any layer will do.
    norms : list of three layers
        The norms of the three layers, in that order. Any of them may be None.
    dropout : float, default 0.0
        The dropout probability of each branch's output, applied while `train_flg` is true. It is kept as the attribute
        `dropout_ratio`.
    pre_norm : bool, default False
        Whether each norm comes before its layer, instead of after the residual addition.
    seed : int, optional
        Gives dropout its own random generator. By default, dropout follows ``np.random.seed``.

    Attributes
    ----------
    train_flg : bool
        Whether dropout is on. Assigning to it sets the flag of every layer inside.

    See Also
    --------
    DecoderStack : Several blocks in sequence.
    EncoderBlock : The same without cross-attention.

    Notes
    -----
    `params` lists the weights of each layer, followed by those of its norm.
    """

    _child_order = "attention", "norms.0", "cross_attention", "norms.1", "feed_forward", "norms.2"
    attention: Any
    cross_attention: Any
    feed_forward: Any

    def __init__(
        self,
        attention: AnyLayer,
        cross_attention: AnyLayer,
        feed_forward: AnyLayer,
        norms: Sequence[AnyLayer | None],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        self._hold(norms, attention=attention, cross_attention=cross_attention, feed_forward=feed_forward)

    @property
    def uses_cache(self) -> bool:  # type: ignore[override]
        """Whether the block can decode from a `Cache`, which needs a `cross_attention` that takes `seq`."""
        return "seq" in keywords_of(self.cross_attention)

    def forward(
        self,
        xs: ArrayLike,
        memory: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        memory_lengths: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
        needs_dx: bool = True,
    ) -> Array:
        """Apply the block to a batch of sequences, attending to `memory`.

        Parameters
        ----------
        xs : array of shape (N, T, D)
            The target sequences.
        memory : array of shape (N, S, D)
            The encoder's output. It is required unless `seq` is given.
        lengths : int array of shape (N,), optional
            The number of real tokens in each target. Padding costs no work, has no effect, and gives zeros.
        memory_lengths : int array of shape (N,), optional
            The number of real tokens in each sequence of `memory`.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result. The memory is then
            ``seq.memory``, so do not pass `memory`, `lengths` or `memory_lengths`.
        needs_dx : bool, default True
            If false, `backward` returns None in place of the gradient of `xs`.

        Returns
        -------
        array of shape (N, T, D)
        """
        attention_norm, cross_attention_norm, feed_forward_norm = self.norms
        refuse_repeats([self.attention, self.cross_attention, self.feed_forward, *self.norms])
        to_memory = CrossAttention(self.cross_attention, self.train_flg)
        x, packing = pack_batch_and_memory(xs, memory, lengths, memory_lengths, seq)
        self.save_for_backward(None)
        x, attention = self.residual(self.attention, attention_norm, x, packing.seq)
        x, cross_attention = self.residual(to_memory, cross_attention_norm, x, packing.seq)
        x, feed_forward = self.residual(self.feed_forward, feed_forward_norm, x, packing.seq)
        self.save_for_backward((attention, cross_attention, feed_forward, packing, needs_dx))
        return packing.unpack(x)

    def backward(self, dout: ArrayLike) -> Any:
        """Fill `grads`, and return ``(dxs, dmemory)`` given `dout`, which has the shape of `xs`.

        If `forward` was given `seq`, the result is ``dxs`` alone, because ``seq.memory`` accumulates its own gradient.
        """
        attention, cross_attention, feed_forward, packing, needs_dx = self.saved_for_backward()
        dx = packing.pack_gradient(dout)
        dx = self.residual_backward(feed_forward, dx)
        dx = self.residual_backward(cross_attention, dx)
        dx = self.residual_backward(attention, dx)
        return packing.unpack_gradient(dx if needs_dx else None)


class TransformerStack(BlockStack):
    _block_class: ClassVar[type[Block]]

    def __init__(self, blocks: Sequence[AnyLayer], final_norm: AnyLayer | None = None) -> None:
        super().__init__(blocks, final_norm)
        self.train_flg = True  # which also sets it in the blocks

    @classmethod
    def create(cls, n_layers: int, d_model: int, n_heads: int, d_ff: int, **options: Any) -> Self:
        """Create a stack of blocks with new weights.

        If the blocks are pre-norm, the stack gets a `LayerNorm` as its final norm.

        Parameters
        ----------
        n_layers : int
            The number of blocks.
        d_model : int
            The width of the input and the output, D.
        n_heads : int
            The number of attention heads. It must divide `d_model`.
        d_ff : int
            The hidden width of the feed-forward layer, F.
        **options
            Any other options of `EncoderBlock.create`, such as `dropout` and `pre_norm`.

        Returns
        -------
        EncoderStack or DecoderStack
        """
        count = checks.whole_number("n_layers", n_layers, 1)
        blocks = [cls._block_class.create(d_model, n_heads, d_ff, **options) for _ in range(count)]
        fresh = Fresh(d_model, dtype=options.get("dtype", np.float32))
        return cls(blocks, fresh.norm() if blocks[0].pre_norm else None)


class EncoderStack(TransformerStack, Stack):
    """A Transformer encoder: a `Stack` of `EncoderBlock` layers.

    Use `create` for a stack with new weights. ::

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

    Examples
    --------
    >>> encoder = fastseq.EncoderStack.create(n_layers=2, d_model=16, n_heads=4, d_ff=32)
    >>> encoder.forward(np.random.randn(2, 5, 16), lengths=[5, 3]).shape
    (2, 5, 16)
    """

    _block_class = EncoderBlock


class DecoderStack(TransformerStack):
    """A Transformer decoder: a stack of blocks that all attend to an encoder's output.

    Use `create` for a stack of `DecoderBlock` layers with new weights. In a block of your own, use `CrossAttention` to
    attend to the memory. ::

        y = final_norm(blocks[-1](... blocks[0](xs, memory) ..., memory))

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

    Examples
    --------
    >>> decoder = fastseq.DecoderStack.create(n_layers=2, d_model=16, n_heads=4, d_ff=32)
    >>> out = decoder.forward(np.random.randn(2, 5, 16), memory=np.random.randn(2, 7, 16))
    >>> dxs, dmemory = decoder.backward(np.ones_like(out))
    >>> dxs.shape, dmemory.shape
    ((2, 5, 16), (2, 7, 16))
    """

    uses_cache = True
    _block_class = DecoderBlock

    def forward(
        self,
        xs: ArrayLike,
        memory: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        memory_lengths: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
        needs_dx: bool = True,
    ) -> Array:
        """Apply the blocks in order, each attending to `memory`, and then the final norm.

        Parameters
        ----------
        xs : array of shape (N, T, D)
            The target sequences.
        memory : array of shape (N, S, D)
            The encoder's output. It is required unless `seq` is given.
        lengths : int array of shape (N,), optional
            The number of real tokens in each target. Padding costs no work, has no effect, and gives zeros.
        memory_lengths : int array of shape (N,), optional
            The number of real tokens in each sequence of `memory`.
        seq : Sequences, optional
            If given, `xs` holds packed tokens of shape (R, D), and so does the result. The memory is then
            ``seq.memory``, so do not pass `memory`, `lengths` or `memory_lengths`.
        needs_dx : bool, default True
            If false, `backward` returns None in place of the gradient of `xs`, and skips the lower layers that it
            does not need to reach.

        Returns
        -------
        array of shape (N, T, D)
        """
        x, packing = pack_batch_and_memory(xs, memory, lengths, memory_lengths, seq)
        return self._forward_packed(x, packing, needs_dx)
