"""Tells whether every call that fits a user's definition means the same to its replacement."""

import inspect
from collections.abc import Iterator
from inspect import Parameter
from types import FunctionType
from typing import Any

_STARRED = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def _parameters(function: Any) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _parameter_lists(original: Any, replacement: Any) -> Iterator[tuple[str, list[Parameter], list[Parameter]]]:
    """Yields a label and both lists of parameters, for a function or for each method that two classes share."""
    pairs = [("it", original, replacement)]
    if isinstance(original, type):
        pairs = [(f"its {name}", method, getattr(replacement, name, None)) for name, method in vars(original).items()]
    for label, theirs, ours in pairs:
        if isinstance(theirs, FunctionType) and callable(ours):
            first = int(isinstance(original, type))  # `self` may have any name
            yield label, _parameters(theirs)[first:], _parameters(ours)[first:]


def _matches(theirs: Parameter, ours: Parameter, our_names: set[str]) -> bool:
    if theirs.kind in _STARRED or ours.kind is not Parameter.POSITIONAL_OR_KEYWORD:
        return theirs.kind is ours.kind
    if theirs.name != ours.name:  # only a required argument may have another name, and not that of another argument
        return theirs.default is ours.default is Parameter.empty and theirs.name not in our_names
    is_plain = isinstance(theirs.default, int | float | None)
    return theirs.default is Parameter.empty or (is_plain and theirs.default == ours.default)


def other_arguments(original: Any, replacement: Any) -> str | None:
    """Returns a reason to keep the original, if its arguments differ in number, order or default."""
    for label, theirs, ours in _parameter_lists(original, replacement):
        names = {x.name for x in ours}
        lacks_one = any(x.default is x.empty and x.kind not in _STARRED for x in ours[len(theirs) :])
        if (
            len(theirs) > len(ours)
            or lacks_one
            or not all(_matches(a, b, names) for a, b in zip(theirs, ours, strict=False))
        ):
            listed = ", ".join(str(x.replace(annotation=x.empty)) for x in theirs)
            return f"{label} takes other arguments: ({listed})"
    return None


def renamed_arguments(original: Any, replacement: Any) -> set[str]:
    """Returns the arguments that the replacement takes under another name, and so only by position."""
    lists = _parameter_lists(original, replacement)
    return {a.name for _, theirs, ours in lists for a, b in zip(theirs, ours, strict=False) if a.name != b.name}
