"""Makes a language model's examples from chats, completions and plain texts. The loss covers only the answers."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastseq.data.batches import Batch
from fastseq.data.chat_formats import CHAT_KEYS, Message, alpaca_answer_key, alpaca_prompt, plain_messages
from fastseq.data.chats import ChatTokenizer
from fastseq.data.examples import CHOSEN, Example, ExampleMaker, padded
from fastseq.data.records import Record
from fastseq.notices import notify
from fastseq.tokenizer.tokenizer import Tokenizer


class Form(NamedTuple):
    task: str
    keys: tuple[str, ...]  # those of the record that show it


def form_of(record: Record, task: str | None = None) -> Form:
    """Returns what a language model would learn from the record. A `task` of "text" or "chat" settles any doubt."""
    if task == "text":
        return Form("text", ("text",))
    if key := record.first_of(CHOSEN):
        return Form("preference", (key,))
    if record.peek("messages") is not None:
        return Form("chat", ("messages",))
    is_completion = record.peek("prompt") is not None or record.peek("completion") is not None
    # Some sets of chats also hold each one formatted as a text, or hold its first message as a prompt.
    if record.peek("completion") is None and (record.peek("text") is None or task == "chat"):
        if key := record.first_of(CHAT_KEYS):
            return Form("chat", (key.lower(),))
        if key := alpaca_answer_key(record):
            return Form("chat", ("instruction", key))
    if is_completion:
        is_chat = task == "chat" or isinstance(record.peek("prompt"), list)
        return Form("chat" if is_chat else "completion", ("prompt", "completion"))
    return Form("text", ("text",))


class CompletionMaker(ExampleMaker):
    """`end_ids` are the tokens that end a turn. With `as_chat`, a prompt and its completion become two messages."""

    only_texts = False  # whether every record is read as its "text"

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, special: bool | None, end_ids: Collection[int], as_chat: bool
    ) -> None:
        super().__init__(tokenizer, max_length, special)
        self._end_ids = {*end_ids, tokenizer.end_id}
        self._as_chat = as_chat
        self._prefix_ids = tokenizer._prompt_prefix_ids()
        self.chats: ChatTokenizer | None = None  # made for the first chat
        self.has_answers = False

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        groups = []
        for record in records:
            if form_of(record, "text" if self.only_texts else "chat" if self._as_chat else None).task == "text":
                groups.append(list(self._in_windows(self._running_text(record))))
            elif self._is_wanted(record) and self._fits(examples := self._answers(record)):
                groups.append(examples)
                self.has_answers = True
        return groups

    def _running_text(self, record: Record) -> Example:
        if record._name("text") not in record.fields:
            found = ", ".join(map(repr, record.fields)) or "nothing"
            known = "'messages', or 'prompt' and 'completion', or 'text', or the keys of ShareGPT or Alpaca"
            raise record.fault(f"it needs {known}, but has {found}")
        return self._joined(record, "", self._text(record, "text"))

    def _in_windows(self, example: Example) -> Iterator[Example]:
        """Splits a long text into windows that overlap by one token, so that every token is predicted once."""
        is_long = self.length(example) > self.max_length
        notify(is_long, "text", f"split into parts of {self.max_length:,} tokens", example.place)
        for start in range(0, len(example.ids) - 1, self.max_length):
            ids = example.ids[start : start + self.max_length + 1]
            yield Example(ids, example.loss_mask[start : start + len(ids)] & (np.arange(len(ids)) > 0), example.place)

    def _answers(self, record: Record) -> list[Example]:
        first_answer = 1
        keys = form_of(record, "chat" if self._as_chat else None).keys
        if keys[0] in CHAT_KEYS:
            messages = plain_messages(record, keys[0])
        elif keys[0] == "instruction":
            messages = [*alpaca_prompt(record), {"role": "assistant", "content": record.text(keys[1])}]
        else:
            prompt, completion = plain_messages(record, "prompt"), plain_messages(record, "completion")
            if isinstance(prompt, list) and isinstance(completion, list):
                messages = prompt + completion
                first_answer = len(prompt)
            elif self._needs_chat(record):
                texts = {"user": record.text("prompt"), "assistant": record.text("completion")}
                messages = [{"role": role, "content": text} for role, text in texts.items()]
            elif key := next((key for key in ("system", "tools") if record.get(key)), None):
                raise record.fault(f"its {key!r} needs the chat template; give --chat, or move it into the prompt")
            else:
                return [self._joined(record, self._text(record, "prompt"), self._text(record, "completion"))]
        return self._chat_examples(record, messages, first_answer)

    def _needs_chat(self, record: Record) -> bool:
        """Whether the record's prompt and completion become two messages."""
        return self._as_chat

    def _chat_tokenizer(self) -> ChatTokenizer:
        self.chats = self.chats or ChatTokenizer(self.tokenizer, self._end_ids, bool(self.special))
        return self.chats

    def _chat_examples(self, record: Record, messages: list[Message], first_answer: int) -> list[Example]:
        return self._chat_tokenizer().examples(record, messages, first_answer, self.max_length)

    def _joined(self, record: Record, prompt: str, answer: str) -> Example:
        """Encodes the prompt and the answer separately, because at inference the model gets the prompt alone."""
        tokenizer = self.tokenizer
        context = tokenizer.encode(prompt, special=bool(self.special))
        if context[: len(self._prefix_ids)] != self._prefix_ids:
            context = self._prefix_ids + context
        (ids,) = (tokenizer._continued if prompt else tokenizer._encoded)([answer], bool(self.special))
        if not ids or ids[-1] not in self._end_ids:
            ids.append(tokenizer.end_id)
        return Example.of(context or [tokenizer.start_id], ids, record.place)

    def batch(self, examples: Sequence[Example]) -> Batch:
        """A `LanguageModel` packs the batch: padding is free, and no sequence attends to another."""
        xs = padded([example.ids[:-1] for example in examples], 0)
        ts = padded([np.where(example.loss_mask, example.ids, -1)[1:] for example in examples], -1)
        return Batch((xs, ts, np.array(True), np.array(list(map(self.length, examples)))), int(np.sum(ts >= 0)))
