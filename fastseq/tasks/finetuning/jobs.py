"""The interface that `finetune` needs for each kind of model and its data."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from fastseq.backends.contract import Array
from fastseq.data.records import Record
from fastseq.data.running_text import unknown_fraction
from fastseq.io import hub
from fastseq.tasks.finetuning.batches import Batches, ExampleBatches
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.settings import Settings

Say = Callable[[str], None]
LONGEST_SHOWN = 400  # characters that are printed of each span of an example


class Files(NamedTuple):
    train: Sequence[Record]
    valid: Sequence[Record] | None
    on_error: Callable[[Exception], None] | None = None  # called with the error of each skipped image


class Data(NamedTuple):
    batches: ExampleBatches
    valid: Batches
    metrics: Mapping[str, Callable[[Any], float]]


class Job(Protocol):
    defaults: ClassVar[Settings]
    epochs: ClassVar[int]  # the default number of epochs
    model: Any

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        """Loads the model."""

    def data(self, say: Say) -> Data:
        """Checks every example, reports how many were kept, truncated or skipped, and prints one."""

    def save(self, folder: Path) -> None:
        """Saves the whole model with its tokenizer."""

    def save_beside_adapter(self, folder: Path) -> None: ...

    def result(self) -> Any: ...


def printable(text: str) -> str:
    """Escapes control characters so that a terminal shows them as text, and omits the middle of a long text."""
    if len(text) > LONGEST_SHOWN:
        text = f"{text[: LONGEST_SHOWN // 2]} ... {text[-LONGEST_SHOWN // 2 :]}"
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c != "\n" else c for c in text)


def report_unknown_tokens(ids: Array, tokenizer: Tokenizer, say: Say) -> None:
    if (share := unknown_fraction(ids, tokenizer)) >= 0.005:
        say(
            f"{share:.1%} of the tokens are unknown to this model; choose one for their language, or a multilingual one"
        )


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
