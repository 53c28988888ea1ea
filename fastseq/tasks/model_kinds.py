"""Detects which kind of model a name or a folder holds, for the commands that accept several kinds."""

from typing import Any

from fastseq.files import StrPath
from fastseq.io import hub
from fastseq.io.adapters import Adapter
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.bases.encoder import EncoderModel
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.registry import family_named
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

USES = {  # what to tell the user about each family that does not read text
    "ViT": "which classifies images; `fastseq classify` and ImageClassifier run it",
    "DETR": "which detects objects in images; `fastseq detect` and Detector run it",
    "Whisper": "which transcribes speech; `fastseq transcribe` and Transcriber run it",
}


def base_files(files: hub.ModelFiles) -> hub.ModelFiles:
    """Returns the files of an adapter's base model, or the same files if they are not an adapter."""
    adapter = Adapter.in_place_of_model(files)
    return files if adapter is None else adapter.base_files()


def family_of(files: hub.ModelFiles) -> Any:
    config = hub.read_json(base_files(files).get(hub.CONFIG))
    return family_named(config.get("model_type")) or object


def is_encoder(files: hub.ModelFiles) -> bool:
    return issubclass(family_of(files), EncoderModel)


def is_text_to_text(files: hub.ModelFiles) -> bool:
    """Whether the files are a checkpoint of a text encoder-decoder, such as T5."""
    return issubclass(family_of(files), EncoderDecoderModel) and reads_text(files)


def reads_text(files: hub.ModelFiles) -> bool:
    return getattr(family_of(files), "input_kind", "text") == "text"


def check_reads_text(files: hub.ModelFiles) -> None:
    if not reads_text(files):
        family = family_of(files).__name__
        raise ValueError(f"{files.name} is a {family}, {USES.get(family, 'which does not read text')}")


def open_family(
    family: Any, source: StrPath | hub.ModelFiles, device: Device, revision: str | None, weights: Weights | None
) -> Any:
    move = mover(device)
    files = hub.files_of(source, revision)
    if not issubclass(family_of(files), family):
        check_reads_text(files)
        raise ValueError(f"{files.name} is not a {family.__name__}")
    return move(family_of(files).from_pretrained(Checkpoint(files, weights=weights)))
