"""Optional packages, imported at their first use."""

import importlib
from typing import Any

EXTRAS = {"tokenizers": "text", "sacrebleu": "text", "pooch": "data", "matplotlib": "plot", "huggingface_hub": "hub"}


def require(module: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f'run pip install ".[{EXTRAS[package]}]" in your clone of fastseq'
        raise ImportError(f"this needs {package}, which cannot be imported ({error}); {remedy}") from error
