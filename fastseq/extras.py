"""Optional packages, imported at their first use."""

import importlib
from typing import Any

EXTRAS = {
    "tokenizers": "text",
    "sacrebleu": "text",
    "pooch": "data",
    "matplotlib": "plot",
    "huggingface_hub": "hub",
    "ml_dtypes": "hub",
    "jinja2": "hub",
    "mpi4py": "mpi",
    "cupy": "cuda12",
}


def require(module: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f'run pip install ".[{EXTRAS[package]}]" in your clone of fastseq'
        remedy += ', or ".[cuda13]" for CUDA 13' if package == "cupy" else ""
        raise ImportError(f"this needs {package}, which cannot be imported ({error}); {remedy}") from error
