"""Fine-tuning an encoder for text classification."""

from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fastseq.data.batches import Batch, Ragged
from fastseq.data.labelled import Labelled, choose_columns, class_ids, labelled_rows, labels_of
from fastseq.io import hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.registry import family_of
from fastseq.tasks.classification.classifier import Classifier, class_score, encode_sequences, log_probabilities
from fastseq.tasks.finetuning.batches import ExampleBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of, printable, report_unknown_tokens
from fastseq.tasks.finetuning.settings import FOR_ENCODERS, choose_batch_size, choose_for_model
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.settings import Settings

MAX_HELD_OUT = 1000
MAX_BATCH_SIZE = 32  # the largest batch size that is chosen automatically
MAX_LABELS = 100_000


class EncoderJob:
    defaults: ClassVar[Settings] = FOR_ENCODERS
    epochs: ClassVar[int] = 6

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        data = settings["data"]
        if {"messages", "completion"} & set(files.train[0].fields) and data["label_column"] is None:
            raise ValueError(f"{base.name} is an encoder, which learns labels; chats need a language model")
        columns = choose_columns(files.train[0], data["text_column"], data["label_column"])
        data |= {"text_column": columns.text, "label_column": columns.label}
        self._examples = labelled_rows(files.train, columns)
        self._valid_examples = None if files.valid is None else labelled_rows(files.valid, columns)
        self._settings = settings
        labels = labels_of(self._examples)
        if len(labels) < 2:
            raise ValueError(f"every example has the label {labels[0]!r}, but a classifier needs at least two")
        if len(labels) > MAX_LABELS or (len(labels) == len(self._examples) and files.valid is None):
            raise ValueError(f"the column {columns.label!r} has {len(labels):,} different values; is it the label?")

        checkpoint = Checkpoint(base, weights=settings["model"]["weights"])
        self._tokenizer = Tokenizer.from_pretrained(base)
        family: Any = family_of(checkpoint)
        self.model: Any = family.from_pretrained(checkpoint, "sequence", len(labels))
        if sorted(self.model.labels or ()) != sorted(labels):  # a head with the same labels keeps its own order
            self.model.labels = labels
        choose_for_model(settings, self.model.architecture(), self.model.max_len)
        self._tokenizer._config["model_max_length"] = data["max_length"]  # inference then truncates as training did

    def _encoded(self, examples: list[Labelled], say: Say) -> Ragged:
        data = self._settings["data"]
        encoded = encode_sequences(self._tokenizer, [example.text for example in examples], data["max_length"])
        full = [examples[i] for i in np.flatnonzero(encoded.lengths == data["max_length"])]
        longer = encode_sequences(self._tokenizer, [example.text for example in full], data["max_length"] + 1).lengths
        if cut := [example for example, length in zip(full, longer, strict=True) if length > data["max_length"]]:
            say(f"truncated {count_of(len(cut), 'example')} to {data['max_length']:,} tokens, such as {cut[0].place}")
        return encoded

    def data(self, say: Say) -> Data:
        examples = self._examples
        valid_examples = self._valid_examples
        labels = self.model.labels
        if valid_examples is None:
            examples, valid_examples = hold_out(examples, MAX_HELD_OUT, [example.label for example in examples])
            say(f"no validation file was given, so {count_of(len(valid_examples), 'example')} will be held out")
        true = class_ids(valid_examples, labels)
        ids = self._encoded(examples, say)
        valid_ids = self._encoded(valid_examples, say)
        counts = Counter(example.label for example in examples).most_common()
        say(f"{count_of(len(examples), 'example')} to train on, with {len(labels):,} labels")
        say(
            f"{counts[0][0]!r} has the most examples, {counts[0][1]:,}, and {counts[-1][0]!r} "
            f"the fewest, {counts[-1][1]:,}"
        )
        report_unknown_tokens(ids.ids, self._tokenizer, say)
        folded = Counter(label.casefold() for label in labels)
        if alike := [label for label in labels if folded[label.casefold()] > 1]:
            say(f"labels that differ only in case count as different: {', '.join(map(repr, alike[:6]))}")
        shown = f"{printable(self._tokenizer._decode_with_special(ids[0]))} [[{printable(examples[0].label)}]]"
        say(f"{examples[0].place}, as the model sees it, with what is scored between [[ and ]]:\n{shown}")

        choose_batch_size(self._settings, len(examples), MAX_BATCH_SIZE)
        metrics = {"accuracy": lambda model: class_score(log_probabilities(model, valid_ids), true).accuracy}
        return Data(self._batches(ids, class_ids(examples, labels)), self._batches(valid_ids, true)(0), metrics)

    def _batches(self, sequences: Ragged, classes: list[int]) -> ExampleBatches:
        def batch(chosen: list[int]) -> Batch:
            ids = sequences.padded(np.array(chosen))
            return Batch((ids, np.array([classes[i] for i in chosen]), ids >= 0), len(chosen))

        data = self._settings["data"]
        seed = self._settings["training"]["seed"]
        return ExampleBatches(sequences.lengths.tolist(), batch, data["batch_size"], data["batch_tokens"], seed)

    def save(self, folder: Path) -> None:
        self.result().save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def result(self) -> Classifier:
        return Classifier(self.model, self._tokenizer)
