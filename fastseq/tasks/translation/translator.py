"""`Translator`, which translates and evaluates text with an encoder-decoder."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Batch, Ragged, cuts
from fastseq.data.examples import Example, PairMaker
from fastseq.data.lines import checked_lines, checked_pairs
from fastseq.data.metrics import UNSPACED, Score, bleu, chrf
from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.generation.beam import STRONGEST_PENALTY, WIDEST_BEAM, beam_search
from fastseq.generation.decoding import LONGEST
from fastseq.generation.search import greedy_search
from fastseq.io import generation_config, layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json, unsupported
from fastseq.io.source import check_generation, source_of
from fastseq.layers.modes import inferring, no_dropout
from fastseq.models.bases.pretrained import PretrainedModel
from fastseq.notices import adding_up_notices, notify
from fastseq.tasks.base import ENCODER_DECODER, Task, open_parts
from fastseq.tasks.translation.sentences import split_sentences
from fastseq.tokenizer.tokenizer import REPLACEMENT_CHAR, Tokenizer
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import Weights

DEFAULT_BEAM = 5
PRETRAINED_LENGTH = 512  # tokens, the length that T5 was trained on
LONGEST_SENTENCE, LONGEST_PROMPT = 10_000, 16_384  # tokens
HORIZON = 1.5  # passed to beam_search for length penalties up to 1; docs/performance.md has the evidence
BATCH_TOKENS = 12000  # source tokens times the beam size
OUTPUT_RATIO, OUTPUT_EXTRA = 3, 20  # a translation has at most OUTPUT_RATIO * source tokens + OUTPUT_EXTRA tokens


def _joined(texts: list[str]) -> str:
    """Joins the texts with spaces, unless their script is written without spaces."""
    line = ""
    for text in texts:
        line += text if not line or UNSPACED.match(text) else f" {text}"
    return line


class AttentionMap(NamedTuple):
    weights: Array  # (heads, T, S)
    source: list[str]
    target: list[str]


class BosPairMaker(PairMaker):
    """For a model whose targets have BOS after the start id."""

    def length(self, example: Example) -> int:
        return max(super().length(example), int(np.count_nonzero(example.loss_mask)) + 1)

    def batch(self, examples: Sequence[Example]) -> Batch:
        (xs, ts), count, *_ = super().batch(examples)
        return Batch((xs, np.insert(ts, 1, self.tokenizer.start_id, axis=1)), count + len(ts))


class Translator(Task):
    """Translate or summarise text with an encoder-decoder and its tokenizer.

    Open one with `Translator.load`, or train one with `train_translation`. See :doc:`/docs/translation`.

    Parameters
    ----------
    model : EncoderDecoderModel
        A `Transformer`, a `T5` or a `Bart`.
    tokenizer : Tokenizer
        One tokenizer for both languages.
    max_length : int, default 256
        The maximum number of source tokens that are translated at once, up to 10,000. `load` uses the value that was
        saved with the model, or else the model's limit, or 512 for a T5.
    prefix : str, default ""
        A task prefix to put before each source, such as ``"translate English to German:"`` for a T5.

    Attributes
    ----------
    model : EncoderDecoderModel
    tokenizer : Tokenizer
    max_length : int
    prefix : str
    by_sentence : bool or None
        Whether `translate` splits each line into sentences. `train_translation` turns this off if more than a tenth of
        the training sources have several sentences. With None, a `Transformer` splits lines, and a T5 or a BART does
        so only if its prefix begins with "translate".
    """

    _kind = ENCODER_DECODER

    def __init__(self, model: Any, tokenizer: Tokenizer, max_length: int = 256, *, prefix: str = "") -> None:
        super().__init__(model, tokenizer)
        self.prefix = checked_lines("prefix", [prefix])[0]
        self.max_length = checks.whole_number("max_length", max_length, 1, LONGEST_SENTENCE)
        self.by_sentence: bool | None = self._saved.get("by_sentence")  # None leaves it to the model and the prefix

    @classmethod
    def load(
        cls,
        folder: StrPath | Checkpoint,
        device: Device = "cpu",
        *,
        weights: Weights | None = None,
        prefix: str | None = None,
        revision: str | None = None,
    ) -> Self:
        """Load a translator, a T5 or a BART, with its tokenizer and settings.

        Parameters
        ----------
        folder : str or path
            The folder of a model or an adapter, or its name on the Hugging Face Hub.
        device : {"cpu", "cuda"}, default "cpu"
            Where the model runs.
        weights : {"float32", "bfloat16", "int8", "int4"}, optional
            The format to load the weights in. By default, a quantised folder keeps its format. A checkpoint that is
            stored in bfloat16 stays so on the CPU, until you read `model` or save it. Any other is loaded in float32.
        prefix : str, optional
            The task prefix. The default is the one that was saved with the model, if any.
        revision : str, optional
            The branch, tag or commit of a model on the Hugging Face Hub.

        Returns
        -------
        Translator
        """
        translator = super().load(folder, device, revision=revision, weights=weights)
        translator.prefix = translator.prefix if prefix is None else checked_lines("prefix", [prefix])[0]
        return translator

    @classmethod
    def _open(cls, checkpoint: Checkpoint) -> Self:
        model, tokenizer = open_parts(checkpoint)
        saved = source_of(model).task
        usual = min(model.max_len or PRETRAINED_LENGTH, LONGEST_SENTENCE)
        return cls(model, tokenizer, saved.get("max_length", usual), prefix=saved.get("prefix", ""))

    def _stage(self, staging: Path, **config: object) -> None:
        self._saved.update(max_length=self.max_length, prefix=self.prefix, by_sentence=self.by_sentence)
        super()._stage(staging)

    def _maker(self, max_length: int | None, special: bool | None) -> PairMaker:
        limit = checks.whole_number("max_length", max_length or self.max_length, 1, LONGEST_PROMPT)
        maker = BosPairMaker if self._model.begins_with_bos else PairMaker
        return maker(self.tokenizer, limit, special, self._prefix_ids(), self._start_id(), self._model.pad_id)

    def _is_pretrained(self) -> bool:
        return isinstance(self._model, PretrainedModel)

    def _start_id(self) -> int:
        return getattr(self._model, "start_id", self.tokenizer.start_id)

    def _prefix_ids(self) -> list[int]:
        """Return the ids that come before each source's text."""
        bos = [self.tokenizer.start_id] if self._model.begins_with_bos else []
        return bos + (self.tokenizer.encode(self.prefix) if self.prefix else [])

    def _longest_part(self) -> int:
        """Return the most tokens of text in one source, which also holds the prefix and EOS."""
        if self._model.max_len is None:
            return self.max_length
        if (room := self._model.max_len - len(self._prefix_ids()) - 1) < 1:
            raise ValueError(
                f"the prefix leaves no room for a text, since the model reads {self._model.max_len} tokens"
            )
        return min(self.max_length, room)

    def _rules(self) -> Json:
        """Return the options of the search that the model's generation_config.json asks for."""
        check_generation(self._model, *generation_config.FOR_SEARCH)
        name = f"the model's {layout.GENERATION}"
        asked = source_of(self._model).generation
        sampling = self._generation() or {}
        if sampling.get("repetition_penalty", 1) != 1:
            raise ValueError(f"{name} has a repetition_penalty, which beam search lacks; delete it, or use generate")
        if set(np.ravel(sampling.get("end_id", [])).tolist()) - {self.tokenizer.end_id}:
            raise unsupported(name, "eos_token_id", sampling["end_id"])
        if asked.get("renormalize_logits"):
            raise unsupported(name, "renormalize_logits", asked["renormalize_logits"])
        if asked.get("decoder_start_token_id", self._start_id()) != self._start_id():
            raise unsupported(name, "decoder_start_token_id", asked["decoder_start_token_id"])
        options = generation_config.search_options(asked, name)
        return options | {"no_repeat_ngram_size": sampling.get("no_repeat_ngram_size", 0)}

    def _skipped_ids(self) -> list[int]:
        """Return the ids that the search must skip.

        A T5's special tokens (including <unk>) and the unused rows of its embedding matrix decode to nothing, so
        choosing one would lose a word. BART has learned to write BOS, and its fine-tunes may write others.
        """
        if not self._is_pretrained():
            return sorted({self._start_id()} - {self.tokenizer.end_id})
        silent = set() if self._model.begins_with_bos else {self._start_id(), *self.tokenizer._special_tokens.values()}
        silent |= {*range(len(self.tokenizer), self._model.vocab_size), *(self._generation() or {}).get("skip_ids", ())}
        return sorted(i for i in silent - {self.tokenizer.end_id} if i < self._model.vocab_size)

    def _search(self, sources: list[list[int]], beam_size: int, penalty: float) -> Iterator[tuple[int, list[int]]]:
        """Yields each source's index and its translation, shortest source first."""
        start, end = self._start_id(), self.tokenizer.end_id
        prefix = self._prefix_ids()
        sequences = Ragged("sources", ([*prefix, *ids, end] for ids in sources))
        order = np.argsort(sequences.lengths, kind="stable")
        horizon = HORIZON if penalty <= 1 else None  # a stronger penalty lets long outputs win late
        rules: Json = self._rules() | {"skip_ids": self._skipped_ids()}
        stated_limit = rules.pop("max_length", None)
        ending: Json = {"ending": rules.pop("ending", None), "horizon": None if self._is_pretrained() else horizon}
        for cut in cuts(sequences.lengths[order], BATCH_TOKENS // beam_size):
            chosen = order[cut]
            limits = np.minimum(OUTPUT_RATIO * sequences.lengths[chosen] + OUTPUT_EXTRA, 2 * self.max_length)
            limits = np.maximum(limits, rules.get("min_length", 0)) if stated_limit is None else stated_limit
            limits = np.minimum(limits, self._model.max_len or LONGEST)
            task = self._model, sequences.padded(chosen, self._model.pad_id), start, end, limits
            if beam_size == 1:
                outputs = greedy_search(*task, **rules)
            else:
                found = beam_search(*task, beam_size=beam_size, length_penalty=penalty, **rules | ending)
                outputs = [best.ids for (best,) in found]
            is_forced = (np.array(list(map(len, outputs))) == limits) & ("last_id" in rules)
            is_cut = is_forced | [ids[-1] != end for ids in outputs]
            notify(int(is_cut.sum()), "translation", "stopped at the limit on its length")
            yield from zip(chosen.tolist(), outputs, strict=True)

    def translate(
        self, lines: Iterable[str], beam_size: int | None = None, length_penalty: float | None = None
    ) -> list[str]:
        """Translate or summarise each line.

        A line is split into sentences as `by_sentence` says. A sentence of more than `max_length` tokens is translated
        in parts, which are split between words if possible, and otherwise between characters.

        Parameters
        ----------
        lines : iterable of str
        beam_size : int, optional
            The beam size. A size of 1 is greedy search. The default is the checkpoint's ``num_beams``, or 5.
        length_penalty : float, optional
            A higher value makes beam search prefer longer translations. The default is the checkpoint's, or 1.

        Returns
        -------
        list of str
            One translation for each line. A blank line gives an empty string.

        Notes
        -----
        A translation has at most three times as many tokens as its source, plus 20, and at most ``2 * max_length``.
        Reaching that limit gives a `TextWarning`. The search follows the checkpoint's ``generation_config.json``, which
        may set other lengths; see :doc:`/docs/pretrained`.

        For a `Transformer` with a length penalty of up to 1, `beam_search` runs with ``horizon=1.5``, which saves time.
        A T5 never produces ``<unk>``.
        """
        self._rules()  # which refuses a model's settings even if there are no lines
        asked = source_of(self._model).generation
        beam_size = asked.get("num_beams") or DEFAULT_BEAM if beam_size is None else beam_size
        beam_size = checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM)
        length_penalty = asked.get("length_penalty", 1) if length_penalty is None else length_penalty
        length_penalty = checks.number("length_penalty", length_penalty, 0, STRONGEST_PENALTY)
        lines = checked_lines("lines", lines)
        # With another prefix, such as "summarize:", a pretrained model needs the whole line.
        translates = not self._is_pretrained() or self.prefix.lower().startswith("translate")
        split = split_sentences if (translates if self.by_sentence is None else self.by_sentence) else None
        sentences = [(i, x) for i, line in enumerate(lines) for x in (split(line) if split else [line.strip()])]
        results: list[list[str]] = [[] for _ in lines]
        with adding_up_notices(), inferring(self._model):
            encoded = self.tokenizer._encoded_prompts([sentence for _, sentence in sentences], False)
            parts = [(i, part) for (i, _), ids in zip(sentences, encoded, strict=True) for part in self._parts(ids)]
            if split is None:  # then the model needs the whole line
                longest = self._longest_part()
                too_long = sum(len(ids) > longest for ids in encoded)
                notify(too_long, "text", f"read in parts of up to {longest:,} tokens, whose outputs are joined")
            translated = sorted(self._search([ids for _, ids in parts], beam_size, length_penalty))
        for part, ids in translated:
            text = self.tokenizer.decode(self.tokenizer._without_stray_bytes(ids))
            results[parts[part][0]] += text.splitlines()  # the model can generate line breaks too
        return [_joined(texts).strip() for texts in results]

    def _parts(self, ids: list[int]) -> Iterator[list[int]]:
        """Splits ids into parts that the model can read, between words if possible, or else between characters."""
        start = 0
        longest = self._longest_part()
        while len(ids) - start > longest:
            ends = range(start + longest, start, -1)
            between_words = (end for end in ends if self._begins_a_word(ids, end))
            whole = (end for end in ends if not self.tokenizer.decode(ids[start:end]).endswith(REPLACEMENT_CHAR))
            end = next(chain(between_words, whole, ends[:1]))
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
        beam_size: int | None = None,
        length_penalty: float | None = None,
        tokenize: str | None = None,
    ) -> tuple[Score, Score]:
        """Translate the sources, and compare the results with reference translations.

        Parameters
        ----------
        sources, references : iterable of str
            The sentences to translate, and one reference for each.
        beam_size : int, optional
            As in `translate`.
        length_penalty : float, optional
            As in `translate`.
        tokenize : str, optional
            The sacreBLEU tokenizer for BLEU. The default is "13a", or "char" for a script without spaces. Use "none"
            for text that is already tokenised.

        Returns
        -------
        bleu, chrf : named tuple
            Each has a `name`, a `score` from 0 to 100, and sacreBLEU's `signature`.
        """
        sources, references = checked_pairs(("sources", "references"), sources, references)
        require("sacrebleu")  # fail before translating if it is missing
        hypotheses = self.translate(sources, beam_size, length_penalty)
        return bleu(hypotheses, references, tokenize), chrf(hypotheses, references)

    def attention(self, sentence: str, layer: int = -1, beam_size: int = DEFAULT_BEAM) -> AttentionMap:
        """Translate a sentence, and return the cross-attention weights of one decoder layer.

        Parameters
        ----------
        sentence : str
            It must have from 1 to `max_length` tokens.
        layer : int, default -1
            The index of the decoder layer. The default is the last.
        beam_size : int, default 5

        Returns
        -------
        weights : array of shape (heads, T, S)
            How much each target token attends to each source token.
        source : list of str
            The S source tokens, including any prefix and EOS.
        target : list of str
            The T tokens of the translation.

        See Also
        --------
        plot_attention : Plot the weights.
        """
        blocks, tokenizer = self._model.decoder.blocks, self.tokenizer
        block = blocks[checks.whole_number("layer", layer, -len(blocks), len(blocks) - 1)]
        source = tokenizer.encode(sentence.strip() if isinstance(sentence, str) else sentence)
        if not 0 < len(source) <= self._longest_part():
            raise ValueError(f"the sentence has {len(source)} tokens, but needs 1 to {self._longest_part()}")
        with inferring(self._model):
            ((_, target),) = self._search([source], checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM), 1.0)
        source = [*self._prefix_ids(), *source, tokenizer.end_id]
        with no_dropout(self._model):  # not no_backward, because the weights come from what forward saves
            self._model.predict([source], [[self._start_id(), *target[:-1]]])
            weights = to_cpu(block.cross_attention.weights()[0])
        return AttentionMap(weights, tokenizer.pieces(source), tokenizer.pieces(target))
