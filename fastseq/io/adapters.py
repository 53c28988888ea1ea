"""Adapters in the format of PEFT: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import re
import zlib
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.files import StrPath, write_atomically, write_json, writing_to
from fastseq.io import hub
from fastseq.io.shards import FLOATS, HOW_TO_CONVERT, Tensor, metadata_of, read_with, tensors_in
from fastseq.layers.base import Layer, set_frozen
from fastseq.layers.lora import LoRA
from fastseq.optim.frozen import is_frozen
from fastseq.weights import lora

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
VERSION = "1"  # of what fastseq adds, in the metadata of WEIGHTS
MATRIX = re.compile(r"(.+)\.lora_([AB])\.weight")
TASKS = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS"}  # by head
CLASS_HEADS = *TASKS, "image", "detection"
CLASS_BIASES = "classifier.out_proj.bias", "classifier.bias", "logits_proj.bias", "class_labels_classifier.bias"
HEAD_PARTS = "head_layer.", "output_layer."
# Each of these changes the arithmetic if it is set.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
PLAIN_INITIALISATIONS = (
    None,
    True,
    False,
    "gaussian",
    "orthogonal",
    "eva",
)  # the others also change the base model's weights


class Matrices(NamedTuple):
    """Views, in PEFT's shapes."""

    A: Array  # (rank, inputs)
    B: Array  # (outputs, rank)


def _matrices(layer: LoRA, columns: range) -> Matrices:
    A, B = layer.matrices(columns)
    return Matrices(A.T, B.T)


def _one_value(what: str, values: list[Any]) -> Any:
    if len(set(values)) > 1:
        raise ValueError(f"an adapter has one {what}, but this model's LoRA layers have several")
    return values[0]


def _whole_tensors(model: Any) -> dict[str, Array]:
    """Those beside the LoRA layers that train, and a classifier's head, which the base model may lack."""
    weights = lora.without_lora(model, Layer.named_params(model))
    grads = lora.without_lora(model, Layer.named_grads(model))
    head_parts = HEAD_PARTS if getattr(model, "head", None) in CLASS_HEADS else ()
    wanted = {
        name: np.broadcast_to(not is_frozen(grads[name]) or name.startswith(head_parts), weight.shape)
        for name, weight in weights.items()
    }
    views = lora.views_of(model, weights)
    modules = {name.rpartition(".")[0] for name, view in lora.views_of(model, wanted).items() if view.flat[0]}
    return {name: view for name, view in views.items() if name.rpartition(".")[0] in modules}


def _refuse_tied_table(model: Any, view_names: Collection[str]) -> None:
    """PEFT would change the embedding and leave the output, which here are one matrix."""
    is_tied = getattr(model, "output_layer", True) is None and getattr(model, "head", "masked") == "masked"
    if is_tied and hasattr(model, "checkpoint_views"):
        weights = lora.without_lora(model, Layer.named_params(model))
        flags = {name: np.broadcast_to(name == "table.W", weight.shape) for name, weight in weights.items()}
        if found := [name for name, view in lora.views_of(model, flags).items() if view.flat[0] and name in view_names]:
            raise ValueError(f"an adapter cannot hold {found[0]}, which is tied to the output; merge it instead")


def _base_checksum(model: Any, replaced: Collection[str]) -> str:
    """Of the norms and biases, which any further training changes and quantising does not."""
    weights = lora.without_lora(model, Layer.named_params(model))
    views = lora.views_of(model, weights, with_unnamed=not hasattr(model, "checkpoint_views"))
    vectors = [to_cpu(view) for name, view in views.items() if view.ndim == 1 and name not in replaced]
    return str(zlib.crc32(b"".join(np.asarray(vector, np.float32).tobytes() for vector in vectors)))


def _task_of(model: Any) -> str | None:
    if getattr(model, "input_kind", "text") != "text":
        return None  # PEFT's wrappers for tasks pass ids
    if isinstance(getattr(model, "head", None), str):
        return TASKS.get(model.head)
    if hasattr(model, "source_table"):
        return "SEQ_2_SEQ_LM"
    return "CAUSAL_LM" if hasattr(model, "carries_state") else None


def save_adapter(model: Any, folder: StrPath) -> None:
    """Writes its LoRA layers, and any other weights that train, as a folder that PEFT and `load_adapter` read."""
    from safetensors.numpy import save

    checks.layer("model", model)
    layers = lora.lora_layers(model)
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no LoRA layer to save; add_lora adds them")
    modules = {
        name: module
        for name, module in lora.modules_of(model).items()
        if module.path in layers and module.columns in layers[module.path].columns
    }
    if len(modules) < sum(len(layer.columns) for layer in layers.values()):
        raise ValueError(
            "a LoRA layer's columns are not those of a checkpoint's matrix; keep the model with save_params"
        )
    tensors = _whole_tensors(model)
    _refuse_tied_table(model, tensors)
    metadata = {"format": "pt", "fastseq_version": VERSION, "base_crc32": _base_checksum(model, tensors)}
    metadata |= {key: json.dumps(getattr(model, key, None)) for key in ("labels", "head")}
    whole_modules = dict.fromkeys(re.sub(r"^classifier\..*", "classifier", x.rpartition(".")[0]) for x in tensors)
    if both := [name for name in whole_modules if name in modules]:
        raise ValueError(f"an adapter cannot hold both a LoRA layer for {both[0]} and its own weights, which train")
    for name, module in modules.items():
        matrices = _matrices(layers[module.path], module.columns)
        tensors |= {f"{name}.lora_A.weight": matrices.A, f"{name}.lora_B.weight": matrices.B}

    rank = _one_value("rank", [len(layer.B) for layer in layers.values()])
    origin = getattr(model, "_origin", hub.Origin(None, None))
    config = {
        "peft_type": "LORA",
        "task_type": _task_of(model),
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": rank,
        "lora_alpha": round(rank * _one_value("scale", [layer.scale for layer in layers.values()]), 10),
        "lora_dropout": _one_value("dropout", [layer.dropout_ratio for layer in layers.values()]),
        "target_modules": [lora.loaded_name(model, name) for name in modules],
        "modules_to_save": [lora.loaded_name(model, name) for name in whole_modules] or None,
        "fan_in_fan_out": any(module.is_transposed for module in modules.values()),
        "bias": "none",
        "inference_mode": True,
    }
    plain = {
        PREFIX + lora.loaded_name(model, name): np.ascontiguousarray(to_cpu(x), np.float32)
        for name, x in tensors.items()
    }
    path = Path(folder)
    with writing_to(path):
        if (path / hub.CONFIG).exists() or (path / "log.jsonl").exists():
            raise FileExistsError(f"{path} holds a model or a run; give the adapter a folder of its own")
        write_atomically(path / WEIGHTS, save(plain, metadata))
        write_json(path / CONFIG, config)


class Adapter:
    def __init__(self, files: hub.ModelFiles) -> None:
        self.files = files
        self.name = files.name
        self.config = hub.read_json(files.get(CONFIG))
        refused = [key for key in UNSUPPORTED if self.config.get(key)]
        refused += ["peft_type"] * (self.config.get("peft_type") != "LORA")
        refused += ["init_lora_weights"] * (self.config.get("init_lora_weights") not in PLAIN_INITIALISATIONS)
        if refused:
            value = self.config.get(refused[0])
            raise ValueError(f"{self.name} has {refused[0]} = {value!r}, which fastseq does not support")
        self.rank = checks.whole_number(f"r of {self.name}", self.config.get("r", 8), 1, lora.LARGEST_RANK)
        alpha = checks.number(f"lora_alpha of {self.name}", self.config.get("lora_alpha", 8))
        self.scale = alpha / (math.sqrt(self.rank) if self.config.get("use_rslora") else self.rank)

    @classmethod
    def in_place_of_model(cls, files: hub.ModelFiles) -> "Adapter | None":
        return cls(files) if files.find(hub.CONFIG) is None and files.find(CONFIG) is not None else None

    def base_files(self) -> hub.ModelFiles:
        name = self.config.get("base_model_name_or_path")
        if not (isinstance(name, str) and name):
            raise ValueError(f"{self.name} names no base model; load that, and then call load_adapter")
        try:
            files = hub.ModelFiles(name, None if Path(name).is_dir() else self.config.get("revision"))
            files.get(hub.CONFIG)
        except OSError as error:
            advice = f"its base_model_name_or_path in {CONFIG} says where that is"
            raise type(error)(f"{self.name} is an adapter, and needs its base model: {error}; {advice}") from None
        return files

    @cached_property
    def _path(self) -> Path:
        if (path := self.files.find(WEIGHTS)) is None:
            raise self.files.lacks(WEIGHTS, HOW_TO_CONVERT)
        return path

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {x.key.removeprefix(PREFIX).replace(".base_layer.", "."): x for x in tensors_in(self._path)}

    @property
    def head(self) -> str | None:
        own = json.loads(metadata_of(self._path).get("head", "null"))
        return own or next((head for head, task in TASKS.items() if task == self.config.get("task_type")), None)

    @property
    def n_classes(self) -> int | None:
        found = next(filter(None, map(self._tensors.get, CLASS_BIASES)), None)
        if self.head not in CLASS_HEADS or not (found and found.shape):
            return None
        return found.shape[0] - (self.head == "detection")  # whose last logit is for no object

    def _labels(self) -> list[str] | None:
        metadata = metadata_of(self._path)
        if metadata.get("fastseq_version", VERSION) != VERSION:
            raise ValueError(
                f"{self._path} has format version {metadata['fastseq_version']}, which needs a newer fastseq"
            )
        labels = json.loads(metadata.get("labels", "null"))
        return list(map(str, labels)) if isinstance(labels, list) and len(labels) == self.n_classes else None

    def _read(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Array]:
        for name, shape in shapes.items():
            if (tensor := self._tensors.get(name)) is None:
                raise ValueError(f"{self.name} lacks the tensor {name}")
            if tensor.shape != shape or tensor.kind not in FLOATS:
                raise ValueError(
                    f"{name} of {self.name} is {tensor.kind} of shape {tensor.shape}, but this model needs floats of "
                    f"{shape}; is it the adapter's base model, with the same head?"
                )
        arrays = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        read_with(partial(np.copyto, casting="unsafe"), [self._tensors[name] for name in arrays], arrays.values())
        return arrays

    def _own_name(self, name: str, own_names: Mapping[str, str]) -> str:
        """A model with a head has a prefix, such as "bert.", that one without lacks."""
        if name in own_names:
            return own_names[name]
        found = [own for own in own_names if name.partition(".")[2] == own or own.partition(".")[2] == name]
        if len(found) != 1:
            raise ValueError(f"{self.name} adapts {name}, which this model does not have")
        return own_names[found[0]]

    def add_to(self, model: Any, is_its_base: bool = False) -> None:
        """Nothing changes unless all of it fits. A model that was loaded as its base must not have changed since."""
        lora.refuse_adapted(model)
        weights = Layer.named_params(model)
        views = lora.views_of(model, weights)
        known = lora.modules_of(model)
        module_names = lora.by_either_name(model, known)
        view_names = lora.by_either_name(model, views)
        modules: dict[str, lora.Module] = {}
        whole: dict[str, str] = {}  # from its names to the views'
        shapes: dict[str, tuple[int, ...]] = {}
        for name in self._tensors:
            if match := MATRIX.fullmatch(name):
                module = modules[match[1]] = known[self._own_name(match[1], module_names)]
                shapes[f"{match[1]}.lora_A.weight"] = self.rank, len(weights[f"{module.path}.W"])
                shapes[f"{match[1]}.lora_B.weight"] = len(module.columns), self.rank
            else:
                whole[name] = self._own_name(name, view_names)
                if not getattr(views[whole[name]].flags, "writeable", True):  # CuPy has no such flag
                    raise ValueError(f"{self.name} replaces {name}, which is quantised in this model")
                shapes[name] = views[whole[name]].shape
        if not modules:
            raise ValueError(f"{self.name} holds no LoRA matrix")
        _refuse_tied_table(model, whole.values())
        checksum = metadata_of(self._path).get("base_crc32") if is_its_base else None
        if checksum not in (None, _base_checksum(model, whole.values())):
            raise ValueError(f"{self.name} was trained over other weights than its base model has now")
        arrays = self._read(shapes)
        labels = self._labels()

        lora.adapt(model, list(modules.values()), self.rank, self.scale, self.config.get("lora_dropout") or 0.0)
        layers = lora.lora_layers(model)
        for name, module in modules.items():
            for view, letter in zip(_matrices(layers[module.path], module.columns), "AB", strict=True):
                view[...] = on_device_of(view, arrays[f"{name}.lora_{letter}.weight"])
        for name, own in whole.items():
            views[own][...] = on_device_of(views[own], arrays[name])
        _unfreeze_tensors(model, list(whole.values()))
        if labels is not None:
            model.labels = labels


def _unfreeze_tensors(model: Any, view_names: list[str]) -> None:
    names = {id(weight): name for name, weight in Layer.named_params(model).items()}
    weights = lora.without_lora(model, Layer.named_params(model))
    owners = lora.views_of(model, {name: np.broadcast_to(id(x), x.shape) for name, x in weights.items()})
    set_frozen(model, [names[int(owners[name].flat[0])] for name in view_names], False)


def load_adapter(model: Any, name_or_folder: StrPath, *, revision: str | None = None) -> None:
    """Gives the base model the adapter's LoRA layers, ready to train on, and freezes all else."""
    checks.layer("model", model)
    Adapter(hub.ModelFiles(name_or_folder, revision)).add_to(model)
