"""Progress reports for long-running work other than training."""

import math
import time
from collections.abc import Callable

SECONDS_BETWEEN = 3


class Meter:
    """Reports progress every few seconds. Work that finishes sooner prints nothing."""

    def __init__(self, total: float, unit: str, say: Callable[[str], None]) -> None:
        self._ending = f"of {total:,.0f} {unit}" if math.isfinite(total) else unit
        self._say = say
        self._last_report = time.monotonic()

    def at(self, done: float) -> None:
        if time.monotonic() - self._last_report >= SECONDS_BETWEEN:
            self._say(f"{done:,.0f} {self._ending}")
            self._last_report = time.monotonic()
