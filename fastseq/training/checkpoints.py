"""A run's files. docs/training.md describes them.

`last.safetensors` is the one record of where a run stands. What it names is written before it, and what it no longer
names is deleted after it, so a run can stop at any moment.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.backends.quantized import floats_of
from fastseq.files import remove_partial_files, staging_for, write_atomically
from fastseq.io import weight_files
from fastseq.layers.state import map_state
from fastseq.training import checkpoint_format, optimizer_state
from fastseq.training.checkpoint_format import Checkpoint, FrozenWeight
from fastseq.training.progress import Progress
from fastseq.training.run_weights import RunWeights, some_of
from fastseq.training.updates import has_stock_update

WEIGHTS, LOG, CHECKPOINTS = "model.safetensors", "log.jsonl", "checkpoints"
LAST = "last.safetensors"
CHOSEN = "chosen.safetensors"  # stands in for WEIGHTS, where the caller writes the model in a form of its own
Publisher = Callable[[Path], object]


def assign(params: Sequence[Array], values: Sequence[Array]) -> None:
    for param, value in zip(params, values, strict=True):
        param[...] = on_device_of(param, floats_of(value, param.dtype))


class RunFolder:
    """A folder that is not `lasting` goes when the run ends, so it gets only the weights to choose from."""

    def __init__(
        self, path: Path, weights: RunWeights, optimizer: Any, lasting: bool, publisher: Publisher | None = None
    ) -> None:
        self.path = path
        self.lasting = lasting
        self.states: list[Any] = []  # each rank's, on the host: what `save` writes, and what `open` found
        self.unsaved: list[str] = []  # the optimizer's attributes that the checkpoint which `open` found lacks
        self._weights = weights
        self._optimizer = optimizer
        self._last = path / CHECKPOINTS / LAST
        self._publisher = publisher
        self.published = path / WEIGHTS if publisher is None else self._last.with_name(CHOSEN)
        self._identity: os.stat_result | None = None  # of the folder, on the rank that opened it

    def check_in_place(self) -> None:
        """Another run may have taken the name of a folder that was moved."""
        if self._identity and not (self.path.exists() and os.path.samestat(self._identity, self.path.stat())):
            raise FileNotFoundError(
                f"{self.path} was moved or removed while its run went on; resume it where it is now"
            )

    def open(self) -> Progress:
        """Restores the model and the optimizer if there is a run to resume."""
        self._identity = self.path.stat()
        progress = self._restore() if self._last.exists() else Progress()
        progress.recent_steps = [step for step in progress.recent_steps if self._can_read(step)]
        if progress.best_step is not None and not self._can_read(progress.best_step):
            progress.best_step = None
            progress.earlier_loss = progress.best_loss
        remove_partial_files(self.path)
        remove_partial_files(self._last.parent)
        return progress

    def _can_read(self, step: int) -> bool:
        """It may have been deleted for space, or damaged, and that should not show only when the run ends."""
        try:
            self.weights_at(step)
        except (OSError, ValueError):
            return False
        return True

    def _snapshot(self, step: int) -> Path:
        return self._last.with_name(f"step-{step}.safetensors")

    def weights_at(self, step: int) -> list[Array]:
        """One for each of the run's `changing` weights."""
        return weight_files.load(self._snapshot(step), self._weights.changing)

    def assign_published(self) -> None:
        """Gives the weights that train their values in the folder's weight file."""
        weights = self._weights
        path = self.published
        if self._publisher is not None:
            assign(weights.changing, weight_files.load(path, weights.changing))
            return
        arrays = weight_files.read(path, weights.stored)
        # The first release saved just what a slice had left of `params`.
        params = weights.listed if len(arrays) == len(weights.listed) else weights.stored
        weight_files.check_fit(path, arrays, params)
        assign(weights.trained_among(params), weights.trained_among(arrays))

    def publish(self) -> None:
        self.check_in_place()
        if self._publisher is not None:
            weight_files.save(self.published, _on_host(self._weights.changing))
            with staging_for(self.path) as staging:
                self._publisher(staging)
        elif self.lasting:
            weight_files.save(self.published, _on_host(self._weights.stored))

    def save(self, progress: Progress) -> None:
        self.check_in_place()
        optimizer = optimizer_state.capture(self._optimizer, self._weights.stored)
        self._check_finite(optimizer, progress.step)
        self._last.parent.mkdir(exist_ok=True)
        (self.path / LOG).touch()  # by which `check_folder` knows that the step files are a run's
        if progress.step in progress.recent_steps:
            weight_files.save(self._snapshot(progress.step), _on_host(self._weights.changing))
        self.save_record(progress)

        earlier = progress.earlier_loss
        beats_earlier = earlier is None or (progress.best_loss is not None and progress.best_loss < earlier)
        if progress.best_step in (None, progress.step) and beats_earlier:
            self.publish()
        wanted = {self._snapshot(step) for step in [*progress.recent_steps, progress.best_step] if step is not None}
        for path in set(self._last.parent.glob("step-*.safetensors")) - wanted:
            path.unlink()

    def save_record(self, progress: Progress) -> None:
        """`last.safetensors` alone, which is enough for a step that has been saved before."""
        if not self.lasting:
            return
        weights = self._weights
        checkpoint = Checkpoint(
            progress=progress,
            params=dict(zip(weights.trained.places, weights.trained, strict=True)),
            frozen=[FrozenWeight(i, weights.names[i], crc32) for i, crc32 in weights.fixed_checksums().items()],
            optimizer_kind=type(self._optimizer).__name__,
            optimizer=optimizer_state.capture(self._optimizer, weights.stored),
            states=self.states,
        )
        write_atomically(self._last, checkpoint_format.encoded(checkpoint))

    def _check_finite(self, optimizer: optimizer_state.OptimizerState, step: int) -> None:
        arrays = list(self._weights.trained)
        map_state(arrays.append, self.states)
        if has_stock_update(self._optimizer):  # another may have a use for inf
            arrays += optimizer.tensors.values()
        if not all(np.isfinite(to_cpu(x)).all() for x in arrays):
            raise FloatingPointError(f"the weights hold NaN or inf after step {step}")

    def _restore(self) -> Progress:
        trained = self._weights.trained
        try:
            saved = checkpoint_format.read(self._last)
            self._check_same_run(saved)
            optimizer_state.restore(self._optimizer, saved.optimizer.layout, saved.optimizer.tensors, trained[0])
        except Exception as error:  # safetensors has a class of its own
            raise ValueError(f"{self._last} cannot be resumed: {error}") from error
        assign(trained, [saved.params[place] for place in trained.places])
        self.states = saved.states
        self.unsaved = saved.optimizer.unsaved
        return saved.progress

    def _check_same_run(self, saved: Checkpoint) -> None:
        weights = self._weights
        if saved.optimizer_kind != type(self._optimizer).__name__:
            raise ValueError(f"it was trained with {saved.optimizer_kind}, not {type(self._optimizer).__name__}")
        was_frozen = {weight.position: weight for weight in saved.frozen}
        if names := [weights.names[i] for i in weights.fixed if i not in was_frozen]:
            raise ValueError(f"it trained {some_of(names)}, which this model has frozen")
        if names := [weight.name for weight in saved.frozen if weight.position not in weights.fixed]:
            raise ValueError(f"it had {some_of(names)} frozen, which this model does not")
        shapes = {place: x.shape for place, x in zip(weights.trained.places, weights.trained, strict=True)}
        if {place: x.shape for place, x in saved.params.items()} != shapes:
            raise ValueError("its arrays do not have this model's shapes")
        if names := [
            weights.names[i] for i, crc32 in weights.fixed_checksums().items() if crc32 != was_frozen[i].crc32
        ]:
            raise ValueError(
                f"it was trained over other values of the frozen {some_of(names)}; load the weights that it began with"
            )


def _on_host(params: Sequence[Array]) -> list[Array]:
    return [to_cpu(param) for param in params]


def has_checkpoint(path: Path) -> bool:
    return (path / CHECKPOINTS / LAST).exists()


def check_no_weights(path: Path) -> None:
    """For a run whose caller writes files of its own choosing."""
    if not has_checkpoint(path) and (found := next(path.rglob("*.safetensors"), None)) and not (path / LOG).exists():
        raise FileExistsError(f"{found} could be overwritten; choose another folder")


def check_folder(path: Path, resume: bool, other_files: Sequence[str] = ()) -> None:
    """Refuses to go on if that would overwrite a run. One that ended before its first checkpoint is no loss."""
    others = not (path / LOG).exists() and any((path / CHECKPOINTS).glob("step-*"))
    if not resume and (
        others or has_checkpoint(path) or any((path / name).exists() for name in (WEIGHTS, *other_files))
    ):
        advice = "resume it (--resume), or choose" if has_checkpoint(path) else "choose"
        raise FileExistsError(f"{path} already holds a run, or its files; {advice} another folder")
    if ((path / WEIGHTS).exists() or others) and not has_checkpoint(path):
        raise FileNotFoundError(f"{path} holds a model but no checkpoint to resume from; choose another folder")
