"""What a pretrained `Translator` does beside translating: it draws an answer to a prompt, and scores given ones."""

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
from fastseq.tasks.language.generator import SCORED_AT_ONCE, RowScore
from fastseq.tasks.translation.translator import Translator, tidied
from fastseq.tokenizer.text_stream import TextStream
from fastseq.training.steps import finite, summed_loss

LONGEST_PROMPT = 16384  # tokens


class Answerer:
    """An encoder-decoder and one source, as the language model that `sample_stream` takes."""

    def __init__(self, model: Any, source: list[int]) -> None:
        self.vocab_size = model.vocab_size
        self._model = model
        self._source = source

    def reset_state(self) -> None:
        """It carries none."""

    def start_decoding(self, nothing_yet: Array) -> Any:
        return self._model.start_decoding(np.tile(self._source, (len(nothing_yet), 1)))


def answer_stream(translator: Translator, prompt: str, max_tokens: int, **options: Any) -> Iterator[str]:
    """The options are those of `TextGenerator.stream`. It is greedy unless they or the checkpoint ask for sampling."""
    model: Any = translator.model
    tokenizer = translator.tokenizer
    ids = tokenizer.encode(checked_lines("prompt", [prompt])[0], special=options.pop("special", False))
    if not 0 < len(ids) <= LONGEST_PROMPT:
        raise ValueError(f"the prompt has {len(ids):,} tokens, but a T5 answers one of 1 to {LONGEST_PROMPT:,}")
    usual = {"end_id": tokenizer.end_id, **(model.generation or {})}
    if {"top_k", "top_p"} & {*usual, *options}:
        usual["temperature"] = usual.get("temperature") or 1
    usual.setdefault("temperature", 0)
    usual["skip_ids"] = [*usual.get("skip_ids", ()), *range(len(tokenizer), model.vocab_size)]
    answerer = Answerer(model, [*translator._prefix_ids(), *ids, tokenizer.end_id])
    drawn = sample_stream(answerer, [[model.start_id]], max_tokens, **usual | options)
    text = TextStream(tokenizer, [])
    unprinted = [model.start_id, *np.ravel(usual["end_id"])]
    return (text.add(chosen) for _, chosen in drawn if chosen not in unprinted)


class Pair(NamedTuple):
    source: list[int]  # with the prefix and the end mark
    target: list[int]  # from the start id to the end mark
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
            raise record.fault(f"a T5 needs rows with a 'prompt' and a 'completion', but this one has {found}")
        texts.append(tidied(text_field(record, key)))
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
        raise ValueError(f"every row has a side of over {max_length:,} tokens, so see --max-length")
    return fitted


def batch_of_pairs(pairs: Sequence[Pair], pad_id: int) -> Batch:
    everyone = np.arange(len(pairs))
    xs = Ragged("sources", (pair.source for pair in pairs)).padded(everyone, pad_id)
    ts = Ragged("targets", (pair.target for pair in pairs)).padded(everyone, pad_id)
    return Batch((xs, ts), int(np.count_nonzero(ts[:, 1:] != pad_id)))


def score_rows(
    translator: Translator, records: Sequence[Record], max_length: int | None = None, special: bool = False
) -> RowScore:
    limit = checks.whole_number("max_length", max_length or translator.max_length, 1, LONGEST_PROMPT)
    fitted = fitted_pairs(translator, records, limit, special)
    pairs = sorted(fitted.pairs, key=lambda pair: pair.longer_side)
    parts = cuts(np.array([pair.longer_side for pair in pairs]), SCORED_AT_ONCE)
    model = translator.model
    total, tokens = summed_loss(model, (batch_of_pairs(pairs[part], model.pad_id) for part in parts))
    return RowScore(finite("loss", total / tokens), tokens, len(pairs), len(fitted.too_long))
