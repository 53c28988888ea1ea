"""The book's programs may drive a model's parts themselves, and then call the model's `backward`."""

from collections.abc import Iterable
from typing import Any


def check_loss_came_last(model: Any, layers: Iterable[Any], loss_layer: Any) -> None:
    """Refuses a backward whose layers have run again since the loss, as far as they can tell."""
    finished = getattr(loss_layer, "ran_at", 0) or model.ran_at
    for layer in layers:
        if 0 < finished < getattr(layer, "ran_at", 0):
            raise RuntimeError(
                f"{type(model).__name__}.backward needs forward just before it, "
                f"but its {type(layer).__name__} has run again since"
            )


def given(**options: Any) -> dict[str, Any]:
    """Only the options that are set, since a part that the caller put in may not take them."""
    return {name: value for name, value in options.items() if value is not None}
