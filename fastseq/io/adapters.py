"""Reads adapters in the format of PEFT: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import re
import zlib
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.files import StrPath
from fastseq.io import hub, layout, older_formats
from fastseq.io.parsing import Json, check_keys, read_json, unsupported
from fastseq.io.shards import FLOATS, HOW_TO_CONVERT, Tensor, metadata_of, read_with, tensors_in
from fastseq.layers.base import Layer, set_frozen
from fastseq.weights import lora
from fastseq.weights.comparing import refuse_changed_settings, saved_weights

PREFIX = "base_model.model."
VERSIONS = "1", "2"  # of what fastseq adds, in the tensors' metadata
MATRIX = re.compile(r"(.+)\.lora_([AB])\.weight")
TASKS = {"sequence": "SEQ_CLS", "token": "TOKEN_CLS"}  # by head
CLASS_HEADS = *TASKS, "image", "detection"
CLASS_BIASES = ["classifier.out_proj.bias", "classifier.bias", "logits_proj.bias", "class_labels_classifier.bias"]
CLASS_BIASES += ["classification_head.out_proj.bias"]
ALLOWED: dict[str, list[object]] = {
    "init_lora_weights": [True, False, "gaussian", "orthogonal", "eva"],  # the others also change the base's weights
    "task_type": ["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", *TASKS.values()],
}
# These keys are honoured, or only say which tensors the file has. Any other, such as use_dora, must be off.
KNOWN = """peft_type r lora_alpha use_rslora lora_dropout base_model_name_or_path revision target_modules bias
    exclude_modules modules_to_save layers_to_transform layers_pattern fan_in_fan_out ensure_weight_tying eva_config
    inference_mode auto_mapping peft_version megatron_core qalora_group_size runtime_config"""


def refuse_tied_table(model: Any, view_names: Collection[str]) -> None:
    """Refuse an adapter's tied embedding matrix. PEFT would change the embedding, but not the output tied to it."""
    is_tied = getattr(model, "output_layer", True) is None and getattr(model, "head", "masked") == "masked"
    if is_tied and hasattr(model, "checkpoint_views"):
        for name, own in lora.owners_of(model).items():
            if own == "table.W" and name in view_names:
                raise ValueError(f"an adapter cannot hold {name}, which is tied to the output; merge it instead")


def base_checksum(model: Any, checksums: Mapping[str, int], replaced: Collection[str]) -> int:
    """Combines the checksums of the base's weights, except those whose views the adapter replaces."""
    kept = dict.fromkeys(own for name, own in sorted(lora.owners_of(model).items()) if name not in replaced)
    return zlib.crc32(json.dumps([checksums.get(name) for name in kept]).encode())


class Adapter:
    def __init__(self, files: hub.ModelFiles) -> None:
        self.name = files.name
        self.config = read_json(files.get(layout.ADAPTER_CONFIG))
        if self.config.get("peft_type") != "LORA":
            raise unsupported(self.name, "peft_type", self.config.get("peft_type"))
        check_keys(self.config, self.name, ALLOWED, KNOWN)
        self.rank = checks.whole_number(f"r of {self.name}", self.config.get("r", 8), 1, lora.LARGEST_RANK)
        alpha = checks.number(f"lora_alpha of {self.name}", self.config.get("lora_alpha", 8))
        self.scale = alpha / (math.sqrt(self.rank) if self.config.get("use_rslora") else self.rank)
        if (path := files.find(layout.ADAPTER_WEIGHTS)) is None:
            raise files.lacks(layout.ADAPTER_WEIGHTS, HOW_TO_CONVERT)
        self._path = path
        metadata = metadata_of(path)
        if (version := metadata.pop("fastseq_version", None)) not in (None, *VERSIONS):
            raise ValueError(f"{path} has format version {version}, which needs a newer fastseq")
        # What fastseq adds to the format. Another program's adapter may have its labels in a config.json beside it.
        self.facts: Json = {key: json.loads(x) for key, x in metadata.items() if version and key != "format"}

    def base_files(self) -> hub.ModelFiles:
        name = self.config.get("base_model_name_or_path")
        if not (isinstance(name, str) and name):
            raise ValueError(f"{self.name} names no base model; load that, and then call load_adapter")
        relative = (self.facts.get("base_paths") or {}).get(name)  # unless the user has edited the name
        beside = relative and (Path(self.name) / relative).resolve()
        found = beside if beside and (beside / layout.CONFIG).is_file() else name
        try:
            files = hub.ModelFiles(found, None if Path(found).is_dir() else self.config.get("revision"))
            files.get(layout.CONFIG)
        except OSError as error:
            advice = f"its base_model_name_or_path in {layout.ADAPTER_CONFIG} says where that is"
            raise type(error)(f"{self.name} is an adapter, and needs its base model: {error}; {advice}") from None
        return files

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {x.key.removeprefix(PREFIX).replace(".base_layer.", "."): x for x in tensors_in(self._path)}

    @property
    def has_only_lora(self) -> bool:
        return all(map(MATRIX.fullmatch, self._tensors))

    @property
    def head(self) -> str | None:
        by_task = (head for head, task in TASKS.items() if task == self.config.get("task_type"))
        return self.facts.get("head") or next(by_task, None)

    @property
    def n_classes(self) -> int | None:
        found = next(filter(None, map(self._tensors.get, CLASS_BIASES)), None)
        if self.head not in CLASS_HEADS or not (found and found.shape):
            return None
        return found.shape[0] - (self.head == "detection")  # whose last logit is for no object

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
            raise ValueError(f"{self.name} adapts {name}, which this model does not have, or ties to its embedding")
        return own_names[found[0]]

    def _vocab_size(self, model: Any, whole: Mapping[str, str]) -> int:
        """After tokens were added, PEFT saves the larger embedding and output matrices whole."""
        owners = lora.owners_of(model)
        names = {"table.W", "output_layer.W"} if hasattr(model, "start_decoding") else {"table.W"}
        sizes = {owners[own]: (*self._tensors[name].shape, 0)[0] for name, own in whole.items() if owners[own] in names}
        has_all = bool(sizes) and set(sizes) == names & set(owners.values())
        return max(min(sizes.values()) if has_all else 0, getattr(model, "vocab_size", 0))

    def add_to(self, model: Any) -> Collection[str]:
        """Returns the names of the views that it replaces. Nothing changes unless all of it fits."""
        lora.refuse_adapted(model)
        weights = Layer.named_params(model)
        views = lora.views_of(model, weights)
        owners = lora.owners_of(model)
        known = lora.modules_of(model)
        module_names = lora.by_either_name(model, known)
        view_names = dict(getattr(model, "tied_tensors", dict)()) | lora.by_either_name(model, views)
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
        if not modules:
            raise ValueError(f"{self.name} holds no LoRA matrix")
        vocab_size = self._vocab_size(model, whole)
        grows = vocab_size > getattr(model, "vocab_size", 0)
        for name, own in whole.items():
            if isinstance(weights[owners[own]], CompressedWeight):
                raise ValueError(f"{self.name} replaces {name}, which is compressed in this model; load it in float32")
            is_grown = grows and len(views[own]) == model.vocab_size and owners[own] in ("table.W", "output_layer.W")
            shapes[name] = (vocab_size, *views[own].shape[1:]) if is_grown else views[own].shape
        arrays = self._read(shapes)
        values = {own: arrays[name] for name, own in whole.items()}
        # A tied pair is fine if the adapter has both of its names, with the same values.
        equal = [own for name, own in whole.items() if np.array_equal(arrays[name], values[own], equal_nan=True)]
        refuse_tied_table(model, [x for x in values if equal.count(x) < max(list(whole.values()).count(x), 2)])

        if grows:
            model.grow_vocabulary(vocab_size)
        lora.adapt(model, list(modules.values()), self.rank, self.scale, self.config.get("lora_dropout") or 0.0)
        layers = lora.lora_layers(model)
        for name, module in modules.items():
            for matrix, letter in zip(layers[module.path].matrices(module.columns), "AB", strict=True):
                matrix.T[...] = on_device_of(matrix, arrays[f"{name}.lora_{letter}.weight"])
        weights = saved_weights(model)
        views = lora.views_of(model, weights)
        for own, value in values.items():
            views[own][...] = on_device_of(views[own], value)
        names = {id(weight): name for name, weight in Layer.named_params(model).items()}
        set_frozen(model, [names[id(weights[owners[own]])] for own in values], False)
        if isinstance(labels := self.facts.get("labels"), list) and len(labels) == self.n_classes:
            model.labels = list(map(str, labels))
        return list(values)

    def check_base(self, model: Any, checksums: Mapping[str, int], replaced: Collection[str]) -> None:
        """`checksums` are those of the base's weights, as they were loaded."""
        if missing := [x for x, own in lora.owners_of(model).items() if own not in checksums and x not in replaced]:
            raise ValueError(f"neither {self.name} nor its base model has {missing[0]}, which would be random")
        settings = dict(self.facts.get("base_settings") or {})
        settings.pop("vocab_size", None)  # the adapter may have grown it, and otherwise the checksum covers it
        refuse_changed_settings(str(self.name), model, settings)
        if "base_crc32" in self.facts:
            is_same = self.facts["base_crc32"] == older_formats.adapter_1_checksum(model, replaced)
        else:
            is_same = self.facts.get("base_checksum") in (None, base_checksum(model, checksums, replaced))
        if not is_same:
            raise ValueError(f"{self.name} was trained over other weights than its base model has now")


def load_adapter(model: Any, name_or_folder: StrPath, *, revision: str | None = None) -> None:
    """Add a saved adapter's LoRA layers to a model, in place, so that they can be trained further.

    Any other weights that the adapter holds, such as a classifier's head, are loaded and stay trainable. The rest of
    the model is frozen. To run an adapter without training it, pass its folder to `from_pretrained` instead.

    Parameters
    ----------
    model : Layer
        The base model. Its weights are not compared with those that the adapter was trained on, so any model with the
        right shapes is accepted.
    name_or_folder : str or path
        A folder in the format of PEFT, or the name of an adapter on the Hugging Face Hub.
    revision : str, optional
        A branch, a tag or a commit on the Hub.

    Raises
    ------
    ValueError
        If the adapter does not fit the model, or uses an unsupported feature, such as LoRA on an embedding. The model
        is left unchanged.

    See Also
    --------
    save_adapter, add_lora, merge_lora
    """
    checks.layer("model", model)
    Adapter(hub.ModelFiles(name_or_folder, revision)).add_to(model)
