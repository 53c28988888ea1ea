"""Checkpoints in the layout of Hugging Face `transformers`, read without it."""

import re
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.files import StrPath
from fastseq.weights import hub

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
    "tie_word_embeddings": [True],
    "pruned_heads": [{}, None],
    "quantization_config": [None],
    "auto_map": [None],  # the checkpoint's own code
}
FLOATS = "F16", "F32", "F64"


class Checkpoint:
    """A published model of one `model_type`, by its Hugging Face name or its folder.

    Making one reads `config.json`, and refuses a key of `supported` whose value is not listed there; the first is the
    default. Inside `with`, its tensors can be read too, under their names without the `prefix`.
    """

    _file: Any

    def __init__(
        self, name_or_folder: StrPath, model_type: str, supported: Mapping[str, Sequence[Any]], *, prefix: str = ""
    ) -> None:
        self._name = name_or_folder
        self._prefix = prefix
        self._config = hub.read_json(hub.get(name_or_folder, "config.json"))
        self._keys: dict[str, str] = {}  # the file's, by our name for each
        if self._config.get("format") == hub.OWN_FORMAT:
            raise ValueError(f"{self._name} is one of fastseq's own folders; open it with TextGenerator or Translator")
        if (found := self._config.get("model_type")) != model_type:
            raise ValueError(f"{self._name} has the architecture {found!r}, but only {model_type!r} is supported here")
        for key, allowed in {**FOR_ALL, **supported}.items():
            if self._config.get(key, allowed[0]) not in allowed:
                raise self._refusal(key)

    def _refusal(self, key: str) -> ValueError:
        return ValueError(f"{self._name} has {key} = {self._config[key]!r}, which fastseq does not support")

    def get(self, key: str, default: Any) -> Any:
        return default if self._config.get(key) is None else self._config[key]

    def size(self, key: str, default: int) -> int:
        return checks.whole_number(f"{key} of {self._name}", self.get(key, default), 1)

    def layer_count(self, key: str, default: int) -> int:
        return checks.whole_number(f"{key} of {self._name}", self.get(key, default), 1, hub.MOST_LAYERS)

    def ratio(self, key: str, default: float) -> float:
        return checks.number(f"{key} of {self._name}", self.get(key, default), 0, 1, below_high=True)

    def activation(self, key: str, default: str) -> Activation:
        if (name := str(self.get(key, default))) not in ACTIVATIONS:
            raise self._refusal(key)
        return ACTIVATIONS[name]

    def __enter__(self) -> Self:
        from safetensors import SafetensorError, safe_open

        self._path = hub.find(self._name, "model.safetensors")
        if self._path is None:
            raise FileNotFoundError(
                f"{self._name} has no model.safetensors; pickled and sharded weights are not supported"
            )
        try:
            self._file = safe_open(self._path, "numpy")
        except SafetensorError as error:
            raise ValueError(f"{self._path} is damaged: {error}") from None
        self._keys = {_modern(key.removeprefix(self._prefix)): key for key in self._file.keys()}  # noqa: SIM118
        self._unread = set(self._keys)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        from safetensors import SafetensorError

        self._file.__exit__(kind, error, trace)
        self._keys = {}
        if isinstance(error, SafetensorError):
            raise ValueError(f"{self._path} is damaged: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ValueError(f"{self._name} lacks the tensor {name}")
        return tuple(self._file.get_slice(self._keys[name]).get_shape())

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Before a model is made, this shows that the config's sizes are the file's and so can be allocated."""
        if self.shape(name) != shape:
            raise ValueError(f"{name} of {self._name} has shape {self.shape(name)}, but its config implies {shape}")

    def _read(self, name: str, shape: tuple[int, ...]) -> Array:
        self.require(name, shape)
        if (kind := self._file.get_slice(self._keys[name]).get_dtype()) not in FLOATS:
            raise ValueError(f"{name} of {self._name} holds {kind}, but only {', '.join(FLOATS)} are supported")
        self._unread.discard(name)
        return self._file.get_tensor(self._keys[name])

    def fill(self, views: Mapping[str, Array]) -> None:
        """Copies each named tensor into its array."""
        for name, view in views.items():
            view[...] = self._read(name, view.shape)

    def check_tie(self, name: str, other: Array) -> None:
        """Some files hold a tied tensor twice."""
        if name in self and not np.array_equal(self._read(name, other.shape).astype(other.dtype), other):
            raise ValueError(f"{name} of {self._name} differs from the tensor that it should be tied to")

    def finish(self, unneeded: str) -> None:
        """Refuses any tensor that was not read, unless its name matches this regular expression."""
        if left := sorted(name for name in self._unread if not re.fullmatch(unneeded, name)):
            raise ValueError(f"{self._name} holds the tensor {left[0]}, which has no place in this architecture")


def _modern(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
