"""Uses a pretrained `Translator` to answer prompts, as in other text-to-text tasks."""

from pathlib import Path

from fastseq.data.lines import checked_lines
from fastseq.generation.engine import Engine
from fastseq.io.generation_config import FOR_SEARCH, UNSUPPORTED
from fastseq.io.parsing import Json
from fastseq.io.source import source_of
from fastseq.tasks.language.outputs import Output
from fastseq.tasks.language.prompter import Prompt, Prompter, greedy_unless_asked
from fastseq.tasks.translation.translator import LONGEST_PROMPT, Translator


class Answerer(Prompter):
    """Gives each prompt to the encoder. It is greedy unless the options or the checkpoint ask for sampling."""

    def __init__(self, translator: Translator) -> None:
        asked = source_of(translator._model).generation
        for key in FOR_SEARCH:
            if key in UNSUPPORTED and asked.get(key) not in (None, *UNSUPPORTED[key]):
                raise ValueError(
                    f"the model's generation_config.json has {key} = {asked[key]!r}, which `generate` lacks; "
                    "`translate` honours it, and writes summaries too"
                )
        tokenizer = translator.tokenizer
        defaults = greedy_unless_asked({"end_id": tokenizer.end_id} | (translator._generation() or {}))
        defaults["skip_ids"] = [*defaults.get("skip_ids", ()), *{translator._start_id()} - {tokenizer.end_id}]
        super().__init__(Engine(translator._model), tokenizer, defaults)
        self._translator = translator

    def output(self, prompt: Prompt, max_tokens: int, options: Json, index: int = 0, folder: Path = Path()) -> Output:
        if not isinstance(prompt, str) or "images" in options:
            raise ValueError("an encoder-decoder answers a text, and not a chat or an image")
        (ids,) = self.tokenizer._encoded_prompts(checked_lines("prompt", [prompt]), options.get("special", False))
        longest = LONGEST_PROMPT if self._translator._model.max_len is None else self._translator._longest_part()
        if not 0 < len(ids) <= longest:
            limits = f"1 to {longest:,}"
            raise ValueError(f"the prompt has {len(ids):,} tokens, but this model answers one of {limits}")
        source = [*self._translator._prefix_ids(), *ids, self.tokenizer.end_id]
        return self.text_output([self._translator._start_id()], max_tokens, options, index, source)
