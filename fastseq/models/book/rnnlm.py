"""The recurrent language models of chapters 5 and 6."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.affine import TimeAffine
from fastseq.layers.dropout import TimeDropout
from fastseq.layers.loss import FusedOutput, TimeSoftmaxWithLoss
from fastseq.layers.recurrent import TimeLSTM, TimeRNN
from fastseq.models import parts
from fastseq.models.continuation import Continuation, StatefulContinuation
from fastseq.weights.base_model import BaseModel

State = tuple[Array | None, Array | None]  # h and c


class RecurrentModel(BaseModel):
    """A chain of `layers` from ids (N, T) to scores (N, T, V), and a `loss_layer`."""

    def _assemble(self, *layers: Any) -> None:
        self.layers = list(layers)
        self.loss_layer = TimeSoftmaxWithLoss()
        self.params, self.grads = parts.joined(*layers)

    def predict(self, xs: ArrayLike) -> Array:
        """The scores of the next word, at every step."""
        return self._run(self.layers, xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """The mean loss of predicting ts from xs. `train_flg` matters only to a model with dropout."""
        return self._fused_loss(xs, ts) if self._is_stock() else self.loss_layer.forward(self.predict(xs), ts)

    def backward(self, dout: float = 1) -> None:
        fused = FusedOutput.pending(self.loss_layer)
        chain = [*self.layers[:-1], fused] if fused else [*self.layers, self.loss_layer]
        for layer in reversed(chain):
            dout = layer.backward(dout)

    def reset_state(self) -> None:
        for layer in self.layers:
            if hasattr(layer, "reset_state"):
                layer.reset_state()

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Continuation:
        """Reads the prefixes xs (N, T) from no state, for sampling and the searches."""
        return StatefulContinuation(self, xs, lengths)

    @staticmethod
    def _run(layers: list[Any], xs: Any) -> Array:
        for layer in layers:
            xs = layer.forward(xs)
        return xs

    def _is_stock(self) -> bool:
        """Fusing skips `predict` and the last two parts' own methods, so it is off once any is replaced."""
        output, loss = self.layers[-1], self.loss_layer
        if not (isinstance(output, TimeAffine) and isinstance(loss, TimeSoftmaxWithLoss)):  # others share the methods
            return False
        methods = self.predict, output.forward, output.backward, loss.forward, loss.backward
        return all(getattr(method, "__func__", None) in _STOCK_METHODS for method in methods)

    def _fused_loss(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        xs = checks.array("xs", xs)
        checks.shape("xs", xs, ("N", "T"))
        output = FusedOutput(self.layers[-1], self.loss_layer, ts, xs.shape)  # bad labels stop here, state untouched
        return output.run(self._run(self.layers[:-1], xs), self.loss_layer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"


class SimpleRnnlm(RecurrentModel):
    """Embedding, a stateful tanh RNN, and an output layer."""

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> None:
        embedding = parts.embedding(vocab_size, wordvec_size, hidden_size)
        self.rnn_layer = TimeRNN(*parts.cell_weights(wordvec_size, hidden_size, 1), stateful=True)
        self._assemble(embedding, self.rnn_layer, parts.output(parts.normal(hidden_size, vocab_size)))

    def get_state(self) -> tuple[Array | None]:
        return (self.rnn_layer.h,)

    def set_state(self, state: Sequence[Any]) -> None:
        self.rnn_layer.set_state(*state)


class Rnnlm(RecurrentModel):
    """Embedding, a stateful LSTM, and an output layer."""

    def __init__(self, vocab_size: int = 10000, wordvec_size: int = 100, hidden_size: int = 100) -> None:
        embedding = parts.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm_layer = TimeLSTM(*parts.cell_weights(wordvec_size, hidden_size, 4), stateful=True)
        self._assemble(embedding, self.lstm_layer, parts.output(parts.normal(hidden_size, vocab_size)))

    def get_state(self) -> State:
        return self.lstm_layer.h, self.lstm_layer.c

    def set_state(self, state: Sequence[Any]) -> None:
        self.lstm_layer.set_state(*state)


class BetterRnnlm(RecurrentModel):
    """Two stateful LSTMs with dropout around each, and an output layer that is tied to the embedding."""

    def __init__(
        self, vocab_size: int = 10000, wordvec_size: int = 650, hidden_size: int = 650, dropout_ratio: float = 0.5
    ) -> None:
        if wordvec_size != hidden_size:
            raise ValueError(
                f"wordvec_size ({wordvec_size}) must equal hidden_size ({hidden_size}), "
                "because the output layer shares the embedding"
            )
        self.drop_layers = drops = [TimeDropout(dropout_ratio) for _ in range(3)]
        embedding = parts.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm_layers = lstms = [TimeLSTM(*parts.cell_weights(hidden_size, hidden_size, 4), True) for _ in range(2)]
        self._assemble(embedding, drops[0], lstms[0], drops[1], lstms[1], drops[2], parts.output(embedding.params[0].T))

    def get_state(self) -> list[State]:
        return [(lstm.h, lstm.c) for lstm in self.lstm_layers]

    def set_state(self, states: Sequence[Sequence[Any]]) -> None:
        if len(states) != len(self.lstm_layers):
            raise ValueError(f"states has {len(states)} entries, but the model has {len(self.lstm_layers)} LSTMs")
        for lstm, state in zip(self.lstm_layers, states, strict=True):
            lstm.set_state(*state)

    def _set_training(self, train_flg: bool) -> None:
        for layer in self.drop_layers:
            layer.train_flg = train_flg

    def predict(self, xs: ArrayLike, train_flg: bool = False) -> Array:
        self._set_training(train_flg)
        return super().predict(xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        if not self._is_stock():
            return self.loss_layer.forward(self.predict(xs, train_flg), ts)
        self._set_training(train_flg)
        return self._fused_loss(xs, ts)


_STOCK_METHODS = {
    RecurrentModel.predict,
    BetterRnnlm.predict,
    TimeAffine.forward,
    TimeAffine.backward,
    TimeSoftmaxWithLoss.forward,
    TimeSoftmaxWithLoss.backward,
}
