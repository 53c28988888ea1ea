"""Writing a file so that a kill or a full disk leaves the old one whole."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]
PARTIAL_FILES = ".*.partial"  # what a kill can leave behind


def write_atomically(path: Path, data: bytes) -> None:
    target = path.resolve()  # through a link, not over it
    partial = target.with_name(PARTIAL_FILES.replace("*", os.urandom(6).hex()))
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
