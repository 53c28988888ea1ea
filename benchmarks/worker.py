"""Runs one library in a process of its own, since idle thread pools spin and slow their neighbours.

The worker times each step itself, so the pipe between the processes is not measured.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS, Data, Step


class Worker:
    def __init__(self, library: str, workload: str, device: str = "cpu") -> None:
        env = os.environ | {"MPLBACKEND": "Agg", "FASTSEQ_BACKEND": "reference" if library == "reference" else ""}
        env["FASTSEQ_PRECISION"] = "bf16" if library == "fastseq-bf16" else ""
        command = [sys.executable, "-m", "benchmarks.worker", library, workload, device]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, cwd=Path(__file__).parent.parent, **pipes)

    def ask(self, request: str) -> Any:
        self.process.stdin.write(f"{request}\n".encode())
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.communicate()


def load(library: str, device: str) -> ModuleType:
    name = {"torch": "torch", "torch.compile": "torch", "torch-bf16": "torch", "jax": "jax"}.get(library, "layers")
    module = importlib.import_module(f"benchmarks.with_{name}")
    if device == "cuda":
        module.use_the_gpu()
    if library == "book":
        module.use_the_book()
    if library == "torch.compile":
        module.compiled = True
    return module


def on_host(x: Any) -> np.ndarray:
    return np.asarray(x.get() if hasattr(x, "get") else x.cpu().float() if hasattr(x, "cpu") else x)


def results(module: ModuleType, workload: str) -> list[np.ndarray]:
    """One step's results. Dropout is off and negatives are given, since each library draws its own."""
    runner, inputs = WORKLOADS[workload], getattr(Data(), workload)()
    if runner == "language_model":
        start = [0, inputs["table"].copy(), inputs["bias"].copy()]
        after = module.language_model(**inputs | {"dropout": 0.0})()
        return [on_host(new) - old for new, old in zip(after, start, strict=True)]  # the loss, and the updates
    if runner == "transformer":
        inputs["dropout"] = 0.0
    if runner == "cbow":
        inputs["negatives"] = Data().words(inputs["targets"].shape[1], 5)
    found = getattr(module, runner)(**inputs)()
    return [on_host(x) for x in getattr(module, f"{runner}_results", list)(found)]


def peak_megabytes() -> float | None:
    """Only Linux tells it apart from the parent's."""
    status = Path("/proc/self/status")
    return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024 / 1e6 if status.exists() else None


def serve(library: str, workload: str, device: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the pipe
    module = load(library, device)
    step: Step | None = None
    precision = partial(sys.modules["torch"].autocast, "cpu") if library == "torch-bf16" else nullcontext
    for request in sys.stdin:
        if request == "results\n":
            with precision():
                reply: Any = results(module, workload)
        elif request == "peak megabytes\n":
            reply = peak_megabytes()
        elif request == "kernel calls\n":
            reply = sys.modules["fastseq.backends.cpu._fastseq_kernels"].call_count()
        else:
            step = step or getattr(module, WORKLOADS[workload])(**getattr(Data(), workload)())
            started = time.perf_counter()
            with precision():
                step()
            if device == "cuda":
                module.wait_for_the_gpu()
            reply = time.perf_counter() - started
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
