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
from fastseq.layers.protocol.comparing import stock_options
from fastseq.layers.protocol.modes import no_dropout
from fastseq.models.bases.pretrained import PretrainedModel
from fastseq.models.t5 import T5
from fastseq.models.transformer import Transformer
from fastseq.tasks.opening import is_text_to_text
from fastseq.tasks.translation.settings import ADDED, TASK, build_model, checked_max_length
from fastseq.tokenizer.tokenizer import BROKEN, Tokenizer
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import CANNOT_DESCRIBE, load_tokenizer, read_config, save_model, trusting_config
from fastseq.training.settings import with_added
from fastseq.training.steps import inferring
from fastseq.weights.moving import Device, mover
from fastseq.weights.quantizing import Weights, with_weights

DEFAULT_BEAM = 5
PRETRAINED_LENGTH = 512  # tokens, as T5 was trained
PREFIX_FILE = "fastseq_prefix.json"
HORIZON = 1.5  # of beam_search, for length penalties up to 1; docs/performance.md has the evidence
BATCH_TOKENS = 12000  # source tokens times the beam
OUTPUT_RATIO, OUTPUT_EXTRA = 3, 20  # a translation has at most this many times its source's tokens, plus these


def tidied(line: str) -> str:
    """Whitespace at the ends is no part of a sentence."""
    return line.strip()


def _joined(texts: list[str]) -> str:
    """With a space between them, unless the script has none."""
    line = ""
    for text in texts:
        line += text if not line or UNSPACED.match(text) else f" {text}"
    return line


def _is_checkpoint(files: hub.ModelFiles) -> bool:
    return Adapter.in_place_of_model(files) is not None or "model_type" in files.json(hub.CONFIG)


def _is_a_t5(files: hub.ModelFiles) -> bool:
    """A name that leads nowhere is likelier to be a mistyped folder than a missing checkpoint."""
    try:
        return is_text_to_text(files)
    except (ImportError, OSError) as error:
        raise FileNotFoundError(f"{files.name} is not a model folder, nor a T5 that can be had: {error}") from None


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
    """A `Transformer` or a `T5`, and its `Tokenizer`. Sources have the `prefix` before them and the end mark after."""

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
        """Opens a folder that `fastseq train translation` or `save` wrote, or a T5 by its folder or Hugging Face name.

        A T5 that was saved with a `prefix` has that one by default.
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
        with trusting_config(folder) as most_weights:
            model = build_model(len(tokenizer), config["model"], 0, most_weights)
            translator = cls(model, tokenizer, checked_max_length(config["text"]))
        model.load_params(folder / WEIGHTS)
        with_weights(model, weights, folder)
        return translator

    def save(self, folder: StrPath) -> None:
        """Writes a model folder, which `load` and the commands open."""
        if self._is_pretrained() or self.prefix:
            raise ValueError("a model folder holds no T5 and no prefix; a T5 goes out by save_pretrained")
        if self.model.vocab_size != len(self.tokenizer):
            raise ValueError(
                f"the tokenizer has {len(self.tokenizer):,} tokens, but the model {self.model.vocab_size:,}"
            )

        def described(vocab_size: int, tgt_vocab_size: int | None = None, **options: Any) -> Transformer:
            return build_model(len(self.tokenizer), options, 0)

        options = stock_options(self.model, described, CANNOT_DESCRIBE)
        del options["vocab_size"]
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
        """A T5's marks, <unk> among them, and the spare rows of its table print as nothing, so a word would be lost."""
        if not self._is_pretrained():
            return [self._start_id()]
        silent = {self._start_id(), *self.tokenizer._marks.values(), *range(len(self.tokenizer), self.model.vocab_size)}
        return sorted(silent - {self.tokenizer.end_id})

    def _search(
        self, sources: list[list[int]], beam_size: int, length_penalty: float
    ) -> Iterator[tuple[int, list[int]]]:
        """Each source's position and translation, in order of length."""
        start, end = self._start_id(), self.tokenizer.end_id
        prefix = self._prefix_ids()
        skipped = self._skipped_ids()
        rows = Ragged("sources", ([*prefix, *ids, end] for ids in sources))
        order = np.argsort(rows.lengths, kind="stable")
        horizon = HORIZON if length_penalty <= 1 else None  # a stronger penalty lets long outputs win late
        rule: dict[str, Any] = {"ending": "transformers"} if self._is_pretrained() else {"horizon": horizon}
        for cut in cuts(rows.lengths[order], BATCH_TOKENS // beam_size):
            chosen = order[cut]
            limits = np.minimum(OUTPUT_RATIO * rows.lengths[chosen] + OUTPUT_EXTRA, 2 * self.max_length)
            task = self.model, rows.padded(chosen, self.model.pad_id), start, end, limits
            if beam_size == 1:
                outputs = greedy_search(*task, skip_ids=skipped)
            else:
                found = beam_search(*task, beam_size=beam_size, length_penalty=length_penalty, skip_ids=skipped, **rule)
                outputs = [best.ids for (best,) in found]
            yield from zip(chosen.tolist(), outputs, strict=True)

    def translate(self, lines: Iterable[str], beam_size: int = DEFAULT_BEAM, length_penalty: float = 1.0) -> list[str]:
        """One line for each line, and a blank one for a blank one. A beam of 1 is greedy.

        A line of more than `max_length` tokens is translated in parts, so none of it is dropped.
        """
        beam_size = checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM)
        length_penalty = checks.number("length_penalty", length_penalty, 0, STRONGEST_PENALTY)
        encoded = self.tokenizer.encode_batch([tidied(line) for line in checked_lines("lines", lines)])
        parts = [(line, part) for line, ids in enumerate(encoded) for part in self._parts(ids)]
        results: list[list[str]] = [[] for _ in encoded]
        with inferring(self.model):
            translated = sorted(self._search([ids for _, ids in parts], beam_size, length_penalty))
        for part, ids in translated:
            text = self.tokenizer._without_broken(self.tokenizer.decode(ids))
            results[parts[part][0]] += text.splitlines()  # the model can write any byte
        return [tidied(_joined(texts)) for texts in results]

    def _parts(self, ids: list[int]) -> Iterator[list[int]]:
        """Of up to `max_length` tokens, cut between words, or else between characters."""
        start = 0
        while len(ids) - start > self.max_length:
            ends = range(start + self.max_length, start, -1)
            between_words = (end for end in ends if self._begins_a_word(ids, end))
            between_characters = (end for end in ends if not self.tokenizer.decode(ids[start:end]).endswith(BROKEN))
            end = next(chain(between_words, between_characters, ends[:1]))
            yield ids[start:end]
            start = end
        if ids:
            yield ids[start:]

    def _begins_a_word(self, ids: list[int], place: int) -> bool:
        before = self.tokenizer.decode(ids[place - 1 : place])
        return self.tokenizer.decode(ids[place - 1 : place + 1])[len(before) :].startswith(" ")

    def evaluate(
        self,
        sources: Iterable[str],
        references: Iterable[str],
        beam_size: int = DEFAULT_BEAM,
        length_penalty: float = 1.0,
        tokenize: str | None = None,
    ) -> tuple[Score, Score]:
        """BLEU and chrF. `tokenize` is that of `bleu`."""
        sources, references = checked_pairs(("sources", "references"), sources, references)
        require("sacrebleu")  # before the work
        hypotheses = self.translate(sources, beam_size, length_penalty)
        return bleu(hypotheses, references, tokenize), chrf(hypotheses, references)

    def attention(self, sentence: str, layer: int = -1, beam_size: int = DEFAULT_BEAM) -> AttentionMap:
        """Translates a sentence, and gives where one decoder layer looked for each token that it wrote."""
        blocks, tokenizer = self.model.decoder.blocks, self.tokenizer
        block = blocks[checks.whole_number("layer", layer, -len(blocks), len(blocks) - 1)]
        source = tokenizer.encode(tidied(sentence) if isinstance(sentence, str) else sentence)
        if not 0 < len(source) <= self.max_length:
            raise ValueError(f"the sentence has {len(source)} tokens, but needs 1 to {self.max_length}")
        with inferring(self.model):
            ((_, target),) = self._search([source], checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM), 1.0)
        source = [*self._prefix_ids(), *source, tokenizer.end_id]
        with no_dropout(self.model):  # the weights come from what forward saves, so not under no_backward
            self.model.predict([source], [[self._start_id(), *target[:-1]]])
            weights = to_cpu(block.cross_attention.weights()[0])
        return AttentionMap(weights, tokenizer.pieces(source), tokenizer.pieces(target))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
