"""What `finetune` needs of a kind of model and its rows."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from fastseq.backends.contract import Array
from fastseq.data.records import Record
from fastseq.data.running_text import unknown_share
from fastseq.io import hub
from fastseq.tasks.finetuning.batches import Batches, RowBatches
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.settings import Settings

Say = Callable[[str], None]
LONGEST_SHOWN = 400  # characters, of each stretch of an example


class Files(NamedTuple):
    train: Sequence[Record]
    valid: Sequence[Record] | None
    on_error: Callable[[Exception], None] | None = None  # gets the fault of each picture that is left out


class Data(NamedTuple):
    batches: RowBatches
    valid: Batches
    metrics: Mapping[str, Callable[[Any], float]]


class Job(Protocol):
    defaults: ClassVar[Settings]
    epochs: ClassVar[int]  # by default
    model: Any

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        """Loads the model."""

    def data(self, say: Say) -> Data:
        """Checks every row, says what became of them, and shows one."""

    def unfreeze_new_parts(self) -> None:
        """Those that the base model lacks, and that LoRA alone would leave untrained."""

    def save(self, folder: Path) -> None:
        """The whole model, with its tokenizer."""

    def save_beside_adapter(self, folder: Path) -> None: ...

    def result(self) -> Any: ...


def printable(text: str) -> str:
    """For a terminal, on which a row's text must stay text. The middle of a long one is left out."""
    if len(text) > LONGEST_SHOWN:
        text = f"{text[: LONGEST_SHOWN // 2]} ... {text[-LONGEST_SHOWN // 2 :]}"
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c != "\n" else c for c in text)


def say_unknown(ids: Array, tokenizer: Tokenizer, say: Say) -> None:
    if (share := unknown_share(ids, tokenizer)) >= 0.005:
        say(
            f"{share:.1%} of the tokens are unknown to this model; choose one for their language, or a multilingual one"
        )


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
