"""Lets threadpoolctl see and limit the thread pool, whether it or fastseq is imported first.

threadpoolctl has no plug-in discovery, and fastseq must not import an optional package. So if it
is not loaded yet, a finder waits for that one import, registers the pool, and removes itself.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.version import __version__


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # threadpoolctl before 3.2
        return

    class FastseqController(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "fastseq"
        filename_prefixes = ("_fastseq_kernels",)

        def get_num_threads(self) -> int:
            return kernels.get_threads()

        def set_num_threads(self, num_threads: int) -> None:
            kernels.set_threads(min(max(num_threads, 1), kernels.MAX_THREADS))

        def get_version(self) -> str:
            return __version__

    threadpoolctl.register(FastseqController)


class _RegisterOnImport:
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "threadpoolctl" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            self.loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        _register(module)
        sys.meta_path.remove(self)


if sys.modules.get("threadpoolctl"):
    _register(sys.modules["threadpoolctl"])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
