"""The state that a model carries from one batch to the next: arrays (N, ...) or None, in nested lists and tuples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.helpers import derived
from fastseq.layers.tree import layers_in


def is_stateful(model: object) -> bool:
    has_methods = all(hasattr(model, name) for name in ("get_state", "set_state", "reset_state"))
    return has_methods and getattr(model, "carries_state", True)


def map_state(change: Callable[[Array], object], state: Any) -> Any:
    if isinstance(state, list | tuple):
        return [map_state(change, part) for part in state]
    return None if state is None else change(state)


class CarriesState:
    """A mixin for a model whose state is that of the layers inside it."""

    def _layers_with(self, attribute: str) -> list[Any]:
        """Return the layers that have the attribute. An inner model is left out, since its layers are listed."""
        return [layer for layer in layers_in(self) if not isinstance(layer, CarriesState) and hasattr(layer, attribute)]

    def _stateful_layers(self) -> list[Any]:
        return [layer for layer in self._layers_with("get_state") if getattr(layer, "stateful", True)]

    @derived
    def carries_state(self) -> bool:
        """Whether any layer carries a state from one batch to the next. If so, `fit` keeps the batches in order."""
        return bool(self._stateful_layers())

    def get_state(self) -> list[Any]:
        """Return the state that the model carries between batches, as a list with an entry for each stateful layer."""
        return [layer.get_state() for layer in self._stateful_layers()]

    def set_state(self, states: Sequence[Any]) -> None:
        """Restore the `states` that `get_state` returned."""
        set_states(self._stateful_layers(), states)

    def reset_state(self) -> None:
        """Clear the state that the model carries between batches. Call this before new text or a new batch size."""
        for layer in self._layers_with("reset_state"):
            layer.reset_state()


class HasMemory(CarriesState):
    """A mixin for a model whose attention layers remember their last `mem_len` inputs."""

    config: Any

    @property
    def mem_len(self) -> int:
        """How many steps from earlier calls each attention layer remembers.

        You can set it at any time, for example to use a longer memory in evaluation.
        """
        return max((layer.mem_len for layer in self._layers_with("mem_len")), default=0)

    @mem_len.setter
    def mem_len(self, steps: int) -> None:
        self.config.mem_len = checks.whole_number("mem_len", steps, 0)
        for layer in self._layers_with("mem_len"):
            layer.mem_len = self.config.mem_len


def set_states(layers: Sequence[Any], states: Sequence[Sequence[Array | None]]) -> None:
    """Give each layer its state, which is the arguments of its `set_state`."""
    if len(states) != len(layers):
        raise ValueError(f"states has {len(states)} entries, but the model has {len(layers)} layers with a state")
    for layer, state in zip(layers, states, strict=True):
        layer.set_state(*state)


@contextmanager
def own_state(model: Any, state: object = None) -> Iterator[None]:
    """Run the model from this state, or from a cleared one, and restore its previous state afterwards."""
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
