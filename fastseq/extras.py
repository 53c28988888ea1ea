"""Optional packages, imported at their first use."""

import importlib
import sys
from typing import Any

EXTRAS = {
    "tokenizers": "text",
    "sacrebleu": "text",
    "pooch": "data",
    "pyarrow": "data",
    "matplotlib": "plot",
    "huggingface_hub": "hub",
    "ml_dtypes": "hub",
    "jinja2": "hub",
    "PIL": "vision",
    "av": "audio",
    "scipy": "vision",
    "llguidance": "serve",
    "starlette": "serve",
    "uvicorn": "serve",
    "pydantic": "serve",
    "gguf": "gguf",
    "mpi4py": "mpi",
    "cupy": "cuda12",
}


def require(module: str) -> Any:
    package = module.partition(".")[0]
    try:
        found = importlib.import_module(module)
        if package == "tokenizers" and not sys.modules[package].__version__.startswith("0."):
            raise ImportError(f"version {sys.modules[package].__version__} is installed, but one below 1 is needed")
        return found
    except ImportError as error:
        remedy = f'run pip install ".[{EXTRAS[package]}]" in your clone of fastseq'
        remedy += ', or ".[cuda13]" for CUDA 13' if package == "cupy" else ""
        raise ImportError(f"this needs {package}, which cannot be used ({error}); {remedy}") from error
