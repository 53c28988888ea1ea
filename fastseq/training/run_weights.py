"""Which of a model's weights a run trains, and which it leaves alone."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, to_cpu
from fastseq.backends.quantized import Quantized
from fastseq.layers.protocol.parts import all_layers, matching
from fastseq.layers.protocol.weight_lists import gathered, own_list
from fastseq.optim.frozen import is_frozen
from fastseq.optim.gradients import Selection, remove_duplicate, without_frozen
from fastseq.optim.ties import find_ties, same_elements, untied

NAMES_SHOWN = 3


def some_of(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def check_something_trains(model: Any, trained: Selection) -> None:
    if not trained:
        cause = "every weight is frozen; unfreeze some" if trained.total else "its params is empty"
        raise ValueError(f"{type(model).__name__} has nothing to train: {cause}")


def _checksum(weight: Array) -> int:
    if isinstance(weight, Quantized):
        return zlib.crc32(weight.codes.words.data, zlib.crc32(weight.codes.scales.data))
    return zlib.crc32(np.ascontiguousarray(to_cpu(weight)).data)


def _frozen_positions(grads: Any) -> list[int]:
    """A model may have no `grads` before its first `backward`."""
    return [] if grads is None else [i for i, grad in enumerate(grads) if is_frozen(grad)]


def _named_weights(model: Any, listed: list[Array]) -> dict[str, Array]:
    """All that a weight file holds. Where `params` is of a kind that cannot be traced, it is just those."""
    named = gathered(model, "params", with_left_out=True) if hasattr(model, "__dict__") else {}
    ties = find_ties([*named.values(), *listed])
    if all(tie.first < len(named) for tie in ties):
        return named
    return {f"params.{i}": param for i, param in enumerate(listed)}


def _ids_in_parts(model: Any) -> set[int]:
    lists = (own_list(part, "params") for part in all_layers(model)[1:])
    return {id(param) for params in lists if isinstance(params, list | tuple) for param in params}


class RunWeights:
    """The model's weights as they were when the run began. It refuses to go on once the model has others.

    A weight's home is its first position in `stored`, which it shares with those that are tied to it.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.listed = list(model.params)
        for i, param in enumerate(self.listed):
            checks.weight(f"params[{i}]", param)
        named = _named_weights(model, self.listed)
        self.names = list(named)
        self.stored = list(named.values())  # what a weight file holds
        self._frozen = _frozen_positions(getattr(model, "grads", None))
        self._in_parts = _ids_in_parts(model)

        homes = [tie.first for tie in find_ties(self.stored + self.listed)]
        self._stored_homes = homes[: len(self.stored)]
        self._listed_homes = homes[len(self.stored) :]
        frozen_homes = {home for i, home in enumerate(self._listed_homes) if i in self._frozen}
        self._trained_homes = set(self._listed_homes) - frozen_homes
        self._untied_homes = list(dict.fromkeys(self._listed_homes))

        distinct = untied(self.listed)
        places = [i for i, home in enumerate(self._untied_homes) if home in self._trained_homes]
        self.trained = Selection([distinct[i] for i in places], places, len(distinct))  # each tied weight once
        self.changing = self.trained_among(self.listed)  # tied ones as often as `params` has them
        self.fixed = {home: self.stored[home] for home in self._stored_homes if home not in self._trained_homes}
        check_something_trains(model, self.trained)

    def trained_among(self, arrays: Sequence[Array]) -> list[Array]:
        """Picks those that train from a list like `listed`, or like `stored` if it is longer."""
        homes = self._listed_homes if len(arrays) == len(self.listed) else self._stored_homes
        return [array for array, home in zip(arrays, homes, strict=True) if home in self._trained_homes]

    def fixed_checksums(self) -> dict[int, int]:
        """By home."""
        return {home: _checksum(x) for home, x in self.fixed.items()}

    def by_pattern(self, setting: str, values: Mapping[str, float]) -> list[float | None]:
        """For each untied weight, the value of the last pattern that matches any of its names."""
        if not isinstance(values, Mapping):
            raise TypeError(f"{setting} must be a dict from name patterns to numbers, not {type(values).__name__}")
        home_of = dict(zip(self.names, self._stored_homes, strict=True))
        by_home = {}
        for pattern, value in values.items():
            for name in matching(self.names, pattern, f"weight, in {setting}"):
                by_home[home_of[name]] = checks.number(f"{setting}[{pattern!r}]", value, 0)
        return [by_home.get(home) for home in self._untied_homes]

    def gradients(self) -> list[Array]:
        """After a backward: one for each of `trained`."""
        params = self._model.params
        grads = self._model.grads
        self._check_lists(params, grads)
        _, trained_grads = without_frozen(*remove_duplicate(params, grads))
        return trained_grads

    def check_unchanged(self) -> None:
        """For after a user's function has had the model."""
        self._check_lists(self._model.params, self._model.grads)
        # A list that was made by hand, as in the book, goes on naming the weights of a part that has been swapped out.
        gone = self._in_parts - _ids_in_parts(self._model)
        if names := [name for name, x in zip(self.names, self.stored, strict=True) if id(x) in gone]:
            raise self._changed(f"{some_of(names)} left the model")

    def _check_lists(self, params: Sequence[Array], grads: Sequence[Array]) -> None:
        if len(params) != len(self.listed):
            raise self._changed(f"params went from {len(self.listed)} arrays to {len(params)}")
        for i, (now, before) in enumerate(zip(params, self.listed, strict=True)):
            if now is not before and not (is_array(now) and same_elements(now, before)):
                raise self._changed(f"{self._name_at(i)} was replaced")
        frozen = _frozen_positions(grads)
        if frozen != self._frozen:
            switched = sorted(set(frozen) ^ set(self._frozen))
            raise self._changed(f"freezing was changed for {some_of(map(self._name_at, switched))}")

    def _name_at(self, position: int) -> str:
        return self.names[self._listed_homes[position]]

    @staticmethod
    def _changed(what: str) -> RuntimeError:
        return RuntimeError(
            f"{what} during fit, which trains one set of arrays from start to end. Write new values in place; "
            "to freeze, unfreeze or swap parts, stop the run, do it, and call fit again"
        )
