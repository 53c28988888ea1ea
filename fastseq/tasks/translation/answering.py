"""Uses a pretrained `Translator` for other text-to-text tasks: generating an answer, and scoring given answers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.batches import Batch, Ragged, cuts
from fastseq.data.examples import text_field
from fastseq.data.lines import checked_lines
from fastseq.data.records import Record
from fastseq.generation.sampling import sample_stream
from fastseq.tasks.language.generator import EVAL_BATCH_TOKENS, RowScore
from fastseq.tasks.translation.translator import Translator, stripped
from fastseq.tokenizer.text_stream import TextStream
from fastseq.training.steps import finite, summed_loss

LONGEST_PROMPT = 16384  # tokens


class SourceConditionedModel:
    """Wraps an encoder-decoder and one source sequence as the language model that `sample_stream` takes."""

    def __init__(self, model: Any, source: list[int]) -> None:
        self.vocab_size = model.vocab_size
        self._model = model
        self._source = source

    def reset_state(self) -> None:
        """Does nothing, because the model is stateless."""

    def start_decoding(self, nothing_yet: Array) -> Any:
        return self._model.start_decoding(np.tile(self._source, (len(nothing_yet), 1)))


def answer_stream(translator: Translator, prompt: str, max_tokens: int, **options: Any) -> Iterator[str]:
    """Takes the options of `TextGenerator.stream`. It is greedy unless they or the checkpoint ask for sampling."""
    model: Any = translator.model
    tokenizer = translator.tokenizer
    ids = tokenizer.encode(checked_lines("prompt", [prompt])[0], special=options.pop("special", False))
    if not 0 < len(ids) <= LONGEST_PROMPT:
        raise ValueError(f"the prompt has {len(ids):,} tokens, but a T5 answers one of 1 to {LONGEST_PROMPT:,}")
    defaults = {"end_id": tokenizer.end_id, **(model.generation or {})}
    if {"top_k", "top_p"} & {*defaults, *options}:
        defaults["temperature"] = defaults.get("temperature") or 1
    defaults.setdefault("temperature", 0)
    defaults["skip_ids"] = [*defaults.get("skip_ids", ()), *range(len(tokenizer), model.vocab_size)]
    conditioned = SourceConditionedModel(model, [*translator._prefix_ids(), *ids, tokenizer.end_id])
    sampled = sample_stream(conditioned, [[model.start_id]], max_tokens, **defaults | options)
    text = TextStream(tokenizer, [])
    unprinted = [model.start_id, *np.ravel(defaults["end_id"])]
    return (text.add(chosen) for _, chosen in sampled if chosen not in unprinted)


class Pair(NamedTuple):
    source: list[int]  # includes the prefix and EOS
    target: list[int]  # includes the start id and EOS
    place: str

    @property
    def longer_side(self) -> int:
        return max(len(self.source), len(self.target) - 1)


class FittedPairs(NamedTuple):
    pairs: list[Pair]
    too_long: list[Pair]


def _texts(records: Sequence[Record], key: str) -> list[str]:
    texts = []
    for record in records:
        if "prompt" not in record.fields and "completion" not in record.fields:
            found = ", ".join(map(repr, record.fields)) or "nothing"
            raise record.fault(f"a T5 needs examples with a 'prompt' and a 'completion', but this one has {found}")
        texts.append(stripped(text_field(record, key)))
        if not texts[-1]:
            raise record.fault(f"its {key!r} is empty")
    return texts


def fitted_pairs(translator: Translator, records: Sequence[Record], max_length: int, special: bool) -> FittedPairs:
    model: Any = translator.model
    tokenizer = translator.tokenizer
    prefix = translator._prefix_ids()
    prompts, answers = (
        tokenizer.encode_batch(_texts(records, key), special=special) for key in ("prompt", "completion")
    )
    fitted = FittedPairs([], [])
    for record, prompt, answer in zip(records, prompts, answers, strict=True):
        pair = Pair([*prefix, *prompt, tokenizer.end_id], [model.start_id, *answer, tokenizer.end_id], record.place)
        (fitted.pairs if pair.longer_side <= max_length else fitted.too_long).append(pair)
    if not fitted.pairs:
        raise ValueError(f"every example has a source or target of over {max_length:,} tokens; see --max-length")
    return fitted


def batch_of_pairs(pairs: Sequence[Pair], pad_id: int) -> Batch:
    indices = np.arange(len(pairs))
    xs = Ragged("sources", (pair.source for pair in pairs)).padded(indices, pad_id)
    ts = Ragged("targets", (pair.target for pair in pairs)).padded(indices, pad_id)
    return Batch((xs, ts), int(np.count_nonzero(ts[:, 1:] != pad_id)))


def score_examples(
    translator: Translator, records: Sequence[Record], max_length: int | None = None, special: bool = False
) -> RowScore:
    limit = checks.whole_number("max_length", max_length or translator.max_length, 1, LONGEST_PROMPT)
    fitted = fitted_pairs(translator, records, limit, special)
    pairs = sorted(fitted.pairs, key=lambda pair: pair.longer_side)
    parts = cuts(np.array([pair.longer_side for pair in pairs]), EVAL_BATCH_TOKENS)
    model = translator.model
    total, tokens = summed_loss(model, (batch_of_pairs(pairs[part], model.pad_id) for part in parts))
    return RowScore(finite("loss", total / tokens), tokens, len(pairs), len(fitted.too_long))
