"""The progress bar and the JSON Lines log."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastseq.data.lines import read_lines
from fastseq.files import StrPath
from fastseq.training.checkpoints import Progress

LOG_VERSION = 1
Record = dict[str, Any]


def read_log(path: StrPath) -> list[Record]:
    """The records of a `log.jsonl`. A last line that a kill cut short is left out."""
    lines, records = [line for line in read_lines(path) if line.strip()], []
    for line in lines:
        try:
            records.append(json.loads(line))
        except ValueError:
            if line is not lines[-1] or not line.startswith('{"version"'[: len(line)]):
                raise ValueError(f"{path} is not a training log: it holds {line[:40]!r}") from None
    if any(not isinstance(record, dict) or record.get("version") != LOG_VERSION for record in records):
        raise ValueError(f"{path} is not a training log of format version {LOG_VERSION}")
    return records


def speaker(shown: bool) -> Callable[[str], None]:
    """Prints lines beside the progress, if that is shown."""
    return lambda line: print(line, file=sys.stderr) if shown else None


class Report:
    def __init__(self, path: Path | None, progress: Progress, total_steps: int | None, shown: bool) -> None:
        """Without a path, it keeps no log."""
        from tqdm import tqdm

        self._progress, self._shown, self.total_steps, self._path = progress, shown, total_steps, path
        if path is not None:
            if path.exists():
                read_log(path)  # refuses someone else's file
            with path.open("ab") as log:
                log.truncate(min(progress.log_bytes, log.tell()))  # those steps are about to be run again
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        # Only a terminal gets the bar; anything else gets a line for each record.
        self._bar = tqdm(total=1, bar_format=layout, disable=None if shown else True, dynamic_ncols=True)
        self._loss, self._tokens, self._since = 0.0, 0, time.perf_counter()
        self._began = self._drawn = self._since
        self._first_step = progress.step

    def _status(self, seconds_allowed: float) -> tuple[float, str]:
        """-> the share that is done, and a line"""
        step, now, left = self._progress.step, time.perf_counter(), seconds_allowed - self._progress.seconds
        if self.total_steps is not None:
            left = min(left, (self.total_steps - step) * (now - self._began) / (step - self._first_step))
        left = max(left, 0)
        speed, loss = self._tokens / (now - self._since), self._loss / self._tokens
        line = f"step {step}, epoch {self._progress.epoch + 1}, loss {loss:.3f}, {speed:,.0f} tokens/s"
        return self._progress.seconds / (
            self._progress.seconds + left
        ), f"{line}, {self._bar.format_interval(left)} left"

    def step(self, loss: float, tokens: int, lr: float, seconds_allowed: float, logged: bool) -> None:
        self._loss, self._tokens, now = self._loss + loss * tokens, self._tokens + tokens, time.perf_counter()
        if not self._bar.disable and now - self._drawn > 0.2:
            (self._bar.n, line), self._drawn = self._status(seconds_allowed), now
            self._bar.set_description_str(line)
        if logged:
            if self._bar.disable:
                self.say(self._status(seconds_allowed)[1])
            self.record(
                loss=self._loss / self._tokens, lr=lr, tokens_per_second=round(self._tokens / (now - self._since))
            )
            self._loss, self._tokens, self._since = 0.0, 0, now

    def record(self, **facts: Any) -> None:
        if self._path is None:
            return
        at = self._progress
        record = {
            "version": LOG_VERSION,
            "step": at.step,
            "epoch": at.epoch + 1,
            "seconds": round(at.seconds, 2),
            **facts,
        }
        with self._path.open("ab") as log:
            log.write(json.dumps(record).encode() + b"\n")
            at.log_bytes = log.tell()

    def say(self, line: str) -> None:
        if self._shown:
            self._bar.write(line, sys.stderr)

    def close(self) -> None:
        self._bar.leave = False
        self._bar.close()
