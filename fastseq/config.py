"""Reports the backend, instruction set and thread count in use."""

import platform
from pathlib import Path

import numpy as np

from fastseq import backends
from fastseq.backends.cpu import isa, precision, threads
from fastseq.version import __version__


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def show_config() -> None:
    """Print the settings and versions in use, as the command ``fastseq info`` does.

    The output has the backend, the instruction set, the number of threads, the precision, the processor, and the
    versions of fastseq, Python and NumPy.
    """
    compiled = "compiled kernels for float32, reference for other float types"
    facts = {
        "fastseq": __version__,
        "backend": "reference (FASTSEQ_BACKEND)" if backends.reference_only() else compiled,
        "instruction set": f"{isa.current()} (available: {', '.join(isa.available())})",
        "threads": threads.get_num_threads(),
        "precision": f"{precision.get_precision()} (available: float32{', bf16' if precision.has_bf16() else ''})",
        "processor": processor_name(),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "numpy": np.__version__,
    }
    for name, value in facts.items():
        print(f"{name:16} {value}")
