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
from fastseq.tasks.finetuning.batches import ExampleBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of, printable, report_unknown_tokens
from fastseq.tasks.finetuning.settings import FOR_DECODERS, choose_batch_size, choose_for_model
from fastseq.tasks.language.examples import Fitted, fit_to_context, maker_for
from fastseq.tasks.language.folders import allow_sampling, open_model
from fastseq.tasks.language.generator import TextGenerator
from fastseq.training.settings import Settings
from fastseq.weights.quantizing import with_weights

MAX_HELD_OUT = 200
MAX_BATCH_SIZE = 16  # the largest batch size that is chosen automatically


class DecoderJob:
    defaults: ClassVar[Settings] = FOR_DECODERS
    epochs: ClassVar[int] = 3

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        weights = settings["model"]["weights"]
        # Such a folder must hold float weights, for export to merge into.
        is_our_folder = "format" in base.json(hub.CONFIG)
        opened = open_model(base, weights="float32" if is_our_folder else weights)
        with_weights(opened.model, weights, base.name)
        if is_stateful(opened.model):
            kind = type(opened.model).__name__
            raise ValueError(f"a {kind} carries a state between sequences; train it with `fastseq train lm --init`")
        self.model = opened.model
        self._generator = TextGenerator(opened.model, opened.tokenizer)
        self._files = files
        self._settings = settings
        choose_for_model(settings, self.model.architecture(), self.model.max_len)

    def _fitted(self, records: Sequence[Record], say: Say) -> Fitted:
        data = self._settings["data"]
        maker = maker_for(self._generator, checks.flag("chat", data["chat"]), checks.flag("special", data["special"]))
        fitted = fit_to_context(records, maker, data["max_length"])
        for note in fitted.notes:
            say(note)
        return fitted

    def data(self, say: Say) -> Data:
        fitted = self._fitted(self._files.train, say)
        groups = fitted.groups
        if self._files.valid is None:
            groups, valid_groups = hold_out(groups, MAX_HELD_OUT)
            say(f"no validation file was given, so {count_of(len(valid_groups), 'example')} will be held out")
        else:
            valid_groups = self._fitted(self._files.valid, say).groups
        train = [example for group in groups for example in group]
        tokens = sum(len(example.ids) - 1 for example in train)
        scored = sum(int(example.loss_mask.sum()) for example in train)
        say(f"{count_of(len(groups), 'example')} to train on, with {tokens:,} tokens, of which {scored:,} are scored")
        if not fitted.has_answers and (labels := set(self._files.train[0].fields) & set(LABEL_NAMES)):
            say(f"a language model ignores {min(labels)!r}; to learn labels, start from an encoder such as MiniLM")
        if "system" in self._files.train[0].fields:
            say("the key 'system' is ignored; make it a first message, with the role 'system'")
        report_unknown_tokens(np.concatenate([example.ids for example in train]), self._generator.tokenizer, say)
        say(f"{train[0].place}, as the model sees it, with what is scored between [[ and ]]:\n{self._shown(train[0])}")
        self._choose_sampling(fitted.has_answers)
        choose_batch_size(self._settings, len(train), MAX_BATCH_SIZE)
        valid = self._batches([example for group in valid_groups for example in group], train_flg=False)
        return Data(self._batches(train), valid(0), {})

    def _choose_sampling(self, has_answers: bool) -> None:
        """Allows BOS and EOS, since training includes EOS. Answers are greedy unless the checkpoint sets sampling."""
        tokenizer = self._generator.tokenizer
        allow_sampling(self.model, tokenizer, [tokenizer.start_id, tokenizer.end_id])
        options = dict(self.model.generation or {})
        if has_answers and not set(options) & set(generation_config.WHEN_SAMPLING):
            self.model.generation = options | {"temperature": 0}

    def _batches(self, examples: list[Example], train_flg: bool = True) -> ExampleBatches:
        data = self._settings["data"]
        return ExampleBatches(
            [len(example.ids) - 1 for example in examples],
            lambda indices: batch_of([examples[i] for i in indices]),
            data["batch_size"] if train_flg else len(examples),
            data["batch_tokens"],
            self._settings["training"]["seed"],
        )

    def _shown(self, example: Example) -> str:
        decode = self._generator.tokenizer._decode_with_special
        text = ""
        for scored, group in groupby(np.arange(len(example.ids)), example.loss_mask.__getitem__):
            positions = list(group)
            span = printable(decode(example.ids[: positions[-1] + 1])[len(decode(example.ids[: positions[0]])) :])
            text += f"[[{span}]]" if scored else span
        return text

    def save(self, folder: Path) -> None:
        self._generator.save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        self._generator.tokenizer._for_prompts().save_pretrained(folder)
        config = generation_config.config_for(self._generator._default_options(), self.model.vocab_size)
        write_json(folder / generation_config.FILE, config)

    def result(self) -> TextGenerator:
        return self._generator
