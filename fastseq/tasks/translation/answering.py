"""Uses a pretrained `Translator` to answer a prompt, as in other text-to-text tasks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.lines import checked_lines
from fastseq.tasks.language.streaming import check_generation, greedy_unless_asked, sample_text
from fastseq.tasks.translation.translator import LONGEST_PROMPT, Translator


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
    model, tokenizer = translator._model, translator.tokenizer
    check_generation(model)
    (ids,) = tokenizer._encoded_prompts(checked_lines("prompt", [prompt]), options.pop("special", False))
    if not 0 < len(ids) <= LONGEST_PROMPT:
        raise ValueError(f"the prompt has {len(ids):,} tokens, but this model answers one of 1 to {LONGEST_PROMPT:,}")
    defaults = greedy_unless_asked({"end_id": tokenizer.end_id} | (translator._generation() or {}))
    defaults["skip_ids"] = [*defaults.get("skip_ids", ()), *{translator._start_id()} - {tokenizer.end_id}]
    conditioned = SourceConditionedModel(model, [*translator._prefix_ids(), *ids, tokenizer.end_id])
    pieces = sample_text(conditioned, tokenizer, [[translator._start_id()]], max_tokens, defaults, options)
    return (piece if i else piece.lstrip(" ") for i, (_, piece) in enumerate(pieces))
