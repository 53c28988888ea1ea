"""The progress bar and the JSON Lines log."""

import json
import math
import sys
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastseq.files import StrPath
from fastseq.training.progress import Progress

LOG_VERSION = 1
RECORD_START = b'{"version"'
REDRAW_SECONDS = 0.2
Record = dict[str, Any]


def _record(line: bytes, path: StrPath) -> Record | None:
    """Returns None for a line cut off by a kill or a power cut. The first release could append a record to one."""
    line = line.replace(b"\0", b"").strip()
    for start in 0, max(line.rfind(RECORD_START), 0):
        with suppress(ValueError, RecursionError):
            return json.loads(line[start:])
    if not RECORD_START.startswith(line[: len(RECORD_START)]):
        raise ValueError(f"{path} is not a training log: it holds {line[:40].decode(errors='replace')!r}")
    return None


def read_log(path: StrPath) -> list[Record]:
    """Returns the complete records of a `log.jsonl`."""
    lines = Path(path).read_bytes().removeprefix(BOM_UTF8).splitlines()
    records = [record for line in lines if (record := _record(line, path)) is not None]
    if any(not isinstance(record, dict) or record.get("version") != LOG_VERSION for record in records):
        raise ValueError(f"{path} is not a training log of format version {LOG_VERSION}")
    return records


def tell(line: str) -> None:
    """Prints to standard error. A closed stream is ignored, so that it cannot stop a run."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(line, file=sys.stderr)


def speaker(shown: bool) -> Callable[[str], None]:
    """Returns a function that prints status lines, or one that does nothing if progress is not shown."""
    return tell if shown else lambda line: None


def as_text(loss: float, decimals: int) -> str:
    """Formats a loss with at least three significant digits."""
    return f"{loss:.{decimals}f}" if abs(loss) >= 10 ** (2 - decimals) else f"{loss:#.3g}"


def validation_fields(loss: float | None, metric_values: Mapping[str, float | None]) -> Record:
    """Returns a validation's log fields. Metrics get their own dict, so that their names cannot clash with others."""
    found: Record = {} if loss is None else {"valid_loss": loss}
    if metric_values:
        found["metrics"] = dict(metric_values)
    return found


def validation_phrases(loss: float | None, metric_values: Mapping[str, float | None]) -> list[str]:
    """Returns a short phrase for the validation loss and for each metric."""
    phrases = [] if loss is None else [f"validation loss {as_text(loss, 4)}"]
    return phrases + [f"{name} {math.nan if value is None else value:.4g}" for name, value in metric_values.items()]


class Report:
    def __init__(
        self, path: Path | None, progress: Progress, max_minutes: float | None, shown: bool, unit: str
    ) -> None:
        """If `path` is None, no log is written."""
        from tqdm import tqdm

        self._path = path
        self._unit = unit
        self._progress = progress
        self._seconds_allowed = 60 * (max_minutes or math.inf)
        self._shown = shown = shown and sys.stderr is not None
        if path is not None and path.exists():
            read_log(path)  # raises if the file is not a training log
            with path.open("r+b") as log:  # drop the records of the steps that will be run again
                log.truncate(log.read(progress.log_bytes).rfind(b"\n") + 1)
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        # Only a terminal gets the bar; anything else gets a line for each record.
        self._bar = tqdm(total=1, bar_format=layout, disable=None if shown else True, dynamic_ncols=True)
        self._first_step = progress.step
        self._began = self._drawn = time.perf_counter()
        self._total_steps: int | None = None
        self._lr: float | None = None
        # These cover the steps since the training loss was last logged.
        self._since = self._began
        self._summed_loss = 0.0
        self._tokens = 0

    def _seconds_left(self, now: float) -> float:
        """Returns infinity if the end of the run is unknown."""
        progress = self._progress
        left = self._seconds_allowed - progress.seconds
        if self._total_steps is not None:
            seconds_per_step = (now - self._began) / (progress.step - self._first_step)
            left = min(left, (self._total_steps - progress.step) * seconds_per_step)
        return max(left, 0)

    def _status(self, now: float) -> str:
        progress = self._progress
        loss = self._summed_loss / self._tokens
        speed = self._tokens / (now - self._since)
        decimals = 0 if speed >= 10 else 1
        line = f"step {progress.step}, epoch {progress.epoch + 1}, loss {as_text(loss, 3)}"
        line += f", {speed:,.{decimals}f} {self._unit}/s"
        left = self._seconds_left(now)
        return line if left == math.inf else f"{line}, {self._bar.format_interval(left)} left"

    def step(self, loss: float, tokens: int, lr: float | None, total_steps: int | None) -> None:
        self._summed_loss += loss * tokens
        self._tokens += tokens
        self._lr = lr
        self._total_steps = total_steps
        now = time.perf_counter()
        if self._tokens and not self._bar.disable and now - self._drawn > REDRAW_SECONDS:
            self._drawn = now
            self._bar.n = self._progress.seconds / (self._progress.seconds + self._seconds_left(now))
            self._bar.set_description_str(self._status(now))

    def record_steps(self) -> None:
        """Logs the mean loss of the steps since the last such record, if there were any."""
        if not self._tokens:
            return
        now = time.perf_counter()
        if self._bar.disable:
            self.say(self._status(now))
        speed = round(self._tokens / (now - self._since))
        self.record(loss=self._summed_loss / self._tokens, **self.lr_record(), tokens_per_second=speed)
        self._since = now
        self._summed_loss = 0.0
        self._tokens = 0

    def lr_record(self) -> Record:
        """Returns the last step's learning rate as a log field, or no field if the optimizer has none."""
        return {} if self._lr is None else {"lr": self._lr}

    def position(self) -> Record:
        progress = self._progress
        return {
            "version": LOG_VERSION,
            "step": progress.step,
            "epoch": progress.epoch + 1,
            "seconds": round(progress.seconds, 2),
        }

    def record(self, **fields: Any) -> None:
        if self._path is None:
            return
        with self._path.open("ab") as log:
            log.write(json.dumps(self.position() | fields).encode() + b"\n")
            self._progress.log_bytes = log.tell()

    def say(self, line: str) -> None:
        if self._shown:
            with suppress(OSError):  # a closed stream must not stop the run
                self._bar.write(line, sys.stderr)

    def close(self) -> None:
        self._bar.leave = False
        self._bar.close()
