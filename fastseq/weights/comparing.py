"""Finds how a model differs from the one that its files would load, so that saving loses no change."""

import json
import re
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fastseq.backends.compressed import Codes, CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.cpu.threads import get_num_threads
from fastseq.backends.devices import to_cpu
from fastseq.layers.base import Layer
from fastseq.layers.tree import AnyLayer, settings, walk
from fastseq.weights.lora import lora_layers, without_lora

_TRAINING_SETTINGS = "dropout_ratio", "recompute"  # they do not change a trained model's logits
_METHODS = "predict", "encode", "start_decoding", "encoder_forward", "decoder_forward"
Structure = dict[str, object]


def saved_weights(model: Any) -> dict[str, Array]:
    """Returns the model's weights by name, except those of the loss and of any LoRA layers."""
    weights = without_lora(model, Layer.named_params(model))
    return {name: x for name, x in weights.items() if not name.startswith("loss_layer.")}


def checksum(weight: Array) -> int:
    if isinstance(weight, CompressedWeight):
        if isinstance(weight.codes, Codes):
            return zlib.crc32(weight.codes.words.data, zlib.crc32(weight.codes.scales.data))
        return weight.float_checksum or checksum(np.asarray(weight))  # so a run may resume on the widened values
    return zlib.crc32(np.ascontiguousarray(to_cpu(weight)).data)


def value_checksums(weights: Mapping[str, Array]) -> dict[str, int]:
    """A matrix that was compressed in this process gives the checksum of the floats that it came from."""
    with ThreadPoolExecutor(get_num_threads()) as pool:
        found = pool.map(lambda x: getattr(x, "float_checksum", None) or checksum(x), weights.values())
        return dict(zip(weights, found, strict=True))


def structure_of(model: AnyLayer, with_shapes: bool = False) -> Structure:
    """Everything but the weights' values that decides the logits. Each key completes "a model with another ..."."""
    found: Structure = {f"{x} method": x in vars(model) or getattr(type(model), x, None) for x in _METHODS}
    adapted = lora_layers(model)
    for path, layer in walk(model).items():
        if path and not path.startswith("loss_layer") and path.rpartition(".")[0] not in adapted:
            plain = adapted[path].base if path in adapted else layer
            found[path] = type(plain), "forward" in vars(plain)
            found |= {f"{name} in {path}": x for name, x in settings(plain).items() if name not in _TRAINING_SETTINGS}
    return found | {name: x.shape for name, x in saved_weights(model).items() if with_shapes}


def deciding_settings(model: Any) -> dict[str, Any]:
    """The constructor's settings that decide the logits, as they would be read back from JSON."""
    kept = {key: x for key, x in model.architecture().items() if not re.search("dropout|init_|max_len|smoothing", key)}
    return json.loads(json.dumps(kept, default=str))


def refuse_changed_settings(what: str, model: Any, saved: Mapping[str, object] | None) -> None:
    for key, now in deciding_settings(model).items():
        if (before := (saved or {}).get(key, now)) != now:
            raise ValueError(f"{what} was trained over a model with {key} = {before!r}, which is now {now!r}")


def first_difference(found: Structure, expected: Structure) -> str | None:
    for key in expected | found:
        if found.get(key) != expected.get(key) and (" in " not in key or (key in found and key in expected)):
            return f"another {key}" if key in found else f"no {key}"
    return None
