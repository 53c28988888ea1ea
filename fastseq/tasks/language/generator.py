import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.data.batches import cuts
from fastseq.data.examples import batch_of
from fastseq.data.lines import checked_lines
from fastseq.data.records import Rows, read_records
from fastseq.data.running_text import TextBatches, mapped_ids, read_chunks, unknown_fraction
from fastseq.files import StrPath
from fastseq.generation.sampling import sample_stream
from fastseq.layers.state import is_stateful, own_state
from fastseq.tasks.language.architectures import Model
from fastseq.tasks.language.examples import fit_to_context, maker_for
from fastseq.tasks.language.folders import LONGEST_WINDOW, open_model, save_folder
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.tokenizer import LEARNED, Tokenizer
from fastseq.training.report import as_text
from fastseq.training.steps import finite, inferring, summed_loss
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights

DEFAULT_TOKENS = 100
DEFAULT_TIME_SIZE = 64  # for a model whose context has no limit
EVAL_BATCH_TOKENS = 2048  # tokens per evaluation batch
MIN_STREAM_TOKENS = 5000  # tokens per parallel stream of text. A stateful model starts each stream with no state.


class TextScore(NamedTuple):
    loss: float  # nats per token
    perplexity: float
    tokens: int
    unknown: float  # the fraction of the tokens that the vocabulary lacks
    window: int | None  # the most tokens of context that a stateless model sees

    def __str__(self) -> str:
        line = f"loss {as_text(self.loss, 4)}, perplexity {self.perplexity:.2f}, over {self.tokens:,} tokens"
        line += f" in windows of {self.window:,}" if self.window else ""
        return f"{line}, {self.unknown:.1%} of them unknown" if self.unknown else line


class RowScore(NamedTuple):
    loss: float  # nats per scored token
    tokens: int
    rows: int
    left_out: int  # the number of examples that were too long

    def __str__(self) -> str:
        line = f"loss {as_text(self.loss, 4)}, over {self.tokens:,} scored tokens in {self.rows:,} rows"
        return f"{line}; {self.left_out:,} more were too long, so see --max-length" if self.left_out else line


def scoring_batches(model: Model, ids: Any, time_size: int) -> Any:
    streams = EVAL_BATCH_TOKENS // time_size
    if is_stateful(model):
        streams = min(streams, len(ids) // MIN_STREAM_TOKENS)
    return TextBatches(ids, max(streams, 1), time_size).once()


def _vocab_size(model: Any) -> int:
    """A custom model may lack `vocab_size`. Its embedding matrix is then its first parameter, as in the book."""
    return model.vocab_size if hasattr(model, "vocab_size") else len(model.params[0])


class TextGenerator:
    """A language model and its `Tokenizer`. `time_size` is the sequence length used in evaluation."""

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
        """Loads a fastseq model folder, or a checkpoint by its folder or Hugging Face name."""
        move = mover(device)
        opened = open_model(name_or_folder, revision, weights)
        return cls(move(opened.model), opened.tokenizer, opened.settings["text"]["time_size"])

    def save(self, folder: StrPath) -> None:
        """Writes a fastseq model folder, which `load` and the commands open."""
        save_folder(folder, self.model, self.tokenizer, self.time_size)

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load`, the commands and `transformers` open."""
        if not hasattr(self.model, "save_pretrained"):
            raise ValueError(
                f"transformers has no class for a {type(self.model).__name__}; only a gpt or a llama can be exported"
            )
        if getattr(self.model, "model_type", None) == "qwen2" and LEARNED in self.tokenizer._config:
            raise ValueError(
                "transformers loads any 'qwen2' with Qwen's tokenizer, not this one; train a 'llama' or 'qwen3'"
            )
        self.model.save_pretrained(folder, generation=self._default_options())
        self.tokenizer._for_prompts().save_pretrained(folder)

    def _default_options(self) -> dict[str, Any]:
        """Returns the `sample_stream` options that the model and its tokenizer specify."""
        options = {"skip_ids": self.tokenizer._unseen_special_ids(), **(getattr(self.model, "generation", None) or {})}
        ends = [*np.ravel([] if options.get("end_id") is None else options["end_id"]).tolist(), self.tokenizer.end_id]
        return options | {"end_id": list(dict.fromkeys(ends))}

    def _sampling_options(self) -> dict[str, Any]:
        """Returns the default options, and also skips the rows of the embedding matrix that have no token."""
        defaults = self._default_options()
        return defaults | {"skip_ids": [*defaults["skip_ids"], *range(len(self.tokenizer), _vocab_size(self.model))]}

    def _pieces(self, prompts: list[str], max_tokens: int, options: dict[str, Any]) -> Iterator[tuple[int, str]]:
        tokenizer = self.tokenizer
        defaults = self._sampling_options()
        if defaults.get("temperature") == 0 and ("top_k" in options or "top_p" in options):  # these imply sampling
            del defaults["temperature"]
        # An empty prompt becomes the special token that separates documents, unless the model has never seen it.
        separators = [i for i in (tokenizer.start_id, tokenizer.end_id) if i not in defaults["skip_ids"]]
        opening = separators[:1] or tokenizer.encode("\n")
        prefix = tokenizer._prompt_prefix_ids()
        encoded = tokenizer._encoded(prompts, options.pop("special", False))
        texts = [(ids if ids[: len(prefix)] == prefix else prefix + ids) or opening for ids in encoded]
        sampled = sample_stream(self.model, texts, max_tokens, **defaults | options)
        streams = [TextStream(tokenizer, ids) for ids in texts]
        unprinted = [] if "end_id" in options else defaults["end_id"]
        return ((i, piece) for i, chosen in sampled if chosen not in unprinted and (piece := streams[i].add(chosen)))

    def stream(self, prompt: str = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> Iterator[str]:
        """Yields the text after the prompt, in whole characters, as it is generated.

        The options are those of `sample_stream`, and `special`, which recognises special tokens in the prompt.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a string, not {type(prompt).__name__}")
        return (piece for _, piece in self._pieces(checked_lines("prompt", [prompt]), max_tokens, options))

    def generate(self, prompt: str = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> str:
        """Returns the whole output of `stream` as one string."""
        with inferring(self.model):
            return "".join(self.stream(prompt, max_tokens, **options))

    def generate_batch(self, prompts: Iterable[str], max_tokens: int = DEFAULT_TOKENS, **options: Any) -> list[str]:
        """Runs `generate` on a batch of prompts, which may differ in length."""
        prompts = checked_lines("prompts", prompts)
        pieces: list[list[str]] = [[] for _ in prompts]
        with inferring(self.model):
            for i, piece in self._pieces(prompts, max_tokens, options):
                pieces[i].append(piece)
        return ["".join(some) for some in pieces]

    def evaluate(
        self, path: StrPath, encoding: str = "utf-8", mem_len: int | None = None, *, special: bool = False
    ) -> TextScore:
        """Measures the loss on every token of a text file except the first. `mem_len` is for a `TransformerXL`."""
        model: Any = self.model
        if mem_len is not None and not hasattr(model, "mem_len"):
            raise ValueError(f"mem_len is for a TransformerXL, but the model is a {type(model).__name__}")
        ids = mapped_ids(read_chunks(path, encoding), self.tokenizer, special=special)
        if len(ids) < 2:
            raise ValueError(f"{path} is empty, or has only one token")
        steps = min(checks.whole_number("time_size", self.time_size, 1), len(ids) - 1)
        original = getattr(model, "mem_len", None)
        try:
            if mem_len is not None:
                model.mem_len = mem_len
            with own_state(model):
                total, tokens = summed_loss(model, scoring_batches(model, ids, steps))
        finally:
            if mem_len is not None:
                model.mem_len = original
        loss = finite("loss", total / tokens)
        perplexity = math.exp(loss) if loss < 700 else math.inf
        window = None if is_stateful(model) else steps
        return TextScore(loss, perplexity, tokens, unknown_fraction(ids, self.tokenizer), window)

    def evaluate_rows(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        chat: bool = False,
        special: bool = False,
        max_length: int | None = None,
    ) -> RowScore:
        """Measures the loss on the answers in a file or in dicts, which are read as `finetune` reads them."""
        if is_stateful(self.model):
            raise ValueError(f"a {type(self.model).__name__} carries a state between sequences, so it needs plain text")
        longest = self.model.max_len or LONGEST_WINDOW
        limit = checks.whole_number("max_length", max_length or min(longest, LONGEST_WINDOW), 1, longest)
        fitted = fit_to_context(read_records(rows, encoding), maker_for(self, chat, special), limit)
        examples = sorted(
            (example for group in fitted.groups for example in group), key=lambda example: len(example.ids)
        )
        lengths = np.array([len(example.ids) for example in examples])
        total, tokens = summed_loss(self.model, (batch_of(examples[cut]) for cut in cuts(lengths, EVAL_BATCH_TOKENS)))
        return RowScore(finite("loss", total / tokens), tokens, len(fitted.groups), fitted.left_out)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
