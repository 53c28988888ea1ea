"""`Task`, through which every command and task class opens and saves a model with its tokenizer."""

import copy
from pathlib import Path
from typing import Any, ClassVar, Self

from fastseq.backends.compressed import is_bfloat16
from fastseq.files import StrPath
from fastseq.io.checkpoint import Checkpoint, open_checkpoint
from fastseq.io.parsing import Json
from fastseq.io.source import source_of
from fastseq.io.writer import saving
from fastseq.layers.arrays import widen
from fastseq.layers.base import set_frozen
from fastseq.layers.modes import no_dropout
from fastseq.models.bases.encoder import EncoderModel
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.bases.loading import load_model
from fastseq.models.bases.saving import why_not_portable, write_model
from fastseq.models.registry import family_of
from fastseq.tasks.adapter_saving import save_adapter
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.weights.lora import lora_layers, merge_if_possible
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

ENCODER = "a text encoder"
LANGUAGE_MODEL, ENCODER_DECODER = "a language model", "an encoder-decoder"
IMAGE_CLASSIFIER, DETECTOR, SPEECH = "an image classifier", "an object detector", "a speech recogniser"
USES = {
    LANGUAGE_MODEL: "`generate`, `chat` and TextGenerator",
    ENCODER: "`classify`, `tag`, `embed`, Classifier, Tagger and Embedder",
    ENCODER_DECODER: "`translate` and Translator",
    IMAGE_CLASSIFIER: "`classify` and ImageClassifier",
    DETECTOR: "`detect` and Detector",
    SPEECH: "`transcribe` and Transcriber",
}


def kind_of(checkpoint: Checkpoint) -> str:
    family = family_of(checkpoint)
    if (input_kind := getattr(family, "input_kind", "text")) != "text":
        is_detector = getattr(family, "head", None) == "detection"
        return SPEECH if input_kind == "audio" else DETECTOR if is_detector else IMAGE_CLASSIFIER
    if issubclass(family, EncoderModel):
        return ENCODER
    return ENCODER_DECODER if issubclass(family, EncoderDecoderModel) else LANGUAGE_MODEL


def open_parts(checkpoint: Checkpoint, head: str | None = None, n_classes: int | None = None) -> list[Any]:
    """Returns the model, and its tokenizer unless it reads images. By default the model is compact if it can be."""
    stays_16_bit = checkpoint._weights is None and checkpoint._is_stored_in_bfloat16
    if stays_16_bit:
        checkpoint = copy.copy(checkpoint)
        checkpoint._weights = "bfloat16"
    has_tokenizer = kind_of(checkpoint) not in (IMAGE_CLASSIFIER, DETECTOR)
    tokenizers = [Tokenizer.from_pretrained(checkpoint._files)] if has_tokenizer else []
    model = load_model(family_of(checkpoint), checkpoint, head, n_classes)
    if stays_16_bit:
        model._is_compact = True
    return [model, *tokenizers]


def is_compact(model: object) -> bool:
    """Whether it is in bfloat16 without the user having asked. Its matrices are frozen, so it must not reach them."""
    return hasattr(model, "_is_compact")


def expand(model: Any) -> None:
    """Makes a compact model into the one that ``weights="float32"`` would have loaded."""
    if not is_compact(model):
        return
    with no_dropout(model):  # whose lock keeps out inference, and any other thread that expands it
        if is_compact(model):
            names = [name for name, param in model.named_params().items() if is_bfloat16(param)]
            widen(model, model.params)
            if lora_layers(model):
                merge_if_possible(model)
            else:
                set_frozen(model, names, False)
            del model._is_compact


class Task:
    """The base of the task classes: a model, and its `Tokenizer` if it reads or writes text."""

    _kind: ClassVar[str | None] = None  # the kind of model that it runs, or None for any
    tokenizer: Tokenizer

    def __init__(self, model: Any, tokenizer: Tokenizer | None = None) -> None:
        self._model = model
        if tokenizer is not None:
            self.tokenizer = tokenizer

    @property
    def model(self) -> Any:
        """The model. If it was kept in bfloat16 by default, reading this converts it to float32, so it can train."""
        expand(self._model)
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath | Checkpoint,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Load a model, with its tokenizer and settings.

        An adapter is merged into its base model as it loads, unless the base stays in bfloat16.

        Parameters
        ----------
        name_or_folder : str or path
            The folder of a model or an adapter, or its name on the Hugging Face Hub.
        device : {"cpu", "cuda"}, default "cpu"
            Where the model runs.
        revision : str, optional
            The branch, tag or commit of a model on the Hugging Face Hub.
        weights : {"float32", "bfloat16", "int8", "int4"}, optional
            The format to load the weights in. By default, a quantised folder keeps its format. A checkpoint that is
            stored in bfloat16 stays so on the CPU, until you read `model` or save it. Any other is loaded in float32.

        Returns
        -------
        object
            An instance of this class.

        Raises
        ------
        ValueError
            If the model is for another task. The message names the class that runs it.
        """
        move = mover(device)
        checkpoint = open_checkpoint(name_or_folder, revision, weights)
        if cls._kind not in (None, kind := kind_of(checkpoint)):
            raise ValueError(f"{checkpoint._files.name} is {kind}, for {USES[kind]}; this needs {cls._kind}")
        task = cls._open(checkpoint)
        if device != "cpu":
            move(task.model)
        return task

    @classmethod
    def _open(cls, checkpoint: Checkpoint) -> Self:
        return cls(*open_parts(checkpoint))

    @property
    def _saved(self) -> Json:
        """The settings that the model's folder has in `fastseq_task.json`. Changes to them are saved with it."""
        return source_of(self._model).task

    def _generation(self) -> Json | None:
        return getattr(self._model, "generation", None)

    def _why_not_portable(self) -> str | None:
        return why_not_portable(self._model)

    def _stage(self, staging: Path, **config: object) -> None:
        """Write the tokenizer, adding `config` to its own. A subclass also stores its settings on the model."""
        if hasattr(self, "tokenizer"):
            tokenizer = self.tokenizer._for_prompts() if self._kind == LANGUAGE_MODEL else self.tokenizer
            tokenizer._export(staging, {"padding_side": getattr(self._model, "padding_side", None), **config})

    def save(self, folder: StrPath) -> None:
        """Save the model, with its tokenizer and settings, to a folder that `load` and the commands open.

        `transformers` can load the folder too, if it has a class for the model. See :doc:`/docs/folders`.
        """
        expand(self._model)
        if lora_layers(self._model) and any(map(is_bfloat16, self._model.params)):
            merge_if_possible(self._model)  # `load` would have merged it into a base in any other format
        with saving(folder) as staging:
            self._stage(staging)
            write_model(staging, self._model, self._generation(), portable=self._why_not_portable() is None)

    def save_pretrained(self, folder: StrPath) -> None:
        """Save as `save` does, but raise a `ValueError` if `transformers` could not load the folder."""
        if reason := self._why_not_portable():
            raise ValueError(reason)
        self.save(folder)

    def _save_adapter(self, staging: Path) -> None:
        self._stage(staging)
        save_adapter(self._model, staging)

    def __repr__(self) -> str:
        parts = (str(getattr(self, name)) for name in ("tokenizer", "_model") if hasattr(self, name))
        return f"{type(self).__name__}({', '.join(parts)})"
