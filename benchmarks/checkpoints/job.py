"""One case on a pretrained model in one library."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

from benchmarks.checkpoints.cases import Case, Runner
from benchmarks.worker import Job, wait_for

MODULES = {"reference": "fastseq", "onnxruntime": "onnx", "openvino": "onnx", "llama.cpp": "llama_cpp"}


@dataclass
class CheckpointJob(Job):
    library: str
    case: Case
    inputs: Any
    threads: int
    device: str = "cpu"

    @cached_property
    def _module(self) -> ModuleType:
        name = self.library.partition("-")[0]
        return importlib.import_module(f"benchmarks.checkpoints.with_{MODULES.get(name, name)}")

    @cached_property
    def _runner(self) -> Runner:
        return getattr(self._module, self.case.work)(self)

    def has(self, setting: str) -> bool:
        return setting in self.library.split("-")

    def convert(self) -> None:
        """Writes the model in the library's own format. Another worker does it, so that its memory does not count."""
        self._module.convert(self)

    def step(self) -> object:
        found = self._runner.step()
        wait_for(self.device)
        return found

    def result(self) -> object:
        return (self._runner.result or self._runner.step)()

    def shortfall(self, tokens: list[int]) -> float:
        return self._module.shortfall(self, tokens)
