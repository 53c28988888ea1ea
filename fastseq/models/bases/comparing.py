"""A check before a model is saved with its config: opening it again must give the same model."""

from typing import Any

from fastseq.layers.base import Layer
from fastseq.layers.tree import settings, walk

_TRAINING_SETTINGS = "dropout_ratio", "recompute"  # they do not change a trained model's logits
_METHODS = "predict", "encode", "start_decoding", "encoder_forward", "decoder_forward"


def saved_weights(model: Any) -> dict[str, Any]:
    return {name: x for name, x in Layer.named_params(model).items() if not name.startswith("loss_layer.")}


def _difference(model: Any, blank: Any) -> str | None:
    for name in _METHODS:
        if name in vars(model) or getattr(type(model), name, None) is not getattr(type(blank), name, None):
            return f"a {name} of its own"
    expected = walk(blank)
    layers = walk(model)
    for path in expected | layers:
        if not path or path.startswith("loss_layer"):
            continue
        if path not in layers:
            return f"no {path}"
        if type(layers[path]) is not type(expected.get(path)) or "forward" in vars(layers[path]):
            return f"{path} ({type(layers[path]).__name__})"
        own = settings(layers[path])
        for name, value in settings(expected[path]).items():
            if name not in _TRAINING_SETTINGS and own.get(name, value) != value:
                return f"another {name} in {path}"
    shapes, expected_shapes = ({name: x.shape for name, x in saved_weights(each).items()} for each in (model, blank))
    changed = (name for name in shapes | expected_shapes if shapes.get(name) != expected_shapes.get(name))
    return next((f"another {name}" for name in changed), None)


def refuse_changed(model: Any, blank: Any, refusal: str) -> None:
    """`blank` is what the model's config builds. The error names the first difference."""
    if difference := _difference(model, blank):
        advice = "; if a setting describes that change, set it in model.config" if hasattr(model, "config") else ""
        raise ValueError(f"{refusal} a {type(model).__name__} with {difference}{advice}")
