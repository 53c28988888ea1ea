"""Provides the book's `common` package, built from fastseq's definitions, for users who have no copy of it."""

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

import fastseq
from fastseq.backends.devices import usable_cupy
from fastseq.book.runner.fingerprints import MODULES
from fastseq.book.runner.session import Session

# Scripts rely on the names that a star import of each module re-exports from other modules.
_ALSO_GIVES = {
    "common.np": ["common.config"],
    "common.layers": ["common.functions"],
    "common.time_layers": ["common.layers"],
}
_BORROWS = {"common.trainer": "clip_grads", "common.base_model": "to_cpu to_gpu"}


class CommonLoader(Loader):
    def __init__(self, session: Session) -> None:
        self.session = session

    def exec_module(self, module: ModuleType) -> None:
        name, names = module.__name__, vars(module)
        self.session.supplied_common = True
        for other in _ALSO_GIVES.get(name, ["common.np"] if name in MODULES else []):
            names.update({key: x for key, x in vars(importlib.import_module(other)).items() if key[0] != "_"})
        names.update(
            {key: getattr(fastseq, key) for key in f"{MODULES.get(name, '')} {_BORROWS.get(name, '')}".split()}
        )
        if name == "common.config":
            names["GPU"] = False
        elif name == "common.np":
            names["np"] = usable_cupy() if names["GPU"] else importlib.import_module("numpy")


def find_spec(name: str, session: Session) -> ModuleSpec | None:
    if name != "common":
        ours = isinstance(getattr(sys.modules.get("common"), "__loader__", None), CommonLoader)
        if not (ours and name.startswith("common.") and name in (*MODULES, "common.config", "common.np")):
            return None
    return ModuleSpec(name, CommonLoader(session), is_package=name == "common")
