"""Tells whether a model is still what its constructor makes, so that a few settings can describe it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.layers.protocol.parts import TRANSIENT, named_layers

# They leave a trained model's scores as they are.
_OF_TRAINING = TRANSIENT | {"train_flg", "dropout_ratio", "recompute"}
# The methods of a model that decide its scores.
_OF_SCORING = "predict", "encode", "start_decoding", "_body_layers", "_reader", "_lookup", "_output"


def _layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in named_layers(model).items() if not name.startswith("loss_layer")}


def weights_by_path(model: Any) -> dict[str, Array]:
    """Those that its parts use, whatever has been done to the model's own `params`."""
    return {
        f"{path}.{name}": weight
        for path, layer in _layers(model).items()
        for name, weight in zip(layer._weight_names, layer._own_params if layer._weight_names else (), strict=False)
    }


def _is_setting(value: Any) -> bool:
    is_numbers = isinstance(value, list) and value and all(type(item) is float for item in value)
    return bool(is_numbers) or isinstance(value, bool | int | float | str | np.generic | None)


def _difference(model: Any, stock: Any) -> str | None:
    for name in _OF_SCORING:
        if name in vars(model) or getattr(type(model), name, None) is not getattr(type(stock), name, None):
            return f"a {name} of its own"
    own = _layers(model)
    usual = _layers(stock)
    for path, layer in own.items():
        if type(layer) is not type(usual.get(path)) or "forward" in vars(layer):
            return f"{path} ({type(layer).__name__})"
        for name, value in vars(usual[path]).items():
            own_value = getattr(layer, name, value)
            if name not in _OF_TRAINING and _is_setting(value) and _is_setting(own_value) and own_value != value:
                return f"the {name.lstrip('_')} of {path}"
    shapes = {name: weight.shape for name, weight in weights_by_path(model).items()}
    usual_shapes = {name: weight.shape for name, weight in weights_by_path(stock).items()}
    changed = [name for name in shapes | usual_shapes if shapes.get(name) != usual_shapes.get(name)]
    return next((f"{name}, as it is here" for name in [*changed, *(path for path in usual if path not in own)]), None)


def stock_options(model: Any, make: Callable[..., Any], refusal: str) -> dict[str, Any]:
    """The model's `architecture()`, if `make` builds its like from that. If not, the refusal names what differs."""
    try:
        options = model.architecture()
    except (AttributeError, IndexError) as error:  # of a part that is not the usual one
        raise ValueError(f"{refusal} this {type(model).__name__}, whose parts have been changed: {error}") from None
    if difference := _difference(model, make(**options)):
        raise ValueError(f"{refusal} a {type(model).__name__} with {difference}")
    return options
