"""Driving any optimizer that has `update(params, grads)`: its rate, and the weights that it is given."""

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


def rate_of(optimizer: Any) -> float | None:
    """Its `lr`, if that is a number."""
    lr = getattr(optimizer, "lr", None)
    is_number = isinstance(lr, Real) or (lr is not None and is_array(lr) and lr.size == 1)
    return checks.number("lr", lr) if is_number else None


def has_stock_update(optimizer: Any) -> bool:
    return getattr(optimizer.update, "__func__", None) is Optimizer.update


def follows_freezing(optimizer: Any) -> bool:
    """Whether it stays right when it is given another selection of the same weights."""
    base_keeps_state = isinstance(optimizer, Optimizer) and type(optimizer).update_weight is not Optimizer.update_weight
    return base_keeps_state or not holds_arrays(optimizer)


def check_optimizer(optimizer: Any, plan: TrainingPlan) -> None:
    if isinstance(optimizer, type):
        name = optimizer.__name__
        raise TypeError(f"optimizer must be an instance, such as {name}(), not the class {name}")
    update = getattr(optimizer, "update", None)
    if not callable(update) or isinstance(optimizer, Mapping | set) or not accepts(update, 2):
        raise TypeError(f"optimizer must have a method update(params, grads), which {optimizer!r} lacks")
    if rate_of(optimizer) is None and (plan.schedule != "constant" or plan.warmup_steps):
        raise ValueError(
            f"a schedule or a warm-up scales the optimizer's lr, but {type(optimizer).__name__} has no number named lr"
        )


def update_in_place(optimizer: Any, params: Selection, grads: list[Array]) -> None:
    """If the optimizer puts new arrays into the list that it is given, their values go into the weights."""
    if has_stock_update(optimizer):  # which does not
        optimizer.update(params, grads)
        return
    given = Selection(params, params.places, params.total)
    optimizer.update(given, list(grads))
    name = f"{type(optimizer).__name__}.update"
    if len(given) != len(params):
        raise ValueError(f"{name} was given {len(params)} params, but left {len(given)} in the list")
    for i, (param, new) in enumerate(zip(params, given, strict=True)):
        if new is not param:
            if getattr(new, "shape", None) != param.shape:
                raise ValueError(f"{name} replaced params[{i}] with something that is not an array of {param.shape}")
            param[...] = on_device_of(param, new)


def update_at_share(optimizer: Any, params: Selection, grads: list[Array], share: float) -> float | None:
    """One update at a share of `lr` -> the rate that was used. Between updates, `lr` is the peak rate."""
    peak = rate_of(optimizer)
    if peak is None or share == 1:
        update_in_place(optimizer, params, grads)
        return peak
    rate = optimizer.lr = peak * share
    try:
        update_in_place(optimizer, params, grads)
    finally:
        changed_itself = rate != 0 and optimizer.lr != rate
        optimizer.lr = peak * optimizer.lr / rate if changed_itself else peak
    return rate


@contextmanager
def settings_for_run(
    optimizer: Any, weights: RunWeights, lr_scale: Mapping[str, float] | None, weight_decay: Mapping[str, float] | None
) -> Iterator[None]:
    """Gives each weight its rate and decay. Afterwards the optimizer has its own again, and the `lr` it came with."""
    wanted = {}
    if lr_scale is not None:
        wanted["lr_scales"] = weights.by_pattern("lr_scale", lr_scale)
    if weight_decay is not None:
        wanted["weight_decays"] = weights.by_pattern("weight_decay", weight_decay)
    if wanted and not has_stock_update(optimizer):
        raise TypeError(
            f"lr_scale and weight_decay are applied by Optimizer.update, but {type(optimizer).__name__} has an update "
            "of its own; subclass fastseq.Optimizer, and define update_weight instead"
        )
    before = {name: getattr(optimizer, name) for name in wanted}
    if rate_of(optimizer) is not None:
        before["lr"] = optimizer.lr
    for name, values in wanted.items():
        setattr(optimizer, name, values)
    try:
        yield
    finally:
        for name, value in before.items():
            if name in wanted or optimizer.lr != value:  # an lr that nothing changed may be read-only
                setattr(optimizer, name, value)
