"""Guards the folder that a model or a tokenizer is exported to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastseq.files import StrPath, writing_to
from fastseq.io import adapters, hub


@contextmanager
def exporting_to(folder: StrPath, is_model: bool = False) -> Iterator[Path]:
    """Refuses a folder of fastseq's or of another program's, whose files of the same names would be lost."""
    if folder == "":
        raise ValueError("the folder's name is empty")
    folder = Path(folder)
    with writing_to(folder):
        is_a_run = (folder / "checkpoints").is_dir() and (folder / "log.jsonl").exists()
        config = hub.read_json(folder / hub.CONFIG) if (folder / hub.CONFIG).is_file() else {}
        if is_a_run or "format" in config:
            raise FileExistsError(f"{folder} is one of fastseq's own folders, and would be overwritten; choose another")
        if (folder / adapters.CONFIG).exists() and is_model:
            raise FileExistsError(f"{folder} holds an adapter; give the model a folder of its own")
        if config and "model_type" not in config:
            raise FileExistsError(
                f"{folder / hub.CONFIG} is not a model's config and would be lost; choose another folder"
            )
        yield folder
