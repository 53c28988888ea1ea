import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.devices import array_module, to_cpu
from fastseq.backends.quantized import Quantized
from fastseq.io import weight_files
from fastseq.layers.base import Layer
from fastseq.layers.protocol.parts import all_layers, named_layers, parts_of
from fastseq.layers.protocol.weights import stored_params
from fastseq.weights.quantizing import large_layers, put_in_place

FileName = str | os.PathLike[str] | None


class BaseModel(Layer):
    """A `Layer` that saves and loads its weights. A subclass need not call `__init__`.

    As in any layer, `params` and `grads` come from the layers in its attributes. A subclass that assigns the two
    lists, as the book's do, has just what it assigned.
    """

    _assigned_list_is = "whole"
    _is_stock_model = False  # or a subclass of one

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_stock_model = cls._is_stock_model or cls.__module__.startswith("fastseq.models.")

    def _path(self, file_name: FileName) -> Path:
        return Path(f"{type(self).__name__}.pkl" if file_name is None else file_name)

    def save_params(self, file_name: FileName = None) -> None:
        """Writes the book's float16 pickle, by default `ClassName.pkl`, or a lossless `.safetensors` file.

        An existing file is replaced only once the new one is whole.
        """
        params = stored_params(self)
        if not params:
            raise ValueError(f"{type(self).__name__}.params is empty, so there is nothing to save")
        for i, param in enumerate(params):
            checks.weight(f"params[{i}]", param)
        path = self._path(file_name)
        weight_files.save(path, [to_cpu(param) for param in params])
        if path.suffix.lower() not in ("", ".pkl", ".pickle", ".safetensors"):
            advice = "a name that ends in .safetensors keeps the weights exactly"
            warnings.warn(f"{path} is the book's pickle of float16 arrays, whatever its name; {advice}", stacklevel=2)

    def _count_before_additions(self) -> int:
        """The weights up to its loss layer, which each stock model makes last."""
        parts = list(parts_of(self).values())
        losses = [i for i, part in enumerate(parts) if type(part).__name__.endswith("Loss")]
        return sum(len(stored_params(part)) for part in parts[: losses[0] + 1]) if losses else 0

    def load_params(self, file_name: FileName = None) -> None:
        """Copies a saved file into `params`. If it does not fit the model, nothing changes.

        Quantised matrices in the file take the place of the model's.
        """
        path = self._path(file_name)
        params = stored_params(self)
        for i, param in enumerate(params):
            (checks.weight if isinstance(param, Quantized) else checks.target)(f"params[{i}]", param)
        arrays = weight_files.read(path, params)
        if len(arrays) == len(self.params) < len(params):  # the first release saved just what a slice had left
            params = self.params
        elif self._is_stock_model and len(arrays) == self._count_before_additions() < len(params):  # nor listed these
            params = params[: len(arrays)]
            warnings.warn(f"{path} has no weights for the layers that were added to this model", stacklevel=2)
        weight_files.check_fit(path, arrays, params)
        pairs = list(zip(params, arrays, strict=True))
        matrices = {id(param): value for param, value in pairs if isinstance(value, Quantized)}
        if any(isinstance(param, Quantized) and id(param) not in matrices for param in params):
            raise ValueError(f"{path} has float weights where the model's are quantised; load it into a float model")
        if matrices:
            layers = named_layers(self)
            if set(matrices) - {id(layers[name].params[0]) for name in large_layers(self, "int8")}:
                raise ValueError(f"{path} has quantised weights for layers that cannot take them")
            if any(not isinstance(param, np.ndarray) or param.dtype != np.float32 for param in params):
                raise ValueError(f"{path} has quantised weights, which need a float32 model on the CPU")
            put_in_place(self, matrices)
        for layer in all_layers(self):
            if isinstance(layer, Layer) and layer._saved is not None:  # by a forward on other weights
                layer._keep(None)
        for param, value in pairs:
            if id(param) not in matrices:
                param[...] = array_module(param).asarray(value)
