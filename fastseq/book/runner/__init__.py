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
    """Speed up a program that uses the book's code, by replacing the book's definitions with fastseq's.

    Call it at the start of the program. It applies to your modules that are already imported, and to those that are
    imported later. If you have no ``common`` package, fastseq supplies one. When the program exits, a line on stderr
    says what was replaced. See :doc:`/docs/book` for the details.

    A definition that you have edited is kept, and so is every definition that uses it. Objects that already exist are
    not changed, and neither are definitions in the main script.

    Parameters
    ----------
    force : bool, default False
        Whether to replace edited definitions too, which **ignores your edits**. The report names them. This is meant
        for code that you typed in from the book yourself, under the book's folder names.
    verbose : bool, default False
        Whether the report lists each definition, with the reason for any that was kept.
    keep : iterable of str, default ()
        The names of definitions to keep, along with all that use them. This takes priority over `force`.

    Raises
    ------
    ValueError
        If `keep` has a name that fastseq does not replace.

    Notes
    -----
    ``fastseq run script.py`` does the same for an unchanged script, and ``%load_ext fastseq`` does it in a notebook.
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
