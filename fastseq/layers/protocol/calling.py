"""How one layer calls another, whoever wrote it: fuse a part when it is stock, and call it when it is not."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.protocol import clock
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.protocol.parts import all_layers, is_ours, parts_of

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
    options = {}
    if "seq" in keywords:
        options["seq"] = seq
    if "train_flg" in keywords:
        options["train_flg"] = train_flg
    if "needs_dx" in keywords:
        options["needs_dx"] = needs_dx
    if is_ours(part):
        return part.forward(x, **options)
    if seq is not None and (watch := watcher.get()):
        watch(part, x, seq)
    try:
        return call(part, x, **options)
    except (ValueError, IndexError) as error:
        if seq is not None and "seq" not in keywords:
            error.add_note(f"{type(part).__name__} was given packed rows (R, D); for (N, T, D), wrap it in OverTime")
        raise


def call(part: Any, *inputs: Any, **options: Any) -> Any:
    """Its forward, with the time noted for it."""
    began_at = clock.tick()
    out = part.forward(*inputs, **options)
    clock.note_call(part, began_at if saves_for_backward() else None)
    return out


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
    if any(map(lacks_seq, layers)):
        return False
    with_seq = [layer for layer in layers if "seq" in keywords_of(layer)]
    places = Counter(id(part) for layer in layers for part in parts_of(layer).values())
    # A cache has one past for each layer, so one that stands in two places would mix them.
    return all(_says_it_uses_cache(layer) and (places[id(layer)] < 2 or _has_no_past(layer)) for layer in with_seq)


def _says_it_uses_cache(layer: Any) -> bool:
    """What one of our classes says of its own forward does not hold for a forward that overrides it."""
    for owner in layer, *type(layer).__mro__:
        if "uses_cache" in vars(owner):
            return bool(layer.uses_cache)
        if "forward" in vars(owner) and not getattr(owner, "__module__", "").startswith("fastseq."):
            break
    return False


def _has_no_past(layer: Any) -> bool:
    """It is one of ours with no parts and no state, such as a table or `RotaryPositions`."""
    return is_ours(layer) and not parts_of(layer) and not hasattr(layer, "reset_state")
