"""Writes a model to a new folder: in float32 for `transformers`, or quantised."""

from fastseq.files import StrPath
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.writer import saving
from fastseq.tasks.base import ENCODER_DECODER, LANGUAGE_MODEL, SPEECH, Task, kind_of
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.speech.transcriber import Transcriber
from fastseq.tasks.translation.translator import Translator

TASKS: dict[str, type[Task]] = {LANGUAGE_MODEL: TextGenerator, ENCODER_DECODER: Translator, SPEECH: Transcriber}


def export(checkpoint: Checkpoint, out: StrPath) -> None:
    """Any adapter is merged. `out` may hold other files, but no other model, since that could be the only copy."""
    with saving(out, overwrite=False) as staging:
        task = TASKS.get(kind_of(checkpoint), Task).load(checkpoint)
        (task.save_pretrained if checkpoint._weights == "float32" else task.save)(staging)
