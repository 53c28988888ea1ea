"""Runs a script as `python script.py` would, with the same arguments, output, exit status and tracebacks."""

import ast
import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType

from fastseq.book.runner import importer, main_module, source
from fastseq.book.runner.profile import Profile

_launcher = sys.modules["__main__"]  # keeps this module alive while the script replaces it as __main__


def _compile(code: bytes, filename: str) -> CodeType:
    """Compiles the script with a report after its imports and what is verified, so that it comes before training."""
    compile(code, filename, "exec", dont_inherit=True)  # lets Python give its own errors and warnings
    tree = source.parse(code, filename)
    verify = importer.session.verify
    importer.session.read(tree, filename, is_main=True)
    if places := [
        i
        for i, node in enumerate(tree.body)
        if isinstance(node, ast.Import | ast.ImportFrom) or (verify and source.is_book_definition(node))
    ]:
        tree.body.insert(places[-1] + 1, main_module.statement("session.report()", tree.body[places[-1]]))
    if verify:
        main_module.watch(tree)
    return source.compile_quietly(tree, filename)


def _become_main(filename: str, argv: Sequence[str]) -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", filename)
    vars(main).update(__file__=filename, __cached__=None, __loader__=loader, __builtins__=builtins)
    if sys.version_info < (3, 14):  # later versions make it only when it is needed
        main.__annotations__ = {}
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(filename))
    return main


def _hint(error: BaseException) -> str | None:
    """Returns advice if the script accessed an attribute that only the book's version of a class has."""
    if not isinstance(error, AttributeError):
        return None
    for definition in importer.session.replaced():
        if type(error.obj) is definition.replacement and error.name in definition.written.inner_attributes:
            return f"fastseq: its {definition.name} has no {error.name}; use --keep {definition.name} for the book's"
    return None


def _hide_own_frames(error: BaseException, first: TracebackType | None) -> None:
    """Starts the traceback at the script's first frame. The error still propagates, so Python sets the exit status."""
    scripts_hook = sys.excepthook

    def show(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        traceback = first if value is error else traceback
        scripts_hook(kind, value.with_traceback(traceback), traceback)
        if hint := _hint(value):
            print(hint, file=sys.stderr)

    sys.excepthook = show


def run(code: bytes, argv: Sequence[str], profiled: bool) -> None:
    """Runs `code`, the content of the file argv[0]. The session must already be started."""
    filename = os.path.join(os.getcwd(), argv[0])
    try:
        compiled = _compile(code, filename)
    except (SyntaxError, ValueError) as error:
        _hide_own_frames(error, None)
        raise
    main, profile = _become_main(filename, argv), Profile()
    if profiled:
        profile.start()
    try:
        exec(compiled, vars(main))
    except BaseException as error:
        _hide_own_frames(error, error.__traceback__ and error.__traceback__.tb_next)
        raise
    finally:
        importer.session.finish()
        if profiled:
            profile.report()
