"""Bringing every rank to where a run stands, and saying what a checkpoint cannot bring back."""

from functools import partial
from typing import Any

import numpy as np

from fastseq.backends.devices import on_device_of
from fastseq.backends.quantized import Quantized
from fastseq.layers.state import is_stateful, map_state
from fastseq.training import optimizer_state
from fastseq.training.checkpoints import LOG, RunFolder
from fastseq.training.progress import Progress
from fastseq.training.report import read_log
from fastseq.training.run_weights import RunWeights, some_of
from fastseq.training.team import Team
from fastseq.training.updates import rate_of


def take_up(model: Any, optimizer: Any, weights: RunWeights, folder: RunFolder, team: Team) -> Progress:
    """The leader opens the folder, which may hold no run yet, and the other ranks become like it."""
    at = team.from_leader(partial(_open, folder))
    if team.size > 1:
        _follow_leader(optimizer, weights, team)
    states = team.from_leader(lambda: folder.states)
    if is_stateful(model) and len(states) == team.size and states[team.rank] is not None:
        model.set_state(map_state(partial(on_device_of, weights.trained[0]), states[team.rank]))

    given_lr = rate_of(optimizer)
    if given_lr == at.given_lr != at.current_lr:  # the run changed it, and the caller has not asked for another
        optimizer.lr = at.current_lr
    at.given_lr = given_lr
    return at


def _open(folder: RunFolder) -> Progress:
    at = folder.open()
    path = folder.path / LOG
    log = read_log(path) if at.step and path.exists() else []
    if log and "final_loss" in log[-1]:
        at.earlier_loss = log[-1]["final_loss"]
        folder.save_record(at)  # before that record is cut off the log
    return at


def _follow_leader(optimizer: Any, weights: RunWeights, team: Team) -> None:
    if len(set(team.gather((type(optimizer).__name__, *weights.fixed)))) > 1:
        raise ValueError("the ranks do not have the same optimizer, or the same weights frozen")
    fixed = [(x.codes.words, x.codes.scales) if isinstance(x, Quantized) else [x] for x in weights.fixed.values()]
    team.copy_leaders([*weights.trained, *(array for arrays in fixed for array in arrays)])

    own = optimizer_state.capture(optimizer, weights.stored)
    layout = team.from_leader(lambda: own.layout)
    shapes = team.from_leader(lambda: {name: x.shape for name, x in own.tensors.items()})
    dtypes = team.from_leader(lambda: {name: x.dtype for name, x in own.tensors.items()})
    tensors = own.tensors if team.leads else {name: np.empty(shapes[name], dtypes[name]) for name in shapes}
    team.copy_leaders(list(tensors.values()))
    if not team.leads:
        optimizer_state.restore(optimizer, layout, tensors, weights.trained[0])


def unsaved_caveat(attributes: list[str]) -> str:
    return (
        f"the run cannot resume exactly: a checkpoint lacks {some_of(attributes)}, "
        "since it holds only an optimizer's own arrays, numbers and strings, and lists and dicts of them"
    )


ONE_SHOT_CAVEAT = (
    "the run cannot resume exactly: batches is an iterator, which a resumed run reads from wherever it stands. "
    "A function of the epoch that makes it would be read up to where the run stopped"
)
