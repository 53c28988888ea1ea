"""Writes a model's own files: for `transformers` if it has a class for the model, and otherwise for fastseq alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import floats_of
from fastseq.backends.contract import Array
from fastseq.backends.devices import memory_of, to_cpu
from fastseq.files import write_json
from fastseq.io import generation_config, layout, weight_files
from fastseq.io.parsing import Json
from fastseq.io.shards import INDEX
from fastseq.io.source import source_of
from fastseq.io.tensor_files import write_safetensors
from fastseq.models.bases.config import OWN_FAMILIES, build
from fastseq.models.bases.heads import count_classes, labels_config
from fastseq.weights.comparing import first_difference, saved_weights, structure_of
from fastseq.weights.lora import lora_layers
from fastseq.weights.quantizing import is_quantized

LARGEST_SHARD = 1 << 28  # weights


def checked_views(model: Any, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the checkpoint views, and refuse a weight without one: it would be neither saved nor loaded."""
    views = model.checkpoint_views(arrays)
    viewed = {id(memory_of(view)) for view in views.values()}
    for name, array in arrays.items():
        if id(memory_of(array)) not in viewed:
            raise ValueError(f"{type(model).__name__}.checkpoint_views gives no view of {name}; a copy is not a view")
    return views


def why_not_portable(model: Any) -> str | None:
    """Says why `transformers` could not load the model, or returns None if it could."""
    if is_quantized(model):
        return "transformers cannot read quantised weights; load the model in float32 to export it"
    if not hasattr(model, "checkpoint_config"):
        return f"transformers has no class for a {type(model).__name__}; its own folder opens only in fastseq"
    try:
        model.checkpoint_config()
    except ValueError as error:
        return str(error)
    return None


def family_name(model: Any) -> str:
    """Returns the name under which its class opens, after checking that its settings would build it again."""
    for family in type(model).__mro__:
        own_name = OWN_FAMILIES.get(family.__name__) if family.__module__.startswith("fastseq.") else None
        if own_name or {"config_class", "checkpoint_config"} & set(vars(family)):
            break
    if not own_name and not hasattr(model, "config_class"):
        raise ValueError(f"a model folder cannot describe a {type(model).__name__}; see register_family or save_params")
    blank = build(family, model.architecture())
    if difference := first_difference(structure_of(model, with_shapes=True), structure_of(blank, with_shapes=True)):
        advice = "if a setting describes that change, set it in model.config, and otherwise use save_params"
        raise ValueError(f"a model folder cannot describe a {type(model).__name__} with {difference}; {advice}")
    return own_name or model.config_class.model_types[0]


def _write_shards(folder: Path, views: Mapping[str, Array]) -> None:
    shards: list[dict[str, Array]] = [{}]
    for name, view in views.items():
        if shards[-1] and sum(x.size for x in shards[-1].values()) + view.size > LARGEST_SHARD:
            shards.append({})
        shards[-1][name] = checks.narrowed(name, view, np.float32)
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = layout.WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file_name, shard, {"format": "pt"})
        file_of |= dict.fromkeys(shard, file_name)
    if len(shards) > 1:
        size = 4 * sum(view.size for view in views.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": file_of})


def write_companions(staging: Path, model: Any, generation: Mapping[str, Any] | None) -> Json:
    """Writes the settings that go with the weights of a model or an adapter. Returns the special tokens' ids."""
    source = source_of(model)
    rules = generation_config.config_for(generation or {}, getattr(model, "vocab_size", 0))
    ids = {key: source.config.get(key) for key in ("bos_token_id", "pad_token_id")}
    ids["pad_token_id"] = model.pad_id if getattr(model, "pad_id", -1) >= 0 else ids["pad_token_id"]
    whole = ids | {"decoder_start_token_id": getattr(model, "start_id", None)} | source.generation | rules
    files = source.pooling | {
        layout.GENERATION: generation is not None and {key: x for key, x in whole.items() if x is not None},
        layout.PREPROCESSING: dict(getattr(model, "preprocessing", None) or {}),
        layout.TASK: source.task and source.task | {"version": 1},
    }
    for name in filter(files.get, files):
        (staging / name).parent.mkdir(exist_ok=True)
        write_json(staging / name, files[name])
    return ids | {"eos_token_id": rules["eos_token_id"]}


def write_model(staging: Path, model: Any, generation: Mapping[str, Any] | None, portable: bool) -> None:
    if lora_layers(model):
        raise ValueError("a model with LoRA layers is saved by save_adapter, or else after merge_lora")
    family = family_name(model)
    vars(model).pop("_is_merged", None)
    special_ids = write_companions(staging, model, generation)
    config = (special_ids if hasattr(model, "vocab_size") else {}) | source_of(model).config
    if portable:
        config |= model.checkpoint_config() | {"dtype": "float32", "torch_dtype": "float32"}
        arrays = {name: to_cpu(floats_of(weight, np.float32)) for name, weight in saved_weights(model).items()}
        _write_shards(staging, checked_views(model, arrays) | dict(model.unused_tensors()))
    else:
        config |= {"model_type": layout.OWN_MODEL_TYPE, "version": 2, "family": family}
        config["settings"] = model.architecture()
        config |= labels_config(getattr(model, "labels", None), count_classes(model))
        weight_files.save(staging / layout.WEIGHTS, saved_weights(model))
    write_json(staging / layout.CONFIG, config)
