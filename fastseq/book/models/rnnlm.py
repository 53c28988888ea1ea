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
    """An alias for those of a model's `layers` that have some attribute, or for the first of them.

    It is looked up on each read, so it never goes stale. Assigning to it swaps those layers in `layers`. A subclass
    that builds its own `layers` may also use it as a plain attribute, as the book does.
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
        """Return the layers in `value` that are not in `layers`, by their index in `value`."""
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
    """Runs `layers` in order, from ids (N, T) to logits (N, T, V), and then `loss_layer`."""

    _gathers_weights = True
    layers: list[Any]
    loss_layer: Any
    max_len: int | None = None

    @derived
    def vocab_size(self) -> int:
        """The vocabulary size, V."""
        return rows_of(self.layers[0])

    def predict(self, xs: ArrayLike) -> Array:
        """Return the logits (N, T, V) of the word that follows each of the ids `xs` (N, T).

        The model continues from its current state, and keeps the new state for the next call.
        """
        return _through(self.layers, xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """Return the mean loss of predicting `ts` from `xs`, continuing from the current state.

        Parameters
        ----------
        xs : int array of shape (N, T)
            The input ids.
        ts : int array of shape (N, T)
            The word that follows each input. Labels of -1 are ignored.
        train_flg : bool, default True
            Whether dropout is on, if the model has any.

        Returns
        -------
        float

        Notes
        -----
        The output layer and the loss are fused, so `predict` is not called. If you override `predict`, or replace the
        output layer or the loss layer, your version is called instead.
        """
        with dropout_if(train_flg, self):
            return self._loss(xs, ts)

    def _loss(self, xs: ArrayLike, ts: ArrayLike, *flags: bool) -> np.float64:
        """Return the loss. Fusing the output layer with the loss skips `predict`, so an override disables it."""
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
        """Fill `grads`, and return None. `dout` is the gradient of the loss."""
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
        """Clear the hidden state. Call this before a new text, or before changing the batch size."""
        for layer in self.layers:
            if hasattr(layer, "reset_state"):
                layer.reset_state()

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> StatefulContinuation:
        """Return the decoding state that sampling and the searches use, for the prompts `xs` (N, T).

        Decoding starts from an empty hidden state, and leaves the model's own state unchanged. The prompts must not be
        padded, so any `lengths` must all be T.
        """
        return StatefulContinuation(self, xs, lengths, self._last_logits if self._predicts_as_usual() else None)

    def _last_logits(self, xs: Array) -> Array:
        """Return logits for the ids (N, T): only the last step's, if the output layer treats each step on its own."""
        hs = _through(self.layers[:-1], xs)
        return self.layers[-1].forward(hs[:, -1:] if fuses(self.layers[-1], "loss") else hs)

    def _predicts_as_usual(self) -> bool:
        return getattr(self.predict, "__func__", None) in _PLAIN_PREDICTS


def _through(layers: Sequence[Any], xs: Any) -> Array:
    for layer in layers:
        xs = layer.forward(xs)
    return xs


def _state_of(layer: Any) -> Any:
    """Return the arguments of the layer's `set_state`. A layer in the book's style has no `get_state`."""
    return (layer.h, layer.c) if hasattr(layer, "c") else (layer.h,)


class SimpleRnnlm(RecurrentModel):
    """The language model of chapter 5: an embedding, a plain RNN and an output layer.

    ::

        logits = affine(rnn(embed(xs)))

    The model is stateful, so each call continues from the hidden state that the last one left. Call `reset_state`
    before a new text, or before changing the batch size.

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    wordvec_size : int
        The width of the word embeddings, D.
    hidden_size : int
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    layers : list
        The `TimeEmbedding`, the `TimeRNN` and the `TimeAffine`.
    rnn_layer : TimeRNN
        The recurrent layer in `layers`.
    loss_layer : TimeSoftmaxWithLoss
    max_len : None
        The model has no limit on the length.

    See Also
    --------
    Rnnlm : The same with an LSTM.
    """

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
        """Return the state ``(h,)``, where h has shape (N, H), or is None after a reset."""
        return _state_of(self.rnn_layer)

    def set_state(self, state: Sequence[Any]) -> None:
        """Restore a `state` that `get_state` returned."""
        self.rnn_layer.set_state(*state)


class Rnnlm(RecurrentModel):
    """The language model of chapter 6: an embedding, an LSTM and an output layer.

    ::

        logits = affine(lstm(embed(xs)))

    The model is stateful, so each call continues from the hidden state that the last one left. Call `reset_state`
    before a new text, or before changing the batch size.

    Parameters
    ----------
    vocab_size : int, default 10000
        The vocabulary size, V.
    wordvec_size : int, default 100
        The width of the word embeddings, D.
    hidden_size : int, default 100
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    layers : list
        The `TimeEmbedding`, the `TimeLSTM` and the `TimeAffine`.
    lstm_layer : TimeLSTM
        The recurrent layer in `layers`.
    loss_layer : TimeSoftmaxWithLoss
    max_len : None
        The model has no limit on the length.

    See Also
    --------
    RnnlmTrainer : Trains this model.
    RnnlmGen : Adds text generation.
    BetterRnnlm : Adds a second LSTM, dropout and weight tying.

    Examples
    --------
    >>> model = fastseq.Rnnlm(vocab_size=50, wordvec_size=16, hidden_size=16)
    >>> model.predict([[1, 2, 3]]).shape
    (1, 3, 50)
    >>> loss = model.forward([[4, 5, 6]], [[5, 6, 7]])
    >>> model.backward()
    """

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
        """Return the LSTM's state ``(h, c)``. Each has shape (N, H), or is None after a reset."""
        return _state_of(self.lstm_layer)

    def set_state(self, state: Sequence[Any]) -> None:
        """Restore a `state` that `get_state` returned."""
        self.lstm_layer.set_state(*state)


class BetterRnnlm(RecurrentModel):
    """The improved language model of chapter 6, with two LSTMs, dropout and weight tying.

    Dropout follows the embedding and each LSTM. The output layer uses the transpose of the embedding matrix::

        hs = dropout(lstm1(dropout(embed(xs))))
        hs = dropout(lstm2(hs))
        logits = hs @ embed.W.T + b

    The model is stateful, so each call continues from the hidden state that the last one left. Call `reset_state`
    before a new text, or before changing the batch size.

    Parameters
    ----------
    vocab_size : int, default 10000
        The vocabulary size, V.
    wordvec_size : int, default 650
        The width of the word embeddings. It must equal `hidden_size`, because the weights are tied.
    hidden_size : int, default 650
        The width of the hidden state, H.
    dropout_ratio : float, default 0.5
        The dropout probability of all three dropout layers.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    layers : list
        All seven layers, from the embedding to the output layer.
    lstm_layers : list of TimeLSTM
        The two LSTMs in `layers`.
    drop_layers : list of TimeDropout
        The three dropout layers in `layers`.
    loss_layer : TimeSoftmaxWithLoss
    train_flg : bool
        Dropout is on only if both this and the `train_flg` argument of a call are true.
    max_len : None
        The model has no limit on the length.

    See Also
    --------
    BetterRnnlmGen : Adds text generation.
    """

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
        """Return the constructor's arguments for a model of the same sizes and dropout, as a dict."""
        V, D = self.layers[0].W.shape
        return {"vocab_size": V, "wordvec_size": D, "hidden_size": D, "dropout_ratio": self.layers[1].dropout_ratio}

    def get_state(self) -> list[State]:
        """Return a list with the state ``(h, c)`` of each LSTM. Each array is (N, H), or is None after a reset."""
        return [_state_of(lstm) for lstm in self.lstm_layers]

    def set_state(self, states: Sequence[Sequence[Any]]) -> None:
        """Restore the `states` that `get_state` returned."""
        set_states(self.lstm_layers, states)

    def _switch_dropout(self, train_flg: bool) -> None:
        """As in the book, the layers keep the flag of the last call."""
        for layer in self.drop_layers:
            layer.train_flg = train_flg and self.train_flg

    def predict(self, xs: ArrayLike, train_flg: bool = False) -> Array:
        """Return the logits (N, T, V) of the word that follows each of the ids `xs` (N, T).

        The model continues from its current state, and keeps the new state for the next call. Dropout is off unless
        `train_flg` is true.
        """
        self._switch_dropout(train_flg)
        return super().predict(xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        self._switch_dropout(train_flg)
        return self._loss(xs, ts, train_flg)


_PLAIN_PREDICTS = {RecurrentModel.predict, BetterRnnlm.predict}
