import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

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


class Config:
    """A `config.json` whose architecture and options are all supported."""

    def __init__(self, model: StrPath, model_type: str, supported: Mapping[str, Sequence[Any]]) -> None:
        self.name, self.values = model, hub.read_json(hub.get(model, "config.json"))
        if self.values.get("format") == hub.OWN_FORMAT:
            raise ValueError(f"{model} is one of fastseq's own folders; open it with TextGenerator or Translator")
        if (found := self.values.get("model_type")) != model_type:
            raise ValueError(f"{model} has the architecture {found!r}, but only {model_type!r} is supported here")
        for key, allowed in {**FOR_ALL, **supported}.items():
            if self.values.get(key, allowed[0]) not in allowed:
                raise self._refusal(key)

    def _refusal(self, key: str) -> ValueError:
        return ValueError(f"{self.name} has {key} = {self.values[key]!r}, which fastseq does not support")

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int, most: float = np.inf) -> int:
        return checks.whole_number(f"{key} of {self.name}", self.get(key, default), 1, most)

    def ratio(self, key: str, default: float) -> float:
        return checks.number(f"{key} of {self.name}", self.get(key, default), 0, 1, below_high=True)

    def activation(self, key: str, default: str) -> Activation:
        if (name := str(self.get(key, default))) not in ACTIVATIONS:
            raise self._refusal(key)
        return ACTIVATIONS[name]


class Tensors:
    """A weight file's tensors, under their names without the prefix. It keeps track of those not yet explained."""

    def __init__(self, model: StrPath, file: Any, prefix: str) -> None:
        self._model, self._file = model, file
        self._keys = {_modern(key.removeprefix(prefix)): key for key in file.keys()}  # noqa: SIM118 (not a dict)
        self._left = set(self._keys)

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ValueError(f"{self._model} lacks the tensor {name}")
        return tuple(self._file.get_slice(self._keys[name]).get_shape())

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Before a model is made, this shows that the config's sizes are the file's and so can be allocated."""
        if self.shape(name) != shape:
            raise ValueError(f"{name} of {self._model} has shape {self.shape(name)}, but its config implies {shape}")

    def _read(self, name: str, shape: tuple[int, ...]) -> Array:
        self.require(name, shape)
        if (kind := self._file.get_slice(self._keys[name]).get_dtype()) not in FLOATS:
            raise ValueError(f"{name} of {self._model} holds {kind}, but only {', '.join(FLOATS)} are supported")
        self._left.discard(name)
        return self._file.get_tensor(self._keys[name])

    def fill(self, name: str, target: Array) -> None:
        target[...] = self._read(name, target.shape)

    def fill_layer(self, name: str, weight: Array, bias: Array) -> None:
        self.fill(f"{name}.weight", weight)
        self.fill(f"{name}.bias", bias)

    def check_tie(self, name: str, other: Array) -> None:
        """Some files hold a tied tensor twice."""
        if name in self and not np.array_equal(self._read(name, other.shape).astype(other.dtype), other):
            raise ValueError(f"{name} of {self._model} differs from the tensor that it should be tied to")

    def finish(self, unneeded: str) -> None:
        """Refuses any tensor that was not read, unless its name matches the pattern."""
        if left := sorted(name for name in self._left if not re.fullmatch(unneeded, name)):
            raise ValueError(f"{self._model} holds the tensor {left[0]}, which has no place in this architecture")


def _modern(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


@contextmanager
def tensors_of(model: StrPath, prefix: str) -> Iterator[Tensors]:
    from safetensors import SafetensorError, safe_open

    if (path := hub.find(model, "model.safetensors")) is None:
        raise FileNotFoundError(f"{model} has no model.safetensors; pickled and sharded weights are not supported")
    try:
        with safe_open(path, "numpy") as file:
            yield Tensors(model, file, prefix)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
