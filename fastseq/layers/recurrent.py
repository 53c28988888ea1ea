"""Recurrent layers over whole sequences."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend, Cell, Saved
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like
from fastseq.layers.sequences import Sequences, only_one_layout, steps_or_rows

GATES = {"tanh": 1, "lstm": 4, "gru": 3}


def check_cell(Wx: Array, Wh: Array, b: Array | None, gates: int, suffix: str = "") -> None:
    checks.weight(f"Wh{suffix}", Wh, ("H", "H" if gates == 1 else f"{gates}H"))
    width = gates * len(Wh)
    checks.shape(f"Wh{suffix}", Wh, (len(Wh), width))
    checks.weight(f"Wx{suffix}", Wx, ("D", width))
    checks.same_device(f"Wh{suffix}", Wh, Wx)
    if b is not None:
        checks.weight(f"b{suffix}", b, (width,), Wx)


class Recurred(NamedTuple):
    """A result at every step and the state at one end, or the gradients of those."""

    steps: Array
    state: Sequence[Array]


class CellPass(NamedTuple):
    backend: Backend
    saved: Saved
    weights: list[Array]
    shape: tuple[int, ...]  # (N, T, H)
    batch: Sequences | None  # if the caller gave packed tokens


class CellLayer(Layer):
    """The weights of a cell, and the two calls that run it for one step or for many. The bias may be None."""

    _cell: ClassVar[Cell]

    def __init__(self, Wx: Array, Wh: Array, b: Array | None) -> None:
        check_cell(Wx, Wh, b, GATES[self._cell])
        super().__init__(Wx=Wx, Wh=Wh, b=b)

    def _run(
        self, xs: Array, state: Sequence[Array | None], lengths: Array | None = None, batch: Sequences | None = None
    ) -> Recurred:
        weights = self._weights()
        Wx, Wh, *bias = weights
        backend = backend_for(Wx)
        self.save_for_backward(None)  # frees the last gates for reuse
        hs, last, saved = backend.recurrent_forward(self._cell, xs, Wx, Wh, bias[0] if bias else None, state, lengths)
        self.save_for_backward(CellPass(backend, saved, weights, hs.shape, batch))
        return Recurred(hs, last)

    def _run_backward(self, last: CellPass, dhs: Array, dc: Array | None = None) -> Recurred:
        dWx, dWh, db = self._gradients(3)
        return Recurred(*last.backend.recurrent_backward(last.saved, dhs, dWx, dWh, db, dc))


class Steps(NamedTuple):
    """The input of a layer over time, unpacked if it came as packed tokens."""

    xs: Array  # (N, T, D)
    lengths: Array | None  # on the device of xs
    batch: Sequences | None

    @classmethod
    def checked(cls, xs: ArrayLike, lengths: ArrayLike | None, seq: Sequences | None, Wx: Array) -> "Steps":
        only_one_layout(seq, lengths=lengths)
        xs = steps_or_rows("xs", xs, seq, len(Wx), Wx)
        batch = None if seq is None else seq._left_aligned()
        if batch is not None:
            xs = batch.unpack(xs)
            lengths = batch.lengths if batch.padded else None
        return cls(xs, None if lengths is None else checks.lengths(lengths, len(xs), xs.shape[1], Wx), batch)


def _as_given(xs: Array, batch: Sequences | None) -> Array:
    return xs if batch is None else batch.pack(xs)


def _as_steps(dhs: ArrayLike, shape: tuple[int, ...], like: Array, batch: Sequences | None) -> Array:
    if batch is None:
        return checks.floats("dhs", dhs, shape, like)
    return batch.unpack(checks.floats("dhs", dhs, (batch.rows, shape[2]), like))


class RecurrentLayer(CellLayer):
    """Runs a cell over (N, T, D) to give (N, T, H).

    `h` is the last state, which a stateful layer carries into its next forward. After backward, `dh` is
    the gradient of the first state.
    """

    uses_cache = True
    _state_names: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(self, Wx: Array, Wh: Array, b: Array | None, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, b)
        self.stateful = stateful
        self.h: Array | None = None
        self.dh: Array | None = None
        self.reset_state()

    def _first_state(self, name: str, batch: int, Wh: Array) -> Array | None:
        value = getattr(self, name) if self.stateful else None
        if value is None:
            return None
        state = checks.floats(f"the state {name}", value, ("N", len(Wh)), Wh)
        if len(state) != batch:
            raise ValueError(
                f"xs has batch size {batch}, but the state {name} has {len(state)}; "
                "call reset_state() before changing the batch size"
            )
        return state

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None, *, seq: Sequences | None = None) -> Array:
        """(N, T, D) -> (N, T, H), or with `seq` (R, D) -> (R, H). While decoding, the cache holds the state.

        Past a sequence's length, its input has no effect, its output is zero and its state stands still.
        """
        Wx, Wh, *_ = self._weights()
        steps = Steps.checked(xs, lengths, seq, Wx)
        if seq is not None and seq.cache is not None:
            result = self._run(steps.xs, seq.cache.states.get(self, [None] * len(self._state_names)))
            seq.cache.states[self] = result.state
            self.save_for_backward(None)
        else:
            first = [self._first_state(name, len(steps.xs), Wh) for name in self._state_names]
            result = self._run(steps.xs, first, steps.lengths, steps.batch)
            for name, value in zip(self._state_names, result.state, strict=True):
                setattr(self, name, value)
        return _as_given(result.steps, steps.batch)

    def backward(self, dhs: ArrayLike) -> Array:
        last: CellPass = self.saved_for_backward()
        gradients = self._run_backward(last, _as_steps(dhs, last.shape, last.weights[0], last.batch))
        self.dh = gradients.state[0]
        return _as_given(gradients.steps, last.batch)

    def get_state(self) -> tuple[Array | None, ...]:
        """The arguments of `set_state` that bring this state back."""
        return tuple(getattr(self, name) for name in self._state_names)

    def set_state(self, h: Array | None) -> None:
        self.h = h

    def reset_state(self) -> None:
        for name in self._state_names:
            setattr(self, name, None)


class TimeRNN(RecurrentLayer):
    """h = tanh(x Wx + h Wh + b), with Wx (D, H), Wh (H, H) and b (H,)."""

    _cell = "tanh"


class TimeLSTM(RecurrentLayer):
    """An LSTM with Wx (D, 4H), Wh (H, 4H) and b (4H,).

    x Wx + h Wh + b holds the gates f, g, i and o side by side; g goes through tanh and the others through
    the sigmoid. Then c = f c + g i and h = o tanh(c).
    """

    _cell = "lstm"
    _state_names = "h", "c"
    c: Array | None

    def set_state(self, h: Array | None, c: Array | None = None) -> None:
        self.h = h
        self.c = c


class TimeGRU(RecurrentLayer):
    """A GRU with Wx (D, 3H), Wh (H, 3H) and b (3H,) or no bias. Their columns are z, r and the candidate.

    z, r = sigmoid(x Wx + h Wh + b); candidate = tanh(x Wx + (r h) Wh + b); h = (1 - z) h + z candidate.
    """

    _cell = "gru"

    def __init__(self, Wx: Array, Wh: Array, b: Array | None = None, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, b, stateful)


def _reversed_in_time(x: Array, lengths: Array | None) -> Array:
    """Each sequence back to front, with its padding left at the end."""
    if lengths is None:
        return x[:, ::-1]
    xp = array_module(x)
    steps = xp.arange(x.shape[1])
    ends = lengths[:, None]
    return x[xp.arange(len(x))[:, None], xp.where(steps < ends, ends - 1 - steps, steps)]


class TimeBiLSTM(Layer):
    """`forward_lstm` reads each sequence from its start and `backward_lstm` from its end."""

    _gathers_weights = True

    def __init__(
        self, Wx1: Array, Wh1: Array, b1: Array | None, Wx2: Array, Wh2: Array, b2: Array | None, stateful: bool = False
    ) -> None:
        check_cell(Wx1, Wh1, b1, GATES["lstm"], "1")
        check_cell(Wx2, Wh2, b2, GATES["lstm"], "2")
        checks.weight("Wx2", Wx2, (len(Wx1), "4H"), Wx1)
        self.forward_lstm = TimeLSTM(Wx1, Wh1, b1, stateful)
        self.backward_lstm = TimeLSTM(Wx2, Wh2, b2, stateful)

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None, *, seq: Sequences | None = None) -> Array:
        """(N, T, D) -> (N, T, H1 + H2), the two outputs side by side; or with `seq` (R, D) -> (R, H1 + H2)"""
        steps = Steps.checked(xs, lengths, seq, self.forward_lstm.params[0])
        options: dict[str, Any] = {}  # an LSTM that the user put in may not take lengths
        if steps.lengths is not None:
            options["lengths"] = steps.lengths
        ahead = self.call(self.forward_lstm, steps.xs, **options)
        back = self.call(self.backward_lstm, _reversed_in_time(steps.xs, steps.lengths), **options)
        hs = array_module(ahead).concatenate([ahead, _reversed_in_time(back, steps.lengths)], axis=2)
        self.save_for_backward((Like.of(hs), ahead.shape[2], steps.lengths, steps.batch))
        return _as_given(hs, steps.batch)

    def backward(self, dhs: ArrayLike) -> Array:
        hs, H1, lengths, batch = self.saved_for_backward()
        dhs = _as_steps(dhs, hs.shape, hs.sample, batch)
        dxs = self.forward_lstm.backward(dhs[:, :, :H1])
        dback = self.backward_lstm.backward(_reversed_in_time(dhs[:, :, H1:], lengths))
        dxs += _reversed_in_time(dback, lengths)
        return _as_given(dxs, batch)

    def reset_state(self) -> None:
        self.forward_lstm.reset_state()
        self.backward_lstm.reset_state()
