"""A language model's side of decoding."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.packing import Packing
from fastseq.models.bases.state import map_state, own_state


class Continuation:
    """Texts of one length that grow together. It is a `Decoding`, whose step also takes several ids (R, T)."""

    def __init__(self, vocab_size: int, xs: ArrayLike, lengths: ArrayLike | None) -> None:
        self._vocab_size = vocab_size
        self._ids = self._checked("xs", checks.integers("xs", xs, ("N", "T")))  # the unread ones come last
        if not Packing.of(self._ids.shape, lengths).full:
            raise ValueError("a language model's prefixes must have one length here; `sample` takes any")

    def _checked(self, name: str, ids: Array) -> Array:
        if (bad := checks.outlier(ids := to_cpu(ids), 0, self._vocab_size)) is not None:
            raise IndexError(f"{name} holds id {bad}, but words are 0 to {self._vocab_size - 1}")
        return ids.astype(np.int64)

    def _read(self) -> Array:
        """-> the scores (R, V) after the last of `_ids`"""
        raise NotImplementedError

    def _keep(self, rows: Array) -> None:
        raise NotImplementedError

    def step(self, ids: ArrayLike) -> Array:
        ids = checks.integers("ids", ids)
        ids = ids[:, None] if ids.ndim == 1 else ids
        checks.shape("ids", ids, (len(self._ids), "T" if ids.size else 1))
        self._ids = np.concatenate([self._ids, self._checked("ids", ids)], axis=1)
        return self._read()

    def select(self, rows: ArrayLike) -> None:
        rows = checks.row_choice(rows, len(self._ids))
        self._ids = self._ids[rows]
        self._keep(rows)


class StatefulContinuation(Continuation):
    """For a model that carries a state from one `predict` to the next. The model's own state is left alone.

    The first `exact_steps` ids may be read together. The rest are read one by one, which is for a model whose result
    would depend on where they were cut.
    """

    MOST_AT_ONCE = 128  # each step's scores are computed

    def __init__(self, model: Any, xs: ArrayLike, lengths: ArrayLike | None, exact_steps: float = np.inf) -> None:
        self._model, self._exact_steps, self._state = model, exact_steps, None
        super().__init__(len(model.params[0]), xs, lengths)

    def _read(self) -> Array:
        with own_state(self._model, self._state):
            while self._ids.shape[1]:
                count = int(max(min(self._ids.shape[1], self._exact_steps, self.MOST_AT_ONCE), 1))
                scores = self._model.predict(self._ids[:, :count])
                self._ids, self._exact_steps = self._ids[:, count:], self._exact_steps - count
            self._state = self._model.get_state()
        return scores[:, -1]

    def _keep(self, rows: Array) -> None:
        self._state = map_state(lambda x: x[on_device_of(x, rows)], self._state)
