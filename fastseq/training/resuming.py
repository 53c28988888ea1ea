"""Restores a run on every rank, and describes what a checkpoint cannot restore."""

from functools import partial
from typing import Any

import numpy as np

from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.devices import on_device_of
from fastseq.io.layout import LOG
from fastseq.layers.state import is_stateful, map_state
from fastseq.training import optimizer_state
from fastseq.training.checkpoints import RunFolder
from fastseq.training.process_group import ProcessGroup
from fastseq.training.progress import Progress
from fastseq.training.report import read_log
from fastseq.training.run_weights import RunWeights, abbreviate_names
from fastseq.training.updates import get_lr


def restore_run(model: Any, optimizer: Any, weights: RunWeights, folder: RunFolder, group: ProcessGroup) -> Progress:
    """Rank 0 opens the folder, which may hold no run yet, and broadcasts its state to the other ranks."""
    progress = group.run_on_rank_zero(partial(_open, folder))
    if group.size > 1:
        _sync_with_rank_zero(optimizer, weights, group)
    states = group.run_on_rank_zero(lambda: folder.states)
    if is_stateful(model) and len(states) == group.size and states[group.rank] is not None:
        model.set_state(map_state(partial(on_device_of, weights.trained[0]), states[group.rank]))

    given_lr = get_lr(optimizer)
    # The run has changed the learning rate, and the caller has not.
    if given_lr == progress.given_lr != progress.current_lr:
        optimizer.lr = progress.current_lr
    progress.given_lr = given_lr
    return progress


def _open(folder: RunFolder) -> Progress:
    progress = folder.open()
    path = folder.path / LOG
    log = read_log(path) if progress.step and path.exists() else []
    if log and "final_loss" in log[-1]:
        progress.earlier_loss = log[-1]["final_loss"]
        folder.save_record(progress)  # save it before that record is truncated from the log
    return progress


def _sync_with_rank_zero(optimizer: Any, weights: RunWeights, group: ProcessGroup) -> None:
    if len(set(group.all_gather((type(optimizer).__name__, *weights.fixed)))) > 1:
        raise ValueError("the ranks do not have the same optimizer, or the same weights frozen")
    fixed = [x.codes.arrays.values() if isinstance(x, CompressedWeight) else [x] for x in weights.fixed.values()]
    group.broadcast([*weights.trained, *(array for arrays in fixed for array in arrays)])
    weights.buffers = {index: weights.fixed[index] for index in group.run_on_rank_zero(lambda: list(weights.buffers))}

    local = optimizer_state.capture(optimizer, weights.params)
    layout = group.run_on_rank_zero(lambda: local.layout)
    shapes = group.run_on_rank_zero(lambda: {name: x.shape for name, x in local.tensors.items()})
    dtypes = group.run_on_rank_zero(lambda: {name: x.dtype for name, x in local.tensors.items()})
    tensors = local.tensors if group.is_rank_zero else {name: np.empty(shapes[name], dtypes[name]) for name in shapes}
    group.broadcast(list(tensors.values()))
    if not group.is_rank_zero:
        optimizer_state.restore(optimizer, layout, tensors, weights.trained[0])


def unsaved_caveat(attributes: list[str]) -> str:
    return (
        f"the run cannot resume exactly: a checkpoint lacks {abbreviate_names(attributes)}, "
        "since it holds only an optimizer's own arrays, numbers and strings, and lists and dicts of them"
    )


ONE_SHOT_CAVEAT = (
    "the run cannot resume exactly: batches is an iterator, which a resumed run reads from its current position. "
    "A function of the epoch that makes it would be read up to where the run stopped"
)
