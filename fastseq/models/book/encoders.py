"""The encoders of chapters 7 and 8: an embedding and an LSTM over ids (N, S)."""

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.recurrent import TimeLSTM
from fastseq.models import parts


def given(**options: ArrayLike | None) -> dict[str, ArrayLike]:
    """Only the options that are set, since a part that the caller put in may not take them."""
    return {name: value for name, value in options.items() if value is not None}


def last_steps(hs: Array, lengths: ArrayLike | None) -> tuple[Array | slice, Array | int]:
    """Indexes each sequence's last real step of hs (N, S, H)."""
    if hs.shape[1] == 0:
        raise ValueError("the source has no steps, so there is no state to decode from")
    if lengths is None:
        return slice(None), -1
    return array_module(hs).arange(len(hs)), checks.lengths(lengths, len(hs), hs.shape[1], hs) - 1


class Encoder:
    """Gives each sequence's last state, (N, H)."""

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> None:
        self.embed = parts.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm = TimeLSTM(*parts.cell_weights(wordvec_size, hidden_size, 4))
        self.params, self.grads = parts.joined(self.embed, self.lstm)
        self.hs: Array | None = None

    def _states(self, xs: ArrayLike, lengths: ArrayLike | None) -> Array:
        return self.lstm.forward(self.embed.forward(xs), **given(lengths=lengths))

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        self.hs = self._states(xs, lengths)
        self._last = last_steps(self.hs, lengths)
        return self.hs[self._last].copy()

    def backward(self, dh: ArrayLike) -> None:
        if self.hs is None:
            raise RuntimeError(f"{type(self).__name__}.backward was called before forward")
        dhs = array_module(self.hs).zeros_like(self.hs)
        dhs[self._last] = checks.floats("dh", dh, self.hs.shape[::2], self.hs)
        self.embed.backward(self.lstm.backward(dhs))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.embed}, {self.lstm})"


class AttentionEncoder(Encoder):
    """Gives every state, (N, S, H)."""

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        return self._states(xs, lengths)

    def backward(self, dhs: ArrayLike) -> None:
        self.embed.backward(self.lstm.backward(dhs))
