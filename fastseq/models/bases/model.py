"""What all our models share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

from fastseq import BaseModel, Sequential, TiedLookup, TiedOutput, TimeDropout, checks, no_dropout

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


class TokenModel(BaseModel):
    """A model that looks ids up in a `table`. Unless it has an `output_layer`, that table also scores its outputs."""

    table: Any
    output_layer: Any = None
    train_flg = True  # dropout needs both this and the flag that a call is given

    @derived
    def vocab_size(self) -> int:
        return rows_of(self.table)

    def _lookup(self) -> Any:
        if self.output_layer is None:
            return TiedLookup(self.table)
        outputs = self._chained(self.output_layer).named_layers().values()
        return TiedLookup(self.table) if any(layer is self.table for layer in outputs) else self.table

    def _output(self) -> Any:
        return TiedOutput(self.table) if self.output_layer is None else self.output_layer

    def _chained(self, *layers: Any) -> Sequential:
        """Made anew for each pass, from the parts that the model has then. A part that is None is left out."""
        return Sequential(*(layer for layer in layers if layer is not None), train_flg=self.train_flg)

    def _describe(self, *parts: object) -> str:
        weights = sum(param.size for param in self.params)
        return f"{type(self).__name__}({weights:,} weights, {', '.join(map(str, parts))})"
