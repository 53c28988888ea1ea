import os
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, to_cpu
from fastseq.layers.arrays_within import change_arrays
from fastseq.optim.gradients import find_ties, untied
from fastseq.weights import weight_files


class BaseModel:
    """Saves and loads `params`. A subclass sets `params` and `grads`, and need not call `__init__`."""

    params: list[Array]
    grads: list[Array]
    _transient: tuple[str, ...] = ()  # as in a layer

    def __init__(self) -> None:
        self.params, self.grads = [], []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def _path(self, file_name: str | os.PathLike[str] | None) -> Path:
        return Path(f"{type(self).__name__}.pkl" if file_name is None else file_name)

    def save_params(self, file_name: str | os.PathLike[str] | None = None) -> None:
        """Writes the book's float16 pickle, by default `ClassName.pkl`, or a lossless `.safetensors` file.

        An existing file is replaced only once the new one is whole.
        """
        if not self.params:
            raise ValueError(f"{type(self).__name__}.params is empty, so there is nothing to save")
        for i, param in enumerate(self.params):
            checks.weight(f"params[{i}]", param)
        weight_files.save(self._path(file_name), [to_cpu(param) for param in self.params])

    def load_params(self, file_name: str | os.PathLike[str] | None = None) -> None:
        """Copies a saved file into `params`. If it does not fit the model, nothing changes."""
        for i, param in enumerate(self.params):
            checks.target(f"params[{i}]", param)
        for param, value in zip(self.params, weight_files.load(self._path(file_name), self.params), strict=True):
            param[...] = array_module(param).asarray(value)

    # Copying and pickling turn a view into an array of its own, which would undo a tie.
    def __getstate__(self) -> dict[str, Any]:
        params = vars(self).get("params") or []
        views = [(params[i], params[j], turned) for i, (j, turned) in enumerate(find_ties(params)) if j != i]
        return vars(self) | dict.fromkeys(self._transient) | ({"_views": views} if views else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        parted = [
            (x, first, turned) for x, first, turned in vars(self).pop("_views", ()) if len(untied([first, x])) > 1
        ]
        if mended := {id(x): first.T if turned else first for x, first, turned in parted}:
            change_arrays(self, lambda x: mended.get(id(x), x), set())
