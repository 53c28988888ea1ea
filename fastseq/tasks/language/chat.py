"""A conversation with a model that was tuned for chat."""

from collections.abc import Iterator
from typing import Any

from fastseq import checks
from fastseq.data.chat_images import checked_images, user_content
from fastseq.data.images import as_image
from fastseq.io.parsing import Json
from fastseq.notices import notify
from fastseq.tasks.language.generator import TextGenerator
from fastseq.tasks.language.outputs import stream_text
from fastseq.tasks.language.prompter import ChatPrompt, only_text

DEFAULT_TOKENS = 512


class Chat:
    """A conversation with a language model that was tuned for chat.

    The KV cache is kept between turns, so each turn prefills only the new tokens. The cache is valid only for the
    current weights, so start a new `Chat` if you change them.

    When the conversation outgrows the model's context, the oldest turns are left out of the prompt, with a
    `TextWarning`. The system message is always kept.

    Parameters
    ----------
    generator : TextGenerator
        The model. Its tokenizer must have a chat template.
    system : str, optional
        A system message, which tells the model how to behave.

    Attributes
    ----------
    generator : TextGenerator
    messages : list of dict
        The conversation so far. Each message has a "role" and a "content". You may edit the list between turns.
    forgotten : int
        The number of messages after the system message that no longer fit in the context.
    """

    def __init__(self, generator: TextGenerator, system: str | None = None) -> None:
        if generator.tokenizer.chat_template is None:
            raise ValueError("this model has no chat template; use one that was tuned for chat, or `fastseq generate`")
        self.generator = generator
        self.messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        self.forgotten = 0  # how many messages after any system message no longer fit the model's context
        self._left_out: list[dict[str, Any]] = []
        self._prompter = generator._prompter(cache_mb=0)  # which keeps just the last turn

    def _prompt(self, messages: list[dict[str, Any]], room: float, options: Json) -> ChatPrompt:
        """Encodes the chat. Past `room` tokens it drops the older half of the turns, so prefill is seldom redone."""
        system = messages[:1] if messages[0]["role"] == "system" else []
        turns = messages[len(system) :]
        start = self.forgotten if turns[: self.forgotten] == self._left_out and self.forgotten < len(turns) else 0
        while True:
            shown = system + turns[start:]
            prompt = self._prompter.chat_prompt(shown, options)
            length = len(prompt.ids)
            later = [i for i in range(start + 1, len(turns)) if turns[i]["role"] == "user"]
            if length <= room or not later:
                break
            start = later[len(later) // 2]
        if length >= (longest := self.generator._model.max_len or float("inf")):
            raise ValueError(f"the message makes a prompt of {length:,} tokens, but the model reads {longest:,}")
        notify(max(start - self.forgotten, 0), "earlier message", "left out of the prompt, for lack of room")
        self.forgotten = start
        self._left_out = [dict(message) for message in turns[:start]]
        return prompt

    def stream(self, text: str, max_tokens: int = DEFAULT_TOKENS, **options: Any) -> Iterator[str]:
        """Answer as `reply` does, but yield the text in pieces as it is generated."""
        generator = self.generator
        # The images are read now, since later turns must see the same ones even if their files change.
        images = [as_image(image) for image in checked_images(options.pop("images", None))]
        asked = {"role": "user", "content": user_content(text, images) if images else text}
        longest = generator._model.max_len or float("inf")
        room = longest - min(checks.whole_number("max_tokens", max_tokens, 0), longest / 2)
        prompt = self._prompt([*self.messages, asked], room, only_text(options))
        output = self._prompter.chat_output(prompt, max_tokens, options)

        def pieces() -> Iterator[str]:
            answer = {"role": "assistant", "content": ""}
            self.messages += [asked, answer]
            for piece in stream_text(self._prompter.engine, output):
                answer["content"] += piece
                yield piece

        return pieces()

    def reply(self, text: str, max_tokens: int = DEFAULT_TOKENS, **options: Any) -> str:
        """Return the model's answer to a message, and add both to `messages`.

        Parameters
        ----------
        text : str
            The user's message.
        max_tokens : int, default 512
            The maximum number of tokens in the answer.
        **options
            The options of `TextGenerator.generate`, including `images`. Decoding is greedy unless they or the
            checkpoint ask for sampling.

        Returns
        -------
        str

        Raises
        ------
        ValueError
            If the message does not fit in the model's context. The conversation is then unchanged.
        """
        return "".join(self.stream(text, max_tokens, **options))
