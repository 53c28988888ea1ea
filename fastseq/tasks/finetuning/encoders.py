"""Fine-tuning an encoder to give texts their labels."""

from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fastseq.data.batches import Batch, Ragged
from fastseq.data.labelled import Labelled, choose_columns, class_ids, labelled_rows, labels_of
from fastseq.io import hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.registry import FAMILIES
from fastseq.tasks.classification.classifier import Classifier, class_score, encoded_rows, log_probabilities
from fastseq.tasks.finetuning.batches import RowBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of, printable, say_unknown
from fastseq.tasks.finetuning.settings import FOR_ENCODERS, choose_batch_size, choose_for_model
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.settings import Settings

MOST_HELD_OUT = 1000
MOST_ROWS = 32  # in a batch, by default
MOST_LABELS = 100_000


class EncoderJob:
    defaults: ClassVar[Settings] = FOR_ENCODERS
    epochs: ClassVar[int] = 6

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        data = settings["data"]
        if {"messages", "completion"} & set(files.train[0].fields) and data["label_column"] is None:
            raise ValueError(f"{base.name} is an encoder, which learns labels; chats need a language model")
        columns = choose_columns(files.train[0], data["text_column"], data["label_column"])
        data |= {"text_column": columns.text, "label_column": columns.label}
        self._rows = labelled_rows(files.train, columns)
        self._valid_rows = None if files.valid is None else labelled_rows(files.valid, columns)
        self._settings = settings
        labels = labels_of(self._rows)
        if len(labels) < 2:
            raise ValueError(f"every row has the label {labels[0]!r}, but a classifier needs two at least")
        if len(labels) > MOST_LABELS or (len(labels) == len(self._rows) and files.valid is None):
            raise ValueError(f"the column {columns.label!r} has {len(labels):,} different values; is it the label?")

        checkpoint = Checkpoint(base, weights=settings["model"]["weights"])
        self._tokenizer = Tokenizer.from_pretrained(base)
        family: Any = FAMILIES[checkpoint.model_type(list(FAMILIES))]
        self.model: Any = family.from_pretrained(checkpoint, "sequence", len(labels))
        if sorted(self.model.labels or ()) != sorted(labels):  # or else its head knows them, in its own order
            self.model.labels = labels
        choose_for_model(settings, self.model.architecture(), self.model.max_len)
        self._tokenizer._config["model_max_length"] = data["max_length"]  # so that it is used as it was trained

    def _encoded(self, rows: list[Labelled], say: Say) -> Ragged:
        data = self._settings["data"]
        encoded = encoded_rows(self._tokenizer, [row.text for row in rows], data["max_length"])
        full = [rows[i] for i in np.flatnonzero(encoded.lengths == data["max_length"])]
        longer = encoded_rows(self._tokenizer, [row.text for row in full], data["max_length"] + 1).lengths
        if cut := [row for row, length in zip(full, longer, strict=True) if length > data["max_length"]]:
            say(f"cut {count_of(len(cut), 'row')} to the first {data['max_length']:,} tokens, such as {cut[0].place}")
        return encoded

    def data(self, say: Say) -> Data:
        rows = self._rows
        valid_rows = self._valid_rows
        labels = self.model.labels
        if valid_rows is None:
            rows, valid_rows = hold_out(rows, MOST_HELD_OUT, [row.label for row in rows])
            say(f"no validation file was given, so {count_of(len(valid_rows), 'row')} will be held out")
        true = class_ids(valid_rows, labels)
        ids = self._encoded(rows, say)
        valid_ids = self._encoded(valid_rows, say)
        counts = Counter(row.label for row in rows).most_common()
        say(f"{count_of(len(rows), 'row')} to train on, with {len(labels):,} labels")
        say(
            f"{counts[0][0]!r} has the most rows, {counts[0][1]:,}, and {counts[-1][0]!r} the fewest, {counts[-1][1]:,}"
        )
        say_unknown(ids.ids, self._tokenizer, say)
        folded = Counter(label.casefold() for label in labels)
        if alike := [label for label in labels if folded[label.casefold()] > 1]:
            say(f"labels that differ only in case count as different: {', '.join(map(repr, alike[:6]))}")
        shown = f"{printable(self._tokenizer._with_marks(ids[0]))} [[{printable(rows[0].label)}]]"
        say(f"{rows[0].place}, as the model sees it, with what is scored between [[ and ]]:\n{shown}")

        choose_batch_size(self._settings, len(rows), MOST_ROWS)
        metrics = {"accuracy": lambda model: class_score(log_probabilities(model, valid_ids), true).accuracy}
        return Data(self._batches(ids, class_ids(rows, labels)), self._batches(valid_ids, true)(0), metrics)

    def _batches(self, rows: Ragged, classes: list[int]) -> RowBatches:
        def batch(chosen: list[int]) -> Batch:
            ids = rows.padded(np.array(chosen))
            return Batch((ids, np.array([classes[i] for i in chosen]), ids >= 0), len(chosen))

        data = self._settings["data"]
        seed = self._settings["training"]["seed"]
        return RowBatches(rows.lengths.tolist(), batch, data["batch_size"], data["batch_tokens"], seed)

    def unfreeze_new_parts(self) -> None:
        self.model.head_layer.unfreeze()
        self.model.output_layer.unfreeze()

    def save(self, folder: Path) -> None:
        self.result().save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def result(self) -> Classifier:
        return Classifier(self.model, self._tokenizer)
