"""Writes a model's LoRA layers as an adapter in the format of PEFT."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.files import StrPath, relative_path, write_json
from fastseq.io import layout
from fastseq.io.adapters import CLASS_HEADS, PREFIX, TASKS, VERSIONS, base_checksum, refuse_tied_table
from fastseq.io.source import Origin, source_of
from fastseq.io.tensor_files import write_safetensors
from fastseq.io.writer import destination_of, saving
from fastseq.layers.base import Layer
from fastseq.models.bases.saving import write_companions
from fastseq.optim.frozen import is_frozen
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.weights import lora
from fastseq.weights.comparing import first_difference, saved_weights, structure_of, value_checksums


def _one_value(what: str, values: list[float]) -> float:
    if len(set(values)) > 1:
        raise ValueError(f"an adapter has one {what}, but this model's LoRA layers have several")
    return values[0]


def _whole_tensors(model: Any, origin: Origin | None) -> dict[str, Array]:
    """Return the weights to save in full: those that train or have changed, and a classifier's head."""
    weights = saved_weights(model)
    grads = lora.without_lora(model, Layer.named_grads(model))
    head = ("head_layer.", "output_layer.") if getattr(model, "head", None) in CLASS_HEADS else ()
    wanted = {name for name in weights if not is_frozen(grads[name]) or name.startswith(head)}
    if origin is not None:
        if difference := first_difference(structure_of(model), origin.structure):
            raise ValueError(
                f"an adapter cannot describe a model with {difference} than its base; "
                "save the changed model as a new base, or keep it all with save_params"
            )
        wanted |= {name for name, found in value_checksums(weights).items() if found != origin.checksums.get(name)}
    modules = {name.rpartition(".")[0] for name, own in lora.owners_of(model).items() if own in wanted}
    return {name: view for name, view in lora.views_of(model, weights).items() if name.rpartition(".")[0] in modules}


def _task_of(model: Any) -> str | None:
    if getattr(model, "input_kind", "text") != "text":
        return None  # PEFT's task wrappers pass token ids
    if isinstance(getattr(model, "head", None), str):
        return TASKS.get(model.head)
    if hasattr(model, "source_table"):
        return "SEQ_2_SEQ_LM"
    return "CAUSAL_LM" if hasattr(model, "carries_state") else None


def save_adapter(model: Any, folder: StrPath) -> None:
    """Save a model's `LoRA` layers as an adapter, in the format of PEFT.

    The adapter also includes a classifier's head, and every other weight that trains or has changed since the model
    was loaded. It records where its base model is, so `from_pretrained`, the task classes and the commands can open
    the folder by itself. See :doc:`/docs/folders`.

    Parameters
    ----------
    model : Layer
        A model that has `LoRA` layers, which must all have the same rank, scale and dropout.
    folder : str or path
        The folder to write.

    Raises
    ------
    ValueError
        If PEFT's format cannot describe the model. That is so if a layer was replaced or a setting was changed, or if
        a changed matrix has LoRA, is compressed or is tied to the output layer. It is also so after `merge_lora`: save
        the merged model and load it again before you train a second adapter.

    See Also
    --------
    add_lora : Add the layers.
    load_adapter : Load an adapter into a model, to train it further.
    """
    checks.layer("model", model)
    layers = lora.lora_layers(model)
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no LoRA layer to save; add_lora adds them")
    if hasattr(model, "_is_merged"):
        raise ValueError("no saved base has the LoRA layers that were merged before these; merge again, and save that")
    known = lora.modules_of(model)
    modules = {name: x for name, x in known.items() if x.path in layers and x.columns in layers[x.path].columns}
    if len(modules) < sum(len(layer.columns) for layer in layers.values()):
        raise ValueError("a LoRA layer's columns are not those of a checkpoint's matrix; use save_params")
    origin: Origin | None = getattr(model, "_origin", None)
    tensors = _whole_tensors(model, origin)
    refuse_tied_table(model, tensors)
    whole_modules = dict.fromkeys(re.sub(r"^classifier\..*", "classifier", x.rpartition(".")[0]) for x in tensors)
    if unsaved := [x for x in whole_modules if x in modules] + [x for x in tensors if not any(tensors[x].strides)]:
        raise ValueError(f"an adapter cannot hold the changed {unsaved[0]}, which has LoRA or is not in float32")
    unused = {name.rpartition(".")[0] for name in getattr(model, "unused_tensors", dict)()}
    if folded := [name for name in whole_modules if name in unused]:  # PEFT would apply DETR's batch norms twice
        raise ValueError(f"an adapter cannot hold the changed {folded[0]}; call merge_lora, and then save_pretrained")
    facts = {key: getattr(model, key, None) for key in ("labels", "head")}
    facts["problem_type"] = source_of(model).config.get("problem_type")
    facts["base_checksum"] = origin and base_checksum(model, origin.checksums, tensors)
    facts["base_settings"] = origin and origin.settings
    for name, module in modules.items():
        A, B = layers[module.path].matrices(module.columns)
        tensors |= {f"{name}.lora_A.weight": A.T, f"{name}.lora_B.weight": B.T}

    rank = _one_value("rank", [len(layer.B) for layer in layers.values()])
    config = {
        "peft_type": "LORA",
        "task_type": _task_of(model),
        "base_model_name_or_path": origin and str(origin.files.name),
        "revision": origin and origin.files.revision,
        "r": rank,
        "lora_alpha": round(rank * _one_value("scale", [layer.scale for layer in layers.values()]), 10),
        "lora_dropout": _one_value("dropout", [layer.dropout_ratio for layer in layers.values()]),
        "target_modules": [lora.loaded_name(model, name) for name in modules],
        "modules_to_save": [lora.loaded_name(model, name) for name in whole_modules] or None,
        "fan_in_fan_out": any(module.is_transposed for module in modules.values()),
        "bias": "none",
        "inference_mode": True,
    }
    plain = {PREFIX + lora.loaded_name(model, name): np.asarray(to_cpu(x), np.float32) for name, x in tensors.items()}
    with saving(folder) as staging:
        if origin is not None and origin.files.is_local:  # PEFT looks from the working directory, and we from here
            config["base_model_name_or_path"] = name = relative_path(origin.files.path, Path.cwd())
            facts["base_paths"] = {name: relative_path(origin.files.path, destination_of(staging))}
        metadata = {"format": "pt", "fastseq_version": VERSIONS[-1]} | {k: json.dumps(x) for k, x in facts.items()}
        write_safetensors(staging / layout.ADAPTER_WEIGHTS, plain, metadata)
        write_json(staging / layout.ADAPTER_CONFIG, config)
        write_companions(staging, model, getattr(model, "generation", None))
        has_tokenizer = any(layout.found_in(at, layout.VOCABULARIES) for at in (staging, destination_of(staging)))
        if origin is not None and source_of(model).pooling and not has_tokenizer:
            Tokenizer.from_pretrained(origin.files).save_pretrained(staging)  # sentence-transformers looks only here
