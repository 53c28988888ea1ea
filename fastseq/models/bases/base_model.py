"""`BaseModel`, which saves and loads its weights."""

import warnings
from pathlib import Path

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import CompressedWeight, is_quantized_weight
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.files import StrPath
from fastseq.io import weight_files
from fastseq.layers.arrays import widen
from fastseq.layers.base import Layer, discard_forward
from fastseq.layers.tree import children, layers_in
from fastseq.layers.weight_lists import weights_of
from fastseq.optim.frozen import is_frozen
from fastseq.weights.quantizing import large_layers, put_in_place


class BaseModel(Layer):
    """The base class of models: a `Layer` that can save and load its weights.

    To write a model, subclass it and keep layers in attributes. Then write a `forward` that returns the loss, and a
    `backward`. The subclass need not call ``super().__init__()``.

    As in any layer, `params` and `grads` are gathered from the layers in the attributes. A subclass may instead assign
    the two lists by hand, as the book's models do. It then has exactly the weights that it assigned.

    See Also
    --------
    LanguageModel, EncoderModel, EncoderDecoderModel : Base classes that also supply the loss and `predict`.

    Notes
    -----
    :doc:`/docs/extending` builds a model step by step.
    """

    def _path(self, file_name: StrPath | None) -> Path:
        return Path(f"{type(self).__name__}.pkl" if file_name is None else file_name)

    def save_params(self, file_name: StrPath | None = None) -> None:
        """Save all the weights, including frozen ones, to one file.

        An existing file is replaced only once the new one is complete. :doc:`/docs/folders` describes both formats.

        Parameters
        ----------
        file_name : str or path, optional
            A name that ends in ``.safetensors`` stores the weights exactly, by name. Any other name gets the book's
            format, a pickled list of float16 arrays, with a warning if it has a suffix other than ``.pkl`` or
            ``.pickle``. The default is the name of the class, as in ``Rnnlm.pkl``.

        Raises
        ------
        OverflowError
            If a weight is too large for the float16 of the book's format.
        ValueError
            If the model has no weights, or is quantised and the name does not end in ``.safetensors``.
        """
        weights = Layer.named_params(self)
        if not weights:
            raise ValueError(f"{type(self).__name__}.params is empty, so there is nothing to save")
        for name, param in weights.items():
            checks.weight(name, param)
        path = self._path(file_name)
        weight_files.save(path, weights)
        if path.suffix.lower() not in ("", ".pkl", ".pickle", ".safetensors"):
            advice = "a name that ends in .safetensors keeps the weights exactly"
            warnings.warn(f"{path} is the book's pickle of float16 arrays, whatever its name; {advice}", stacklevel=2)

    def load_params(self, file_name: StrPath | None = None) -> None:
        """Copy the weights in a file from `save_params` into the model's arrays.

        A file with quantised matrices makes the model quantised, and weights in bfloat16 become float32 but stay
        frozen. If you added layers to a built-in model, a file that lacks only their weights loads with a warning.
        Loading a pickle never runs code from it.

        Parameters
        ----------
        file_name : str or path, optional
            The suffix decides the format, as in `save_params`. The default is the name of the class, as in
            ``Rnnlm.pkl``.

        Raises
        ------
        ValueError
            If the file is damaged, or its names, shapes or range of values do not fit. The model is left unchanged.
        """
        path = self._path(file_name)
        weights = all_weights = Layer.named_params(self)
        for name, param in weights.items():
            (checks.weight if isinstance(param, CompressedWeight) else checks.target)(name, param)
        saved = weight_files.read(path, list(weights.values()))
        if len(saved.arrays) < len(weights):
            weights = _weights_in_smaller_file(self, len(saved.arrays))
        arrays = weight_files.matched(path, saved, weights)
        if missing := [name for name in all_weights if name not in weights]:
            warnings.warn(
                f"{path} has no weights for the layers added to this model, such as {missing[0]}", stacklevel=2
            )

        compressed = [name for name in weights if isinstance(arrays[name], CompressedWeight)]
        if any(is_quantized_weight(param) and name not in compressed for name, param in weights.items()):
            raise ValueError(f"{path} has float weights where the model's are quantised; load it into a float model")
        if compressed:
            if not set(compressed) <= {f"{name}.W" for name in large_layers(self, "int8")}:
                raise ValueError(f"{path} has quantised weights for layers that cannot take them")
            if any(not isinstance(x, np.ndarray | CompressedWeight) or x.dtype != np.float32 for x in weights.values()):
                raise ValueError(f"{path} has quantised weights, which need a float32 model on the CPU")
            put_in_place(self, [weights[name] for name in compressed], [arrays[name] for name in compressed])
        discard_forward(*layers_in(self))
        widen(self, self.params)
        params = Layer.named_params(self)
        for name in weights.keys() - compressed:
            params[name][...] = on_device_of(params[name], arrays[name])


def _weights_in_smaller_file(model: BaseModel, count: int) -> dict[str, Array]:
    """Return the weights that a file of `count` arrays holds, or all of them if no known case fits."""
    weights = weights_of(model)
    parts = list(children(model).values())
    losses = [i for i, part in enumerate(parts) if type(part).__name__.endswith("Loss")]
    is_built_in = model._gathers_weights and bool(losses)
    added = parts[losses[0] + 1 :] if is_built_in else []  # a built-in model makes its loss layer last
    # Files of versions 1 and 2 leave out the models in a model's attributes.
    inner_models = [layer for layer in layers_in(model)[1:] if isinstance(layer, BaseModel)]
    candidates = []
    for absent in added, inner_models:
        owners = set(map(id, layers_in(*absent)))
        candidates.append([weight for weight in weights if id(weight.owner) not in owners])
    # Version 1 could be saved from a slice of `params`, which is how weights were frozen then.
    candidates.append([weight for weight in weights if not is_frozen(weight.grad)])
    kept = next((candidate for candidate in candidates if len(candidate) == count), weights)
    return {weight.name: weight.param for weight in kept}
