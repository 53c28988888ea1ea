"""Which of a model's layers have sliding-window attention, as the `layer_types` of transformers says."""

from collections.abc import Iterable, Sequence

from fastseq import checks
from fastseq.io.checkpoint import Checkpoint

FULL = "full_attention"
SLIDING = "sliding_attention"


def layer_types_of(slides: Iterable[object]) -> tuple[str, ...]:
    return tuple(SLIDING if flag else FULL for flag in slides)


def checked_layer_types(name: str, layer_types: object, n_layers: int) -> tuple[str, ...]:
    if not isinstance(layer_types, list | tuple) or len(layer_types) != n_layers:
        raise ValueError(f"{name} must be a list with an entry for each of the {n_layers} layers")
    return tuple(checks.choice(f"each of the {name}", kind, [FULL, SLIDING]) for kind in layer_types)


def layer_types_in(checkpoint: Checkpoint, usual: Sequence[str]) -> tuple[str, ...]:
    """Return the config's `layer_types`, or else the `usual` ones that its other keys imply."""
    given = checkpoint.config.get("layer_types")
    return checked_layer_types(f"layer_types of {checkpoint.name}", usual if given is None else given, len(usual))


def window_settings(checkpoint: Checkpoint, n_layers: int) -> dict[str, object]:
    """Return the `window` and `layer_types` of a Llama, a Mistral or a Qwen. Only a Qwen's layers may differ."""
    config = checkpoint.config
    is_qwen = config["model_type"].startswith("qwen")
    is_on = config.get("use_sliding_window") if is_qwen else config["model_type"] == "mistral"
    if not is_qwen and not is_on:
        for key in filter(config.get, ["sliding_window", "use_sliding_window"]):
            raise checkpoint.refusal(key)
    window = config.get("sliding_window", 4096) if is_on else None
    first = 0  # of the layers that have it
    if window is not None:
        window = checks.whole_number(f"sliding_window of {checkpoint.name}", window, 1)
        if is_qwen:
            first = checks.whole_number(
                f"max_window_layers of {checkpoint.name}", config.get("max_window_layers", 28), 0
            )
    usual = layer_types_of(window is not None and i >= first for i in range(n_layers))
    layer_types = layer_types_in(checkpoint, usual)
    if layer_types != usual and not (is_qwen and window):
        raise checkpoint.refusal("layer_types")
    return {"window": window, "layer_types": layer_types}
