"""What a model carries from one batch to the next: arrays (N, ...) or None, in nested lists and tuples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def is_stateful(model: Any) -> bool:
    has_methods = all(hasattr(model, name) for name in ("get_state", "set_state", "reset_state"))
    return has_methods and getattr(model, "carries_state", True)


def map_state(change: Callable[[Any], Any], state: Any) -> Any:
    if isinstance(state, list | tuple):
        return [map_state(change, part) for part in state]
    return None if state is None else change(state)


@contextmanager
def own_state(model: Any, state: Any = None) -> Iterator[None]:
    """Runs the model from this state, or from none, and then gives it back the one that it had."""
    if not is_stateful(model):
        yield
        return
    before = model.get_state()
    if state is None:
        model.reset_state()
    else:
        model.set_state(state)
    try:
        yield
    finally:
        model.set_state(before)
