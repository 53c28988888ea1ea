"""Opens every model folder: a checkpoint in the layout of `transformers`, an adapter, or one of fastseq's own."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.backends.cpu.allowance import usable_memory
from fastseq.backends.devices import memory_of
from fastseq.files import StrPath
from fastseq.io import generation_config, hub, layout, older_formats
from fastseq.io.adapters import Adapter
from fastseq.io.parsing import Json, check_keys, read_json, unsupported, versioned
from fastseq.io.shards import FLOATS, INDEX, Tensor, read_with, tensors_in, weight_paths
from fastseq.io.writer import unlisted
from fastseq.weights.quantizing import BYTES_PER_WEIGHT, WEIGHT_KINDS, Weights

# Where several names mean one function, the first is the one that is written.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "swish",
    "swish": "swish",
}
# The values that fastseq can honour, of keys that any architecture may have.
FOR_ALL: dict[str, Sequence[Any]] = {
    "add_cross_attention": [False],
    "pruned_heads": [{}],
    "per_layer_config": [{}],
    "quantization_config": [],
    "auto_map": [],  # the checkpoint's own code
}
PROCESSOR_SECTIONS = "feature_extractor", "image_processor"
MOST_LAYERS = 1000  # the most layers that a config may ask for
SLACK = 100_000  # weights


class Reading(NamedTuple):
    tensor: Tensor
    view: Array  # the array that it is read into
    twins: list[Tensor]  # the tensors that are tied to it, which have to equal it


def open_checkpoint(model: "StrPath | Checkpoint", revision: str | None, weights: Weights | None) -> "Checkpoint":
    if not isinstance(model, Checkpoint):
        return Checkpoint(model, revision=revision, weights=weights)
    if revision is not None or weights is not None:
        raise ValueError("a Checkpoint has its own revision and weights; give them when you create it")
    return model


class Checkpoint:
    """A reader for the config and the tensors of a saved model.

    You need it only to add a model family; to load a model, call `from_pretrained`. The config is read at once. The
    weights are not downloaded until a method needs them. ``name in checkpoint`` says whether it has that tensor.

    Parameters
    ----------
    name_or_folder : str or path
        A local folder, or the name of a model on the Hugging Face Hub. A folder takes precedence.
    revision : str, optional
        A branch, a tag or a commit on the Hub.
    weights : {"float32", "bfloat16", "int8", "int4"}, optional
        The format that the model will be loaded in, as for `from_pretrained`.

    Attributes
    ----------
    name : str or path
        The model's name or folder. For an adapter, it is that of the base model.
    config : dict
        The contents of ``config.json``.

    See Also
    --------
    ModelConfig, PretrainedModel : The base classes of a family, which make most of these calls for you.
    """

    def __init__(self, name_or_folder: StrPath, *, revision: str | None = None, weights: Weights | None = None) -> None:
        self._weights = None if weights is None else checks.choice("weights", weights, WEIGHT_KINDS)
        self._unread: dict[int, list[Reading]] = {}  # by the id of the matrix that each goes into
        self._filled: set[int] = set()  # the ids of the arrays that `fill` was given
        self._prefix = ""
        self._trains_adapter = False  # if so, its adapter is not merged
        self._files = self._base = hub.ModelFiles(name_or_folder, revision)
        has_config = self._files.find(layout.CONFIG) is not None
        self._adapter = Adapter(self._files) if self._files.find(layout.ADAPTER_CONFIG) else None
        is_whole = has_config and self._adapter and any(map(self._files.find, (layout.WEIGHTS, INDEX)))
        if self._adapter is not None and not is_whole:
            self._base = self._adapter.base_files()
        self.name = self._base.name
        self.config = read_json(self._base.get(layout.CONFIG))
        if older_formats.is_model_folder_1(self.config):
            self.config = older_formats.model_config(Path(self.name), self.config)
        self._is_own = self.config.get("model_type") == layout.OWN_MODEL_TYPE  # then its weights are a weight file
        if self._is_own:
            versioned(self.config, f"{layout.CONFIG} of {self.name}", 2, "settings")
        self._refuse_swapped_files()

    def _refuse_swapped_files(self) -> None:
        """Only in folders that no other library writes to, since that would be an ordinary edit."""
        folder = Path(self._files.name)
        if (folder / layout.MANIFEST).exists() and (layout.holds_a_run(folder) or (self._is_own and not self._adapter)):
            for name in unlisted(folder, [layout.WEIGHTS, layout.ADAPTER_WEIGHTS, layout.TOKENIZER]):
                raise ValueError(
                    f"{folder / name} is damaged, or is not the file that was saved with this model; "
                    f"if you replaced it on purpose, delete {layout.MANIFEST}"
                )

    def _json(self, name: str) -> Json:
        """Reads a file that goes with the weights, or gives {}. An adapter's comes before its base model's."""
        found = (x.json(name) or older_formats.companion(x, name) for x in dict.fromkeys([self._files, self._base]))
        return next(filter(None, found), {})

    def model_type(self, known: Sequence[str]) -> Any:
        """Return the config's ``model_type``, or raise `ValueError` if it is not one of `known`."""
        if (found := self.config.get("model_type")) not in known:
            raise ValueError(f"{self.name} has the architecture {found!r}, but this class opens {', '.join(known)}")
        return found

    def expect(self, supported: Mapping[str, Sequence[Any]], *, prefix: str = "") -> None:
        """Raise `ValueError` if the config sets a key to an unsupported value.

        It also refuses cross-attention that was added to a model, pruned heads, per-layer configs, weights that another
        library quantised, and a checkpoint's own code.

        Parameters
        ----------
        supported : dict of str to list
            The values that are accepted for each key. A key may always be absent or null.
        prefix : str, optional
            After this call, tensors are found whether or not their names have this prefix.
        """
        self._prefix = prefix
        check_keys(self.config, self.name, {**FOR_ALL, **supported})

    def refusal(self, key: str) -> ValueError:
        """Return a `ValueError` for you to raise, which says that the config's value of `key` is not supported."""
        return unsupported(self.name, key, self.config[key])

    def options(self, keys: Mapping[str, str], **defaults: Any) -> dict[str, Any]:
        """Read values from the config, check them, and return them under your own names.

        Parameters
        ----------
        keys : dict of str to str
            Maps the config's keys to your names. If two keys in the config map to one name, the later in `keys` wins.
        **defaults
            The value for each name whose key is absent or null.

        Returns
        -------
        dict

        Notes
        -----
        A value must be a bool or a number if its default is a bool or a float. If the default is a string, a list, a
        tuple or a dict, the value is not checked. Any other value must be a positive integer. Some names have rules of
        their own:

        - A name that ends in ``activation`` is translated to fastseq's name for that function.
        - A name that ends in ``dropout``, ``eps`` or ``std`` must be at least 0 and below 1.
        - A name that ends in ``_id`` may be 0, and one that ends in ``_layers`` may not exceed 1,000.
        """
        found = {option: key for key, option in keys.items() if self.config.get(key) is not None}
        return defaults | {option: self._checked(key, option, defaults.get(option)) for option, key in found.items()}

    def _checked(self, key: str, option: str, default: Any) -> Any:
        value = self.config[key]
        name = f"{key} of {self.name}"
        if option.endswith("activation"):
            if str(value) not in ACTIVATIONS:
                raise self.refusal(key)
            return ACTIVATIONS[value]
        if isinstance(default, bool):
            return checks.flag(name, value)
        if option.endswith(("dropout", "eps", "std")):
            return checks.number(name, value, 0, 1, below_high=True)
        if isinstance(default, float):
            return checks.number(name, value)
        if isinstance(default, str | list | tuple | dict):  # the family checks it
            return value
        limit = MOST_LAYERS if option.endswith("_layers") else 1 << 50
        return checks.whole_number(name, value, 0 if option.endswith("_id") else 1, limit)

    @staticmethod
    def config_for(keys: Mapping[str, str], options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of ``config.json`` for the dict `options`. This is the reverse of `Checkpoint.options`."""
        names = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}
        config = {key: options[ours] for key, ours in keys.items()}
        for key in (key for key, ours in keys.items() if ours.endswith("activation")):
            if config[key] not in list(names):
                raise ValueError(f"transformers has no name for the activation {type(config[key]).__name__}")
            config[key] = names[config[key]]
        return config

    def _generation_config(self) -> Json:
        config = self._json(layout.GENERATION)
        # Older checkpoints keep these keys in config.json.
        keys = *generation_config.READ, *generation_config.UNSUPPORTED, *generation_config.FOR_SEARCH
        older = {key: self.config[key] for key in keys if self.config.get(key)}
        older |= {key: self.config[key] for key in generation_config.FORCED if self.config.get(key) == 0}  # an id
        return {"eos_token_id": older.get("eos_token_id")} | config if config else older

    def generation(self, vocab_size: int) -> dict[str, Any]:
        """Return the options of `sample` that the checkpoint's ``generation_config.json`` asks for.

        Parameters
        ----------
        vocab_size : int
            Ids outside the vocabulary are dropped.

        Returns
        -------
        dict
            It may have the lists ``end_id`` and ``skip_ids``, ``repetition_penalty`` and ``no_repeat_ngram_size``. If
            the file sets ``do_sample``, it may also have ``temperature``, ``top_p``, ``min_p`` and ``top_k``, which is
            50 if absent. An explicit ``do_sample: false`` gives a ``temperature`` of 0.
        """
        return generation_config.sampling_options(self._generation_config(), vocab_size, str(self.name))

    def _preprocessing(self) -> Json | None:
        """Return the preprocessing settings. As in `transformers`, a section of the processor's file comes first."""
        for files in self._files, self._base:
            whole = files.json(layout.PROCESSOR)
            sections = (whole[key] for key in PROCESSOR_SECTIONS if isinstance(whole.get(key), dict))
            if found := next(sections, None) or files.json(layout.PREPROCESSING):
                return found
        return None

    def _pooling_files(self) -> Json:
        """By name, the contents of the files that tell sentence-transformers how to embed a text."""
        path = self._files.find(layout.MODULES) or self._base.find(layout.MODULES)
        modules = [] if path is None else read_json(path, list)
        folders = [str(module.get("path")) for module in modules if isinstance(module, dict)]
        names = [f"{folder}/{layout.CONFIG}" for folder in folders if hub.HUB_NAME.fullmatch(folder)]
        found = {name: self._json(name) for name in (layout.TRANSFORMER, layout.PROMPTS, *names) if modules}
        return {name: content for name, content in (found | {layout.MODULES: modules}).items() if content}

    def check_size(self, weights: int) -> None:
        """Raise `ValueError` if a model of about `weights` weights would not fit in memory.

        It also raises if the files hold far fewer weights than that. Call it before you build the model.
        """
        kind = self._weights or "float32"
        if (size := BYTES_PER_WEIGHT[kind] * weights) > (room := usable_memory()):
            raise ValueError(
                f"{self.name} is too large for this machine's memory of {room / 1e9:,.1f} GB: "
                f"its config implies {size / 1e9:,.1f} GB of {kind}"
            )
        held = sum(math.prod(tensor.shape) for tensor in self._tensors.values())
        if weights > 2 * held + SLACK:  # `fill` names the tensor behind a smaller gap
            raise ValueError(f"{self.name} holds {held:,} weights, but its config implies {weights:,}")

    def _short(self, name: str) -> str:
        name = name.removeprefix(self._prefix)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for tensor in (tensor for path in weight_paths(self._base) for tensor in tensors_in(path)):
            if found.setdefault(self._short(tensor.key), tensor) is not tensor:
                raise ValueError(f"{self.name} holds the tensor {tensor.key} twice")
        return found

    @cached_property
    def _is_stored_in_bfloat16(self) -> bool:
        """Whether loading in bfloat16 loses nothing. An adapter must then replace no weight of its base."""
        if self._is_own or (self._adapter is not None and not self._adapter.has_only_lora):
            return False
        tensors = [tensor for path in weight_paths(self._base) for tensor in tensors_in(path)]
        matrices = [tensor for tensor in tensors if len(tensor.shape) == 2 and tensor.kind in FLOATS]
        return bool(matrices) and all(tensor.kind == "BF16" for tensor in matrices)

    def __contains__(self, name: str) -> bool:
        return self._short(name) in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the tensor `name` without reading it, or raise `ValueError` if there is none."""
        if name not in self:
            raise ValueError(f"{self.name} lacks the tensor {self._short(name)}")
        return self._tensors[self._short(name)].shape

    def _tensor_for(self, name: str, view: Array) -> Tensor:
        if (shape := self.shape(name)) != view.shape:
            raise ValueError(f"{name} of {self.name} has shape {shape}, but its config implies {view.shape}")
        tensor = self._tensors[self._short(name)]
        if tensor.kind not in FLOATS:
            raise ValueError(f"{name} of {self.name} holds {tensor.kind}, but only {', '.join(FLOATS)} are supported")
        return tensor

    def fill(
        self, views: Mapping[str, Array], *, ties: Mapping[str, str] = {}, unneeded: str = "", at_once: str = ""
    ) -> None:
        """Copy the checkpoint's tensors into the model's arrays, a piece at a time.

        If the checkpoint was opened with `weights` other than float32, the matrices are not read yet. `from_pretrained`
        reads them afterwards, and compresses each in turn.

        Parameters
        ----------
        views : dict of str to array
            The array to fill for each tensor, as from `PretrainedModel.checkpoint_views`.
        ties : dict of str to str, optional
            Maps the second name of a tied tensor to its name in `views`. A file may have either name, or both if the
            two tensors are equal.
        unneeded : str, optional
            A regular expression for the names of tensors that may be left unread, without the prefix from `expect`.
        at_once : str, optional
            A regular expression for the names of matrices to read immediately, even if the model will be quantised.

        Raises
        ------
        ValueError
            If a tensor is missing, has the wrong shape or type, or is neither in `views` nor `unneeded`.
        """
        names = {name: name for name in views}
        seconds = {second: name for second, name in ties.items() if name in views and second in self}
        for second, name in list(seconds.items()):
            if names[name] not in self:
                names[name] = second
                del seconds[second]
        sources = {name: self._tensor_for(names[name], view) for name, view in views.items()}
        twins = {second: self._tensor_for(second, views[name]) for second, name in seconds.items()}
        used = {tensor.key for tensor in (*sources.values(), *twins.values())}
        for name, tensor in self._tensors.items():
            if tensor.key not in used and not re.fullmatch(unneeded, name):
                raise ValueError(f"{self.name} holds the tensor {name}, which has no place in this architecture")

        self._filled.update(id(memory_of(view)) for view in views.values())
        now = []
        for name, view in views.items():
            reading = Reading(sources[name], view, [twins[second] for second in twins if seconds[second] == name])
            if self._weights in (None, "float32") or view.ndim < 2 or re.fullmatch(at_once, name):
                now.append(reading)
            else:
                self._unread.setdefault(id(memory_of(view)), []).append(reading)
        self._read(now)

    def _read(self, readings: list[Reading]) -> None:
        read_with(partial(np.copyto, casting="unsafe"), [x.tensor for x in readings], [x.view for x in readings])
        for twin, view in ((twin, reading.view) for reading in readings for twin in reading.twins):
            if not all(read_with(lambda own, read: np.array_equal(own, read.astype(own.dtype)), [twin], [view])):
                raise ValueError(f"{twin.key} of {self.name} differs from the tensor that it should be tied to")
