from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Ragged, cuts
from fastseq.data.lines import checked_lines, checked_pairs
from fastseq.data.metrics import UNSPACED, Score, bleu, chrf
from fastseq.extras import require
from fastseq.files import StrPath, write_json
from fastseq.generation.beam import STRONGEST_PENALTY, WIDEST_BEAM, beam_search
from fastseq.generation.search import greedy_search
from fastseq.io import hub
from fastseq.io.adapters import Adapter
from fastseq.io.checkpoint import Checkpoint
from fastseq.layers.modes import no_dropout
from fastseq.models.bases.comparing import refuse_changed
from fastseq.models.bases.pretrained import PretrainedModel
from fastseq.models.t5 import T5
from fastseq.models.transformer import Transformer
from fastseq.tasks.model_kinds import is_text_to_text
from fastseq.tasks.translation.settings import ADDED, TASK, build_model, checked_max_length
from fastseq.tokenizer.tokenizer import REPLACEMENT_CHAR, Tokenizer
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import CANNOT_DESCRIBE, load_tokenizer, read_config, save_model, trusting_config
from fastseq.training.settings import with_added
from fastseq.training.steps import inferring
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights, with_weights

DEFAULT_BEAM = 5
PRETRAINED_LENGTH = 512  # tokens, the length that T5 was trained on
PREFIX_FILE = "fastseq_prefix.json"
HORIZON = 1.5  # passed to beam_search for length penalties up to 1; docs/performance.md has the evidence
BATCH_TOKENS = 12000  # source tokens times the beam size
OUTPUT_RATIO, OUTPUT_EXTRA = 3, 20  # a translation has at most OUTPUT_RATIO * source tokens + OUTPUT_EXTRA tokens


def stripped(line: str) -> str:
    """Strips leading and trailing whitespace, which is not part of a sentence."""
    return line.strip()


def _joined(texts: list[str]) -> str:
    """Joins the texts with spaces, unless their script is written without spaces."""
    line = ""
    for text in texts:
        line += text if not line or UNSPACED.match(text) else f" {text}"
    return line


def _is_checkpoint(files: hub.ModelFiles) -> bool:
    return Adapter.in_place_of_model(files) is not None or "model_type" in files.json(hub.CONFIG)


def _is_a_t5(files: hub.ModelFiles) -> bool:
    """A name that cannot be found is more likely a mistyped folder than a missing checkpoint, so the error says so."""
    try:
        return is_text_to_text(files)
    except (ImportError, OSError) as error:
        raise FileNotFoundError(f"{files.name} is not a model folder, nor a T5 that can be loaded: {error}") from None


def _saved_prefix(files: hub.ModelFiles) -> str:
    saved = files.json(PREFIX_FILE) or {"version": 1, "prefix": ""}
    if saved.get("version") != 1 or not isinstance(saved.get("prefix"), str):
        raise ValueError(f"{PREFIX_FILE} of {files.name} is damaged, or needs a newer fastseq")
    return saved["prefix"]


class AttentionMap(NamedTuple):
    weights: Array  # (heads, T, S)
    source: list[str]
    target: list[str]


class Translator:
    """A `Transformer` or a `T5`, and its `Tokenizer`. Each source gets the `prefix` before it and EOS after it."""

    prefix = ""

    def __init__(self, model: Any, tokenizer: Tokenizer, max_length: int = 256, *, prefix: str = "") -> None:
        self.model, self.tokenizer = model, tokenizer
        self.prefix = checked_lines("prefix", [prefix])[0]
        self.max_length = checked_max_length({"max_length": max_length})

    @classmethod
    def load(
        cls,
        folder: StrPath | hub.ModelFiles,
        device: Device = "cpu",
        *,
        weights: Weights | None = None,
        prefix: str | None = None,
        revision: str | None = None,
    ) -> Self:
        """Loads a folder that `fastseq train translation` or `save` wrote, or a T5 by its folder or Hugging Face name.

        A T5 that was saved with a `prefix` uses that prefix by default.
        """
        move = mover(device)
        files = hub.files_of(folder, revision)
        if Path(files.name).is_dir() and not _is_checkpoint(files):
            translator = cls._from_folder(Path(files.name), weights)
        elif _is_a_t5(files):
            model = T5.from_pretrained(Checkpoint(files, weights=weights))
            translator = cls(model, Tokenizer.from_pretrained(files), PRETRAINED_LENGTH)
            prefix = _saved_prefix(files) if prefix is None else prefix
        else:
            raise ValueError(f"{files.name} is neither a T5 nor a folder that `fastseq train translation` wrote")
        translator.prefix = checked_lines("prefix", ["" if prefix is None else prefix])[0]
        move(translator.model)
        return translator

    @classmethod
    def _from_folder(cls, folder: Path, weights: Weights | None) -> Self:
        config = with_added(read_config(folder, TASK), ADDED)
        tokenizer = load_tokenizer(folder, config)
        with trusting_config(folder) as max_weights:
            model = build_model(len(tokenizer), config["model"], 0, max_weights)
            translator = cls(model, tokenizer, checked_max_length(config["text"]))
        model.load_params(folder / WEIGHTS)
        with_weights(model, weights, folder)
        return translator

    def save(self, folder: StrPath) -> None:
        """Writes a model folder, which `load` and the commands open."""
        if self._is_pretrained() or self.prefix:
            raise ValueError("a model folder cannot store a T5 or a prefix; save a T5 with save_pretrained")
        if self.model.vocab_size != len(self.tokenizer):
            raise ValueError(
                f"the tokenizer has {len(self.tokenizer):,} tokens, but the model {self.model.vocab_size:,}"
            )
        if not isinstance(self.model, Transformer):
            raise ValueError(f"{CANNOT_DESCRIBE} a {type(self.model).__name__}; use save_params")
        options = {name: value for name, value in self.model.architecture().items() if not name.endswith("vocab_size")}
        refuse_changed(self.model, build_model(len(self.tokenizer), options, 0), CANNOT_DESCRIBE)
        config = {"text": {"max_length": self.max_length}, "model": options}
        save_model(Path(folder), TASK, config, self.model, self.tokenizer)

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a T5's folder, which `load`, the commands and `transformers` open."""
        if not self._is_pretrained():
            raise ValueError(f"transformers has no class for this {type(self.model).__name__}; use save")
        self.model.save_pretrained(folder)
        self._save_tokenizer(folder)

    def _save_tokenizer(self, folder: StrPath) -> None:
        self.tokenizer.save_pretrained(folder)
        write_json(Path(folder) / PREFIX_FILE, {"version": 1, "prefix": self.prefix})

    def _is_pretrained(self) -> bool:
        return isinstance(self.model, PretrainedModel)

    def _start_id(self) -> int:
        return self.model.start_id if self._is_pretrained() else self.tokenizer.start_id

    def _prefix_ids(self) -> list[int]:
        return self.tokenizer.encode(self.prefix) if self.prefix else []

    def _skipped_ids(self) -> list[int]:
        """Returns the ids that search must skip. A T5's special tokens (including <unk>) and the unused rows of its
        embedding matrix decode to nothing, so choosing one would lose a word."""
        if not self._is_pretrained():
            return [self._start_id()]
        silent = {
            self._start_id(),
            *self.tokenizer._special_tokens.values(),
            *range(len(self.tokenizer), self.model.vocab_size),
        }
        return sorted(silent - {self.tokenizer.end_id})

    def _search(
        self, sources: list[list[int]], beam_size: int, length_penalty: float
    ) -> Iterator[tuple[int, list[int]]]:
        """Yields each source's index and its translation, shortest source first."""
        start, end = self._start_id(), self.tokenizer.end_id
        prefix = self._prefix_ids()
        skipped = self._skipped_ids()
        sequences = Ragged("sources", ([*prefix, *ids, end] for ids in sources))
        order = np.argsort(sequences.lengths, kind="stable")
        horizon = HORIZON if length_penalty <= 1 else None  # a stronger penalty lets long outputs win late
        rule: dict[str, Any] = {"ending": "transformers"} if self._is_pretrained() else {"horizon": horizon}
        for cut in cuts(sequences.lengths[order], BATCH_TOKENS // beam_size):
            chosen = order[cut]
            limits = np.minimum(OUTPUT_RATIO * sequences.lengths[chosen] + OUTPUT_EXTRA, 2 * self.max_length)
            task = self.model, sequences.padded(chosen, self.model.pad_id), start, end, limits
            if beam_size == 1:
                outputs = greedy_search(*task, skip_ids=skipped)
            else:
                found = beam_search(*task, beam_size=beam_size, length_penalty=length_penalty, skip_ids=skipped, **rule)
                outputs = [best.ids for (best,) in found]
            yield from zip(chosen.tolist(), outputs, strict=True)

    def translate(self, lines: Iterable[str], beam_size: int = DEFAULT_BEAM, length_penalty: float = 1.0) -> list[str]:
        """Returns one translation per line, and a blank line for a blank line. A `beam_size` of 1 is greedy search.

        A line of more than `max_length` tokens is translated in parts, so none of it is dropped.
        """
        beam_size = checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM)
        length_penalty = checks.number("length_penalty", length_penalty, 0, STRONGEST_PENALTY)
        encoded = self.tokenizer.encode_batch([stripped(line) for line in checked_lines("lines", lines)])
        parts = [(line, part) for line, ids in enumerate(encoded) for part in self._parts(ids)]
        results: list[list[str]] = [[] for _ in encoded]
        with inferring(self.model):
            translated = sorted(self._search([ids for _, ids in parts], beam_size, length_penalty))
        for part, ids in translated:
            text = self.tokenizer._without_stray_bytes(self.tokenizer.decode(ids))
            results[parts[part][0]] += text.splitlines()  # the model can generate line breaks too
        return [stripped(_joined(texts)) for texts in results]

    def _parts(self, ids: list[int]) -> Iterator[list[int]]:
        """Splits ids into parts of up to `max_length` tokens, between words if possible, or else between characters."""
        start = 0
        while len(ids) - start > self.max_length:
            ends = range(start + self.max_length, start, -1)
            between_words = (end for end in ends if self._begins_a_word(ids, end))
            between_characters = (
                end for end in ends if not self.tokenizer.decode(ids[start:end]).endswith(REPLACEMENT_CHAR)
            )
            end = next(chain(between_words, between_characters, ends[:1]))
            yield ids[start:end]
            start = end
        if ids:
            yield ids[start:]

    def _begins_a_word(self, ids: list[int], position: int) -> bool:
        before = self.tokenizer.decode(ids[position - 1 : position])
        return self.tokenizer.decode(ids[position - 1 : position + 1])[len(before) :].startswith(" ")

    def evaluate(
        self,
        sources: Iterable[str],
        references: Iterable[str],
        beam_size: int = DEFAULT_BEAM,
        length_penalty: float = 1.0,
        tokenize: str | None = None,
    ) -> tuple[Score, Score]:
        """Returns BLEU and chrF. `tokenize` is passed to `bleu`."""
        sources, references = checked_pairs(("sources", "references"), sources, references)
        require("sacrebleu")  # fail before translating if it is missing
        hypotheses = self.translate(sources, beam_size, length_penalty)
        return bleu(hypotheses, references, tokenize), chrf(hypotheses, references)

    def attention(self, sentence: str, layer: int = -1, beam_size: int = DEFAULT_BEAM) -> AttentionMap:
        """Translates a sentence, and returns one decoder layer's cross-attention weights for each output token."""
        blocks, tokenizer = self.model.decoder.blocks, self.tokenizer
        block = blocks[checks.whole_number("layer", layer, -len(blocks), len(blocks) - 1)]
        source = tokenizer.encode(stripped(sentence) if isinstance(sentence, str) else sentence)
        if not 0 < len(source) <= self.max_length:
            raise ValueError(f"the sentence has {len(source)} tokens, but needs 1 to {self.max_length}")
        with inferring(self.model):
            ((_, target),) = self._search([source], checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM), 1.0)
        source = [*self._prefix_ids(), *source, tokenizer.end_id]
        with no_dropout(self.model):  # not no_backward, because the weights come from what forward saves
            self.model.predict([source], [[self._start_id(), *target[:-1]]])
            weights = to_cpu(block.cross_attention.weights()[0])
        return AttentionMap(weights, tokenizer.pieces(source), tokenizer.pieces(target))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
