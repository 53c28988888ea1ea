"""What all the Transformer models share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import on_gpu, to_cpu
from fastseq.layers.activation import activation_layer
from fastseq.layers.affine import Affine
from fastseq.layers.blocks import DecoderBlock, EncoderBlock
from fastseq.layers.declarations import fused_arguments, fuses
from fastseq.layers.dropout import TimeDropout
from fastseq.layers.fresh import Fresh
from fastseq.layers.helpers import derived
from fastseq.layers.modes import no_dropout
from fastseq.layers.output_loss import OutputLoss
from fastseq.layers.sequences import Sequences
from fastseq.layers.sequential import Sequential
from fastseq.layers.token_table import TiedLookup, TiedOutput, TokenTable
from fastseq.layers.tree import AnyLayer, layers_in
from fastseq.models.bases.base_model import BaseModel
from fastseq.models.bases.config import ModelConfig
from fastseq.weights.moving import to_gpu


def dropout_if(train_flg: object, model: object) -> AbstractContextManager[None]:
    """Return a context that switches all dropout off, or if `train_flg` is true leaves it to each layer's flag."""
    if isinstance(train_flg, list | tuple) or getattr(train_flg, "shape", ()) != ():
        raise TypeError("train_flg must be True or False, not a list or an array; check the order of the arguments")
    return nullcontext() if train_flg else no_dropout(model)


def rows_of(table: Any) -> int:
    """Return the number of ids in an embedding. A layer in the book's style lists its matrix first."""
    return len(table.W if hasattr(table, "W") else table.params[0])


def beside(like: Array, array: Array) -> Array:
    """Return the array, moved to the GPU if `like` is there."""
    return to_gpu(array) if on_gpu(like) else array


def refuse_gaps(real: Array) -> None:
    """Refuse a mask (N, T) with padding between real tokens, since packing them would change their distances."""
    if np.diff(real, prepend=False, append=False).sum(axis=1).max(initial=0) > 2:
        raise ValueError("mask has a gap inside a sequence; it may leave out only padding at the ends")


def plain_block(fresh: Fresh, config: Any, causal: bool, pre_norm: bool) -> EncoderBlock:
    """Return a block of multi-head attention and a feed-forward layer, each with a LayerNorm."""
    attention = fresh.attention(config.n_heads, causal, config.attention_dropout)
    feed_forward = fresh.feed_forward(config.d_ff, config.activation)
    return EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], config.dropout, pre_norm)


def plain_decoder_block(fresh: Fresh, config: Any, pre_norm: bool) -> DecoderBlock:
    """Return a block like `plain_block`'s, with causal attention and then cross-attention."""
    attention = fresh.attention(config.n_heads, True, config.attention_dropout)
    cross_attention = fresh.attention(config.n_heads, False, config.attention_dropout)
    feed_forward = fresh.feed_forward(config.d_ff, config.activation)
    norms = [fresh.norm() for _ in range(3)]
    return DecoderBlock(attention, cross_attention, feed_forward, norms, config.dropout, pre_norm)


def with_dropout(layer: Activation | AnyLayer, ratio: float) -> Activation | AnyLayer:
    """Return a layer or an activation, followed by dropout. Without dropout it stays as it is, and can be fused."""
    if not ratio:
        return layer
    return Sequential(activation_layer(layer) if isinstance(layer, str) else layer, TimeDropout(ratio))


class Model(BaseModel):
    """A model whose `config` holds the hyperparameters that it was built with."""

    config: Any
    train_flg = True  # dropout needs both this and the flag that a call is given
    _gathers_weights = True

    def architecture(self) -> dict[str, Any]:
        """Return the constructor's arguments that build a model like this one: the fields of `config`, as a dict."""
        return self.config.settings()


class TokenModel(Model):
    """A model whose `table` embeds ids. Without an `output_layer`, the same matrix also gives the logits."""

    table: Any
    output_layer: Any = None
    loss_layer: Any

    @derived
    def vocab_size(self) -> int:
        """The number of tokens in the embedding `table`, V."""
        return rows_of(self.table)

    def _call_last(self, layer: AnyLayer, x: Array, seq: Sequences, needs_dx: bool) -> Array:
        """Run the layer that gives the last hidden states, and tell it which of them will be read."""
        options: dict[str, Any] = fused_arguments(layer, needed=seq._needed)
        return self.call(layer, x, seq=seq, needs_dx=needs_dx, **options)

    def _lookup(self) -> AnyLayer:
        """Return the embedding layer for one pass. If the output is tied to it, the two gradients have to be added."""
        if fuses(self.table, "accumulate"):  # a TokenTable sees to that itself
            return self.table
        is_tied = self.output_layer is None or any(layer is self.table for layer in layers_in(self.output_layer))
        return TiedLookup(self.table) if is_tied else self.table

    def _output(self) -> AnyLayer:
        return TiedOutput(self.table) if self.output_layer is None else self.output_layer

    def _output_loss(self) -> OutputLoss:
        return OutputLoss(self._output(), self.loss_layer, train_flg=self.train_flg)

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Enlarge the embedding matrix to `vocab_size` tokens, as is needed after `Tokenizer.add_tokens`.

        Each new embedding starts as the mean of the existing ones. An untied output layer over the vocabulary grows in
        the same way, and `config` is updated. If the vocabulary is already large enough, nothing changes.
        """
        grows_output = self.output_layer is not None and hasattr(self, "start_decoding")
        if type(self.table) is not TokenTable:
            raise TypeError(f"only a TokenTable can grow, but table is a {type(self.table).__name__}")
        if grows_output and type(self.output_layer) is not Affine:
            raise TypeError(f"only an Affine can grow, but output_layer is a {type(self.output_layer).__name__}")
        if checks.whole_number("vocab_size", vocab_size, 1) <= self.vocab_size:
            return
        W, *bias = (_with_mean_rows(param, vocab_size) for param in self.table.params)
        self.table = _in_place_of(self.table, TokenTable(W, bias[0] if bias else None, self.table.scale))
        if grows_output:
            W, *bias = (_with_mean_rows(param.T, vocab_size).T for param in self.output_layer.params)
            self.output_layer = _in_place_of(self.output_layer, Affine(W, *bias))
        if isinstance(config := getattr(self, "config", None), ModelConfig):
            setattr(config, "tgt_vocab_size" if getattr(config, "tgt_vocab_size", None) else "vocab_size", vocab_size)


def _with_mean_rows(array: Array, count: int) -> Array:
    """Append mean rows, on the host. A new token's logit is then the mean of the others, so it is rarely chosen."""
    array = to_cpu(array)
    grown = np.empty((count, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    grown[len(array) :] = array.mean(axis=0, dtype=np.float64)
    return grown


def _in_place_of(old: Any, new: Any) -> Any:
    """Return the new layer, on the old one's device, and frozen if that was."""
    if on_gpu(old.params[0]):
        to_gpu(new)
    if old.is_frozen():
        new.freeze()
    return new
