"""Tokenizes chats, completions and plain texts into examples whose loss covers only the answers."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch
from fastseq.data.lines import SURROGATE
from fastseq.data.records import Record
from fastseq.tokenizer.tokenizer import Tokenizer

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
MERGED_TOKENS = 2  # this many tokens at the end of a prompt may merge with the start of its answer
FORMATS = "'messages', or 'prompt' and 'completion', or 'text'"


class Example(NamedTuple):
    ids: Array  # (T,)
    loss_mask: Array  # (T,): whether each token counts in the loss. The first never does.
    place: str

    @classmethod
    def of(cls, context: Sequence[int], answer: Sequence[int], place: str) -> "Example":
        return cls(
            np.array([*context, *answer], np.int32),
            np.arange(len(context) + len(answer)) >= max(len(context), 1),
            place,
        )


def text_field(record: Record, key: str) -> str:
    value = record.fields.get(key)
    if value is None:
        raise record.fault(f"it has no {key!r}")
    if not isinstance(value, str):
        raise record.fault(f"its {key!r} must be a string, not {type(value).__name__}")
    if SURROGATE.search(value):
        raise record.fault(f"its {key!r} holds half of a surrogate pair, which is not a character")
    return value


class ExampleMaker:
    """`end_ids` are the tokens that end a turn. With `as_chat`, a prompt and its completion become two messages."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int], as_chat: bool, special: bool) -> None:
        self._tokenizer = tokenizer
        self._end_ids = {*end_ids, tokenizer.end_id}
        self._as_chat = as_chat
        self._special = special
        self._prefix_ids = tokenizer._prompt_prefix_ids()

    def is_running_text(self, record: Record) -> bool:
        return all(record.fields.get(key) is None for key in ("messages", "prompt", "completion"))

    def examples(self, record: Record) -> list[Example]:
        fields = record.fields
        if fields.get("messages") is not None:
            return self._of_chat(record, fields["messages"])
        if self.is_running_text(record):
            if "text" not in fields:
                raise record.fault(
                    f"a row needs {FORMATS}, but this one has {', '.join(map(repr, fields)) or 'nothing'}"
                )
            return [self._joined(record, "", self._nonempty_field(record, "text"))]
        if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
            return self._of_chat(record, fields["prompt"] + fields["completion"], len(fields["prompt"]))
        prompt = text_field(record, "prompt")
        completion = self._nonempty_field(record, "completion")
        if not self._as_chat:
            return [self._joined(record, prompt, completion)]
        return self._of_chat(
            record, [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        )

    def _nonempty_field(self, record: Record, key: str) -> str:
        if not (text := text_field(record, key)).strip():
            raise record.fault(f"its {key!r} is empty")
        return text

    def _joined(self, record: Record, prompt: str, answer: str) -> Example:
        """Encodes the prompt and the answer separately, because at inference the model gets the prompt alone."""
        tokenizer = self._tokenizer
        context = tokenizer.encode(prompt, special=self._special)
        if context[: len(self._prefix_ids)] != self._prefix_ids:
            context = self._prefix_ids + context
        (ids,) = (tokenizer._continued if prompt else tokenizer._encoded)([answer], self._special)
        if not ids or ids[-1] not in self._end_ids:
            ids.append(tokenizer.end_id)
        return Example.of(context or [tokenizer.start_id], ids, record.place)

    def _of_chat(self, record: Record, messages: Any, first_answer: int = 1) -> list[Example]:
        if self._tokenizer.chat_template is None:
            raise record.fault(
                "it is a chat, but the model has no chat template; choose a model that was tuned for chat, "
                "or give rows with a 'prompt' and a 'completion'"
            )
        _check_messages(record, messages)
        answer_indices = [
            i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= first_answer
        ]
        if not answer_indices:
            raise record.fault("it has no answer to learn: no message after the first has the role 'assistant'")
        try:
            turns = [self._turn(messages[: i + 1], record.place) for i in answer_indices]
        except (TypeError, ValueError) as error:
            raise record.fault(str(error)) from None
        # Most templates render a turn the same way when later turns follow it. One example then covers all the turns.
        examples = [turns.pop()]
        for turn in reversed(turns):
            whole = examples[-1]
            if np.array_equal(whole.ids[: len(turn.ids)], turn.ids):
                whole.loss_mask[: len(turn.ids)] |= turn.loss_mask
            else:
                examples.append(turn)
        return examples[::-1]

    def _turn(self, messages: list[Any], place: str) -> Example:
        """Builds an example whose loss covers the last message, up to and including its end-of-turn token."""
        prompt = self._tokenizer.encode_chat(messages[:-1], add_generation_prompt=True, special=self._special)
        ids = self._tokenizer.encode_chat(messages, special=self._special)
        start = _shared_length(prompt, ids)
        context = ids[:start]
        if start < len(prompt) - MERGED_TOKENS:  # the template rewrites the question once it has an answer
            others = [[*messages[:-1], {"role": "assistant", "content": text}] for text in "a1"]
            start = min(_shared_length(self._tokenizer.encode_chat(x, special=self._special), ids) for x in others)
            context = prompt
        answer = ids[start:]
        if not answer:
            raise ValueError("the chat template does not write its answer")
        ends = [i for i, token in enumerate(answer) if token in self._end_ids]
        return Example.of(context, answer[: ends[-1] + 1] if ends else [*answer, self._tokenizer.end_id], place)


def _shared_length(first: list[int], second: list[int]) -> int:
    return next((i for i, token in enumerate(first) if second[i : i + 1] != [token]), len(first))


def _check_messages(record: Record, messages: Any) -> None:
    if not isinstance(messages, list) or not messages:
        raise record.fault("its 'messages' must be a list of objects, each with a 'role' and a 'content'")
    for i, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            found = f", not {message['role']!r}" if isinstance(message, dict) and "role" in message else ""
            raise record.fault(f"message {i} needs a 'role' of 'system', 'user', 'assistant' or 'tool'{found}")
        if not message.get("tool_calls"):
            content = text_field(Record(f"{record.place}, message {i}", message), "content")
            if message["role"] == "assistant" and not content.strip():
                raise record.fault(f"message {i} is an answer, but its 'content' is empty")


def in_windows(example: Example, max_length: int) -> Iterator[Example]:
    """Splits a long example into windows that overlap by one token, so that every token is predicted once."""
    for start in range(0, len(example.ids) - 1, max_length):
        ids = example.ids[start : start + max_length + 1]
        yield Example(ids, np.arange(len(ids)) > 0, example.place)


def batch_of(examples: Sequence[Example]) -> Batch:
    """Builds a batch for a `LanguageModel`, which packs it: padding is free, and no sequence attends to another."""
    lengths = np.array([len(example.ids) - 1 for example in examples])
    xs = np.zeros((len(examples), lengths.max()), np.int64)
    ts = np.full(xs.shape, -1)
    for i, example in enumerate(examples):
        xs[i, : lengths[i]] = example.ids[:-1]
        ts[i, : lengths[i]] = np.where(example.loss_mask, example.ids, -1)[1:]
    return Batch((xs, ts, np.array(True), lengths), int(np.count_nonzero(ts >= 0)))
