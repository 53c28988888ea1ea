"""RoPE frequencies, also for a model that was scaled to a longer context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastseq import Checkpoint, checks
from fastseq.backends.contract import Array

# Each kind of scaling, and the numbers that it needs.
SCALINGS = {
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}


def _above_zero(name: str, value: Any) -> float:
    return checks.number(name, value, 1e-30)


def rope_frequencies(head_width: int, base: float, scaling: Mapping[str, Any] | None) -> Array:
    """Return the radians per position, (head_width / 2,). `scaling` is a `rope_scaling` of transformers."""
    frequencies = _above_zero("rope_base", base) ** (-np.arange(0, head_width, 2) / head_width)
    if scaling is None:
        return frequencies
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rope_scaling must be a dict, not {type(scaling).__name__}")
    kind = checks.choice("the rope_type of rope_scaling", scaling.get("rope_type"), list(SCALINGS))
    for key in scaling:
        checks.choice(f"a key of a {kind} rope_scaling", key, ["rope_type", *SCALINGS[kind]])
    factor, *bands = (_above_zero(f"the {key} of rope_scaling", scaling.get(key)) for key in SCALINGS[kind])
    if kind == "linear":
        return frequencies / factor
    # Pairs that rotate few times in the original context slow down, fast ones do not, and the rest are blended.
    few, many, original_context = bands
    rotations = original_context * frequencies / (2 * math.pi)
    kept = np.clip((rotations - few) / max(many - few, 1e-30), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def rope_settings(
    checkpoint: Checkpoint,
    max_len: int,
    layer_type: str | None = None,
    base_key: str = "rope_theta",
    usual_base: float = 10000.0,
    shares_scaling: bool = True,
) -> dict[str, Any]:
    """Return `rope_base` and `rope_scaling`, from whichever keys the config uses for them.

    With a `layer_type`, the config's rope_parameters has an entry for each type. An older config has `base_key`
    instead, and one rope_scaling, which applies to this type if it `shares_scaling`.
    """
    config = checkpoint.config
    key = "rope_scaling" if config.get("rope_scaling") and shares_scaling else "rope_parameters"
    given = config.get(key) or {}
    if layer_type is not None:
        by_type = config.get("rope_parameters") or {}
        if not isinstance(by_type, dict) or not all(isinstance(value, dict | None) for value in by_type.values()):
            raise checkpoint.refusal("rope_parameters")
        own = by_type.get(layer_type) or {}
        given = own if key == "rope_parameters" else isinstance(given, dict) and own | given
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise checkpoint.refusal(key)
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", *SCALINGS) or given.get("partial_rotary_factor") not in (None, 1):
        raise checkpoint.refusal(key)
    base = _above_zero(f"{base_key} of {checkpoint.name}", given.get("rope_theta", config.get(base_key, usual_base)))
    if kind == "default":
        return {"rope_base": base, "rope_scaling": None}
    original_context = "original_max_position_embeddings"
    given = {original_context: max_len} | given | {name: config[name] for name in [original_context] if name in config}
    return {"rope_base": base, "rope_scaling": {"rope_type": kind} | {name: given.get(name) for name in SCALINGS[kind]}}


def unscaled_rope_base(
    checkpoint: Checkpoint, layer_type: str, base_key: str, usual_base: float, shares_scaling: bool = True
) -> float:
    """Return the base of a type of layer whose RoPE cannot be scaled. The arguments are those of `rope_settings`."""
    settings = rope_settings(checkpoint, 1, layer_type, base_key, usual_base, shares_scaling)
    if settings["rope_scaling"] is not None:
        is_shared = shares_scaling and checkpoint.config.get("rope_scaling")
        raise checkpoint.refusal("rope_scaling" if is_shared else "rope_parameters")
    return settings["rope_base"]
