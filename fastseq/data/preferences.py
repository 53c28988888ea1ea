"""Makes examples of preferences. Each is a chosen answer after its prompt, with the rejected one in `others`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.chat_formats import CHAT_KEYS, alpaca_prompt, plain_message, plain_messages
from fastseq.data.completions import CompletionMaker
from fastseq.data.examples import CHOSEN, REFUSED, REFUSED_MASKS, REJECTED, Example, ExampleMaker
from fastseq.data.records import Record
from fastseq.layers.shared_prefixes import common_length
from fastseq.notices import notify

PASSED_ON = "system", "tools", "documents", "chat_template_kwargs", *REFUSED, *REFUSED_MASKS
Side = str | list[Any]  # a text, or messages


def _answer(record: Record, keys: Sequence[str]) -> Side:
    if (key := record.first_of(keys)) is None:
        raise record.fault(f"it has no {keys[0]!r} answer, but the task is 'preference'")
    if isinstance(record.peek(key), dict):
        return [plain_message(f"{record.place}, {key}", record.get(key))]
    return plain_messages(record, key) if isinstance(record.peek(key), list) else record.text(key)


def _own_prompt(record: Record) -> Side | None:
    if key := record.first_of(("prompt", *CHAT_KEYS)):
        return plain_messages(record, key) if isinstance(record.peek(key), list) else record.text(key)
    if record.has("instruction"):
        return alpaca_prompt(record)
    key = record.first_of(("question", "query", "input"))
    return [{"role": "user", "content": record.text(key)}] if key else None


def _split(record: Record, chosen: Side, rejected: Side) -> tuple[Side, Side, Side]:
    """Takes the prompt from two sides that both begin with it."""
    shortest = min(len(chosen), len(rejected)) - 1
    end = next((i for i in range(shortest) if chosen[i] != rejected[i]), shortest)
    if isinstance(chosen, str) and isinstance(rejected, str):
        end = max((space.start() for space in re.finditer(r"(?<=\S)\s", chosen[:end])), default=0)  # no word is cut
    if end <= 0:
        raise record.fault("it has no 'prompt', and its chosen and rejected answers do not begin with the same one")
    return chosen[:end], chosen[end:], rejected[end:]


def _repeats(prompt: Side, side: Side) -> bool:
    """Whether a side has the prompt in it already, as the same text or messages, or as one of its questions."""
    if isinstance(prompt, str) and isinstance(side, list):
        return any(isinstance(turn, dict) and turn.get("content") == prompt for turn in side[:-1])
    return len(side) > len(prompt) and side[: len(prompt)] == prompt


def _first_role(side: Side) -> object:
    return side[0].get("role") if side and isinstance(side[0], dict) else None


def _as_messages(side: Side, role: str) -> Side:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def sides_of(record: Record) -> list[Record]:
    """Returns a record with a prompt and a completion for the chosen answer, and one for the rejected."""
    chosen = _answer(record, CHOSEN)
    rejected = _answer(record, REJECTED)
    asked = Record(record.place, record.get("input")) if isinstance(record.peek("input"), dict) else record  # OpenAI's
    prompt = _own_prompt(asked)
    is_repeated = prompt is not None and _repeats(prompt, chosen) and _repeats(prompt, rejected)
    if is_repeated and isinstance(prompt, str) and isinstance(chosen, str):
        chosen = chosen[len(prompt) :]
        rejected = rejected[len(prompt) :]
    elif prompt is None or is_repeated:
        prompt, chosen, rejected = _split(record, chosen, rejected)
    if not all(isinstance(side, str) for side in (prompt, chosen, rejected)):
        prompt = _as_messages(prompt, "user")
        chosen = _as_messages(chosen, "assistant")
        rejected = _as_messages(rejected, "assistant")
    if any(_first_role(side) == "system" for side in (chosen, rejected)):
        raise record.fault("an answer begins with a system message, which belongs in the prompt")
    shared = {key: asked.get(key) or record.get(key) for key in PASSED_ON}
    return [
        Record(record.place, shared | {"prompt": prompt, "completion": side}, (), record.folder)
        for side in (chosen, rejected)
    ]


class PreferenceMaker(ExampleMaker):
    def __init__(self, answers: CompletionMaker) -> None:
        super().__init__(answers.tokenizer, answers.max_length, answers.special)
        self.answers = answers

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        groups = []
        for record in records:
            sides = [self.answers._answers(side) for side in sides_of(record) if self._is_wanted(side)]
            if any(example.images for example in sides[0] + sides[1]):
                raise record.fault("it has an image, but the task 'preference' reads only text")
            if not self.answers._fits(sides[0] + sides[1]):
                continue
            if len(sides[0] + sides[1]) > 2:
                raise record.fault("an answer has several turns, which this chat template cannot write in one sequence")
            (chosen,), (rejected,) = sides
            is_tie = np.array_equal(chosen.ids, rejected.ids)
            notify(is_tie, "example", "left out for having the same chosen and rejected answer", record.place)
            groups += [] if is_tie else [[chosen._replace(others=(rejected,))]]
        self.answers.has_answers = True
        self.unspelled = self.answers.unspelled
        self.misspelling = self.answers.misspelling
        return groups

    def length(self, example: Example) -> int:
        """The two answers share their prompt, which is computed once."""
        (rejected,) = example.others
        return len(example.ids) + len(rejected.ids) - common_length(example.ids, rejected.ids) - 2

    def key(self, example: Example) -> bytes:
        return example.ids[: example.loss_mask.argmax()].tobytes()

    def inputs(self, examples: Sequence[Example]) -> tuple[Array, Array, Array]:
        """Returns the arguments of `log_probabilities` for N chosen answers, and then for the N rejected ones."""
        xs, ts, _, lengths = self.answers.batch([*examples, *(example.others[0] for example in examples)]).inputs
        return xs, ts, lengths
