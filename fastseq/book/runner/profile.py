"""Measures the time spent in each layer, for both fastseq's classes and the user's."""

import sys
import time
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

from fastseq.book.runner.fingerprints import MODULE_OF
from fastseq.layers.output_loss import OutputLoss
from fastseq.optim.gradients import clip_and_read

_PASSES = {"forward", "backward"}
_METHODS = _PASSES | {"update", "generate", "get_negative_sample", "get_batch"}
_FUNCTIONS = {name for name in MODULE_OF if name.islower()} - {"to_cpu", "to_gpu"}


class Profile:
    """Attributes elapsed time to the innermost layer method, optimizer or book function that is running."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()
        self._open: list[tuple[FrameType | None, str]] = [(None, "everything else")]
        self._since = time.perf_counter()

    def start(self) -> None:
        sys.setprofile(self._observe)

    def _record_elapsed(self) -> None:
        now = time.perf_counter()
        self.seconds[self._open[-1][1]] += now - self._since
        self._since = now

    def _observe(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return" and frame is self._open[-1][0]:
            self._record_elapsed()
            self._open.pop()
        elif event == "call" and (label := _label(frame)) and label != self._open[-1][1]:
            self._record_elapsed()
            self._open.append((frame, label))
            self.calls[label] += 1

    def report(self) -> None:
        sys.setprofile(None)
        self._record_elapsed()
        total = sum(self.seconds.values())
        lines = [f"{'fastseq: time by layer':44} {'calls':>10} {'seconds':>9} {'share':>6}"]
        for label, seconds in sorted(self.seconds.items(), key=lambda row: -row[1]):
            lines.append(f"  {label:42} {self.calls[label] or '':>10} {seconds:9.3f} {seconds / total:6.1%}")
        print(*lines, sep="\n", file=sys.stderr)


def _label(frame: FrameType) -> str | None:
    code = frame.f_code
    if code is clip_and_read.__code__:  # the trainers clip gradients through this function
        return "clip_grads"
    if code.co_qualname in _FUNCTIONS:
        module = frame.f_globals.get("__name__", "")
        is_the_books = module.startswith(("fastseq.", "common.", "__main__")) and ".backends." not in module
        return code.co_name if is_the_books else None
    if code.co_name not in _METHODS:
        return None
    owner = frame.f_locals.get("self")
    if isinstance(owner, OutputLoss):
        return f"TimeAffineSoftmaxWithLoss.{code.co_name}"
    if owner is None or (code.co_name == "update" and "grads" not in code.co_varnames):  # not an optimizer's update
        return None
    return f"{type(owner).__name__}.{code.co_name}"
