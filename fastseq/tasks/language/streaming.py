"""Samples text with a task's default options, for `generate` and `chat`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastseq.generation.sampling import sample_stream, vocab_size_of
from fastseq.io import generation_config, layout
from fastseq.io.parsing import Json, check_keys
from fastseq.io.source import source_of
from fastseq.notices import notify
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.tokenizer import Tokenizer


def check_generation(model: object, *honoured: str) -> None:
    """Refuses a model whose `generation_config.json` asks for a way of decoding that fastseq lacks."""
    asked = {key: x for key, x in source_of(model).generation.items() if key not in honoured}
    try:
        check_keys(asked, f"the model's {layout.GENERATION}", generation_config.UNSUPPORTED)
    except ValueError as error:
        raise ValueError(f"{error}; to do without it, export the model and delete that key") from None


def sample_text(
    model: Any, tokenizer: Tokenizer, prompts: list[list[int]], max_tokens: int, defaults: Json, options: Json
) -> Iterator[tuple[int, str]]:
    """Yields a prompt's position and the next piece of its text. The caller's `options` override the `defaults`."""
    if defaults.get("temperature") == 0 and ("top_k" in options or "top_p" in options):  # these imply sampling
        defaults = defaults | {"temperature": 1.0}
    tokenless = range(len(tokenizer), vocab_size_of(model))
    chosen: Json = defaults | {"skip_ids": [*defaults.get("skip_ids", ()), *tokenless]} | options
    sampled = sample_stream(model, prompts, max_tokens, **chosen)
    ends = set(np.ravel([] if chosen["end_id"] is None else chosen["end_id"]).tolist())
    can_end = bool(ends - set(np.ravel([] if chosen["skip_ids"] is None else chosen["skip_ids"]).tolist()))

    def pieces() -> Iterator[tuple[int, str]]:
        streams = [TextStream(tokenizer, ids[-4:]) for ids in prompts]
        unfinished = set(range(len(prompts)))
        for i, token in sampled:
            if token in ends:
                unfinished.remove(i)
            if (token not in ends or "end_id" in options) and (piece := streams[i].add(token)):
                yield i, piece
        notify(len(unfinished) * can_end, "output", f"stopped at the limit of {max_tokens:,} tokens (see --max-tokens)")

    return pieces()


def greedy_unless_asked(defaults: Json) -> Json:
    return defaults if set(defaults) & set(generation_config.WHEN_SAMPLING) else defaults | {"temperature": 0}
