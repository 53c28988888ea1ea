"""Decoding for the language models that carry a state from one `predict` to the next."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from fastseq import no_backward, no_dropout
from fastseq.backends.contract import Array
from fastseq.generation.decoding import Continuation
from fastseq.layers.state import map_state, own_state

MOST_AT_ONCE = 2048  # tokens
MOST_LOGITS = 1 << 23  # at once, if every step needs logits


class StatefulContinuation(Continuation):
    """A decoding run with its own state, which leaves the model's state unchanged.

    Without `last_logits`, it calls `predict`, which computes the logits of every step.
    """

    def __init__(
        self, model: Any, xs: ArrayLike, lengths: ArrayLike | None, last_logits: Callable[[Array], Array] | None
    ) -> None:
        super().__init__(model.vocab_size, xs, lengths)
        self._model = model
        self._predict = last_logits or model.predict
        self._tokens_at_once = MOST_AT_ONCE if last_logits else min(MOST_AT_ONCE, MOST_LOGITS // self.vocab_size)
        # This also keeps other threads out while the model holds this run's state.
        self._without_dropout = no_dropout(model)
        self._state: Any = None

    @no_backward()
    def step(self, ids: ArrayLike) -> Array:
        """Feed each sequence its next id (N,) or ids (N, T), and return a new array of next-token logits (N, V)."""
        self._append(ids)
        steps = max(self._tokens_at_once // max(len(self._ids), 1), 1)
        with self._without_dropout, own_state(self._model, self._state):
            while self._ids.shape[1]:
                logits = self._predict(self._ids[:, :steps])
                self._ids = self._ids[:, steps:]
            self._state = self._model.get_state()
        return logits[:, -1]

    def _select_state(self, rows: Array) -> None:
        self._state = map_state(lambda x: x[rows], self._state)
