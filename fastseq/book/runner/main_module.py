"""Shows the session the definitions in the script or in a notebook's cells, which no import hook sees."""

import ast
import sys
from pathlib import Path
from typing import Any

from fastseq.book.runner import source
from fastseq.book.runner.importer import session

_watched: list[list[source.SourceDefinition]] = []  # what each watched statement defines


def statement(code: str, beside: ast.stmt) -> ast.stmt:
    """Returns a statement that runs `code` on this module. It takes its place in tracebacks from a neighbour."""
    made = ast.parse(f"__import__('sys').modules[{__name__!r}].{code}").body[0]
    for node in ast.walk(made):
        ast.copy_location(node, beside)
    return made


def watch(tree: ast.Module) -> None:
    """Adds a call of `has_run` after each top-level import, and each definition with one of the book's names."""
    body = []
    for node in tree.body:
        body.append(node)
        is_import = isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module != "__future__")
        if is_import or source.is_book_definition(node):
            body.append(statement(f"has_run({len(_watched)})", node))
            _watched.append([source.describe(node)] if source.is_book_definition(node) else [])
    tree.body = body


def has_run(number: int) -> None:
    caller = sys._getframe(1)
    if caller.f_globals is vars(sys.modules["__main__"]):
        session.adopt_main(_watched[number], caller.f_code.co_filename)


def adopt_so_far() -> None:
    """Adopts the definitions that the script has already made. Its later ones cannot be seen, as it is running."""
    names = vars(sys.modules["__main__"])
    filename = names.get("__file__") or ""
    try:
        tree = source.parse(Path(filename).read_bytes(), filename)
    except (OSError, SyntaxError, ValueError):
        return
    session.read(tree, filename, is_main=True)
    made = []
    for written in source.definitions(tree):
        if written.made(names.get(written.name), filename):
            made.append(written)
        else:
            session.expect_rebinding(written.name, filename, written.lines.start)
    session.adopt_main(made, filename)


class CellReader:
    def visit(self, cell: ast.Module) -> ast.Module:
        session.read(cell, "a cell", is_main=True)
        if session.verify:
            watch(cell)
        return cell


def watch_cells(shell: Any) -> None:
    """Reads each later cell of an IPython shell, and reports after any cell that changes what is replaced."""
    if not any(isinstance(x, CellReader) for x in shell.ast_transformers):
        shell.ast_transformers.append(CellReader())
        shell.events.register("post_run_cell", lambda result: session.report(every_change=True))
