"""Keeps the gradients of a trainer's steps current, also in models and layers in the book's style."""

from typing import Any

from fastseq.backends.devices import is_array
from fastseq.layers.base import Layer
from fastseq.layers.tree import layers_in
from fastseq.layers.weight_lists import clear_gradients_before, own_lists, tick, weights_of
from fastseq.optim.frozen import is_frozen


class Stepper:
    """Runs a trainer's passes, so that a layer which is skipped in a step gets a zero gradient, in any model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers = [layer for layer in layers_in(model) if isinstance(layer, Layer) and own_lists(layer)[0]]
        # A layer that does not call `saved_for_backward`, as the book's do not, cannot tell whether it ran.
        self._untracked = [weight for weight in weights_of(model) if weight.owner is not model]
        self._start = 0
        self.has_frozen = any(is_frozen(weight.grad) for weight in self._untracked)

    def begin(self) -> None:
        """Call it before `forward`."""
        self._start = tick()
        untracked = []
        for weight in self._untracked:
            _, grads, names = own_lists(weight.owner)
            if names is None or not weight.owner._backward_at:
                untracked.append(weight)
                if weight.position < len(grads) and is_array(grads[weight.position]):
                    grads[weight.position].fill(0)
        self._untracked = untracked

    def backward(self) -> None:
        self._model.backward()
        clear_gradients_before(self._start, self._layers)


def current_grads(model: Any) -> Any:
    """A plain class's list does not show that one of its layers has been frozen. It may have no `grads` yet."""
    grads = getattr(model, "grads", None)
    if isinstance(model, Layer) or grads is None or len(grads) != len(model.params):
        return grads
    return [weight.grad for weight in weights_of(model)]
