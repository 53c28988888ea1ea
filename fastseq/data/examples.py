"""From rows of chats, completions or texts to ids, of which a language model is scored on just the answers."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch
from fastseq.data.lines import SURROGATE
from fastseq.data.records import Record
from fastseq.tokenizer.tokenizer import Tokenizer

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
MERGED_TOKENS = 2  # at the end of a prompt, which may join with the start of its answer
SHAPES = "'messages', or 'prompt' and 'completion', or 'text'"


class Example(NamedTuple):
    ids: Array  # (T,)
    scored: Array  # (T,): whether each is to be predicted. The first never is.
    place: str

    @classmethod
    def of(cls, given: Sequence[int], answer: Sequence[int], place: str) -> "Example":
        return cls(
            np.array([*given, *answer], np.int32), np.arange(len(given) + len(answer)) >= max(len(given), 1), place
        )


def text_field(record: Record, key: str) -> str:
    value = record.fields.get(key)
    if value is None:
        raise record.fault(f"it has no {key!r}")
    if not isinstance(value, str):
        raise record.fault(f"its {key!r} must be a string, not {type(value).__name__}")
    if SURROGATE.search(value):
        raise record.fault(f"its {key!r} holds half of a surrogate pair, which is no character")
    return value


class ExampleMaker:
    """`end_ids` are those that end a turn. With `as_chat`, a prompt and its completion become two messages."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int], as_chat: bool, special: bool) -> None:
        self._tokenizer = tokenizer
        self._end_ids = {*end_ids, tokenizer.end_id}
        self._as_chat = as_chat
        self._special = special
        self._lead = tokenizer._prompt_marks()

    def is_running_text(self, record: Record) -> bool:
        return all(record.fields.get(key) is None for key in ("messages", "prompt", "completion"))

    def examples(self, record: Record) -> list[Example]:
        fields = record.fields
        if fields.get("messages") is not None:
            return self._of_chat(record, fields["messages"])
        if self.is_running_text(record):
            if "text" not in fields:
                raise record.fault(
                    f"a row needs {SHAPES}, but this one has {', '.join(map(repr, fields)) or 'nothing'}"
                )
            return [self._joined(record, "", self._filled(record, "text"))]
        if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
            return self._of_chat(record, fields["prompt"] + fields["completion"], len(fields["prompt"]))
        prompt = text_field(record, "prompt")
        completion = self._filled(record, "completion")
        if not self._as_chat:
            return [self._joined(record, prompt, completion)]
        return self._of_chat(
            record, [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        )

    def _filled(self, record: Record, key: str) -> str:
        if not (text := text_field(record, key)).strip():
            raise record.fault(f"its {key!r} is empty")
        return text

    def _joined(self, record: Record, prompt: str, answer: str) -> Example:
        """The two are encoded apart, since in use the model gets the prompt alone."""
        tokenizer = self._tokenizer
        given = tokenizer.encode(prompt, special=self._special)
        if given[: len(self._lead)] != self._lead:
            given = self._lead + given
        (ids,) = (tokenizer._continued if prompt else tokenizer._encoded)([answer], self._special)
        if not ids or ids[-1] not in self._end_ids:
            ids.append(tokenizer.end_id)
        return Example.of(given or [tokenizer.start_id], ids, record.place)

    def _of_chat(self, record: Record, messages: Any, first_scored: int = 1) -> list[Example]:
        if self._tokenizer.chat_template is None:
            raise record.fault(
                "it is a chat, but the model has no chat template; choose a model that was tuned for chat, "
                "or give rows with a 'prompt' and a 'completion'"
            )
        _check_messages(record, messages)
        places = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= first_scored]
        if not places:
            raise record.fault("it has no answer to learn: no message after the first has the role 'assistant'")
        try:
            turns = [self._turn(messages[: i + 1], record.place) for i in places]
        except (TypeError, ValueError) as error:
            raise record.fault(str(error)) from None
        # Most templates write an earlier turn just as they did when it was the last. One row then serves for all.
        examples = [turns.pop()]
        for turn in reversed(turns):
            whole = examples[-1]
            if np.array_equal(whole.ids[: len(turn.ids)], turn.ids):
                whole.scored[: len(turn.ids)] |= turn.scored
            else:
                examples.append(turn)
        return examples[::-1]

    def _turn(self, messages: list[Any], place: str) -> Example:
        """The last message is scored, up to its end mark."""
        prompt = self._tokenizer.encode_chat(messages[:-1], add_generation_prompt=True, special=self._special)
        ids = self._tokenizer.encode_chat(messages, special=self._special)
        start = _shared_length(prompt, ids)
        given = ids[:start]
        if start < len(prompt) - MERGED_TOKENS:  # the template rewrites the question once it has an answer
            others = [[*messages[:-1], {"role": "assistant", "content": text}] for text in "a1"]
            start = min(_shared_length(self._tokenizer.encode_chat(x, special=self._special), ids) for x in others)
            given = prompt
        answer = ids[start:]
        if not answer:
            raise ValueError("the chat template does not write its answer")
        ends = [i for i, token in enumerate(answer) if token in self._end_ids]
        return Example.of(given, answer[: ends[-1] + 1] if ends else [*answer, self._tokenizer.end_id], place)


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
    """Each of which begins with the last id of the one before, so that every id is scored once."""
    for start in range(0, len(example.ids) - 1, max_length):
        ids = example.ids[start : start + max_length + 1]
        yield Example(ids, np.arange(len(ids)) > 0, example.place)


def batch_of(examples: Sequence[Example]) -> Batch:
    """For a `LanguageModel`, which packs the rows by their lengths: padding costs nothing, and no row sees another."""
    lengths = np.array([len(example.ids) - 1 for example in examples])
    xs = np.zeros((len(examples), lengths.max()), np.int64)
    ts = np.full(xs.shape, -1)
    for row, example in enumerate(examples):
        xs[row, : lengths[row]] = example.ids[:-1]
        ts[row, : lengths[row]] = np.where(example.scored, example.ids, -1)[1:]
    return Batch((xs, ts, np.array(True), lengths), int(np.count_nonzero(ts >= 0)))
