"""Fine-tuning a language model or an encoder-decoder to write the answers of its examples."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fastseq.data.chat_images import image_files
from fastseq.data.completions import CompletionMaker
from fastseq.data.examples import Example, ExampleMaker
from fastseq.data.records import Record
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.generation_config import WHEN_SAMPLING
from fastseq.models.registry import family_of
from fastseq.models.smolvlm import SmolVLM
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.translation.sentences import are_single_sentences
from fastseq.tasks.translation.translator import PRETRAINED_LENGTH, Translator

DECODER_DATA: dict[str, object] = {"max_length": None, "batch_size": None, "batch_tokens": 1024}
DECODER_DATA |= {"chat": False, "special": None}


class DecoderJob(TuningJob):
    data_defaults = DECODER_DATA
    max_held_out = 200
    reports_first_loss = True
    task: TextGenerator

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        self.task = TextGenerator.load(checkpoint)
        self.data.chat = self.data.chat or self.data.task == "chat"
        self.maker: CompletionMaker = self.task._maker(self.data.max_length, self.data.special, self.data.chat)
        self.data.max_length = self.maker.max_length
        self.choose_max_length()
        if (image_encoder := getattr(self.task._model, "image_encoder", None)) is not None:
            image_encoder.freeze()
            self.run.say("the image encoder is frozen, so only the language model trains")
        self.maker.only_texts = self.data.task == "text"
        return self.maker

    @cached_property
    def _reads_images(self) -> bool:
        return issubclass(family_of(self.checkpoint), SmolVLM)

    def files_of(self, record: Record) -> list[Path]:
        return image_files(record) if self._reads_images else []

    def describe(self, examples: Sequence[Example]) -> None:
        """Also sets how the model generates. Its answers are greedy, unless the checkpoint says how to sample."""
        super().describe(examples)
        self.task._skip_unseen([self.task.tokenizer.start_id, self.task.tokenizer.end_id])
        options = dict(self.task._model.generation or {})
        if self.maker.has_answers and not set(options) & set(WHEN_SAMPLING):
            options["temperature"] = 0
        if self.maker.chats is not None:
            options["end_id"] = self.maker.chats.end_ids
        self.task._model.generation = options


class TextToTextJob(TuningJob):
    data_defaults = {"max_length": None, "batch_size": None, "batch_tokens": 1024, "prefix": None, "special": None}
    max_batch_size = 32
    reports_first_loss = True

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        self.task = translator = Translator.load(checkpoint, prefix=self.data.prefix)
        self.data.prefix = translator.prefix
        if not are_single_sentences([str(record.peek("prompt")) for record in self.records["train"]]):
            translator.by_sentence = False
        return translator._maker(
            self.choose_max_length(translator._model.max_len or PRETRAINED_LENGTH), self.data.special
        )
