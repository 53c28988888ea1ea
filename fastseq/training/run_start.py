"""Locks a training command's folder, and decides whether to resume the run in it or start a new one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fastseq.files import StrPath, writing_to
from fastseq.io.hub import OWN_FORMAT, read_json
from fastseq.training.checkpoints import CHECKPOINTS, LOG, WEIGHTS, check_folder, has_checkpoint
from fastseq.training.folder import CONFIG, TOKENIZER, read_config
from fastseq.training.process_group import ProcessGroup
from fastseq.training.settings import Settings

Config = dict[str, Any]


@contextmanager
def locked_folder(out: Path, group: ProcessGroup) -> Iterator[None]:
    """Locks the folder before anything in it is read, so that two runs cannot both find it free."""
    with ExitStack() as cleanup:
        group.run_on_rank_zero(lambda: cleanup.enter_context(writing_to(out)))
        try:
            yield
        except FloatingPointError:
            # A corrected command must not inherit the failed run's settings.
            if group.is_rank_zero and _is_unstarted(out):
                for name in LOG, TOKENIZER, CONFIG:
                    (out / name).unlink(missing_ok=True)
            raise


def _is_unstarted(out: Path) -> bool:
    """Returns whether the folder holds a run that has not saved any weights."""
    if not (out / CONFIG).is_file() or has_checkpoint(out) or (out / WEIGHTS).exists():
        return False
    return read_json(out / CONFIG).get("format") == OWN_FORMAT


class SavedRun(NamedTuple):
    config: Config
    settings: Settings  # the saved settings, with any new limits
    has_checkpoint: bool


class Request(NamedTuple):
    """What the command asks for."""

    out: Path
    task: str
    resume: bool
    init: StrPath | None
    checksums: Callable[[Config], Mapping[str, str]]  # hashes the command's texts as a saved run would read them
    settings_of: Callable[[Config], Settings]  # returns a saved run's settings; raises if the command conflicts


def check_free(out: Path, resume: bool) -> None:
    check_folder(out, resume, () if _is_unstarted(out) else (CONFIG, TOKENIZER))


def run_to_resume(request: Request, say: Callable[[str], None]) -> SavedRun | None:
    """Returns None if a new run should start. A run without a checkpoint is replaced if the command differs from it."""
    out = request.out
    if not request.resume:
        return None
    if not any((out / name).exists() for name in (CONFIG, WEIGHTS, CHECKPOINTS)):
        say(f"{out} holds no run to resume, so a new one begins")
        return None
    if not _is_unstarted(out):
        return _matching_run(request)
    say(f"the run in {out} has no checkpoint yet, so it starts from the first step")
    try:
        return _matching_run(request) if (out / TOKENIZER).exists() else None
    except ValueError:
        return None


def _matching_run(request: Request) -> SavedRun:
    out = request.out
    config = read_config(out, request.task)
    if config.get("data") != request.checksums(config):
        raise ValueError(f"the run in {out} was trained or validated on other text, so it cannot be resumed with this")
    if request.init is not None and Path(request.init) != Path(str(config.get("init"))):
        raise ValueError(f"the run in {out} did not start from {request.init}; leave --init out to resume it")
    return SavedRun(config, request.settings_of(config), has_checkpoint(out))
