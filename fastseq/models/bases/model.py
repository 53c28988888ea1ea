"""What all our models share."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np

from fastseq import (
    Affine,
    BaseModel,
    Sequential,
    TiedLookup,
    TiedOutput,
    TimeDropout,
    TokenTable,
    checks,
    no_dropout,
    to_cpu,
    to_gpu,
)
from fastseq.models.bases.hints import Array

Value = TypeVar("Value")


class derived(Generic[Value]):
    """A property that gives way to an attribute of its name, which a subclass may already be setting."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, model: Any, kind: Any = None) -> Value:
        return self if model is None else self._compute(model)  # type: ignore[return-value]


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        checks.whole_number(name, size, 1)


def dropout_layer(name: str, ratio: float) -> TimeDropout:
    return TimeDropout(checks.number(name, ratio, 0, 1, below_high=True))


def dropout_if(train_flg: Any, model: Any) -> AbstractContextManager[None]:
    """For one call: leaves the parts' own flags to decide, or switches them all off."""
    if isinstance(train_flg, list | tuple) or getattr(train_flg, "shape", ()) != ():
        raise TypeError("train_flg must be True or False, not a list or an array; check the order of the arguments")
    return nullcontext() if train_flg else no_dropout(model)


def rows_of(table: Any) -> int:
    """How many ids an embedding has. A layer in the book's style lists its matrix first."""
    return len(table.W if hasattr(table, "W") else table.params[0])


def is_frozen(part: Any) -> bool:
    """For any part, whoever wrote it."""
    return Sequential(part).is_frozen()


def stack_options(stack: Any) -> dict[str, Any]:
    """The arguments that every family takes for its blocks, as the first block has them."""
    block = stack.blocks[0]
    d_ff, d_model = block.feed_forward.down.params[0].shape
    return {
        "d_model": d_model,
        "n_heads": block.attention.n_heads,
        "n_layers": len(stack.blocks),
        "d_ff": d_ff,
        "dropout": block.dropout_ratio,
        "attention_dropout": block.attention.dropout_ratio,
        "activation": block.feed_forward.activation,
    }


def block_weights(options: Mapping[str, Any], products: int = 2) -> int:
    """About how many a constructor's arguments give its blocks, whose feed-forward layers have that many matrices."""
    D, heads, F = (checks.whole_number(name, options[name], 1) for name in ("d_model", "n_heads", "d_ff"))
    key_heads = checks.whole_number("n_kv_heads", options.get("n_kv_heads") or heads, 1)
    width = checks.whole_number("head_width", options.get("head_width") or max(D // heads, 1), 1)
    return (
        checks.whole_number("n_layers", options["n_layers"], 1) * D * (2 * (heads + key_heads) * width + products * F)
    )


def with_mean_rows(array: Array, count: int) -> Array:
    """On the host. A new word then scores as the mean of the old ones does, and so takes little from them."""
    array = to_cpu(array)
    grown = np.empty((count, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    grown[len(array) :] = array.mean(axis=0, dtype=np.float64)
    return grown


def in_place_of(old: Any, new: Any) -> Any:
    """The new layer, on the old one's device and frozen if that was."""
    if not isinstance(old.params[0], np.ndarray):
        to_gpu(new)
    if old.is_frozen():
        new.freeze()
    return new


def beside(like: Array, array: Array) -> Array:
    """On the GPU, if `like` is there."""
    return to_gpu(array) if isinstance(array, np.ndarray) and not isinstance(like, np.ndarray) else array


def plain_pooler(width: int) -> dict[str, Array]:
    """For an encoder with no head, of which transformers expects one. It changes little."""
    return {"pooler.dense.weight": np.eye(width, dtype=np.float32), "pooler.dense.bias": np.zeros(width, np.float32)}


class ChainedModel(BaseModel):
    """A model whose passes are chains of its parts."""

    train_flg = True  # dropout needs both this and the flag that a call is given

    def _chained(self, *layers: Any) -> Sequential:
        """Made anew for each pass, from the parts that the model has then. A part that is None is left out."""
        return Sequential(*(layer for layer in layers if layer is not None), train_flg=self.train_flg)

    def _describe(self, *parts: object) -> str:
        weights = sum(param.size for param in self.params)
        return f"{type(self).__name__}({weights:,} weights, {', '.join(map(str, parts))})"


class TokenModel(ChainedModel):
    """A model that looks ids up in a `table`. Unless it has an `output_layer`, that table also scores its outputs."""

    table: Any
    output_layer: Any = None

    @derived
    def vocab_size(self) -> int:
        return rows_of(self.table)

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Makes room for added tokens, whose weights start as the mean of the others'. It never shrinks the table."""
        if type(self.table) is not TokenTable:
            raise TypeError(f"only a TokenTable can grow, but table is a {type(self.table).__name__}")
        if checks.whole_number("vocab_size", vocab_size, 1) > self.vocab_size:
            W, *bias = (with_mean_rows(param, vocab_size) for param in self.table.params)
            self.table = in_place_of(self.table, TokenTable(W, bias[0] if bias else None, self.table.scale))

    def _grow_with_output(self, vocab_size: int) -> None:
        if self.output_layer is not None and type(self.output_layer) is not Affine:
            raise TypeError(f"only an Affine can grow, but output_layer is a {type(self.output_layer).__name__}")
        old_size = self.vocab_size
        TokenModel.grow_vocabulary(self, vocab_size)
        if self.output_layer is not None and vocab_size > old_size:
            W, *bias = (with_mean_rows(param.T, vocab_size).T for param in self.output_layer.params)
            self.output_layer = in_place_of(self.output_layer, Affine(W, *bias))

    def _lookup(self) -> Any:
        if self.output_layer is None:
            return TiedLookup(self.table)
        outputs = self._chained(self.output_layer).named_layers().values()
        return TiedLookup(self.table) if any(layer is self.table for layer in outputs) else self.table

    def _output(self) -> Any:
        return TiedOutput(self.table) if self.output_layer is None else self.output_layer
