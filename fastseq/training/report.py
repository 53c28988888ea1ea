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
    """None for one that a kill or a power cut has left unfinished. The first release could append a record to such."""
    line = line.replace(b"\0", b"").strip()
    for start in 0, max(line.rfind(RECORD_START), 0):
        with suppress(ValueError, RecursionError):
            return json.loads(line[start:])
    if not RECORD_START.startswith(line[: len(RECORD_START)]):
        raise ValueError(f"{path} is not a training log: it holds {line[:40].decode(errors='replace')!r}")
    return None


def read_log(path: StrPath) -> list[Record]:
    """The whole records of a `log.jsonl`."""
    lines = Path(path).read_bytes().removeprefix(BOM_UTF8).splitlines()
    records = [record for line in lines if (record := _record(line, path)) is not None]
    if any(not isinstance(record, dict) or record.get("version") != LOG_VERSION for record in records):
        raise ValueError(f"{path} is not a training log of format version {LOG_VERSION}")
    return records


def tell(line: str) -> None:
    """On standard error. Nobody may be listening any more, which is no reason to stop or to lose a run."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(line, file=sys.stderr)


def speaker(shown: bool) -> Callable[[str], None]:
    """Prints lines beside the progress, if that is shown."""
    return tell if shown else lambda line: None


def as_text(loss: float, decimals: int) -> str:
    """With three significant digits at least."""
    return f"{loss:.{decimals}f}" if abs(loss) >= 10 ** (2 - decimals) else f"{loss:#.3g}"


def figures(loss: float | None, scores: Mapping[str, float | None]) -> Record:
    """What a validation adds to a record. Metrics have a dict to themselves, so that any name will do."""
    found: Record = {} if loss is None else {"valid_loss": loss}
    if scores:
        found["metrics"] = dict(scores)
    return found


def described(loss: float | None, scores: Mapping[str, float | None]) -> list[str]:
    """A phrase for each figure of a validation."""
    phrases = [] if loss is None else [f"validation loss {as_text(loss, 4)}"]
    return phrases + [f"{name} {math.nan if score is None else score:.4g}" for name, score in scores.items()]


class Report:
    def __init__(self, path: Path | None, progress: Progress, max_minutes: float | None, shown: bool) -> None:
        """Without a path, it keeps no log."""
        from tqdm import tqdm

        self._path = path
        self._progress = progress
        self._seconds_allowed = 60 * (max_minutes or math.inf)
        self._shown = shown = shown and sys.stderr is not None
        if path is not None and path.exists():
            read_log(path)  # refuses someone else's file
            with path.open("r+b") as log:  # the later steps are about to be run again
                log.truncate(log.read(progress.log_bytes).rfind(b"\n") + 1)
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        # Only a terminal gets the bar; anything else gets a line for each record.
        self._bar = tqdm(total=1, bar_format=layout, disable=None if shown else True, dynamic_ncols=True)
        self._first_step = progress.step
        self._began = self._drawn = time.perf_counter()
        self._total_steps: int | None = None
        self._lr: float | None = None
        # Since the last record of the training loss:
        self._since = self._began
        self._summed_loss = 0.0
        self._tokens = 0

    def _seconds_left(self, now: float) -> float:
        """Infinite if nothing tells where the run ends."""
        at = self._progress
        left = self._seconds_allowed - at.seconds
        if self._total_steps is not None:
            seconds_a_step = (now - self._began) / (at.step - self._first_step)
            left = min(left, (self._total_steps - at.step) * seconds_a_step)
        return max(left, 0)

    def _status(self, now: float) -> str:
        at = self._progress
        loss = self._summed_loss / self._tokens
        speed = self._tokens / (now - self._since)
        decimals = 0 if speed >= 10 else 1
        line = f"step {at.step}, epoch {at.epoch + 1}, loss {as_text(loss, 3)}, {speed:,.{decimals}f} tokens/s"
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
        """The mean loss of the steps since the last such record, if there were any."""
        if not self._tokens:
            return
        now = time.perf_counter()
        if self._bar.disable:
            self.say(self._status(now))
        speed = round(self._tokens / (now - self._since))
        self.record(loss=self._summed_loss / self._tokens, **self.rate(), tokens_per_second=speed)
        self._since = now
        self._summed_loss = 0.0
        self._tokens = 0

    def rate(self) -> Record:
        """That of the last step, for a record. An optimizer may have none."""
        return {} if self._lr is None else {"lr": self._lr}

    def position(self) -> Record:
        at = self._progress
        return {"version": LOG_VERSION, "step": at.step, "epoch": at.epoch + 1, "seconds": round(at.seconds, 2)}

    def record(self, **facts: Any) -> None:
        if self._path is None:
            return
        with self._path.open("ab") as log:
            log.write(json.dumps(self.position() | facts).encode() + b"\n")
            self._progress.log_bytes = log.tell()

    def say(self, line: str) -> None:
        if self._shown:
            with suppress(OSError):  # as in `tell`
                self._bar.write(line, sys.stderr)

    def close(self) -> None:
        self._bar.leave = False
        self._bar.close()
