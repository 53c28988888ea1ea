"""One of the layer workloads in one library."""

import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.worker import Job, wait_for
from benchmarks.workloads import WORKLOADS, Data, Step, TinyData


def on_host(x: Any) -> np.ndarray:
    return np.asarray(x.get() if hasattr(x, "get") else x.cpu().float() if hasattr(x, "cpu") else x)


@dataclass
class LayerJob(Job):
    library: str
    workload: str
    device: str = "cpu"
    tiny: bool = False

    @cached_property
    def _module(self) -> ModuleType:
        name = "torch" if self.library.startswith("torch") else "jax" if self.library == "jax" else "layers"
        module = importlib.import_module(f"benchmarks.with_{name}")
        if self.device == "cuda":
            module.use_the_gpu()
        if self.library == "book":
            module.use_the_book()
        if self.library == "torch.compile":
            module.compiled = True
        return module

    def _inputs(self) -> dict[str, Any]:
        return getattr(TinyData() if self.tiny else Data(), self.workload)()

    def _built(self, inputs: dict[str, Any]) -> Step:
        """A default device slows each of PyTorch's calls, so it is set only while the tensors are made."""
        build = getattr(self._module, WORKLOADS[self.workload])
        with sys.modules["torch"].device(self.device) if self.library.startswith("torch") else nullcontext():
            return build(**inputs)

    @cached_property
    def _step(self) -> Step:
        return self._built(self._inputs())

    def _precision(self) -> AbstractContextManager[object]:
        return sys.modules["torch"].autocast("cpu") if self.library == "torch-bf16" else nullcontext()

    def step(self) -> None:
        step = self._step
        with self._precision():
            step()
        wait_for(self.device)

    def results(self) -> list[np.ndarray]:
        """One step's results. Dropout is off and negatives are given, since each library samples its own."""
        module = self._module
        runner = WORKLOADS[self.workload]
        inputs = self._inputs()
        if runner in ("language_model", "transformer"):
            inputs["dropout"] = 0.0
        if runner == "cbow":
            inputs["negatives"] = Data().words(inputs["targets"].shape[1], 5)
        start = [0, inputs["table"].copy(), inputs["bias"].copy()] if runner == "language_model" else None
        with self._precision():
            found = self._built(inputs)()
        if start is not None:
            return [on_host(new) - old for new, old in zip(found, start, strict=True)]  # the loss, and the updates
        return [on_host(x) for x in getattr(module, f"{runner}_results", list)(found)]
