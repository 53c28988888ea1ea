"""Atomic writes, size-limited reads and folder locks."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

StrPath = str | os.PathLike[str]
PARTIAL_FILES = ".*.partial"  # temporary files that a killed process can leave behind
LARGEST_SETTINGS, LARGEST_VOCABULARY_FILE = 16 << 20, 512 << 20  # bytes
_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


def read_at_most(path: StrPath, limit: int) -> bytes:
    if (size := Path(path).stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, but a file of its kind may have {limit:,}")
    return Path(path).read_bytes()


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file atomically, so that a kill or a full disk leaves the old file intact."""
    target = path.resolve()  # follow a symlink instead of replacing it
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
    write_atomically(path, json.dumps(content, indent=2, default=lambda number: number.item()).encode() + b"\n")


@contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """Yields an empty staging folder. The files written there move into `folder` once all of them are complete."""
    prefix, suffix = PARTIAL_FILES.split("*")
    with tempfile.TemporaryDirectory(suffix, prefix, folder) as staging:
        yield Path(staging)
        for path in sorted(path for path in Path(staging).rglob("*") if path.is_file()):
            target = folder / path.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


def remove_partial_files(folder: Path) -> None:
    for path in list(folder.glob(PARTIAL_FILES)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Locks a folder against other writers, if the system supports it. The lock ends with the process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with ExitStack() as cleanup:
        handle = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked worker may hold the handle too
            is_taken = not os.path.samestat(os.fstat(handle), folder.stat())  # the last holder may have removed it
        except (BlockingIOError, FileNotFoundError):
            is_taken = True
        except OSError:  # some network file systems have no locks
            is_taken = False
        if is_taken:
            raise FileExistsError(f"another run is using {folder}; the ranks of one run have to share a communicator")
        yield


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Creates and locks a folder, unless the caller already holds the lock. A new folder left empty is removed."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a folder is needed")
    if folder.resolve() in _held.get():
        yield
        return
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with claimed(folder):
        token = _held.set((*_held.get(), folder.resolve()))
        try:
            yield
        finally:
            _held.reset(token)
            with suppress(OSError):  # raised if the folder is not empty
                for path in new:
                    path.rmdir()


def files_in(folder: StrPath, suffixes: Sequence[str], others: Sequence[str] = ()) -> list[Path]:
    """Returns the sorted, non-hidden files at any depth that end in `suffixes` or `others`. Raises if none do."""
    found: list[Path] = []
    seen: set[Path] = set()  # guards against cycles, since symlinks are followed

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(x for x in folders if not x.startswith(".") and Path(parent, x).resolve() not in seen)
        found += [Path(parent, x) for x in names if not x.startswith(".") and x.lower().endswith((*suffixes, *others))]
    if not found:
        raise ValueError(f"{folder} is a folder, and holds no file that ends in {', '.join(suffixes)}")
    return sorted(found)
