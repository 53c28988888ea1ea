"""Runs the reader's own copy of the book's code, with fastseq in place of each definition that is still the book's.

    fingerprints  what the book's definitions are      source    what a reader's file defines and relies on
    session       what is replaced, and what is kept   importer  brings the reader's modules to the session
    supplied      `common`, where there is none        script, profile  `fastseq run`

They are loaded at the first use, so that `import fastseq` stays quick.
"""

import atexit
from collections.abc import Iterable
from typing import Any


def install(*, force: bool = False, verbose: bool = False, keep: Iterable[str] = ()) -> None:
    """From now on, replaces the book's definitions in the reader's modules, those already imported included.

    Edited definitions are kept, with any that use them, unless `force` is set. So are those named in `keep`.
    A line on stderr reports this as the program ends, and `verbose` adds the reasons.
    """
    from fastseq.book.runner import importer

    session = importer.start(force, verbose, keep)
    atexit.unregister(session.finish)
    atexit.register(session.finish)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fastseq`: `install`, with a report after any cell that changes what is replaced."""
    from fastseq.book.runner import importer

    session = importer.start()

    class CellReader:
        def visit(self, cell: Any) -> Any:
            session.read(cell, "a cell")
            return cell

    shell.ast_transformers.append(CellReader())
    shell.events.register("post_run_cell", lambda result: session.report(every_change=True))
