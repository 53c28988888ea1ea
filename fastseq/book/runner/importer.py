"""Hooks into `import`, so that the session sees each of the user's modules before and after it runs."""

import ast
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from fastseq.book.runner import common_package, source
from fastseq.book.runner.fingerprints import MODULE_OF
from fastseq.book.runner.session import Session

session = Session()

_LIBRARY_FOLDERS = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), Path(__file__).parents[2])
]
_ANY_BOOK_NAME = re.compile(rf"\b({'|'.join(MODULE_OF)})\b".encode())


def _is_user_module(name: str, filename: str) -> bool:
    if re.match(r"(common|ch\d\d)\.", name):
        return True
    path = Path(filename).resolve()
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return path.suffix == ".py" and not installed and not any(path.is_relative_to(x) for x in _LIBRARY_FOLDERS)


def _read(filename: str) -> ast.Module:
    """Passes a file to the session. A file that cannot be parsed counts as empty, and Python reports its error."""
    try:
        code = Path(filename).read_bytes()
        tree = source.parse(code if session.verify or _ANY_BOOK_NAME.search(code) else b"", filename)
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
    session.read(tree, filename)
    return tree


class WatchedModule(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get(name) is not value:
            session.notice_assignment(self, name)
        super().__setattr__(name, value)


def _adopt(module: ModuleType, tree: ast.Module) -> None:
    session.adopt(module, tree)
    if type(module) is ModuleType and any(x.module is module for x in session.definitions):
        module.__class__ = WatchedModule


class UserLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        tree = _read(self.path)
        try:
            super().exec_module(module)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # leave this frame out
            raise
        _adopt(module, tree)


class UserFinder:
    """Runs just before Python's own path finder, and finds the same modules."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and _is_user_module(name, spec.origin):
            spec.loader = UserLoader(name, spec.origin)
        return spec


class LastResortFinder:
    """Runs last, so it is asked only for modules that no other finder could find."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name == "seq2seq" and "ch07" in sys.modules:  # chapter 8 uses a chapter 7 file that imports its sibling
            return UserFinder.find_spec(name, list(sys.modules["ch07"].__path__))
        return common_package.find_spec(name, session)


def start(force: bool = False, verbose: bool = False, keep: Iterable[str] = (), verify: bool = False) -> Session:
    """Installs the import hooks. Calling it again adds options for the modules that are imported later."""
    if (force or session.force) and (verify or session.verify):
        raise ValueError("force and verify cannot be combined, since force ignores the edits that verify keeps")
    session.ask_to_keep(keep)
    session.verify = session.verify or verify
    session.force = session.force or force
    session.verbose = session.verbose or verbose
    if UserFinder in sys.meta_path:
        return session
    sys.meta_path.insert(sys.meta_path.index(PathFinder), UserFinder)
    sys.meta_path.append(LastResortFinder)

    # A module moves to the end of sys.modules when it has loaded, so each one comes after those it imports.
    loaded = [(name, module) for name, module in sys.modules.items() if type(module) is ModuleType]
    files = [(name, module, vars(module).get("__file__")) for name, module in loaded]
    trees = [(module, _read(file)) for name, module, file in files if file and _is_user_module(name, file)]
    trees = [(module, tree) for module, tree in trees if module is not sys.modules["__main__"]]
    session.modules.update({module.__name__: module for module, _ in trees})
    for module, tree in trees:
        _adopt(module, tree)
    return session
