"""What a layer declares about itself: its arguments, and `uses_cache`, `replayable`, `tokenwise` and `fuses`.

The four declarations describe one particular `forward`. So a subclass that overrides `forward` loses them, unless it
declares them again. So does a class or an instance whose `forward` has been patched.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

from fastseq.layers.tree import AnyLayer, children, layers_in


def drop_outdated_declarations(cls: type, forward: str) -> None:
    """Reset the declarations that a new subclass inherits for a method that it overrides, which `forward` names."""
    cls._described = {getattr(cls, name) for name in (forward, "backward")}  # type: ignore[attr-defined]
    for name, default, methods in (
        ("uses_cache", False, {forward}),
        ("replayable", False, {forward}),
        ("tokenwise", False, {forward, forward.replace("forward", "backward")}),
        ("fuses", frozenset(), {"forward", "backward"}),
    ):
        nearest = next(base for base in cls.__mro__ if not vars(base).keys().isdisjoint({name, *methods}))
        if name not in vars(nearest):
            setattr(cls, name, default)


def _is_unpatched(layer: object, method: str) -> bool:
    function = getattr(getattr(layer, method), "__func__", None)
    return function is not None and function in getattr(layer, "_described", [function])


def declares(layer: object, name: str) -> bool:
    return bool(getattr(layer, name, False)) and _is_unpatched(
        layer, getattr(layer, "_declarations_describe", "forward")
    )


def fuses(layer: object, argument: str) -> bool:
    """Return whether the layer's `forward` and `backward` take that fused argument."""
    return (
        argument in getattr(layer, "fuses", ()) and _is_unpatched(layer, "forward") and _is_unpatched(layer, "backward")
    )


def fused_arguments(layer: object, **arguments: object) -> dict[str, object]:
    """Return those of the arguments that the layer takes as fused ones, leaving out any that is None."""
    return {name: value for name, value in arguments.items() if value is not None and fuses(layer, name)}


def is_tokenwise(layer: object) -> bool:
    return declares(layer, "tokenwise") and _is_unpatched(layer, "backward")


def are_tokenwise(*roots: object) -> bool:
    """Return whether these layers, and all that are inside them, treat each token alone."""
    return all(map(is_tokenwise, layers_in(*roots)))


def keywords_of(layer: AnyLayer) -> frozenset[str]:
    """Return the parameter names of its `forward`. One that takes ``**options`` also has those of its base class."""
    forward = layer.forward
    return _keywords(type(layer), getattr(forward, "__func__", forward))


@lru_cache(256)
def _keywords(cls: type, forward: Callable[..., object]) -> frozenset[str]:
    names: set[str] = set()
    for function in forward, *(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)):
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # a built-in function may have no signature
            break
        names.update(parameter.name for parameter in parameters)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return frozenset(names)


def can_use_cache(roots: Iterable[object], ragged: bool = False) -> bool:
    """Return whether these layers give the right result from only the newest tokens and a KV cache.

    A layer that takes no `seq` treats each token separately, so it needs no cache. `ragged` means that the sequences
    get different numbers of tokens, which only embeddings and replayable layers are known to allow.
    """
    layers = {id(layer): layer for layer in layers_in(*roots) if hasattr(layer, "forward")}
    places = Counter(id(child) for layer in layers.values() for child in children(layer).values())
    for layer in layers.values():
        if "seq" not in keywords_of(layer):
            continue
        allows_ragged = declares(layer, "replayable") or declares(layer, "takes_ids")
        if not declares(layer, "uses_cache") or (ragged and not allows_ragged):
            return False
        # The cache has one entry for each layer, so a layer in two places would mix the history of both.
        if places[id(layer)] > 1 and (children(layer) or not declares(layer, "replayable")):
            return False
    return True
