"""Decoding for the language models that carry a state from one `predict` to the next."""

from typing import Any

from numpy.typing import ArrayLike

from fastseq import no_backward, no_dropout
from fastseq.models.bases.decoding import Continuation
from fastseq.models.bases.hints import Array
from fastseq.models.bases.state import map_state, own_state

MOST_AT_ONCE = 128  # steps, each of whose scores is computed


class StatefulContinuation(Continuation):
    """It goes through the model's `predict`, which a subclass may override. The model's own state is left alone."""

    def __init__(self, model: Any, xs: ArrayLike, lengths: ArrayLike | None) -> None:
        super().__init__(model.vocab_size, xs, lengths)
        self._model = model
        self._turn = no_dropout(model)  # which also keeps other threads out while the model holds this run's state
        self._state: Any = None

    @no_backward()
    def step(self, ids: ArrayLike) -> Array:
        """Feeds each row its next id (R,), or several (R, T) -> fresh scores (R, V) of the one after"""
        self._append(ids)
        with self._turn, own_state(self._model, self._state):
            while self._ids.shape[1]:
                scores = self._model.predict(self._ids[:, :MOST_AT_ONCE])
                self._ids = self._ids[:, MOST_AT_ONCE:]
            self._state = self._model.get_state()
        return scores[:, -1]

    def _select_state(self, rows: Array) -> None:
        self._state = map_state(lambda x: x[rows], self._state)
