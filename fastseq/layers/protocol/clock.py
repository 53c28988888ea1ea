"""Knows when each layer last ran, so that a backward which no longer belongs to its forward can be refused."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastseq.layers.protocol.parts import is_ours, named_layers

tick = itertools.count(1).__next__


class PartRun(NamedTuple):
    part: Any
    ran_at: int
    call: "Call | None"


class Call(NamedTuple):
    """Noted on a part of the user's own, which may keep no time itself, when one of our layers calls it."""

    inner_runs: list[PartRun]  # of the layers inside it that saved something


def runs_of(parts: Iterable[Any]) -> list[PartRun]:
    return [PartRun(part, getattr(part, "ran_at", 0), getattr(part, "_last_call", None)) for part in parts]


def may_have_run(part: Any, since: int) -> bool:
    """Our own layers keep the time. Others may not."""
    ran_at = getattr(part, "ran_at", 0)
    return ran_at > since or not (ran_at or is_ours(part))


def note_call(part: Any, began_at: int | None) -> None:
    """`began_at` is None if nothing was saved."""
    if not hasattr(part, "__dict__"):
        return
    inner = [] if began_at is None else named_layers(part).values()
    ran = [layer for layer in inner if getattr(layer, "ran_at", 0) > (began_at or 0) and layer._saved is not None]
    vars(part)["_last_call"] = Call(runs_of(ran))


def ran_again(run: PartRun) -> Any:
    """The part, or one inside it, if that has run since; else None."""
    if getattr(run.part, "ran_at", 0) != run.ran_at or getattr(run.part, "_last_call", None) is not run.call:
        return run.part
    for inner in () if run.call is None else run.call.inner_runs:
        if inner.part.ran_at != inner.ran_at:
            return inner.part
    return None
