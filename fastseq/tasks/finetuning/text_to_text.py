"""Fine-tuning an encoder-decoder on prompts and their completions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fastseq import checks
from fastseq.data.records import Record
from fastseq.io import hub
from fastseq.tasks.finetuning.batches import ExampleBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of, printable, report_unknown_tokens
from fastseq.tasks.finetuning.settings import DEFAULT_MAX_LENGTH, FOR_TEXT_TO_TEXT, choose_batch_size, choose_for_model
from fastseq.tasks.translation.answering import Pair, batch_of_pairs, fitted_pairs
from fastseq.tasks.translation.translator import Translator
from fastseq.training.settings import Settings

MAX_HELD_OUT = 500
MAX_BATCH_SIZE = 32  # the largest batch size that is chosen automatically


class TextToTextJob:
    defaults: ClassVar[Settings] = FOR_TEXT_TO_TEXT
    epochs: ClassVar[int] = 3

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        data = settings["data"]
        self._translator = Translator.load(base, weights=settings["model"]["weights"], prefix=data["prefix"])
        data["prefix"] = self._translator.prefix
        self.model: Any = self._translator.model
        self._files = files
        self._settings = settings
        choose_for_model(settings, self.model.architecture(), DEFAULT_MAX_LENGTH)

    def _pairs(self, records: Sequence[Record], say: Say) -> list[Pair]:
        data = self._settings["data"]
        fitted = fitted_pairs(self._translator, records, data["max_length"], checks.flag("special", data["special"]))
        if fitted.too_long:
            say(
                f"left out {count_of(len(fitted.too_long), 'example')} with a source or target of over "
                f"{data['max_length']:,} tokens; the first is {fitted.too_long[0].place}"
            )
        return fitted.pairs

    def data(self, say: Say) -> Data:
        train = self._pairs(self._files.train, say)
        if self._files.valid is None:
            train, valid = hold_out(train, MAX_HELD_OUT)
            say(f"no validation file was given, so {count_of(len(valid), 'example')} will be held out")
        else:
            valid = self._pairs(self._files.valid, say)
        tokenizer = self._translator.tokenizer
        scored = sum(len(pair.target) - 1 for pair in train)
        say(f"{count_of(len(train), 'example')} to train on, with {scored:,} tokens to be scored")
        report_unknown_tokens(np.concatenate([pair.source + pair.target for pair in train]), tokenizer, say)
        source, target = (
            printable(tokenizer._decode_with_special(ids)) for ids in (train[0].source, train[0].target[1:])
        )
        say(f"{train[0].place}, as the model sees it, with what is scored between [[ and ]]:\n{source} [[{target}]]")
        choose_batch_size(self._settings, len(train), MAX_BATCH_SIZE)
        return Data(self._batches(train), self._batches(valid)(0), {})

    def _batches(self, pairs: list[Pair]) -> ExampleBatches:
        data = self._settings["data"]
        return ExampleBatches(
            [pair.longer_side for pair in pairs],
            lambda indices: batch_of_pairs([pairs[i] for i in indices], self.model.pad_id),
            data["batch_size"],
            data["batch_tokens"],
            self._settings["training"]["seed"],
        )

    def save(self, folder: Path) -> None:
        self._translator.save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        self._translator._save_tokenizer(folder)

    def result(self) -> Translator:
        return self._translator
