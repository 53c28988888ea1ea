"""Each step of decoding makes the same calls on other numbers, so stock blocks run their Python only for the first."""

from typing import Any

from fastseq.backends.contract import Array
from fastseq.backends.tape import Tape
from fastseq.layers.base import Layer, copied
from fastseq.layers.links import Link, Plain, ResidualLink, Sum
from fastseq.layers.normalization import Stream
from fastseq.layers.protocol.calling import is_stock
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.protocol.parts import is_ours
from fastseq.layers.sequences import Sequences

MOST_ROWS = 16  # past which Python's share is small, and the tape's arrays are not
LONGEST = 1 << 16  # steps, past which rotary positions keep no table from 0


def can_be_taped(part: Any, dtype: Any) -> bool:
    """Whether it is one of ours, unchanged, that says so, as do the parts that it calls outside `each_time`."""
    if not (is_ours(part) and is_stock(part, Layer)) or (inner := part._taped_parts()) is None:
        return False
    if getattr(part, "dropout_ratio", 0) and part.train_flg:
        return False
    has_one_type = all(weight.dtype == dtype for weight in vars(part).get("_own_params", ()))
    return has_one_type and all(can_be_taped(each, dtype) for each in inner)


def _link_can_be_taped(link: Link, dtype: Any) -> bool:
    if isinstance(link, ResidualLink):
        return link.is_plain_sum() and all(can_be_taped(part, dtype) for part in link.parts)
    return isinstance(link, Plain) and hasattr(link.layer, "_norm_of_sum") and can_be_taped(link.layer, dtype)


def _through(links: list[Link], x: Any, seq: Sequences) -> Any:
    stream = Stream(x)
    for link in links:
        stream = link.forward(stream, seq, True)
    return Sum().forward(stream)


class CachedLinks:
    """A chain's links, for as long as one cache lasts. Its parts cannot change while that holds their past."""

    def __init__(self, links: list[Link]) -> None:
        self._links = links
        self._first_residual = next((i for i, link in enumerate(links) if isinstance(link, ResidualLink)), None)
        self._can_tape: bool | None = None
        self._tape: Tape | None = None
        self._step: Any = None  # that it reads
        self._capacity = 0  # of the tables that it reads
        self._input: Array
        self._output: Array

    def run(self, x: Any, seq: Sequences) -> Any:
        start = self._first_residual
        assert seq.cache is not None
        is_a_step = seq.shape[1] == 1 and seq.rows <= MOST_ROWS and seq is seq.cache._newest
        is_a_step = is_a_step and seq.cache.length < LONGEST
        if start is None or self._can_tape is False or not is_a_step or saves_for_backward() or Tape.is_recording():
            return _through(self._links, x, seq)
        x = _through(self._links[:start], x, seq)
        blocks = self._links[start:]
        if self._can_tape is None:
            self._can_tape = hasattr(x, "dtype") and all(_link_can_be_taped(link, x.dtype) for link in blocks)
        if not (self._can_tape and Tape.suits(x)):
            return _through(blocks, x, seq)
        step = seq.cache._update_step()
        if self._tape is None or step is not self._step or self._capacity != seq.cache._capacity:
            self._tape = None
            self._step = step
            self._capacity = seq.cache._capacity
            self._input = copied(x)
            tape = Tape()
            with tape.recording():
                self._output = _through(blocks, self._input, seq)
            self._tape = tape
        else:
            self._input[...] = x
            self._tape.replay()
        return copied(self._output)
