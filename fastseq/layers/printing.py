"""`print(model)`: a tree of its layers, with their settings, the shapes of their weights, and parameter counts."""

from itertools import groupby

from fastseq.backends.compressed import CompressedWeight
from fastseq.layers.tree import children, settings
from fastseq.layers.weight_lists import Weight, weights_of
from fastseq.optim.frozen import is_frozen
from fastseq.optim.ties import untied


def as_tree(root: object) -> str:
    return "\n".join(_lines(root, {id(root)}))


def _shape(weight: Weight) -> str:
    stored_as = f" {weight.param.format}" if isinstance(weight.param, CompressedWeight) else ""
    return f"{weight.name}: {' x '.join(map(str, weight.param.shape))}{stored_as}"


def _heading(layer: object) -> str:
    weights = weights_of(layer)
    details = [_shape(weight) for weight in weights if weight.owner is layer]
    for name, value in settings(layer).items():
        if value is not None and not isinstance(value, tuple):
            details.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}")
    heading = f"{type(layer).__name__}({', '.join(details)})"
    total = sum(param.size for param in untied([weight.param for weight in weights]))
    trained = sum(param.size for param in untied([weight.param for weight in weights if not is_frozen(weight.grad)]))
    if not total:
        return heading
    return f"{heading}  [{total:,} parameters{'' if trained == total else f', {trained:,} trainable'}]"


def _lines(layer: object, ancestors: set[int]) -> list[str]:
    """Return the lines for a layer. Identical neighbours in a list, such as a stack's blocks, are shown once."""
    entries = [
        (name, _lines(child, ancestors | {id(child)}))
        for name, child in children(layer).items()
        if id(child) not in ancestors
    ]
    lines = [_heading(layer)]
    for (holder, (heading, *rest)), group in groupby(entries, lambda x: (x[0].rpartition(".")[0] or x[0], x[1])):
        first, *others = (name for name, _ in group)
        label = f"{first}-{others[-1].removeprefix(f'{holder}.')}: {len(others) + 1} x" if others else f"{first}:"
        lines += [f"  {label} {heading}", *(f"  {line}" for line in rest)]
    return lines
