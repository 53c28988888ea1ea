"""How one layer calls another, whoever wrote it: fuse a part when it is stock, and call it when it is not."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.protocol.parts import all_layers

Method = TypeVar("Method", bound=Callable[..., Any])

_stock_methods: set[Any] = set()
# While a model is being checked, this is told of each part that is about to get packed rows: (part, rows, seq).
watcher: ContextVar[Callable[[Any, Array, Any], None] | None] = ContextVar("watcher", default=None)


def fusable(method: Method) -> Method:
    """Marks a forward or backward whose work a layer that holds this one may do in its place."""
    _stock_methods.add(method)
    return method


def is_stock(part: Any, kind: Any) -> bool:
    """Whether it is of that kind, and neither of its passes has been overridden or patched."""
    return (
        isinstance(part, kind)
        and getattr(part.forward, "__func__", None) in _stock_methods
        and getattr(part.backward, "__func__", None) in _stock_methods
    )


def keywords_of(part: Any) -> frozenset[str]:
    """The parameters that its forward names. One that passes **options on also has those of its base class."""
    forward = part.forward
    kind: Any = type(part)
    return _keywords(kind, getattr(forward, "__func__", forward))


@lru_cache(1024)
def _keywords(kind: type, forward: Callable[..., Any]) -> frozenset[str]:
    names: set[str] = set()
    for function in forward, *(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)):
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # a built-in function may have no signature
            break
        names.update(parameter.name for parameter in parameters)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return frozenset(names)


def run(part: Any, x: Any, seq: Any = None, train_flg: bool = True, needs_dx: bool = True) -> Any:
    """The part's forward, given only those options that it names."""
    keywords = keywords_of(part)
    if seq is not None and (watch := watcher.get()):
        watch(part, x, seq)
    if "seq" in keywords and "train_flg" not in keywords and "needs_dx" not in keywords:  # nearly every call
        return part.forward(x, seq=seq)
    options = {}
    if "seq" in keywords:
        options["seq"] = seq
    if "train_flg" in keywords:
        options["train_flg"] = train_flg
    if "needs_dx" in keywords:
        options["needs_dx"] = needs_dx
    return part.forward(x, **options)


def result_of(part: Any, method: str, value: Any, shape: checks.Shape, like: Array) -> Array:
    """What a part returned, in the float type of `like`. NumPy code drifts to float64 easily."""
    if type(value) is type(like) and value.shape == shape and value.dtype == like.dtype:
        return value
    name = f"the result of {type(part).__name__}.{method}"
    if value is None:
        raise TypeError(f"{name} is None, but an array is needed; does it lack a return?")
    return checks.floats(name, value, shape, like)


def lacks_seq(part: Any) -> bool:
    """Whether it subclasses a layer over (N, T, D), with a forward that cannot pass `seq` on to it."""
    return getattr(part, "_needs_steps", False) and "seq" not in keywords_of(part)


def can_use_cache(root: Any) -> bool:
    """A part that takes no `seq` treats each row alone, so it needs no cache. One that does has to say that it can."""
    layers = [layer for layer in all_layers(root) if hasattr(layer, "forward")]
    return all(
        getattr(layer, "uses_cache", False) if "seq" in keywords_of(layer) else not lacks_seq(layer) for layer in layers
    )
