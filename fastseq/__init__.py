"""Sequence-model layers with the interface of *Deep Learning from Scratch 2*, on compiled kernels.

`__init__.pyi` lists the public names. The modules behind them may change.
"""

import importlib as _importlib
import pkgutil as _pkgutil
import re as _re

import fastseq.backends as _backends  # noqa: F401  (it checks the FASTSEQ_ variables)
from fastseq.book.runner import load_ipython_extension as load_ipython_extension

_IMPORTS = _re.findall(r"^from (\S+) import \(?\s*(\w+)", _pkgutil.get_data(__name__, "__init__.pyi").decode(), _re.M)
_MODULE_OF = {name: module for module, name in _IMPORTS}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    """Imports a public name at its first use, so that a program loads only the modules that it needs."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fastseq' has no attribute {name!r}")
    if _MODULE_OF[name] == __name__:  # the name is itself a module
        return _importlib.import_module(f"{__name__}.{name}")
    return globals().setdefault(name, getattr(_importlib.import_module(_MODULE_OF[name]), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
