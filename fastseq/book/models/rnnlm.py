"""The recurrent language models of chapters 5 and 6."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import BaseModel, OutputLoss, TimeDropout, TimeLSTM, TimeRNN, TimeSoftmaxWithLoss, checks
from fastseq.backends.contract import Array
from fastseq.book.models.continuation import StatefulContinuation
from fastseq.book.models.parts import Initializer, check_loss_came_last
from fastseq.layers.base import needs_backward
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import derived
from fastseq.layers.state import set_states
from fastseq.models.bases.model import dropout_if, rows_of

State = tuple[Array | None, Array | None]  # h and c


class layers_with:
    """Another name for those of a model's `layers` that have some attribute, or for the first. It never goes stale.

    Assigning to it swaps them in `layers`. A subclass that builds its own `layers` may also use it as the book does.
    """

    def __init__(self, attribute: str, only_first: bool = False) -> None:
        self._attribute = attribute
        self._only_first = only_first

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def _indices(self, model: Any) -> list[int]:
        indices = [i for i, layer in enumerate(getattr(model, "layers", ())) if hasattr(layer, self._attribute)]
        return indices[:1] if self._only_first else indices

    def _outsiders(self, model: Any, value: Any) -> dict[int, Any]:
        """Those of the value's layers that are not in `layers`, by their place in the value."""
        held = set(map(id, getattr(model, "layers", ())))
        return {i: layer for i, layer in enumerate([value] if self._only_first else value) if id(layer) not in held}

    def __get__(self, model: Any, kind: Any = None) -> Any:
        if model is None:
            return self
        found = [model.layers[i] for i in self._indices(model)]
        if self._name in vars(model) and not (found and self._outsiders(model, vars(model)[self._name])):
            return vars(model)[self._name]
        if self._only_first and not found:
            raise AttributeError(f"{type(model).__name__} has no {self._name} in its layers")
        return found[0] if self._only_first else found

    def __set__(self, model: Any, value: Any) -> None:
        indices = self._indices(model)
        outsiders = self._outsiders(model, value)
        if outsiders and len(indices) == (1 if self._only_first else len(value)):
            vars(model).pop(self._name, None)
            for i, layer in outsiders.items():
                model.layers[indices[i]] = layer
        else:
            vars(model)[self._name] = value


class RecurrentModel(BaseModel):
    """`layers` in turn, from ids (N, T) to logits (N, T, V), and a `loss_layer`."""

    _gathers_weights = True
    layers: list[Any]
    loss_layer: Any
    max_len: int | None = None

    @derived
    def vocab_size(self) -> int:
        return rows_of(self.layers[0])

    def predict(self, xs: ArrayLike) -> Array:
        """ids (N, T) -> the logits (N, T, V) of the next word, at every step"""
        return _through(self.layers, xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """ids and labels (N, T) -> the mean loss of predicting ts from xs. `train_flg` matters only with dropout."""
        with dropout_if(train_flg, self):
            return self._loss(xs, ts)

    def _loss(self, xs: ArrayLike, ts: ArrayLike, *flags: bool) -> np.float64:
        """Fusing the output layer with the loss skips `predict`, so it is off once that has been overridden."""
        if self._predicts_as_usual():
            xs = checks.array("xs", xs)
            checks.shape("xs", xs, ("N", "T"))
            output = OutputLoss(self.layers[-1], self.loss_layer)
            output.check_labels(ts, xs.shape)  # bad labels stop here, with the state untouched
            loss = output.forward(_through(self.layers[:-1], xs), ts)
        else:
            output = None
            loss = self.loss_layer.forward(self.predict(xs, *flags), ts)
        self.save_for_backward(output)
        return loss

    def backward(self, dout: float = 1) -> None:
        if len(set(map(id, self.layers))) < len(self.layers):
            raise RuntimeError("one layer stands twice in layers, but it can remember only one forward")
        check_loss_came_last(self, self.layers, self.loss_layer)
        if self._saved is not None and getattr(self.loss_layer, "ran_at", 0) < self.ran_at:
            dx = self.saved_for_backward().backward(dout)
        else:  # the program has run the layers itself
            dx = self.layers[-1].backward(self.loss_layer.backward(dout))
        from_lowest_that_trains = dropwhile(lambda layer: not needs_backward(layer), self.layers[:-1])
        for layer in reversed(list(from_lowest_that_trains)):
            dx = layer.backward(dx)

    def reset_state(self) -> None:
        for layer in self.layers:
            if hasattr(layer, "reset_state"):
                layer.reset_state()

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> StatefulContinuation:
        """Reads the prefixes xs (N, T) from no state, for sampling and the searches."""
        return StatefulContinuation(self, xs, lengths, self._last_logits if self._predicts_as_usual() else None)

    def _last_logits(self, xs: Array) -> Array:
        """ids (N, T) -> (N, 1, V). An output layer that fuses with the loss treats each step alone."""
        hs = _through(self.layers[:-1], xs)
        return self.layers[-1].forward(hs[:, -1:] if fuses(self.layers[-1], "loss") else hs)

    def _predicts_as_usual(self) -> bool:
        return getattr(self.predict, "__func__", None) in _PLAIN_PREDICTS


def _through(layers: Sequence[Any], xs: Any) -> Array:
    for layer in layers:
        xs = layer.forward(xs)
    return xs


def _state_of(layer: Any) -> Any:
    """The arguments of its `set_state`. A layer in the book's style has only the attributes."""
    return (layer.h, layer.c) if hasattr(layer, "c") else (layer.h,)


class SimpleRnnlm(RecurrentModel):
    """Embedding, a stateful tanh RNN, and an output layer."""

    rnn_layer = layers_with("set_state", only_first=True)

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int, *, dtype: DTypeLike = np.float32) -> None:
        init = Initializer(dtype)
        self.layers = [
            init.embedding(vocab_size, wordvec_size, hidden_size),
            TimeRNN(*init.cell(wordvec_size, hidden_size, 1), stateful=True),
            init.output(init.normal(hidden_size, vocab_size)),
        ]
        self.loss_layer = TimeSoftmaxWithLoss()

    def get_state(self) -> tuple[Array | None]:
        return _state_of(self.rnn_layer)

    def set_state(self, state: Sequence[Any]) -> None:
        self.rnn_layer.set_state(*state)


class Rnnlm(RecurrentModel):
    """Embedding, a stateful LSTM, and an output layer."""

    lstm_layer = layers_with("set_state", only_first=True)

    def __init__(
        self, vocab_size: int = 10000, wordvec_size: int = 100, hidden_size: int = 100, *, dtype: DTypeLike = np.float32
    ) -> None:
        init = Initializer(dtype)
        self.layers = [
            init.embedding(vocab_size, wordvec_size, hidden_size),
            TimeLSTM(*init.cell(wordvec_size, hidden_size, 4), stateful=True),
            init.output(init.normal(hidden_size, vocab_size)),
        ]
        self.loss_layer = TimeSoftmaxWithLoss()

    def get_state(self) -> State:
        return _state_of(self.lstm_layer)

    def set_state(self, state: Sequence[Any]) -> None:
        self.lstm_layer.set_state(*state)


class BetterRnnlm(RecurrentModel):
    """Two stateful LSTMs with dropout around each, and an output layer that is tied to the embedding."""

    lstm_layers = layers_with("set_state")
    drop_layers = layers_with("train_flg")
    train_flg = True  # dropout needs both this and the flag that a call is given

    def __init__(
        self,
        vocab_size: int = 10000,
        wordvec_size: int = 650,
        hidden_size: int = 650,
        dropout_ratio: float = 0.5,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if wordvec_size != hidden_size:
            raise ValueError(
                f"wordvec_size ({wordvec_size}) must equal hidden_size ({hidden_size}), "
                "because the output layer shares the embedding"
            )
        init = Initializer(dtype)
        first_dropout = TimeDropout(dropout_ratio)
        embedding = init.embedding(vocab_size, wordvec_size, hidden_size)
        self.layers = [
            embedding,
            first_dropout,
            TimeLSTM(*init.cell(hidden_size, hidden_size, 4), stateful=True),
            TimeDropout(dropout_ratio),
            TimeLSTM(*init.cell(hidden_size, hidden_size, 4), stateful=True),
            TimeDropout(dropout_ratio),
            init.output(embedding.W.T),
        ]
        self.loss_layer = TimeSoftmaxWithLoss()

    def architecture(self) -> dict[str, Any]:
        """The constructor's arguments that make a model like this one."""
        V, D = self.layers[0].W.shape
        return {"vocab_size": V, "wordvec_size": D, "hidden_size": D, "dropout_ratio": self.layers[1].dropout_ratio}

    def get_state(self) -> list[State]:
        return [_state_of(lstm) for lstm in self.lstm_layers]

    def set_state(self, states: Sequence[Sequence[Any]]) -> None:
        set_states(self.lstm_layers, states)

    def _switch_dropout(self, train_flg: bool) -> None:
        """As in the book, the layers keep the flag of the last call."""
        for layer in self.drop_layers:
            layer.train_flg = train_flg and self.train_flg

    def predict(self, xs: ArrayLike, train_flg: bool = False) -> Array:
        self._switch_dropout(train_flg)
        return super().predict(xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        self._switch_dropout(train_flg)
        return self._loss(xs, ts, train_flg)


_PLAIN_PREDICTS = {RecurrentModel.predict, BetterRnnlm.predict}
