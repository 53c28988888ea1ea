"""Classifies texts by labels that the model never trained on, by asking a model for natural language inference."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.batches import in_chunks
from fastseq.data.lines import checked_lines
from fastseq.files import StrPath
from fastseq.io.checkpoint import Checkpoint
from fastseq.tasks.classification.classifier import Classifier
from fastseq.tasks.encoding import LINES_AT_ONCE, class_names, encode_with_each, sequence_logits
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import Weights

TEMPLATE = "This example is {}."


def _inference_classes(names: list[str]) -> tuple[int, int]:
    """Return the ids of entailment and of contradiction. With two classes, the second may have any name."""
    entailment, contradiction = (
        next((i for i, name in enumerate(names) if name.lower().startswith(start)), None)
        for start in ("entail", "contradict")
    )
    if entailment is None or len(names) < 2:
        raise ValueError(
            "labels of your own need a model for natural language inference, such as facebook/bart-large-mnli, "
            f"but this one has no class named 'entailment' among {names[:10]}"
        )
    if contradiction is None and len(names) > 2:
        raise ValueError(f"the model has a class for entailment, but none named 'contradiction' among {names[:10]}")
    return entailment, 1 - entailment if contradiction is None else contradiction


class ZeroShotClassifier(Classifier):
    """Classify texts by labels of your choice, without training.

    Each label is put into a sentence, and a model for natural language inference (NLI) judges whether the text entails
    that sentence. The model therefore runs once for each text and label. The methods are those of a `Classifier`.

    Parameters
    ----------
    model : EncoderModel
        A sequence classifier with a class whose name begins with "entail", such as facebook/bart-large-mnli.
    tokenizer : Tokenizer
    labels : list of str
        The labels to choose from.
    template : str, default "This example is {}."
        The sentence. Each ``{}`` in it is replaced with the label.
    multi_label : bool, default False
        If true, each label has a probability of its own: that of entailment against contradiction. A single label
        always does. Otherwise the probabilities are a softmax over the labels' entailment logits.

    Notes
    -----
    A text that is too long is truncated, with a `TextWarning`, to leave room for the whole sentence.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        labels: Iterable[str],
        template: str = TEMPLATE,
        multi_label: bool = False,
    ) -> None:
        self._labels = checked_lines("labels", labels)
        if not self._labels or not all(map(str.strip, self._labels)) or len(set(self._labels)) < len(self._labels):
            raise ValueError(f"labels must be one or more different names, none of them blank, not {self._labels[:10]}")
        if "{}" not in checked_lines("template", [template])[0]:
            raise ValueError(f"the template {template!r} has no {{}} to put each label in")
        super().__init__(model, tokenizer)
        self._entailment, self._contradiction = _inference_classes(class_names(model))
        self._sentences = [template.replace("{}", label) for label in self._labels]
        self._is_multi_label = checks.flag("multi_label", multi_label)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        name_or_folder: StrPath | Checkpoint,
        device: Device = "cpu",
        *,
        labels: Iterable[str],
        template: str = TEMPLATE,
        multi_label: bool = False,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Load a model as `Classifier.load` does, and give it the `labels`, `template` and `multi_label` above."""
        plain = Classifier.load(name_or_folder, device, revision=revision, weights=weights)
        return cls(plain._model, plain.tokenizer, labels, template, multi_label)

    @property
    def labels(self) -> list[str]:
        """The labels to choose from, in the order in which they were given."""
        return list(self._labels)

    @property
    def is_multi_label(self) -> bool:
        """Whether each label has a probability of its own."""
        return self._is_multi_label

    @property
    def reads_pairs(self) -> bool:
        """False, since the second text of each pair is made from a label."""
        return False

    def _stage(self, staging: Path, **config: object) -> None:
        raise ValueError("a model folder cannot store zero-shot labels; save the model with Classifier instead")

    def _logits(self, lines: list[str], pairs: list[str] | None, places: Sequence[str] = ()) -> Array:
        if pairs is not None:
            raise ValueError("a zero-shot classifier reads single texts, but was given pairs")
        count = len(self._sentences)
        logits = np.empty((len(lines), count), np.float32)
        for rows in in_chunks(range(len(lines)), max(LINES_AT_ONCE // count, 1)):
            some = slice(rows[0], rows[-1] + 1)
            encoded = encode_with_each(self.tokenizer, lines[some], self._sentences, self.max_length, places[some])
            found = sequence_logits(self._model, *encoded).reshape(len(rows), count, -1)
            logits[some] = found[..., self._entailment]
            if self._is_multi_label or count == 1:  # the sigmoid of this difference is a softmax over the two
                logits[some] -= found[..., self._contradiction]
        return logits
