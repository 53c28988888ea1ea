"""One of the layer workloads in one library."""

import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.worker import Job
from benchmarks.workloads import WORKLOADS, Data, Step


def on_host(x: Any) -> np.ndarray:
    return np.asarray(x.get() if hasattr(x, "get") else x.cpu().float() if hasattr(x, "cpu") else x)


@dataclass
class LayerJob(Job):
    library: str
    workload: str
    device: str = "cpu"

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

    @cached_property
    def _step(self) -> Step:
        return getattr(self._module, WORKLOADS[self.workload])(**getattr(Data(), self.workload)())

    def _precision(self) -> AbstractContextManager[object]:
        return sys.modules["torch"].autocast("cpu") if self.library == "torch-bf16" else nullcontext()

    def step(self) -> None:
        step = self._step
        with self._precision():
            step()
        if self.device == "cuda":
            self._module.wait_for_the_gpu()

    def results(self) -> list[np.ndarray]:
        """One step's results. Dropout is off and negatives are given, since each library samples its own."""
        module = self._module
        runner = WORKLOADS[self.workload]
        inputs = getattr(Data(), self.workload)()
        if runner in ("language_model", "transformer"):
            inputs["dropout"] = 0.0
        if runner == "cbow":
            inputs["negatives"] = Data().words(inputs["targets"].shape[1], 5)
        start = [0, inputs["table"].copy(), inputs["bias"].copy()] if runner == "language_model" else None
        with self._precision():
            found = getattr(module, runner)(**inputs)()
        if start is not None:
            return [on_host(new) - old for new, old in zip(found, start, strict=True)]  # the loss, and the updates
        return [on_host(x) for x in getattr(module, f"{runner}_results", list)(found)]
