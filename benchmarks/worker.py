"""Runs one library in a process of its own, since idle thread pools spin and slow their neighbours.

The worker times each step itself, so the pipe between the processes is not measured.
"""

import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self


class Job:
    """The work of one library on one case. It is pickled and sent to a worker, which calls its methods on request."""

    library: str

    def step(self) -> object:
        raise NotImplementedError

    def timed_step(self) -> float:
        started = time.perf_counter()
        self.step()
        return time.perf_counter() - started

    def kernel_calls(self) -> int:
        return sys.modules["fastseq.backends.cpu._fastseq_kernels"].call_count()

    def peak_megabytes(self) -> float | None:
        return peak_megabytes()


class Worker:
    def __init__(self, job: Job) -> None:
        env = os.environ | {"MPLBACKEND": "Agg", "FASTSEQ_BACKEND": "reference" if job.library == "reference" else ""}
        env["FASTSEQ_PRECISION"] = "bf16" if job.library == "fastseq-bf16" else ""
        env |= {"FASTSEQ_NUM_THREADS": "1"} if job.library == "fastseq-1" else {}
        command = [sys.executable, "-m", "benchmarks.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, cwd=Path(__file__).parent.parent, **pipes)
        pickle.dump(job, self.process.stdin)

    def ask(self, method: str, *arguments: object) -> Any:
        pickle.dump((method, arguments), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.communicate()


def wait_for(device: str) -> None:
    """Waits until a GPU has finished the work that this process's library gave it."""
    if device == "cpu":
        return
    if "cupy" in sys.modules:
        sys.modules["cupy"].cuda.Device().synchronize()
    else:
        sys.modules["torch"].cuda.synchronize()


def peak_megabytes() -> float | None:
    """Only Linux tells a process's peak apart from its parent's."""
    status = Path("/proc/self/status")
    return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024 / 1e6 if status.exists() else None


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the pipe
    requests = sys.stdin.buffer
    job = pickle.load(requests)
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        pickle.dump(getattr(job, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
