"""Writes every model folder. Files are staged first, and replace only those that an earlier save listed."""

import filecmp
import os
import shutil
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from fastseq.files import StrPath, move_over, write_json
from fastseq.interrupts import raising_on_termination, uninterrupted
from fastseq.io import layout
from fastseq.io.parsing import read_json, versioned

STAGING, LOCK = ".staging.partial", ".fastseq.lock"
SAMPLES, SAMPLE_BYTES = 256, 1 << 15
FILE_FORMATS = ".gguf", ".safetensors", ".onnx", ".bin", ".pt", ".pth", ".pkl", ".zip"
_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


def check_folder_name(folder: StrPath) -> None:
    path = Path(folder)
    if folder == "":
        raise ValueError("the folder's name is empty")
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file, but a folder is needed")
    if path.suffix.lower() in FILE_FORMATS and not path.is_dir():
        raise ValueError(f"{path} names a {path.suffix} file, but this writes only a folder of safetensors")


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove_lock(path: Path, own: os.stat_result, release: Callable[[], None]) -> None:
    with uninterrupted():
        with suppress(OSError):  # Windows cannot remove an open file, so there `release` removes it
            if os.path.samestat(own, path.stat()):  # the folder may have been moved, and another put in its place
                path.unlink()
        release()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates and locks a folder, unless the caller already holds the lock. A new folder left empty is removed."""
    from filelock import FileLock, Timeout  # it is slow to import

    if folder.resolve() in _held.get():
        yield
        return
    check_folder_name(folder)
    with raising_on_termination(), ExitStack() as cleanup:
        cleanup.callback(_remove_empty, [path for path in (folder, *folder.parents) if not path.exists()])
        folder.mkdir(parents=True, exist_ok=True)
        with uninterrupted():
            try:
                lock = cleanup.enter_context(FileLock(folder / LOCK, blocking=False))
            except Timeout:
                raise FileExistsError(f"another run is using {folder}; one run's ranks share a communicator") from None
            cleanup.callback(_remove_lock, folder / LOCK, (folder / LOCK).stat(), lock.release)
        cleanup.callback(_held.reset, _held.set((*_held.get(), folder.resolve())))
        yield


def _fingerprint(path: Path) -> str:
    """A checksum of the file. Past 8 MiB only evenly spaced samples are read, so that opening stays fast."""
    if path.suffix == ".json":  # an editor or git may change its line endings
        return hex(zlib.crc32(path.read_bytes().removeprefix(BOM_UTF8).replace(b"\r", b"")))
    size = path.stat().st_size
    checksum = 0
    with path.open("rb") as file:
        for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
            file.seek(start)
            checksum = zlib.crc32(file.read(SAMPLE_BYTES), checksum)
    return f"{size}-{checksum:08x}"


def _listed(folder: Path) -> dict[str, object]:
    path = folder / layout.MANIFEST
    return dict(versioned(read_json(path), path, 1, "files")["files"]) if path.exists() else {}


def unlisted(folder: Path, names: Iterable[str]) -> list[str]:
    """Returns the names of those files that exist, but that no save wrote as they are now."""
    listed = _listed(folder)
    return [x for x in names if (folder / x).exists() and _fingerprint(folder / x) not in str(listed.get(x)).split()]


def refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        raise FileExistsError(f"{folder / name} would be lost; move it away, or choose another folder")


def _kind_in(folder: Path) -> str | None:
    if (folder / layout.ADAPTER_CONFIG).exists():
        return "an adapter"
    if not (folder / layout.CONFIG).exists():
        return None
    is_own = read_json(folder / layout.CONFIG).get("model_type") == layout.OWN_MODEL_TYPE
    return "a model that only fastseq opens" if is_own else "a model for transformers"


def _commit(staging: Path, folder: Path, overwrite: bool, is_run: bool) -> None:
    """Nothing here needs disk space once the first file has moved, and signals wait until the last one has."""
    new = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
    new.sort(key=lambda name: name in (layout.CONFIG, layout.ADAPTER_CONFIG))  # these make the folder a model
    stale = [name for name in layout.parts_replaced_by(new, folder) if name not in new]
    changed = [x for x in new if (folder / x).exists() and not filecmp.cmp(folder / x, staging / x, shallow=False)]
    is_older_run = is_run and not (folder / layout.MANIFEST).exists()  # earlier releases kept no list
    at_risk = stale if is_older_run else stale + changed
    refuse_to_replace(folder, unlisted(folder, at_risk) if overwrite else at_risk)
    if not is_run and _kind_in(staging) and _kind_in(folder) not in (None, _kind_in(staging)):
        raise FileExistsError(f"{folder} holds {_kind_in(folder)}, which would be lost; choose another folder")

    # The list moves first, and also has each old file's fingerprint, so that a killed save can be repeated.
    fingerprints = {x: " ".join(_fingerprint(at / x) for at in (staging, folder)[: 1 + (x in changed)]) for x in new}
    write_json(staging / layout.MANIFEST, {"version": 1, "files": _listed(folder) | fingerprints})
    subfolders = sorted({folder / parent for name in new + stale for parent in Path(name).parents[:-1]}, reverse=True)
    with uninterrupted(), ExitStack() as cleanup:
        cleanup.callback(_remove_empty, subfolders)
        for subfolder in subfolders:
            subfolder.mkdir(parents=True, exist_ok=True)
        for name in layout.MANIFEST, *new:
            move_over(staging / name, folder / name)
        for name in stale:
            (folder / name).unlink()


def destination_of(staging: Path) -> Path:
    return Path(*(part for part in staging.parts if part != STAGING))


@contextmanager
def saving(folder: StrPath, *, overwrite: bool = True, is_run: bool = False) -> Iterator[Path]:
    """Yields an empty staging folder. The files written there move into `folder` once all of them are complete.

    Without `overwrite`, an earlier save is kept too. `is_run` says that a run is writing to its own folder.
    """
    check_folder_name(folder)
    folder = Path(folder)
    if STAGING in folder.parts:  # this save is a part of a larger one
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    staging = folder / STAGING
    with locked(folder):
        if not is_run and layout.holds_a_run(folder):
            raise FileExistsError(f"{folder} holds a run, which would be overwritten; choose another folder")
        shutil.rmtree(staging, ignore_errors=True)  # a killed process may have left one
        try:
            staging.mkdir()
            yield staging
            _commit(staging, folder, overwrite, is_run)
        finally:
            with uninterrupted():
                shutil.rmtree(staging, ignore_errors=True)
