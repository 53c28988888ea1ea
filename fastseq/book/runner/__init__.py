"""Runs the user's copy of the book's code, with fastseq's version in place of each definition that is unedited.

`fingerprints` identifies the book's definitions, and `source` finds what a user's file defines and depends on.
`session` decides what is replaced and what is kept, and `importer` passes the user's modules to it.
`main_module` passes it the script and a notebook's cells. `signatures` and `verify` judge the definitions that differ.
`common_package` provides `common` for users who lack it. `script` and `profile` implement `fastseq run`.

These modules are imported on first use, so that `import fastseq` stays fast.
"""

import atexit
import sys
from collections.abc import Iterable
from typing import Any


def install(*, verify: bool = False, force: bool = False, verbose: bool = False, keep: Iterable[str] = ()) -> None:
    """Speed up a program that uses the book's code, by replacing the book's definitions with fastseq's.

    Call it at the start of the program. It applies to your modules that are already imported, and to those that are
    imported later. If you have no ``common`` package, fastseq supplies one. When the program exits, a line on stderr
    says what was replaced. See :doc:`/docs/book` for the details.

    A definition that you have edited is kept, and so is every definition that uses it. Objects that already exist are
    not changed. Definitions in the main script or in a notebook are replaced only with `verify`.

    Parameters
    ----------
    verify : bool, default False
        Whether to run each edited definition beside fastseq's, and replace those that agree. This is meant for code
        that you typed in or pasted. The report says what differs in the others. It also covers the definitions above
        this call in the main script, and those in a notebook's later cells.
    force : bool, default False
        Whether to replace edited definitions too, which **ignores your edits**. The report names them. They must be
        under the book's folder names, and take the book's arguments.
    verbose : bool, default False
        Whether the report lists each definition, with the reason for any that was kept.
    keep : iterable of str, default ()
        The names of definitions to keep, along with all that use them. This takes priority over `force`.

    Raises
    ------
    ValueError
        If `keep` has a name that fastseq does not replace, or if both `verify` and `force` are given.

    Notes
    -----
    ``fastseq run script.py`` does the same for an unchanged script, and ``%load_ext fastseq`` does it in a notebook.
    """
    from fastseq.book.runner import importer, main_module

    session = importer.start(force, verbose, keep, verify)
    if verify and "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        main_module.watch_cells(shell)
    elif verify:
        main_module.adopt_so_far()
    atexit.unregister(session.finish)
    atexit.register(session.finish)


def load_ipython_extension(shell: Any) -> None:
    """Implements `%load_ext fastseq`: like `install`, but reports after any cell that changes what is replaced."""
    from fastseq.book.runner import importer, main_module

    importer.start()
    main_module.watch_cells(shell)
