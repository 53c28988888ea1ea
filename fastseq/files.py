"""Files that stay whole and of a sane size."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]
PARTIAL_FILES = ".*.partial"  # what a kill can leave behind
LARGEST_SETTINGS, LARGEST_VOCABULARY_FILE = 16 << 20, 512 << 20  # bytes


def read_at_most(path: StrPath, limit: int) -> bytes:
    if (size := Path(path).stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, but a file of its kind may have {limit:,}")
    return Path(path).read_bytes()


def write_atomically(path: Path, data: bytes) -> None:
    """A kill or a full disk leaves the old file whole."""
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


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps a second writer out of a folder, where the system can lock one. The claim dies with the process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another run is using {folder}; under mpiexec, pass comm") from None
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        os.close(handle)
