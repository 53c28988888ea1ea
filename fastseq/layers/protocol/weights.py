"""A layer's weights by name: listing them, freezing them, and picking out those that train."""

from typing import Any, NamedTuple

from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.backends.quantized import Quantized
from fastseq.layers.protocol.arrays_within import swap_arrays
from fastseq.layers.protocol.parts import all_layers, matching, parts_of
from fastseq.layers.protocol.weight_lists import follow_freezing, frozen_places, gathered, own_list
from fastseq.optim.frozen import frozen_gradient, is_frozen
from fastseq.optim.gradients import check_lengths, merge_ties, without_frozen
from fastseq.optim.ties import find_ties


class Trainable(NamedTuple):
    params: list[Array]
    grads: list[Array]


def zeros_like(x: Array) -> Array:
    """`zeros` takes no memory until it is written, so a model that only predicts pays nothing for its `grads`."""
    xp = array_module(x)
    return xp.zeros(x.shape, x.dtype.type) if x.flags.c_contiguous else xp.zeros_like(xp.asarray(x), x.dtype.type)


def named_params(layer: Any) -> dict[str, Array]:
    if not hasattr(layer, "__dict__"):
        return {f"params.{i}": param for i, param in enumerate(layer.params)}
    return gathered(layer, "params")


def named_grads(layer: Any) -> dict[str, Array]:
    grads = list(layer.grads)
    names = named_params(layer)
    check_lengths(list(names.values()), grads)
    return dict(zip(names, grads, strict=True))


def stored_params(layer: Any) -> list[Array]:
    """What a weight file holds: `params`, with any that were sliced out of it to keep them from training."""
    if not hasattr(layer, "__dict__"):
        return list(layer.params)
    return list(gathered(layer, "params", with_left_out=True).values())


def trainable(layer: Any) -> Trainable:
    return Trainable(*without_frozen(*merge_ties(layer.params, layer.grads, clear_merged=True)))


def trains(layer: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Whether it has a weight that is not frozen."""
    if not all(map(is_frozen, own_list(layer, "grads") or ())):
        return True
    seen = seen | {id(layer)}
    return any(trains(part, seen) for part in parts_of(layer).values() if id(part) not in seen)


def set_frozen(root: Any, pattern: str, frozen: bool) -> None:
    """For the weights that match, and all that are tied to them."""
    follow_freezing(root)
    named = gathered(root, "params", with_left_out=True)
    params = list(named.values())
    grads = list(gathered(root, "grads", with_left_out=True).values())
    check_lengths(params, grads)
    ties = find_ties(params)
    chosen = set(matching(named, pattern, "weight"))
    firsts = {tie.first for name, tie in zip(named, ties, strict=True) if name in chosen}

    new_by_id = {}
    for param, grad, tie in zip(params, grads, ties, strict=True):
        if tie.first in firsts and is_frozen(grad) != frozen and type(param) is not Quantized:
            new_by_id[id(grad)] = frozen_gradient(param.shape, param.dtype) if frozen else zeros_like(param)
    layers = all_layers(root)
    changed = [layer for layer in layers if any(id(grad) in new_by_id for grad in own_list(layer, "grads") or ())]
    for layer in changed:
        vars(layer)["_frozen_grads"] = {}
    swap_arrays(root, new_by_id)
    for layer in changed:
        vars(layer)["_frozen_grads"] = frozen_places(own_list(layer, "grads"))
