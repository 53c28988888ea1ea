"""Saving and restoring the files of a training run, which docs/training.md describes.

`last.safetensors` is the only record of a run's progress. The files that it refers to are written before it, and files
that it no longer refers to are deleted after it, so a run can safely stop at any moment.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastseq.backends.compressed import floats_of
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.files import PARTIAL_FILES
from fastseq.io import layout, weight_files
from fastseq.io.layout import CHECKPOINTS, LOG, WEIGHTS
from fastseq.io.writer import refuse_to_replace, saving, unlisted
from fastseq.layers.state import map_state
from fastseq.training import checkpoint_format, optimizer_state
from fastseq.training.checkpoint_format import Checkpoint, FrozenWeight
from fastseq.training.progress import Progress
from fastseq.training.run_weights import RunWeights, abbreviate_names
from fastseq.training.updates import has_builtin_update

LAST = "last.safetensors"
CHOSEN = "chosen.safetensors"  # replaces WEIGHTS when the caller saves the model in a custom format
Publisher = Callable[[Path], object]


def assign(params: Sequence[Array], values: Sequence[Array]) -> None:
    for param, value in zip(params, values, strict=True):
        param[...] = on_device_of(param, floats_of(value, param.dtype))


class RunFolder:
    """A run's folder. Unless `persistent`, it is deleted after the run and holds only the candidate final weights."""

    def __init__(
        self, path: Path, weights: RunWeights, optimizer: Any, persistent: bool, publisher: Publisher | None = None
    ) -> None:
        self.path = path
        self.persistent = persistent
        self.states: list[Any] = []  # each rank's recurrent state, on the CPU; `save` writes it and `open` reads it
        self.unsaved: list[str] = []  # the optimizer attributes missing from the checkpoint that `open` read
        self._weights = weights
        self._optimizer = optimizer
        self._last = path / CHECKPOINTS / LAST
        self._publisher = publisher
        self.published = path / WEIGHTS if publisher is None else self._last.with_name(CHOSEN)
        self._identity: os.stat_result | None = None  # the folder's stat, set on the rank that opened it

    def check_not_moved(self) -> None:
        """Raises if the folder was moved or removed, because another run may have taken its path since."""
        if self._identity and not (self.path.exists() and os.path.samestat(self._identity, self.path.stat())):
            raise FileNotFoundError(
                f"{self.path} was moved or removed during training; resume the run from its new location"
            )

    def open(self) -> Progress:
        """Restores the model and the optimizer if there is a run to resume."""
        self._identity = self.path.stat()
        progress = self._restore() if self._last.exists() else Progress()
        progress.recent_steps = [step for step in progress.recent_steps if self._can_read(step)]
        if progress.best_step is not None and not self._can_read(progress.best_step):
            progress.best_step = None
            progress.earlier_loss = progress.best_loss
        for path in self._last.parent.glob(PARTIAL_FILES):  # which a killed process left
            path.unlink()
        return progress

    def _can_read(self, step: int) -> bool:
        """Detects a deleted or damaged step file now, rather than when the run ends and needs it."""
        try:
            self.weights_at(step)
        except (OSError, ValueError):
            return False
        return True

    def _snapshot(self, step: int) -> Path:
        return self._last.with_name(f"step-{step}.safetensors")

    def weights_at(self, step: int) -> dict[str, Array]:
        return self._load(self._snapshot(step))

    def _load(self, path: Path) -> dict[str, Array]:
        """Returns those of the weights in the file that the run changes. It holds only those, or all the model's."""
        weights = self._weights
        saved = weight_files.read(path, weights.params)
        expected = weights.named if len(saved.arrays) == len(weights.named) else weights.changing(with_buffers=False)
        expected = expected | {name: weights.named[name] for name in saved.names or () if name in weights.named}
        arrays = weight_files.matched(path, saved, expected)
        return {name: arrays[name] for name in weights.changing() if name in arrays}

    def assign_from(self, step: int | None) -> None:
        """Loads the weights of that step into the model, or with None those of the folder's weight file."""
        arrays = self._load(self.published) if step is None else self.weights_at(step)
        assign([self._weights.named[name] for name in arrays], list(arrays.values()))

    def publish(self) -> None:
        self.check_not_moved()
        if self._publisher is not None:
            weight_files.save(self.published, self._weights.changing())
        if self.persistent:
            with saving(self.path, is_run=True) as staging:
                if self._publisher is None:
                    weight_files.save(staging / WEIGHTS, self._weights.named)
                else:
                    self._publisher(staging)

    def save(self, progress: Progress) -> None:
        self.check_not_moved()
        optimizer = optimizer_state.capture(self._optimizer, self._weights.params)
        self._check_finite(optimizer, progress.step)
        self._last.parent.mkdir(exist_ok=True)
        (self.path / LOG).touch()  # the log tells `check_folder` that the step files belong to a run
        if progress.step in progress.recent_steps:
            weight_files.save(self._snapshot(progress.step), self._weights.changing())
        self.save_record(progress)
        wanted = {self._snapshot(step) for step in [*progress.recent_steps, progress.best_step] if step is not None}
        for path in set(self._last.parent.glob("step-*.safetensors")) - wanted:
            path.unlink()

        earlier = progress.earlier_loss
        beats_earlier = earlier is None or (progress.best_loss is not None and progress.best_loss < earlier)
        if progress.best_step in (None, progress.step) and beats_earlier:
            self.publish()

    def save_record(self, progress: Progress) -> None:
        """Writes only `last.safetensors`, which is enough for a step that has been saved before."""
        if not self.persistent:
            return
        weights = self._weights
        checkpoint = Checkpoint(
            progress=progress,
            params=dict(zip(weights.trained.positions, weights.trained, strict=True)),
            names=weights.names,
            frozen=[FrozenWeight(i, weights.names[i], crc32) for i, crc32 in weights.checksums.items()],
            buffers=weights.buffers,
            optimizer_kind=type(self._optimizer).__name__,
            optimizer=optimizer_state.capture(self._optimizer, weights.params),
            states=self.states,
        )
        checkpoint_format.write(self._last, checkpoint)

    def _check_finite(self, optimizer: optimizer_state.OptimizerState, step: int) -> None:
        arrays = list(self._weights.trained)
        map_state(arrays.append, self.states)
        if has_builtin_update(self._optimizer):  # a custom optimizer may store inf on purpose
            arrays += optimizer.tensors.values()
        if not all(np.isfinite(to_cpu(x)).all() for x in arrays):
            raise FloatingPointError(f"the weights hold NaN or inf after step {step}")

    def _restore(self) -> Progress:
        trained = self._weights.trained
        try:
            saved = checkpoint_format.read(self._last)
            self._check_same_run(saved)
            optimizer_state.restore(self._optimizer, saved.optimizer.layout, saved.optimizer.tensors, trained[0])
        except Exception as error:  # safetensors raises its own exception class
            raise ValueError(f"{self._last} cannot be resumed: {error}") from error
        assign(trained, list(saved.params.values()))
        self._weights.buffers = {index: self._weights.fixed[index] for index in saved.buffers}
        assign(list(self._weights.buffers.values()), list(saved.buffers.values()))
        # An older run may have listed fewer frozen weights, so the optimizer's state moves to today's positions.
        for name in getattr(self._optimizer, "state_names", ()):
            if (state := getattr(self._optimizer, name, None)) is not None and len(state) != trained.total:
                moved = {new: state[old] for new, old in zip(trained.positions, saved.params, strict=True)}
                setattr(self._optimizer, name, [moved.get(position) for position in range(trained.total)])
        self.states = saved.states
        self.unsaved = saved.optimizer.unsaved
        return saved.progress

    def _check_same_run(self, saved: Checkpoint) -> None:
        weights = self._weights
        if saved.optimizer_kind != type(self._optimizer).__name__:
            raise ValueError(f"it was trained with {saved.optimizer_kind}, not {type(self._optimizer).__name__}")
        if saved.names is not None and saved.names != weights.names:
            other = [name for i, name in enumerate(saved.names) if weights.names[i : i + 1] != [name]] or weights.names
            raise ValueError(f"this model has other weights, or has them in another order: {abbreviate_names(other)}")
        was_frozen = {weight.position: weight for weight in saved.frozen}
        if names := [weight.name for weight in saved.frozen if weight.position not in weights.fixed]:
            raise ValueError(f"it had {abbreviate_names(names)} frozen, which this model does not")
        if [x.shape for x in saved.params.values()] != [x.shape for x in weights.trained]:
            if names := [weights.names[i] for i in weights.fixed if i not in was_frozen]:
                raise ValueError(f"it trained {abbreviate_names(names)}, which this model has frozen")
            raise ValueError("its arrays do not have this model's shapes")
        changed = [i for i, weight in was_frozen.items() if weight.crc32 != weights.checksums[i]]
        if names := [weights.names[i] for i in changed if i not in saved.buffers]:
            raise ValueError(
                f"it was trained over other values of the frozen {abbreviate_names(names)}; "
                "load the weights that it began with"
            )


def has_checkpoint(path: Path) -> bool:
    return (path / CHECKPOINTS / LAST).exists()


def check_folder(path: Path, resume: bool, patterns: Sequence[str] = (WEIGHTS,)) -> None:
    """Raises if training here would replace a run, or files that match `patterns` and are not this run's own."""
    found = layout.found_in(path, patterns)
    if not has_checkpoint(path):  # a run that never saved one may be overwritten
        snapshots = [] if (path / LOG).exists() else layout.found_in(path, [f"{CHECKPOINTS}/step-*"])
        refuse_to_replace(path, found + snapshots)
    elif not resume:
        raise FileExistsError(f"{path} already holds a run; resume it (--resume), or choose another folder")
    elif (path / layout.MANIFEST).exists():
        refuse_to_replace(path, unlisted(path, found))
