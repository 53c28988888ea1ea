"""Decides whether a definition that differs from the book's text behaves as its replacement does.

Running both on some inputs cannot show that alone, so there are three steps. `screening` refuses code that could have
a side effect, before any of it runs. `cases` has the inputs, on which `trials` compares the two. Last, whatever could
matter on other inputs is refused: a branch that `sandbox` never saw taken, or a constant that the book does not have.
"""

import ast
from collections.abc import Mapping
from typing import Any

from fastseq.book.runner.source import SourceDefinition, copied
from fastseq.book.runner.verify import screening, trials
from fastseq.book.runner.verify.cases import CASES
from fastseq.book.runner.verify.sandbox import Sandbox, WithoutGpu, undisturbed


def difference(written: SourceDefinition, names: Mapping[str, Any], replacement: Any) -> str | None:
    """Returns what differs, or might, or None if the definition can be replaced.

    `names` has the globals that the definition uses, with fastseq's version of each of the book's definitions.
    """
    name, node = written.name, written.node
    if name not in CASES:
        return f"{name}: edited, and not among the definitions that can be verified"
    if isinstance(node, ast.ClassDef) != isinstance(replacement, type):
        return f"{name}: another kind of definition than the book's"
    if names.get("GPU") is False:
        node = WithoutGpu().visit(copied(node))
    if objection := screening.unsafe_to_run(node, names):
        return f"{name}: {objection}"
    case, sandbox = CASES[name], Sandbox(node, names)
    with undisturbed():
        found = trials.first_difference(name, case, sandbox.define, replacement, written.attributes)
    if found:
        return found
    doubt = sandbox.untested() or screening.unknown_constant(node, case.constants)
    return doubt and f"{name}: {doubt}"
