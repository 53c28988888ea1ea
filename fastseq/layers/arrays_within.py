"""Reaches the arrays that a model holds, however its parts are nested."""

from collections.abc import Callable
from typing import Any

from fastseq.backends import devices
from fastseq.backends.contract import Array


def _is_part(value: Any) -> bool:
    """Layers and models, whoever wrote them."""
    return (
        hasattr(value, "__dict__") and not callable(value) and (hasattr(value, "params") or hasattr(value, "forward"))
    )


def change_arrays(value: Any, change: Callable[[Array], Array], seen: set[int]) -> Any:
    """Every float array within reach, in place wherever its holder allows. What forward saved is dropped."""
    if devices.is_array(value):
        return change(value) if value.dtype.kind == "f" else value
    if isinstance(value, tuple):
        parts = [change_arrays(part, change, seen) for part in value]
        return (
            getattr(value, "_make", tuple)(parts)
            if any(a is not b for a, b in zip(parts, value, strict=True))
            else value
        )
    if id(value) in seen or not (isinstance(value, list | dict) or _is_part(value)):
        return value
    seen.add(id(value))
    if hasattr(value, "_transient"):
        vars(value).update(dict.fromkeys(value._transient))
    holder: Any = value if isinstance(value, list | dict) else vars(value)
    for key in range(len(holder)) if isinstance(holder, list) else list(holder):
        holder[key] = change_arrays(holder[key], change, seen)
    return value
