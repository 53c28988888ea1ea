"""Reports bad FASTSEQ_ environment variables, which are read at import, before the command can catch an error."""

import sys
from pathlib import Path


def _is_the_command() -> bool:
    started = sys.argv[0] if sys.argv else ""
    if started == "-m":  # Python is still locating the module, whose name is the last word before the arguments
        started = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return Path(started).name in ("fastseq", "fastseq.exe")


def bad_variable(message: str) -> BaseException:
    """Returns the exception to raise: a one-line exit for the `fastseq` command, or a ValueError for other programs."""
    return SystemExit(f"fastseq: error: {message}") if _is_the_command() else ValueError(message)
