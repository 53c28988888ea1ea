"""Calls any optimizer that has `update(params, grads)`, and manages its learning rate and the weights it gets."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, on_device_of
from fastseq.optim.base import Optimizer
from fastseq.optim.gradients import Selection
from fastseq.training.optimizer_state import holds_arrays
from fastseq.training.plan import TrainingPlan
from fastseq.training.run_weights import RunWeights
from fastseq.training.signatures import accepts


def get_lr(optimizer: Any) -> float | None:
    """Returns the optimizer's `lr`, or None if that is not a number."""
    lr = getattr(optimizer, "lr", None)
    is_number = isinstance(lr, Real) or (lr is not None and is_array(lr) and lr.size == 1)
    return checks.number("lr", lr) if is_number else None


def has_builtin_update(optimizer: Any) -> bool:
    return getattr(optimizer.update, "__func__", None) is Optimizer.update


def follows_freezing(optimizer: Any) -> bool:
    """Returns whether the optimizer's state stays valid when weights are frozen or unfrozen."""
    base_keeps_state = isinstance(optimizer, Optimizer) and type(optimizer).update_weight is not Optimizer.update_weight
    return base_keeps_state or not holds_arrays(optimizer)


def check_optimizer(optimizer: Any, plan: TrainingPlan) -> None:
    if isinstance(optimizer, type):
        name = optimizer.__name__
        raise TypeError(f"optimizer must be an instance, such as {name}(), not the class {name}")
    update = getattr(optimizer, "update", None)
    if not callable(update) or isinstance(optimizer, Mapping | set) or not accepts(update, 2):
        raise TypeError(f"optimizer must have a method update(params, grads), which {optimizer!r} lacks")
    if get_lr(optimizer) is None and (plan.schedule != "constant" or plan.warmup_steps):
        raise ValueError(
            f"a schedule or a warm-up scales the optimizer's lr, but {type(optimizer).__name__} has no number named lr"
        )


def update_in_place(optimizer: Any, params: Selection, grads: list[Array]) -> None:
    """Runs one update. If the optimizer replaces arrays in the list, their values are copied into the weights."""
    if has_builtin_update(optimizer):  # the built-in update never replaces arrays
        optimizer.update(params, grads)
        return
    given = Selection(params, params.positions, params.total)
    optimizer.update(given, list(grads))
    name = f"{type(optimizer).__name__}.update"
    if len(given) != len(params):
        raise ValueError(f"{name} was given {len(params)} params, but left {len(given)} in the list")
    for i, (param, new) in enumerate(zip(params, given, strict=True)):
        if new is not param:
            if getattr(new, "shape", None) != param.shape:
                raise ValueError(f"{name} replaced params[{i}] with something that is not an array of {param.shape}")
            param[...] = on_device_of(param, new)


def update_with_lr_factor(optimizer: Any, params: Selection, grads: list[Array], factor: float) -> float | None:
    """Runs one update at `factor * lr`, and returns that learning rate. Between updates, `lr` holds the peak."""
    peak = get_lr(optimizer)
    if peak is None or factor == 1:
        update_in_place(optimizer, params, grads)
        return peak
    lr = optimizer.lr = peak * factor
    try:
        update_in_place(optimizer, params, grads)
    finally:
        changed_itself = lr != 0 and optimizer.lr != lr
        optimizer.lr = peak * optimizer.lr / lr if changed_itself else peak
    return lr


@contextmanager
def settings_for_run(
    optimizer: Any, weights: RunWeights, lr_scale: Mapping[str, float] | None, weight_decay: Mapping[str, float] | None
) -> Iterator[None]:
    """Sets per-weight learning rates and weight decay for the run. Afterwards restores them and the original `lr`."""
    wanted = {}
    if lr_scale is not None:
        wanted["lr_scales"] = weights.by_pattern("lr_scale", lr_scale)
    if weight_decay is not None:
        wanted["weight_decays"] = weights.by_pattern("weight_decay", weight_decay)
    if wanted and not has_builtin_update(optimizer):
        raise TypeError(
            f"lr_scale and weight_decay are applied by Optimizer.update, but {type(optimizer).__name__} has an update "
            "of its own; subclass fastseq.Optimizer, and define update_weight instead"
        )
    before = {name: getattr(optimizer, name) for name in wanted}
    if get_lr(optimizer) is not None:
        before["lr"] = optimizer.lr
    for name, values in wanted.items():
        setattr(optimizer, name, values)
    try:
        yield
    finally:
        for name, value in before.items():
            if name in wanted or optimizer.lr != value:  # `lr` may be read-only, so it is set only if it changed
                setattr(optimizer, name, value)
