"""Checks which arguments a user's function accepts. Retrying on TypeError instead would hide errors raised in it."""

import inspect
from collections.abc import Callable
from typing import Any


def accepts(function: Callable[..., Any], arguments: int, *keywords: str) -> bool:
    """A function without a readable signature is assumed to accept positional arguments, but no keywords."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return not keywords
    try:
        signature.bind(*[None] * arguments, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def check_function(name: str, function: Any, *arguments: str) -> None:
    if not callable(function) or not accepts(function, len(arguments)):
        raise TypeError(f"{name} must be a function of ({', '.join(arguments)}), not {function!r}")
