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

from fastseq.book.runner import signatures, source
from fastseq.book.runner.fingerprints import MODULE_OF, is_in_book_module, replacement
from fastseq.layers.base import Bookkeeping

_FOUND_NONE = "found none of the book's definitions in the imported modules"


@dataclass
class Definition:
    written: source.SourceDefinition
    module: ModuleType
    original: Any
    replacement: Any
    filename: str
    kept_because: str | None = None
    difference: str | None = None  # what verifying it found
    is_compared: bool = False
    as_replaced: dict[str, Any] = field(default_factory=dict)  # the replacement's attributes when it was installed

    @property
    def name(self) -> str:
        return self.written.name

    @property
    def place(self) -> str:
        is_in_cell = self.filename != getattr(self.module, "__file__", None)
        return f"{'a cell' if is_in_cell else _short(self.filename)}:{self.written.lines.start}"

    @property
    def is_in_main(self) -> bool:
        return self.module is sys.modules["__main__"]


def _short(filename: str) -> str:
    return os.path.join(*Path(os.path.abspath(filename)).parts[-2:]) if os.path.isfile(filename) else filename


class Session:
    def __init__(self) -> None:
        self.force = self.verify = self.verbose = self.supplied_common = False
        self.definitions: list[Definition] = []
        self.modules: dict[str, ModuleType] = {}  # the user's modules
        self._dependencies: list[tuple[source.Dependency, str]] = []
        self._mentions: dict[str, str] = {}  # where each of `source.mentions` was first seen
        self._rebound_in_main: dict[str, str] = {}
        self._names_seen: set[str] = set()  # the book's names that the user defines, anywhere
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

    def read(self, tree: ast.Module, filename: str, is_main: bool = False) -> None:
        """Inspects the user's code before it runs."""
        place = _short(filename)
        self._dependencies += [(x, f"{place}, line {x.line},") for x in source.dependencies(tree)]
        self._names_seen |= {x.name for x in tree.body if source.is_book_definition(x)}
        for word, line in source.mentions(tree):
            self._mentions.setdefault(word, f"{place}, line {line},")
        for name, line in source.rebound(tree) if is_main else []:
            self.expect_rebinding(name, filename, line)
        for definition in self.replaced():
            if reason := self._relied_on(definition):
                self._restore(definition.name, reason)

    def expect_rebinding(self, name: str, filename: str, line: int) -> None:
        """Notes that the script or a cell may give a global a new meaning, at a time that the session cannot see."""
        self._rebound_in_main[name] = f"{_short(filename)}, line {line},"

    def adopt(self, module: ModuleType, tree: ast.Module) -> None:
        """Registers one of the user's modules after it has run, and replaces its definitions where that is safe."""
        reloaded = {x.name for x in self.replaced() if x.module.__name__ == module.__name__}
        self.definitions = [x for x in self.definitions if x.module.__name__ != module.__name__]
        self.modules[module.__name__] = module
        found = self._candidates(module, source.definitions(tree), module.__file__ or "")
        self._decide(found)
        self.definitions += found
        self._rebind({id(x.original): x.replacement for x in found if not x.kept_because})
        for definition in found:
            if definition.kept_because and definition.name in reloaded:
                self._put_back(definition)
                self._restore(definition.name, definition.kept_because)

    def adopt_main(self, written: list[source.SourceDefinition], filename: str) -> None:
        """Registers definitions that the script or a cell has just made, and decides again about its earlier ones.

        A later statement may supply a name that an earlier definition uses, or give that name a new meaning.
        """
        main, new = sys.modules["__main__"], {x.name for x in written}
        names = vars(main)
        earlier = [
            x
            for x in self.definitions
            if x.is_in_main
            and x.name not in new
            and names.get(x.name) is (x.original if x.kept_because else x.replacement)
        ]
        were_replaced = [x for x in earlier if not x.kept_because]
        names.update({x.name: x.original for x in were_replaced})
        found = earlier + self._candidates(main, written, filename)
        self._decide(found)
        self.definitions = [x for x in self.definitions if not x.is_in_main] + found
        self._rebind({id(x.original): x.replacement for x in found if not x.kept_because})
        for definition in were_replaced:
            if definition.kept_because:
                self._put_back(definition)

    def notice_assignment(self, module: ModuleType, name: str) -> None:
        """Handles an assignment `module.name = ...` from outside the module, before it takes effect."""
        if not self.force and any(x.module is module and name in {x.name, *x.written.uses} for x in self.replaced()):
            self._restore(name, f"{module.__name__}.{name} was assigned to")

    # ---- Deciding ----

    def replaced(self) -> list[Definition]:
        return [x for x in self.definitions if not x.kept_because]

    def _candidates(
        self, module: ModuleType, written: list[source.SourceDefinition], filename: str
    ) -> list[Definition]:
        path, names = Path(filename).resolve(), vars(module)
        editions = [x.edition for x in written] + [x.written.edition for x in self.definitions]
        likely_edition = "korean" if "korean" in editions else "japanese"
        found = [
            Definition(x, module, names[x.name], replacement(x.name, x.edition or likely_edition), filename)
            for x in written
            if x.name in names and (x.edition or self.verify or is_in_book_module(x.name, path))
        ]
        for definition in found:
            definition.as_replaced = dict(vars(definition.replacement))
        return found

    def _decide(self, found: list[Definition]) -> None:
        for definition in found:
            definition.kept_because = self._reason_to_keep(definition)
        self._keep_users(found)
        if self.verify:
            for definition in found:
                if not (definition.kept_because or definition.written.edition):
                    definition.kept_because = self._compare(definition)
            self._keep_users(found)

    def _keep_users(self, found: list[Definition]) -> None:
        while True:  # repeat until keeping one definition forces no other to be kept
            to_replace = {id(x.original): x.name for x in found if not x.kept_because}
            kept = [x.original for x in (*self.definitions, *found) if x.kept_because]
            for definition in found:
                definition.kept_because = definition.kept_because or self._foreign_use(definition, to_replace, kept)
            if len(to_replace) == len({id(x.original) for x in found if not x.kept_because}):
                return

    def _reason_to_keep(self, definition: Definition) -> str | None:
        written, original = definition.written, definition.original
        if written.name in self._asked_to_keep:
            return "you asked for it"
        if not (written.edition or self.force or self.verify):
            return "it differs from the book's"
        if not (self.force or written.made(original, definition.filename)):
            return "it is changed after its definition"
        if not written.edition and (reason := signatures.other_arguments(original, definition.replacement)):
            definition.difference = f"{written.name}: {reason}" if self.verify else None
            return reason
        if self.verify and isinstance(original, type) and (definition.is_in_main or not written.edition):
            subclasses: list[type] = original.__subclasses__()
            if subclasses:
                return f"{subclasses[0].__name__} already inherits from it"
        return self._relied_on(definition)

    def _compare(self, definition: Definition) -> str | None:
        """Runs an edited definition beside its replacement, once, and returns a reason to keep it if they differ."""
        from fastseq.book.runner import verify

        names, uses = vars(builtins) | vars(definition.module), sorted(definition.written.uses)
        if undefined := [name for name in uses if name not in names]:
            return f"it uses {undefined[0]}, which is not defined"
        if not definition.is_compared:
            used = {name: replacement(name, "japanese") if name in MODULE_OF else names[name] for name in uses}
            definition.difference = verify.difference(definition.written, used, definition.replacement)
            definition.is_compared = True
        return definition.difference and f"verifying found {definition.difference}"

    def _relied_on(self, definition: Definition) -> str | None:
        written = definition.written
        for name in sorted({written.name, *written.uses} & MODULE_OF.keys()) if definition.is_in_main else []:
            if name in self._rebound_in_main:
                return f"{self._rebound_in_main[name]} changes {name}"
        if not written.edition:  # nothing is known of the names that only this user's version has
            renamed = sorted(signatures.renamed_arguments(definition.original, definition.replacement))
            hidden = [] if self.force else sorted(written.inner_attributes)
            for word in [*(f"{x}=" for x in renamed), *(["**"] if renamed else []), *(f".{x}" for x in hidden)]:
                if word in self._mentions:
                    return f"{self._mentions[word]} has `{word}`, which its replacement may not support"
        for dependency, place in [] if self.force else self._dependencies:
            if dependency.name not in (None, written.name):
                continue
            if dependency.attributes is None:
                return f"{place} changes it"
            if inner := dependency.attributes & written.inner_attributes:
                return f"{place} needs its {', '.join(sorted(inner))}"
        return None

    def _foreign_use(self, definition: Definition, to_replace: dict[int, str], kept: list[Any]) -> str | None:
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
            if not same and (not self.force or name in self._asked_to_keep or any(value is x for x in kept)):
                return f"it uses {name}, which is " + ("kept" if name in MODULE_OF else "not the book's")
        return None

    # ---- Acting ----

    def _user_modules(self) -> list[ModuleType]:
        return [*self.modules.values(), sys.modules["__main__"]]

    def _rebind(self, changes: dict[int, Any], modules: list[ModuleType] | None = None) -> None:
        """Rebinds each global in the user's modules whose id() is a key of `changes` to the new value."""
        for module in (modules or self._user_modules()) if changes else []:
            names = vars(module)
            names.update({name: changes[id(value)] for name, value in list(names.items()) if id(value) in changes})

    def _put_back(self, definition: Definition) -> None:
        old, new = definition.replacement, definition.original
        # Several files may define one name, and so share a replacement. Each gets its own definition back.
        others = [x.module for x in self.definitions if x.name == definition.name and x.module is not definition.module]
        modules = [definition.module] if definition.is_in_main else [x for x in self._user_modules() if x not in others]
        self._rebind({id(old): new}, modules)
        user_modules = {module.__name__ for module in modules}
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
        if edited := list(dict.fromkeys(x.name for x in self.replaced() if not x.written.edition)):
            parts.append(f"{'forced, though edited' if self.force else 'verified'}: {', '.join(edited)}")
        if kept:
            parts.append(f"kept as written: {', '.join(kept)}")
        line = "; ".join(parts) or _FOUND_NONE
        if self._might_gain_by_verifying():
            line += "; if you typed the code in, try --verify or install(verify=True)"
        differences = dict.fromkeys(f"\n  {x.difference} ({x.place})" for x in self.definitions if x.difference)
        return line + ("" if self.verbose else "".join(differences)), kept

    def _might_gain_by_verifying(self) -> bool:
        """Whether a quarter of the user's definitions are not replaced, and the text or place of one is to blame."""
        left = self._names_seen - {x.name for x in self.replaced()}
        unedited = {x.name for x in self.definitions if x.written.edition}
        is_to_blame = bool(left - unedited - self._asked_to_keep)
        return is_to_blame and not (self.verify or self.force) and 4 * len(left) >= len(self._names_seen)

    def report(self, every_change: bool = False, even_if_empty: bool = False) -> None:
        """Prints the summary. It prints again only if more is kept or, with `every_change`, if anything changed."""
        line, kept = summary = self._summary()
        if self._reported is None:
            due = even_if_empty or bool(self.definitions or self._names_seen) or self.supplied_common
        else:
            is_news = every_change or self._reported[0].startswith(_FOUND_NONE)
            due = summary != self._reported if is_news else kept != self._reported[1]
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
