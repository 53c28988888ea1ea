"""A conversation with a model that was tuned for chat."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.chats import ChatTokenizer
from fastseq.notices import notify
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.language.streaming import check_generation, greedy_unless_asked, sample_text

DEFAULT_TOKENS = 512


class CachingModel:
    """Replaces the model in `sample_stream`, so that every turn reuses the same decoding and its KV cache."""

    def __init__(self, model: Any) -> None:
        self.vocab_size = model.vocab_size
        self.reset_state = model.reset_state
        self._model = model
        self._decoding: Any = None
        self._is_new_turn = True

    def start_decoding(self, xs: Array) -> "CachingModel":
        self._is_new_turn = True
        return self

    def step(self, ids: ArrayLike) -> Array:
        decoding = self._decoding or self._model.start_decoding([[]])
        self._decoding = None  # an interrupted step leaves the KV cache half written
        logits = decoding.step_to(ids) if self._is_new_turn else decoding.step(ids)
        self._decoding = decoding
        self._is_new_turn = False
        return logits


class Chat:
    """`messages` is the conversation so far, and may be edited. Each turn prefills only the tokens that are new.

    The KV cache is valid only for the current weights, so start a new `Chat` after changing them.
    """

    def __init__(self, generator: TextGenerator, system: str | None = None) -> None:
        if generator.tokenizer.chat_template is None:
            raise ValueError("this model has no chat template; use one that was tuned for chat, or `fastseq generate`")
        check_generation(generator.model)
        self.generator = generator
        self.messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        self.forgotten = 0  # how many messages after any system message no longer fit the model's context
        self._left_out: list[dict[str, Any]] = []
        self._model = CachingModel(generator.model)

    def _prompt(self, messages: list[dict[str, Any]], room: float, special: bool) -> list[int]:
        """Encodes the chat. Past `room` tokens it drops the older half of the turns, so prefill is seldom redone."""
        system = messages[:1] if messages[0]["role"] == "system" else []
        turns = messages[len(system) :]
        start = self.forgotten if turns[: self.forgotten] == self._left_out and self.forgotten < len(turns) else 0
        while True:
            shown = system + turns[start:]
            ids = self.generator.tokenizer.encode_chat(shown, add_generation_prompt=True, special=special)
            later = [i for i in range(start + 1, len(turns)) if turns[i]["role"] == "user"]
            if len(ids) <= room or not later:
                break
            start = later[len(later) // 2]
        if len(ids) >= (longest := self.generator.model.max_len or float("inf")):
            raise ValueError(f"the message makes a prompt of {len(ids):,} tokens, but the model reads {longest:,}")
        notify(max(start - self.forgotten, 0), "earlier message", "left out of the prompt, for lack of room")
        self.forgotten = start
        self._left_out = [dict(message) for message in turns[:start]]
        return ids

    def stream(self, text: str, max_tokens: int = DEFAULT_TOKENS, **options: Any) -> Iterator[str]:
        """Adds the user's message, and yields the answer as it is generated. The options are those of `generate`.

        Decoding is greedy, unless the options or the checkpoint say how to sample.
        """
        generator = self.generator
        asked = {"role": "user", "content": text}
        longest = generator.model.max_len or float("inf")
        room = longest - min(checks.whole_number("max_tokens", max_tokens, 0), longest / 2)
        prompt = self._prompt([*self.messages, asked], room, options.pop("special", False))
        defaults = greedy_unless_asked(generator._generation())
        defaults["end_id"] = ChatTokenizer(generator.tokenizer, defaults["end_id"]).end_ids
        sampled = sample_text(self._model, generator.tokenizer, [prompt], max_tokens, defaults, options)

        def pieces() -> Iterator[str]:
            answer = {"role": "assistant", "content": ""}
            self.messages += [asked, answer]
            for _, piece in sampled:
                answer["content"] += piece
                yield piece

        return pieces()

    def reply(self, text: str, max_tokens: int = DEFAULT_TOKENS, **options: Any) -> str:
        """Returns the whole output of `stream` as one string."""
        return "".join(self.stream(text, max_tokens, **options))
