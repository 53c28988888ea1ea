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
    """The base class of recurrent layers, for one step or for many. It has the weights, of which `b` may be None."""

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
    """The base class of layers that run a cell over (N, T, D) to give (N, T, H)."""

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
        """Run the layer over a batch of sequences, and return the hidden state at every step.

        Parameters
        ----------
        xs : array of shape (N, T, D), or (R, D) with `seq`
        lengths : int array of shape (N,), optional
            The number of real steps in each sequence. The steps after those are padding: their input has no effect,
            even if it is NaN, their output is zero, and they do not change the state.
        seq : Sequences, optional
            Says where each sequence lies, if `xs` is packed tokens. It cannot be given with `lengths`. While decoding,
            the state is kept in ``seq.cache`` and not in the layer.

        Returns
        -------
        array of shape (N, T, H), or (R, H) with `seq`

        Raises
        ------
        ValueError
            If the layer is stateful, and its state has a different batch size. Call `reset_state` first.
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
        """Backpropagate through time, fill `grads`, and return the gradient of `xs`.

        The gradient stops at the first step of the last `forward`, even in a stateful layer. The gradient of the
        initial hidden state is stored in `dh`.

        Parameters
        ----------
        dhs : array of shape (N, T, H), or (R, H) if `forward` was given `seq`

        Returns
        -------
        array of shape (N, T, D), or (R, D)
        """
        last: CellPass = self.saved_for_backward()
        gradients = self._run_backward(last, _as_steps(dhs, last.shape, last.weights[0], last.batch))
        self.dh = gradients.state[0]
        return _as_given(gradients.steps, last.batch)

    def get_state(self) -> tuple[Array | None, ...]:
        """Return the state as a tuple, ``(h,)`` or for an LSTM ``(h, c)``, which ``set_state(*state)`` restores."""
        return tuple(getattr(self, name) for name in self._state_names)

    def set_state(self, h: Array | None) -> None:
        """Set the hidden state `h` (N, H) that the next `forward` of a stateful layer starts from. None means zeros."""
        self.h = h

    def reset_state(self) -> None:
        """Clear the state, so that the next `forward` starts from zeros. Call this before changing the batch size."""
        for name in self._state_names:
            setattr(self, name, None)


class TimeRNN(RecurrentLayer):
    """A simple (Elman) recurrent layer over a batch of sequences.

    It maps (N, T, D) to the hidden states (N, T, H). At each step::

        h = tanh(x @ Wx + h @ Wh + b)

    Parameters
    ----------
    Wx : array of shape (D, H)
        The weights for the input.
    Wh : array of shape (H, H)
        The weights for the previous hidden state.
    b : array of shape (H,), or None
        The bias.
    stateful : bool, default False
        If True, each `forward` starts from the state in which the previous one ended, as truncated backpropagation
        through time needs. If False, it always starts from zeros, even after `set_state`.

    Attributes
    ----------
    h : array of shape (N, H), or None
        The hidden state after the last real step of the last `forward`.
    dh : array of shape (N, H), or None
        After `backward`, the gradient of the initial hidden state.

    See Also
    --------
    RNN : One step of this layer.
    TimeLSTM, TimeGRU : Recurrent layers with gates.
    """

    _cell = "tanh"


class TimeLSTM(RecurrentLayer):
    """A long short-term memory (LSTM) layer over a batch of sequences.

    It maps (N, T, D) to the hidden states (N, T, H). At each step::

        f, g, i, o = split(x @ Wx + h @ Wh + b, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    The columns of the weights are in the book's order: forget gate, candidate, input gate and output gate.

    Parameters
    ----------
    Wx : array of shape (D, 4H)
        The weights for the input.
    Wh : array of shape (H, 4H)
        The weights for the previous hidden state.
    b : array of shape (4H,), or None
        The bias.
    stateful : bool, default False
        If True, each `forward` starts from the state in which the previous one ended, as truncated backpropagation
        through time needs. If False, it always starts from zeros, even after `set_state`.

    Attributes
    ----------
    h : array of shape (N, H), or None
        The hidden state after the last real step of the last `forward`.
    c : array of shape (N, H), or None
        The cell state at the same step.
    dh : array of shape (N, H), or None
        After `backward`, the gradient of the initial hidden state.

    See Also
    --------
    LSTM : One step of this layer.
    TimeBiLSTM : An LSTM in each direction.
    TimeGRU : A gated layer with fewer weights.

    Examples
    --------
    >>> N, T, D, H = 2, 5, 3, 4
    >>> Wx = np.random.randn(D, 4 * H).astype(np.float32)
    >>> Wh = np.random.randn(H, 4 * H).astype(np.float32)
    >>> lstm = fastseq.TimeLSTM(Wx, Wh, np.zeros(4 * H, np.float32), stateful=True)
    >>> xs = np.random.randn(N, T, D)
    >>> hs = lstm.forward(xs)
    >>> hs.shape, lstm.h.shape
    ((2, 5, 4), (2, 4))
    >>> lstm.backward(np.ones_like(hs)).shape
    (2, 5, 3)

    A stateful layer continues from where it stopped, so it can read a sequence in parts:

    >>> lstm.reset_state()
    >>> start, rest = lstm.forward(xs[:, :2]), lstm.forward(xs[:, 2:])
    >>> np.allclose(rest, hs[:, 2:], atol=1e-4)
    True
    """

    _cell = "lstm"
    _state_names = "h", "c"
    c: Array | None

    def set_state(self, h: Array | None, c: Array | None = None) -> None:
        """Set the state that the next `forward` of a stateful layer starts from.

        Parameters
        ----------
        h : array of shape (N, H), or None
            The hidden state. None means zeros.
        c : array of shape (N, H), optional
            The cell state. If it is left out, the cell state is cleared.
        """
        self.h = h
        self.c = c


class TimeGRU(RecurrentLayer):
    """A gated recurrent unit (GRU) layer over a batch of sequences.

    It maps (N, T, D) to the hidden states (N, T, H). At each step::

        z = sigmoid(x @ Wx_z + h @ Wh_z + b_z)
        r = sigmoid(x @ Wx_r + h @ Wh_r + b_r)
        g = tanh(x @ Wx_g + (r * h) @ Wh_g + b_g)
        h = (1 - z) * h + z * g

    Each weight has three parts side by side: the update gate z, the reset gate r and the candidate g. The reset gate is
    applied before the matmul.

    Parameters
    ----------
    Wx : array of shape (D, 3H)
        The weights for the input.
    Wh : array of shape (H, 3H)
        The weights for the previous hidden state.
    b : array of shape (3H,), optional
        The bias.
    stateful : bool, default False
        If True, each `forward` starts from the state in which the previous one ended, as truncated backpropagation
        through time needs. If False, it always starts from zeros, even after `set_state`.

    Attributes
    ----------
    h : array of shape (N, H), or None
        The hidden state after the last real step of the last `forward`.
    dh : array of shape (N, H), or None
        After `backward`, the gradient of the initial hidden state.

    See Also
    --------
    GRU : One step of this layer.
    TimeLSTM : A gated layer with a separate cell state.
    """

    _cell = "gru"

    def __init__(self, Wx: Array, Wh: Array, b: Array | None = None, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, b, stateful)


def _reversed_in_time(x: Array, lengths: Array | None) -> Array:
    """Reverse each sequence, and leave its padding at the end."""
    if lengths is None:
        return x[:, ::-1]
    xp = array_module(x)
    steps = xp.arange(x.shape[1])
    ends = lengths[:, None]
    return x[xp.arange(len(x))[:, None], xp.where(steps < ends, ends - 1 - steps, steps)]


class TimeBiLSTM(Layer):
    """A bidirectional LSTM layer over a batch of sequences.

    One `TimeLSTM` reads each sequence from its start, and another reads it from its end. Their hidden states are
    concatenated at each step::

        y = concatenate(forward_lstm(xs), reverse(backward_lstm(reverse(xs))))

    Parameters
    ----------
    Wx1, Wh1, b1 : arrays of shape (D, 4H1), (H1, 4H1) and (4H1,)
        The weights of the LSTM that reads forwards, as in `TimeLSTM`. The bias may be None.
    Wx2, Wh2, b2 : arrays of shape (D, 4H2), (H2, 4H2) and (4H2,)
        The weights of the LSTM that reads backwards. The bias may be None.
    stateful : bool, default False
        If True, each LSTM starts from the state in which its previous `forward` ended.

    Attributes
    ----------
    forward_lstm, backward_lstm : TimeLSTM
        The two directions. Each has its own `h`, `c`, `dh` and `set_state`.
    """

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
        """Return the hidden states of both directions, side by side.

        Parameters
        ----------
        xs : array of shape (N, T, D), or (R, D) with `seq`
        lengths : int array of shape (N,), optional
            The number of real steps in each sequence. The backward LSTM starts at each sequence's last real step.
            Padding has no effect, and its output is zero.
        seq : Sequences, optional
            Says where each sequence lies, if `xs` is packed tokens. It cannot be given with `lengths`.

        Returns
        -------
        array of shape (N, T, H1 + H2), or (R, H1 + H2) with `seq`
        """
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
        """Fill `grads`, and return the gradient of `xs`, given `dhs` of the output's shape."""
        hs, H1, lengths, batch = self.saved_for_backward()
        dhs = _as_steps(dhs, hs.shape, hs.sample, batch)
        dxs = self.forward_lstm.backward(dhs[:, :, :H1])
        dback = self.backward_lstm.backward(_reversed_in_time(dhs[:, :, H1:], lengths))
        dxs += _reversed_in_time(dback, lengths)
        return _as_given(dxs, batch)

    def reset_state(self) -> None:
        """Clear the state of both directions."""
        self.forward_lstm.reset_state()
        self.backward_lstm.reset_state()
