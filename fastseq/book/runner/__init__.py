"""Runs the user's copy of the book's code, with fastseq's version in place of each definition that is unedited.

`fingerprints` identifies the book's definitions, and `source` finds what a user's file defines and depends on.
`session` decides what is replaced and what is kept, and `importer` passes the user's modules to it.
`common_package` provides `common` for users who lack it. `script` and `profile` implement `fastseq run`.

These modules are imported on first use, so that `import fastseq` stays fast.
"""

import atexit
from collections.abc import Iterable
from typing import Any


def install(*, force: bool = False, verbose: bool = False, keep: Iterable[str] = ()) -> None:
    """From now on, replaces the book's definitions in the user's modules, including those already imported.

    Edited definitions, and any that use them, are kept unless `force` is set. Those named in `keep` are kept too. A
    line on stderr reports the result when the program ends, and `verbose` adds the reasons.
    """
    from fastseq.book.runner import importer

    session = importer.start(force, verbose, keep)
    atexit.unregister(session.finish)
    atexit.register(session.finish)


def load_ipython_extension(shell: Any) -> None:
    """Implements `%load_ext fastseq`: like `install`, but reports after any cell that changes what is replaced."""
    from fastseq.book.runner import importer

    session = importer.start()

    class CellReader:
        def visit(self, cell: Any) -> Any:
            session.read(cell, "a cell")
            return cell

    shell.ast_transformers.append(CellReader())
    shell.events.register("post_run_cell", lambda result: session.report(every_change=True))
