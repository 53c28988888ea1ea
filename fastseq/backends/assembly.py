"""Assembles a backend from the modules of its package, so that it needs no list of its ops."""

import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fastseq.backends.contract import OPS

Op = Callable[..., Any]


def own_ops(package: str) -> dict[str, Op]:
    """Returns the functions that the package's modules define under the names of the contract's ops."""
    found: dict[str, Op] = {}
    for entry in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if entry.name.startswith("_"):  # the extension's functions have signatures of their own
            continue
        module = importlib.import_module(f"{package}.{entry.name}")
        for name in OPS:
            op = getattr(module, name, None)
            if op is None or op.__module__ != module.__name__:  # the op is absent, or only imported
                continue
            if name in found:
                raise ImportError(f"{name} is defined in both {found[name].__module__} and {module.__name__}")
            found[name] = op
    return found


def all_ops(package: str, fallback: ModuleType) -> dict[str, Op]:
    """Returns the package's own ops, with the fallback's ops for any that the package lacks."""
    return {name: getattr(fallback, name) for name in OPS} | own_ops(package)
