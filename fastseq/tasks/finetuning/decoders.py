"""Fine-tuning a language model on chats, completions or texts."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import numpy as np

from fastseq import checks
from fastseq.data.examples import Example, batch_of
from fastseq.data.labelled import LABEL_NAMES
from fastseq.data.records import Record
from fastseq.files import write_json
from fastseq.io import generation_config, hub
from fastseq.layers.state import is_stateful
from fastseq.tasks.finetuning.batches import RowBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of, printable, say_unknown
from fastseq.tasks.finetuning.settings import FOR_DECODERS, choose_batch_size, choose_for_model
from fastseq.tasks.language.folders import allow_drawing, open_model
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.language.rows import Fitted, fitted_rows, maker_for
from fastseq.training.settings import Settings
from fastseq.weights.quantizing import with_weights

MOST_HELD_OUT = 200
MOST_ROWS = 16  # in a batch, by default


class DecoderJob:
    defaults: ClassVar[Settings] = FOR_DECODERS
    epochs: ClassVar[int] = 3

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        weights = settings["model"]["weights"]
        is_our_folder = "format" in base.json(hub.CONFIG)  # which must still have the floats that export merges into
        opened = open_model(base, weights="float32" if is_our_folder else weights)
        with_weights(opened.model, weights, base.name)
        if is_stateful(opened.model):
            kind = type(opened.model).__name__
            raise ValueError(f"a {kind} carries a state from row to row; train it on with `fastseq train lm --init`")
        self.model = opened.model
        self._generator = TextGenerator(opened.model, opened.tokenizer)
        self._files = files
        self._settings = settings
        choose_for_model(settings, self.model.architecture(), self.model.max_len)

    def _fitted(self, records: Sequence[Record], say: Say) -> Fitted:
        data = self._settings["data"]
        maker = maker_for(self._generator, checks.flag("chat", data["chat"]), checks.flag("special", data["special"]))
        fitted = fitted_rows(records, maker, data["max_length"])
        for note in fitted.notes:
            say(note)
        return fitted

    def data(self, say: Say) -> Data:
        fitted = self._fitted(self._files.train, say)
        rows = fitted.rows
        if self._files.valid is None:
            rows, valid_rows = hold_out(rows, MOST_HELD_OUT)
            say(f"no validation file was given, so {count_of(len(valid_rows), 'row')} will be held out")
        else:
            valid_rows = self._fitted(self._files.valid, say).rows
        train = [example for row in rows for example in row]
        tokens = sum(len(example.ids) - 1 for example in train)
        scored = sum(int(example.scored.sum()) for example in train)
        say(f"{count_of(len(rows), 'row')} to train on, with {tokens:,} tokens, of which {scored:,} are scored")
        if not fitted.has_answers and (labels := set(self._files.train[0].fields) & set(LABEL_NAMES)):
            say(f"a language model ignores {min(labels)!r}; to learn labels, start from an encoder such as MiniLM")
        if "system" in self._files.train[0].fields:
            say("the key 'system' is ignored; make it a first message, with the role 'system'")
        say_unknown(np.concatenate([example.ids for example in train]), self._generator.tokenizer, say)
        say(f"{train[0].place}, as the model sees it, with what is scored between [[ and ]]:\n{self._shown(train[0])}")
        self._choose_drawing(fitted.has_answers)
        choose_batch_size(self._settings, len(train), MOST_ROWS)
        valid = self._batches([example for row in valid_rows for example in row], train_flg=False)
        return Data(self._batches(train), valid(0), {})

    def _choose_drawing(self, has_answers: bool) -> None:
        """It has now seen the end mark. Answers are drawn greedily, unless the checkpoint says how to sample."""
        tokenizer = self._generator.tokenizer
        allow_drawing(self.model, tokenizer, [tokenizer.start_id, tokenizer.end_id])
        options = dict(self.model.generation or {})
        if has_answers and not set(options) & set(generation_config.WHEN_SAMPLING):
            self.model.generation = options | {"temperature": 0}

    def _batches(self, examples: list[Example], train_flg: bool = True) -> RowBatches:
        data = self._settings["data"]
        return RowBatches(
            [len(example.ids) - 1 for example in examples],
            lambda rows: batch_of([examples[i] for i in rows]),
            data["batch_size"] if train_flg else len(examples),
            data["batch_tokens"],
            self._settings["training"]["seed"],
        )

    def _shown(self, example: Example) -> str:
        decode = self._generator.tokenizer._with_marks
        text = ""
        for scored, group in groupby(np.arange(len(example.ids)), example.scored.__getitem__):
            places = list(group)
            stretch = printable(decode(example.ids[: places[-1] + 1])[len(decode(example.ids[: places[0]])) :])
            text += f"[[{stretch}]]" if scored else stretch
        return text

    def unfreeze_new_parts(self) -> None:
        """It has none."""

    def save(self, folder: Path) -> None:
        self._generator.save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        self._generator.tokenizer._for_prompts().save_pretrained(folder)
        config = generation_config.config_for(self._generator._usual_options(), self.model.vocab_size)
        write_json(folder / generation_config.FILE, config)

    def result(self) -> TextGenerator:
        return self._generator
