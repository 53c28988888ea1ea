import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from fastseq import checks
from fastseq.data.lines import checked_lines
from fastseq.data.running_text import TextBatches, mapped_ids, read_chunks, unknown_share
from fastseq.data.tokenizer import TextStream, Tokenizer
from fastseq.decoding.sampling import sample_stream
from fastseq.files import StrPath
from fastseq.models.bases.state import own_state
from fastseq.models.gpt import GPT, options_of
from fastseq.models.transformer_xl import TransformerXL
from fastseq.tasks.language.architectures import KEYS, TASK, Model, batch_shape, build_model
from fastseq.tasks.language.presets import ADDED
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import CONFIG, load_tokenizer, read_config, trusting_config
from fastseq.training.settings import Settings, with_added
from fastseq.training.steps import finite, inferring, summed_loss
from fastseq.weights import hub
from fastseq.weights.moving import Device, mover

DEFAULT_TOKENS = 100
DEFAULT_TIME_SIZE = 64  # for a model whose context has no limit
SCORED_AT_ONCE = 2048  # tokens
SHORTEST_LANE = 5000  # tokens. A model with a state starts each lane without one.


class TextScore(NamedTuple):
    loss: float  # nats a token
    perplexity: float
    tokens: int
    unknown: float  # the share of them that the vocabulary lacks
    window: int | None  # a GPT sees no further back

    def __str__(self) -> str:
        line = f"loss {self.loss:.4f}, perplexity {self.perplexity:.2f}, over {self.tokens:,} tokens"
        line += f" in windows of {self.window:,}" if self.window else ""
        return f"{line}, {self.unknown:.1%} of them unknown" if self.unknown else line


def scoring_batches(model: Model, ids: Any, time_size: int) -> Any:
    lanes = SCORED_AT_ONCE // time_size
    if not isinstance(model, GPT):
        lanes = min(lanes, len(ids) // SHORTEST_LANE)
    return TextBatches(ids, max(lanes, 1), time_size).once()


def _vocab_size(model: Any) -> int:
    """A model of a user's own need not say; its table then comes first, as in the book."""
    return model.vocab_size if hasattr(model, "vocab_size") else len(model.params[0])


class OpenedModel(NamedTuple):
    model: Model
    tokenizer: Tokenizer
    settings: Settings


def open_model(name: StrPath) -> OpenedModel:
    """From one of fastseq's folders or a GPT-2 checkpoint, with its [text] and [model] settings."""
    if "format" not in hub.read_json(hub.get(name, CONFIG)):
        model: Model = GPT.from_pretrained(name)
        options = options_of(name)
        text = {"tokenizer": "pretrained", "vocab_size": options.pop("vocab_size"), "time_size": model.max_len}
        return OpenedModel(model, Tokenizer.from_pretrained(name), {"text": text, "model": {"arch": "gpt", **options}})
    folder = Path(name)
    config = with_added(read_config(folder, TASK), ADDED)
    tokenizer = load_tokenizer(folder)
    with trusting_config(folder) as most_weights:
        model = build_model(config, config.get("vocab_size"), 0, most_weights, init_std=0)
        batch_shape(config["text"], model)
    model.load_params(folder / WEIGHTS)
    options = {key: config["model"].get(key) for key in ("arch", *KEYS[config["model"]["arch"]])}
    if isinstance(model, GPT):
        options["max_len"] = model.max_len
    return OpenedModel(model, tokenizer, {"text": config["text"], "model": options})


class TextGenerator:
    """A language model and its `Tokenizer`. `time_size` is how many tokens are scored together in evaluation."""

    def __init__(self, model: Model, tokenizer: Tokenizer, time_size: int | None = None) -> None:
        if len(tokenizer) > _vocab_size(model):
            raise ValueError(f"the tokenizer has {len(tokenizer):,} tokens, but the model {_vocab_size(model):,}")
        self.model, self.tokenizer = model, tokenizer
        longest = getattr(model, "max_len", None) or DEFAULT_TIME_SIZE
        self.time_size = longest if time_size is None else time_size

    @classmethod
    def load(cls, name_or_folder: StrPath, device: Device = "cpu") -> Self:
        """Opens a folder that `fastseq train lm` wrote, or a GPT-2 checkpoint by its folder or Hugging Face name."""
        move, (model, tokenizer, settings) = mover(device), open_model(name_or_folder)
        return cls(move(model), tokenizer, settings["text"]["time_size"])

    def _pieces(self, prompts: list[str], max_tokens: int, options: dict[str, Any]) -> Iterator[tuple[int, str]]:
        tokenizer = self.tokenizer
        start, end = tokenizer.start_id, tokenizer.end_id
        # GPT-2 has one mark, which stands between documents. A vocabulary learned here has two that are never used.
        opening, unused = ([start], []) if start == end else (tokenizer.encode("\n"), [start, end])
        texts = [ids or opening for ids in tokenizer.encode_batch(prompts)]
        skipped = [*unused, *range(len(tokenizer), _vocab_size(self.model))]
        options = {"end_id": end, "skip_ids": skipped, **options}
        drawn = sample_stream(self.model, texts, max_tokens, **options)
        streams = [TextStream(tokenizer, ids) for ids in texts]
        return ((i, piece) for i, chosen in drawn if (piece := streams[i].add(chosen)))

    def stream(self, prompt: str = "", max_tokens: int = DEFAULT_TOKENS, **options: Any) -> Iterator[str]:
        """The text after the prompt, in whole characters, as it is drawn. The options are those of `sample_stream`."""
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

    def evaluate(self, path: StrPath, encoding: str = "utf-8", mem_len: int | None = None) -> TextScore:
        """How well every token of a text file but the first is predicted. `mem_len` is for a `TransformerXL`."""
        model: Any = self.model
        if mem_len is not None and not isinstance(model, TransformerXL):
            raise ValueError(f"mem_len is for a TransformerXL, but the model is a {type(model).__name__}")
        ids = mapped_ids(read_chunks(path, encoding), self.tokenizer)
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
        perplexity, window = math.exp(loss) if loss < 700 else math.inf, steps if isinstance(model, GPT) else None
        return TextScore(loss, perplexity, tokens, unknown_share(ids, self.tokenizer), window)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
