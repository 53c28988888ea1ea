"""A run's files. docs/training.md describes them.

`last.safetensors` is the one record of where a run stands. What it names is written before it, and what it no longer
names is deleted after it, so a run can stop at any moment.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.files import PARTIAL_FILES, write_atomically
from fastseq.models.bases.state import map_state
from fastseq.optim.optimizers import Optimizer
from fastseq.weights import weight_files
from fastseq.weights.tensor_files import TensorFormat

FORMAT = TensorFormat("fastseq-checkpoint", "1", "fit")
WEIGHTS, LOG, CHECKPOINTS = "model.safetensors", "log.jsonl", "checkpoints"
LAST = "last.safetensors"


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    batch: int = 0  # the next one of the epoch
    seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0  # validations since the best
    recent_steps: list[int] = field(default_factory=list)  # whose weights are kept for averaging
    log_bytes: int = 0
    earlier_loss: float | None = None  # of the weights that the run ended with, if it was then taken further


def assign(params: Sequence[Array], values: Sequence[Array]) -> None:
    for param, value in zip(params, values, strict=True):
        param[...] = on_device_of(param, value)


class RunFolder:
    """`trained` is the model's `params` with each tied array once."""

    def __init__(self, path: Path, model: Any, trained: Sequence[Array], optimizer: Optimizer) -> None:
        self.path, self._params, self._trained, self._optimizer = path, model.params, trained, optimizer
        self.states: list[Any] = []  # each rank's, on the host: what `save` writes, and what `open` found
        self._last = path / CHECKPOINTS / LAST

    def open(self) -> Progress:
        """Restores the model and the optimizer if there is a run to resume."""
        progress = self._restore() if self._last.exists() else Progress()
        progress.recent_steps = [step for step in progress.recent_steps if self._snapshot(step).exists()]
        if progress.best_step is not None and not self._snapshot(progress.best_step).exists():  # deleted for space
            progress.best_step, progress.earlier_loss = None, progress.best_loss
        self._last.parent.mkdir(parents=True, exist_ok=True)
        for partial in [*self.path.glob(PARTIAL_FILES), *self._last.parent.glob(PARTIAL_FILES)]:
            partial.unlink()
        return progress

    def _snapshot(self, step: int) -> Path:
        return self._last.with_name(f"step-{step}.safetensors")

    def _save_weights(self, path: Path) -> None:
        weight_files.save(path, [to_cpu(param) for param in self._params])

    def weights_at(self, step: int) -> list[Array]:
        return weight_files.load(self._snapshot(step), self._params)

    def published(self) -> list[Array]:
        return weight_files.load(self.path / WEIGHTS, self._params)

    def publish(self) -> None:
        self._save_weights(self.path / WEIGHTS)

    def arrays(self) -> dict[str, Array]:
        """By their names in the file. The optimizer's are made if it has none yet."""
        names, rows = (
            ("param", None, *self._optimizer._state_names),
            self._optimizer._with_state(self._trained, self._trained),
        )
        return {f"{name}.{i}": x for i, row in enumerate(rows) for name, x in zip(names, row, strict=True) if name}

    def save(self, progress: Progress, again: bool = False) -> None:
        """`again` rewrites only the record, for a step that has been saved."""
        named = self.arrays()

        def add(x: Array) -> str:
            named[name := f"state.{len(named)}"] = x
            return name

        state, *others = map_state(add, self.states) or [None]
        arrays = {name: to_cpu(x) for name, x in named.items()}
        if not all(np.isfinite(x).all() for x in arrays.values()):
            raise FloatingPointError(f"the weights hold NaN or inf after step {progress.step}")
        if progress.step in progress.recent_steps and not again:
            self._save_weights(self._snapshot(progress.step))
        optimizer = {"kind": type(self._optimizer).__name__, "iter": getattr(self._optimizer, "iter", None)}
        facts = {
            "progress": json.dumps(asdict(progress)),
            "optimizer": json.dumps(optimizer),
            "state": json.dumps(state),
            "other_states": json.dumps(others),
        }
        write_atomically(self._last, FORMAT.encoded(arrays, facts))
        if again:
            return
        earlier, best = progress.earlier_loss, progress.best_loss
        if progress.best_step in (None, progress.step) and (earlier is None or (best is not None and best < earlier)):
            self.publish()
        wanted = {self._snapshot(step) for step in [*progress.recent_steps, progress.best_step] if step is not None}
        for path in set(self._last.parent.glob("step-*.safetensors")) - wanted:
            path.unlink()

    def _restore(self) -> Progress:
        arrays = self.arrays()
        try:
            saved, facts = FORMAT.read(self._last)
            progress, optimizer = Progress(**json.loads(facts["progress"])), json.loads(facts["optimizer"])
            if optimizer["kind"] != type(self._optimizer).__name__:
                raise ValueError(f"it was trained with {optimizer['kind']}, not {type(self._optimizer).__name__}")
            names = [json.loads(facts.get("state", "null")), *json.loads(facts.get("other_states", "[]"))]
            self.states = map_state(saved.pop, names)
            if {name: x.shape for name, x in saved.items()} != {name: x.shape for name, x in arrays.items()}:
                raise ValueError("its arrays do not have this model's shapes")
        except Exception as error:  # safetensors has a class of its own
            raise ValueError(f"{self._last} cannot be resumed: {error}") from error
        assign(list(arrays.values()), [saved[name] for name in arrays])
        if optimizer["iter"] is not None:
            vars(self._optimizer)["iter"] = optimizer["iter"]
        return progress


def check_folder(path: Path, resume: bool, other_files: Sequence[str] = ()) -> None:
    """Refuses to go on if that would overwrite a run."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, but a folder is needed")
    if not resume and any((path / name).exists() for name in (WEIGHTS, LOG, CHECKPOINTS, *other_files)):
        raise FileExistsError(
            f"{path} already holds a run, or its files; resume it (--resume), or choose another folder"
        )
    others = not (path / LOG).exists() and any((path / CHECKPOINTS).glob("step-*"))
    if ((path / WEIGHTS).exists() or others) and not (path / CHECKPOINTS / LAST).exists():
        raise FileNotFoundError(f"{path} holds a model but no checkpoint to resume from; choose another folder")
