import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.data.batches import cuts
from fastseq.data.examples import batch_of
from fastseq.data.lines import checked_lines
from fastseq.data.records import Rows, read_records
from fastseq.data.running_text import TextBatches, mapped_ids, read_chunks, unknown_share
from fastseq.files import StrPath
from fastseq.generation.sampling import sample_stream
from fastseq.layers.state import is_stateful, own_state
from fastseq.tasks.language.architectures import Model
from fastseq.tasks.language.folders import LONGEST_WINDOW, open_model, save_folder
from fastseq.tasks.language.rows import fitted_rows, maker_for
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.tokenizer import LEARNED, Tokenizer
from fastseq.training.report import as_text
from fastseq.training.steps import finite, inferring, summed_loss
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

DEFAULT_TOKENS = 100
DEFAULT_TIME_SIZE = 64  # for a model whose context has no limit
SCORED_AT_ONCE = 2048  # tokens
SHORTEST_LANE = 5000  # tokens. A model with a state starts each lane without one.


class TextScore(NamedTuple):
    loss: float  # nats a token
    perplexity: float
    tokens: int
    unknown: float  # the share of them that the vocabulary lacks
    window: int | None  # a model with no state sees no further back

    def __str__(self) -> str:
        line = f"loss {as_text(self.loss, 4)}, perplexity {self.perplexity:.2f}, over {self.tokens:,} tokens"
        line += f" in windows of {self.window:,}" if self.window else ""
        return f"{line}, {self.unknown:.1%} of them unknown" if self.unknown else line


class RowScore(NamedTuple):
    loss: float  # nats a scored token
    tokens: int
    rows: int
    left_out: int  # rows that were too long

    def __str__(self) -> str:
        line = f"loss {as_text(self.loss, 4)}, over {self.tokens:,} scored tokens in {self.rows:,} rows"
        return f"{line}; {self.left_out:,} more were too long, so see --max-length" if self.left_out else line


def scoring_batches(model: Model, ids: Any, time_size: int) -> Any:
    lanes = SCORED_AT_ONCE // time_size
    if is_stateful(model):
        lanes = min(lanes, len(ids) // SHORTEST_LANE)
    return TextBatches(ids, max(lanes, 1), time_size).once()


def _vocab_size(model: Any) -> int:
    """A model of a user's own need not say; its table then comes first, as in the book."""
    return model.vocab_size if hasattr(model, "vocab_size") else len(model.params[0])


class TextGenerator:
    """A language model and its `Tokenizer`. `time_size` is how many tokens are scored together in evaluation."""

    def __init__(self, model: Model, tokenizer: Tokenizer, time_size: int | None = None) -> None:
        if len(tokenizer) > _vocab_size(model):
            raise ValueError(f"the tokenizer has {len(tokenizer):,} tokens, but the model {_vocab_size(model):,}")
        self.model, self.tokenizer = model, tokenizer
        longest = getattr(model, "max_len", None) or DEFAULT_TIME_SIZE
        self.time_size = min(longest, LONGEST_WINDOW) if time_size is None else time_size

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Opens one of fastseq's folders, or a checkpoint by its folder or Hugging Face name."""
        move = mover(device)
        opened = open_model(name_or_folder, revision, weights)
        return cls(move(opened.model), opened.tokenizer, opened.settings["text"]["time_size"])

    def save(self, folder: StrPath) -> None:
        """Writes one of fastseq's model folders, which `load` and the commands open."""
        save_folder(folder, self.model, self.tokenizer, self.time_size)

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that they open, and `transformers` too."""
        if not hasattr(self.model, "save_pretrained"):
            raise ValueError(
                f"transformers has no class for a {type(self.model).__name__}; a gpt or a llama can go out"
            )
        if getattr(self.model, "model_type", None) == "qwen2" and LEARNED in self.tokenizer._config:
            raise ValueError(
                "transformers gives any 'qwen2' Qwen's tokenizer, not this one; train a 'llama' or 'qwen3'"
            )
        self.model.save_pretrained(folder, generation=self._usual_options())
        self.tokenizer._for_prompts().save_pretrained(folder)

    def _usual_options(self) -> dict[str, Any]:
        """Those of `sample_stream` that the model and its tokenizer ask for."""
        options = {"skip_ids": self.tokenizer._unused_marks(), **(getattr(self.model, "generation", None) or {})}
        ends = [*np.ravel([] if options.get("end_id") is None else options["end_id"]).tolist(), self.tokenizer.end_id]
        return options | {"end_id": list(dict.fromkeys(ends))}

    def _drawing_options(self) -> dict[str, Any]:
        """Those, with no row of the table that is no token's."""
        usual = self._usual_options()
        return usual | {"skip_ids": [*usual["skip_ids"], *range(len(self.tokenizer), _vocab_size(self.model))]}

    def _pieces(self, prompts: list[str], max_tokens: int, options: dict[str, Any]) -> Iterator[tuple[int, str]]:
        tokenizer = self.tokenizer
        usual = self._drawing_options()
        if usual.get("temperature") == 0 and ("top_k" in options or "top_p" in options):  # which ask for sampling
            del usual["temperature"]
        # A mark stands between documents, unless the model has never seen it.
        marks = [i for i in (tokenizer.start_id, tokenizer.end_id) if i not in usual["skip_ids"]]
        opening = marks[:1] or tokenizer.encode("\n")
        lead = tokenizer._prompt_marks()
        encoded = tokenizer._encoded(prompts, options.pop("special", False))
        texts = [(ids if ids[: len(lead)] == lead else lead + ids) or opening for ids in encoded]
        drawn = sample_stream(self.model, texts, max_tokens, **usual | options)
        streams = [TextStream(tokenizer, ids) for ids in texts]
        unprinted = [] if "end_id" in options else usual["end_id"]
        return ((i, piece) for i, chosen in drawn if chosen not in unprinted and (piece := streams[i].add(chosen)))

    def stream(self, prompt: str = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> Iterator[str]:
        """The text after the prompt, in whole characters, as it is drawn.

        The options are those of `sample_stream`, and `special`, with which a mark that the prompt spells is that mark.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a string, not {type(prompt).__name__}")
        return (piece for _, piece in self._pieces(checked_lines("prompt", [prompt]), max_tokens, options))

    def generate(self, prompt: str = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> str:
        """All that `stream` gives."""
        with inferring(self.model):
            return "".join(self.stream(prompt, max_tokens, **options))

    def generate_batch(self, prompts: Iterable[str], max_tokens: int = DEFAULT_TOKENS, **options: Any) -> list[str]:
        """`generate` for prompts of any lengths at once."""
        prompts = checked_lines("prompts", prompts)
        pieces: list[list[str]] = [[] for _ in prompts]
        with inferring(self.model):
            for i, piece in self._pieces(prompts, max_tokens, options):
                pieces[i].append(piece)
        return ["".join(some) for some in pieces]

    def evaluate(
        self, path: StrPath, encoding: str = "utf-8", mem_len: int | None = None, *, special: bool = False
    ) -> TextScore:
        """How well every token of a text file but the first is predicted. `mem_len` is for a `TransformerXL`."""
        model: Any = self.model
        if mem_len is not None and not hasattr(model, "mem_len"):
            raise ValueError(f"mem_len is for a TransformerXL, but the model is a {type(model).__name__}")
        ids = mapped_ids(read_chunks(path, encoding), self.tokenizer, special=special)
        if len(ids) < 2:
            raise ValueError(f"{path} is empty, or has only one token")
        steps = min(checks.whole_number("time_size", self.time_size, 1), len(ids) - 1)
        usual = getattr(model, "mem_len", None)
        try:
            if mem_len is not None:
                model.mem_len = mem_len
            with own_state(model):
                total, tokens = summed_loss(model, scoring_batches(model, ids, steps))
        finally:
            if mem_len is not None:
                model.mem_len = usual
        loss = finite("loss", total / tokens)
        perplexity = math.exp(loss) if loss < 700 else math.inf
        window = None if is_stateful(model) else steps
        return TextScore(loss, perplexity, tokens, unknown_share(ids, self.tokenizer), window)

    def evaluate_rows(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        chat: bool = False,
        special: bool = False,
        max_length: int | None = None,
    ) -> RowScore:
        """How well the answers of a file, or of dicts, are predicted. They are read as `finetune` reads them."""
        if is_stateful(self.model):
            raise ValueError(f"a {type(self.model).__name__} carries a state from row to row, so it scores only text")
        longest = self.model.max_len or LONGEST_WINDOW
        limit = checks.whole_number("max_length", max_length or min(longest, LONGEST_WINDOW), 1, longest)
        fitted = fitted_rows(read_records(rows, encoding), maker_for(self, chat, special), limit)
        examples = sorted((example for row in fitted.rows for example in row), key=lambda example: len(example.ids))
        lengths = np.array([len(example.ids) for example in examples])
        total, tokens = summed_loss(self.model, (batch_of(examples[cut]) for cut in cuts(lengths, SCORED_AT_ONCE)))
        return RowScore(finite("loss", total / tokens), tokens, len(fitted.rows), fitted.left_out)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
