"""The FASTSEQ_ variables are read at import, before the command can catch an error."""

import sys
from pathlib import Path


def _is_the_command() -> bool:
    started = sys.argv[0] if sys.argv else ""
    if started == "-m":  # while Python looks for the module, whose name is the last word before the arguments
        started = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return Path(started).name in ("fastseq", "fastseq.exe")


def bad_variable(message: str) -> BaseException:
    """What to raise: one line for the command, and a ValueError for any other program."""
    return SystemExit(f"fastseq: error: {message}") if _is_the_command() else ValueError(message)
