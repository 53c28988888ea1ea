"""Tracks which of a model's weights are trainable in a run, and which are frozen."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.tree import layers_in, matching, walk
from fastseq.layers.weight_lists import own_lists, weights_of
from fastseq.models.bases.base_model import BaseModel
from fastseq.optim.frozen import is_frozen
from fastseq.optim.gradients import Selection, remove_duplicate, without_frozen
from fastseq.optim.ties import find_ties, same_elements
from fastseq.training.process_group import ProcessGroup
from fastseq.training.stepper import current_grads
from fastseq.weights.comparing import checksum

NAMES_SHOWN = 3


def abbreviate_names(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def check_something_trains(model: Any, trained: Selection) -> None:
    if not trained:
        cause = "every weight is frozen; unfreeze some" if trained.total else "its params is empty"
        raise ValueError(f"{type(model).__name__} has nothing to train: {cause}")


def _frozen_positions(grads: Any) -> list[int]:
    return [] if grads is None else [i for i, grad in enumerate(grads) if is_frozen(grad)]


def _sublayer_param_ids(model: Any) -> set[int]:
    return {id(param) for layer in layers_in(model)[1:] for param in own_lists(layer)[0]}


class RunWeights:
    """The model's weights at the start of the run. Its checks raise if the model later has different arrays.

    A weight's index is its first position in `params`, so tied weights share one index.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.named = {weight.name: weight.param for weight in weights_of(model)}
        self.names = list(self.named)
        self.params = list(model.params)
        for i, param in enumerate(self.params):
            checks.weight(f"params[{i}]", param)
        self._frozen = _frozen_positions(current_grads(model))
        self._sublayer_ids = _sublayer_param_ids(model)
        self._indices = [tie.first for tie in find_ties(self.params)]
        self._untied_indices = list(dict.fromkeys(self._indices))
        self.fixed = {index: self.params[index] for index in sorted({self._indices[i] for i in self._frozen})}

        positions = [i for i, index in enumerate(self._untied_indices) if index not in self.fixed]
        trained = [self.params[self._untied_indices[i]] for i in positions]
        self.trained = Selection(trained, positions, len(self._untied_indices))  # each tied weight once
        check_something_trains(model, self.trained)
        self.checksums = {index: checksum(x) for index, x in self.fixed.items()}
        self.buffers: dict[int, Array] = {}  # frozen weights that the run has changed, such as a running mean

    def find_buffers(self, group: ProcessGroup) -> None:
        """Every rank gets those that rank 0 finds."""

        def changed() -> list[int]:
            floats = {index: x for index, x in self.fixed.items() if not isinstance(x, CompressedWeight)}
            return [
                index for index, x in floats.items() if index in self.buffers or checksum(x) != self.checksums[index]
            ]

        self.buffers = {index: self.fixed[index] for index in group.run_on_rank_zero(changed)}

    def changing(self, with_buffers: bool = True) -> dict[str, Array]:
        """By name, the weights that train, and the buffers. A tied weight repeats, as in `params`."""
        unchanged = self.fixed.keys() - (self.buffers if with_buffers else ())
        return {name: x for (name, x), i in zip(self.named.items(), self._indices, strict=True) if i not in unchanged}

    def by_pattern(self, setting: str, values: Mapping[str, float]) -> list[float | None]:
        """Returns, for each untied weight, the value of the last pattern that matches any of its names."""
        if not isinstance(values, Mapping):
            raise TypeError(f"{setting} must be a dict from name patterns to numbers, not {type(values).__name__}")
        index_of = dict(zip(self.names, self._indices, strict=True))
        by_index = {}
        for pattern, value in values.items():
            for name in matching(self.names, pattern, f"weight, in {setting}"):
                by_index[index_of[name]] = checks.number(f"{setting}[{pattern!r}]", value, 0)
        return [by_index.get(index) for index in self._untied_indices]

    def gradients(self) -> list[Array]:
        """Returns one gradient for each entry of `trained`. Call it after `backward`."""
        params = self._model.params
        grads = current_grads(self._model)
        self._check_lists(params, grads)
        _, trained_grads = without_frozen(*remove_duplicate(params, grads))
        return trained_grads

    def refuse_idle_models(self, grads: Sequence[Array]) -> None:
        """Weight decay would shrink a model that is only kept inside this one, such as a teacher."""
        grad_of = dict(zip(map(id, self.trained), grads, strict=True))
        for name, inner in walk(self._model).items():
            own = [grad_of[id(x)] for x in inner.params if id(x) in grad_of] if isinstance(inner, BaseModel) else []
            if name and 0 < len(own) < len(grads) and not any(grad.any() for grad in own):
                raise ValueError(
                    f"the model in {name} got no gradient in the first step, but weight decay would change it; "
                    f"call freeze({name!r}), or set its decay by weight_decay={{{name!r}: ...}}"
                )

    def check_unchanged(self) -> None:
        """Raises if a user's function has replaced, removed, frozen or unfrozen any weight."""
        self._check_lists(self._model.params, current_grads(self._model))
        # A `params` list built by hand, as in the book, still holds the weights of a layer that has been replaced.
        gone = self._sublayer_ids - _sublayer_param_ids(self._model)
        if names := [name for name, x in zip(self.names, self.params, strict=True) if id(x) in gone]:
            raise self._changed(f"{abbreviate_names(names)} left the model")

    def _check_lists(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        if len(params) != len(self.params):
            raise self._changed(f"params went from {len(self.params)} arrays to {len(params)}")
        for i, (now, before) in enumerate(zip(params, self.params, strict=True)):
            if now is not before and not (is_array(now) and same_elements(now, before)):
                raise self._changed(f"{self._name_at(i)} was replaced")
        frozen = _frozen_positions(grads)
        if frozen != self._frozen:
            switched = sorted(set(frozen) ^ set(self._frozen))
            raise self._changed(f"freezing was changed for {abbreviate_names(map(self._name_at, switched))}")

    def _name_at(self, position: int) -> str:
        return self.names[self._indices[position]]

    @staticmethod
    def _changed(what: str) -> RuntimeError:
        return RuntimeError(
            f"{what} during fit, which trains one set of arrays from start to end. Write new values in place; "
            "to freeze, unfreeze or swap layers, stop the run, do it, and call fit again"
        )
