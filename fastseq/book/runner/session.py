"""Decides which of the user's definitions are replaced. An edit must never be silently lost.

A decision is made when a module has loaded, and undone if later code turns out to need the original.
"""

import ast
import builtins
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fastseq.book.runner import source
from fastseq.book.runner.fingerprints import MODULE_OF, is_in_book_module, replacement
from fastseq.layers.base import Bookkeeping


@dataclass
class Definition:
    written: source.SourceDefinition
    module: ModuleType
    original: Any
    replacement: Any
    kept_because: str | None
    as_replaced: dict[str, Any] = field(default_factory=dict)  # the replacement's attributes when it was installed

    @property
    def name(self) -> str:
        return self.written.name

    @property
    def place(self) -> str:
        return f"{_short(self.module.__file__ or '')}:{self.written.lines.start}"


def _short(filename: str) -> str:
    return os.path.join(*Path(os.path.abspath(filename)).parts[-2:]) if os.path.isfile(filename) else filename


class Session:
    def __init__(self) -> None:
        self.force = self.verbose = self.supplied_common = False
        self.definitions: list[Definition] = []
        self.modules: dict[str, ModuleType] = {}  # the user's modules
        self._dependencies: list[tuple[source.Dependency, str]] = []
        self._asked_to_keep: set[str] = set()
        self._reported: tuple[str, list[str]] | None = None

    # ---- Events ----

    def ask_to_keep(self, names: Iterable[str]) -> None:
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in MODULE_OF]:
            raise ValueError(f"{unknown[0]!r} cannot be kept, since it is not a name that fastseq replaces")
        for name in names:
            self._asked_to_keep.add(name)
            self._restore(name, "you asked for it")

    def read(self, tree: ast.Module, filename: str) -> None:
        """Inspects the user's code before it runs."""
        self._dependencies += [(x, f"{_short(filename)}, line {x.line},") for x in source.dependencies(tree)]
        for definition in self.replaced():
            if reason := self._relied_on(definition.written):
                self._restore(definition.name, reason)

    def adopt(self, module: ModuleType, tree: ast.Module) -> None:
        """Registers one of the user's modules after it has run, and replaces its definitions where that is safe."""
        reloaded = {x.name for x in self.replaced() if x.module.__name__ == module.__name__}
        self.definitions = [x for x in self.definitions if x.module.__name__ != module.__name__]
        self.modules[module.__name__] = module
        found = self._decide(module, source.definitions(tree))
        self.definitions += found
        for definition in found:
            definition.as_replaced = dict(vars(definition.replacement))
        self._rebind({id(x.original): x.replacement for x in found if not x.kept_because})
        for definition in found:
            if definition.kept_because and definition.name in reloaded:
                self._put_back(definition)
                self._restore(definition.name, definition.kept_because)

    def notice_assignment(self, module: ModuleType, name: str) -> None:
        """Handles an assignment `module.name = ...` from outside the module, before it takes effect."""
        if not self.force and any(x.module is module and name in {x.name, *x.written.uses} for x in self.replaced()):
            self._restore(name, f"{module.__name__}.{name} was assigned to")

    # ---- Deciding ----

    def replaced(self) -> list[Definition]:
        return [x for x in self.definitions if not x.kept_because]

    def _decide(self, module: ModuleType, written: list[source.SourceDefinition]) -> list[Definition]:
        path, names = Path(module.__file__ or "").resolve(), vars(module)
        editions = [x.edition for x in written] + [x.written.edition for x in self.definitions]
        likely_edition = "korean" if "korean" in editions else "japanese"
        found = [
            Definition(
                x,
                module,
                names[x.name],
                replacement(x.name, x.edition or likely_edition),
                self._reason_to_keep(x, module),
            )
            for x in written
            if x.name in names and (x.edition or is_in_book_module(x.name, path))
        ]
        while True:  # repeat until keeping one definition forces no other to be kept
            to_replace = {id(x.original): x.name for x in found if not x.kept_because}
            for definition in found:
                definition.kept_because = definition.kept_because or self._foreign_use(definition, to_replace)
            if len(to_replace) == len({id(x.original) for x in found if not x.kept_because}):
                return found

    def _reason_to_keep(self, written: source.SourceDefinition, module: ModuleType) -> str | None:
        if written.name in self._asked_to_keep:
            return "you asked for it"
        if self.force:
            return None
        if not written.edition:
            return "it differs from the book's"
        if not written.made(getattr(module, written.name), module.__file__ or ""):
            return "it is changed after its definition"
        return self._relied_on(written)

    def _relied_on(self, written: source.SourceDefinition) -> str | None:
        for dependency, place in [] if self.force else self._dependencies:
            if dependency.name not in (None, written.name):
                continue
            if dependency.attributes is None:
                return f"{place} changes it"
            if inner := dependency.attributes & written.inner_attributes:
                return f"{place} needs its {', '.join(sorted(inner))}"
        return None

    def _foreign_use(self, definition: Definition, to_replace: dict[int, str]) -> str | None:
        """Returns a reason to keep the definition if a global name that it uses differs from the book's."""
        names = vars(definition.module)
        for name in sorted(definition.written.uses & names.keys()):
            value = names[name]
            if name in MODULE_OF:
                same = to_replace.get(id(value)) == name or any(
                    value is replacement(name, x) for x in ("japanese", "korean")
                )
            elif name in ("np", "numpy"):
                same = value is np or value is sys.modules.get("cupy")
            else:
                same = name == "GPU" or isinstance(value, ModuleType) or value is getattr(builtins, name, None)
            if not same and (not self.force or name in self._asked_to_keep or self._is_kept(value)):
                return f"it uses {name}, which is " + ("kept" if name in MODULE_OF else "not the book's")
        return None

    def _is_kept(self, value: Any) -> bool:
        return any(x.original is value and x.kept_because for x in self.definitions)

    # ---- Acting ----

    def _user_modules(self) -> list[ModuleType]:
        return [*self.modules.values(), sys.modules["__main__"]]

    def _rebind(self, changes: dict[int, Any]) -> None:
        """Rebinds each global in the user's modules whose id() is a key of `changes` to the new value."""
        for module in self._user_modules() if changes else []:
            names = vars(module)
            names.update({name: changes[id(value)] for name, value in list(names.items()) if id(value) in changes})

    def _put_back(self, definition: Definition) -> None:
        old, new = definition.replacement, definition.original
        self._rebind({id(old): new})
        user_modules = {module.__name__ for module in self._user_modules()}
        subclasses: list[type] = old.__subclasses__() if isinstance(old, type) and isinstance(new, type) else []
        for subclass in subclasses:
            if subclass.__module__ in user_modules and not issubclass(new, subclass):
                bases = [new if base is old else base for base in subclass.__bases__]
                if issubclass(subclass, Bookkeeping) and not any(issubclass(base, Bookkeeping) for base in bases):
                    bases.append(Bookkeeping)  # Python cannot change the memory layout of a class
                subclass.__bases__ = tuple(bases)

    def _restore(self, name: str, reason: str) -> None:
        """Undoes the replacement of a name, and of every definition that uses it."""
        for definition in self.replaced():
            if definition.name == name:
                definition.kept_because = reason
                self._put_back(definition)
        for definition in self.replaced():
            if name in definition.written.uses and not definition.kept_because:
                self._restore(
                    definition.name, f"it uses {name}, which is " + ("kept" if name in MODULE_OF else "changed")
                )

    # ---- Reporting ----

    def _summary(self) -> tuple[str, list[str]]:
        count = len({(x.place, x.name) for x in self.replaced()})
        kept = list(dict.fromkeys(x.name for x in self.definitions if x.kept_because))
        parts = ["supplied the common package"] if self.supplied_common else []
        if self.definitions:
            parts.append(f"replaced {count} of the book's definitions")
        if ignored := list(dict.fromkeys(x.name for x in self.replaced() if not x.written.edition)):
            parts.append(f"forced, though edited: {', '.join(ignored)}")
        if kept:
            parts.append(f"kept as written: {', '.join(kept)}")
        return "; ".join(parts) or "found none of the book's definitions in the imported modules", kept

    def report(self, every_change: bool = False, even_if_empty: bool = False) -> None:
        """Prints one line. It prints again only if more is kept or, with `every_change`, if anything changed."""
        line, kept = summary = self._summary()
        if self._reported is None:
            due = even_if_empty or bool(self.definitions) or self.supplied_common
        else:
            due = summary != self._reported if every_change else kept != self._reported[1]
        if not due:
            return
        self._reported = summary
        lines = [f"fastseq: {line}"]
        if self.verbose:
            verdicts = (
                (x, f"kept, since {x.kept_because}" if x.kept_because else "replaced") for x in self.definitions
            )
            lines += dict.fromkeys(f"  {x.name} ({x.place}): {verdict}" for x, verdict in verdicts)
        print(*lines, sep="\n", file=sys.stderr)

    def finish(self) -> None:
        self.report(even_if_empty=True)
        # This last check catches a class that was patched in a way that reading the source could not detect.
        for name in dict.fromkeys(x.name for x in self.replaced() if _patched(x) and not self.force):
            print(
                f"fastseq: {name} was patched after it was replaced, so other layers may have run without the "
                f"patch; use --keep {name}",
                file=sys.stderr,
            )


def _patched(definition: Definition) -> bool:
    now = vars(definition.replacement).items()
    return any(callable(value) and value is not definition.as_replaced.get(name) for name, value in now)
