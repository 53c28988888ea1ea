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
    return [{"role": "user", "content": record.text("question")}] if record.has("question") else None


def _split(record: Record, chosen: Side, rejected: Side) -> tuple[Side, Side, Side]:
    """Takes the prompt from two sides that both begin with it."""
    shortest = min(len(chosen), len(rejected)) - 1
    end = next((i for i in range(shortest) if chosen[i] != rejected[i]), shortest)
    if isinstance(chosen, str) and isinstance(rejected, str):
        end = max((space.start() for space in re.finditer(r"(?<=\S)\s", chosen[:end])), default=0)  # no word is cut
    if end <= 0:
        raise record.fault("it has no 'prompt', and its chosen and rejected answers do not begin with the same one")
    return chosen[:end], chosen[end:], rejected[end:]


def _begins_with_question(side: Side) -> bool:
    return isinstance(side, list) and bool(side) and isinstance(side[0], dict) and side[0].get("role") != "assistant"


def _as_messages(side: Side, role: str) -> Side:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def sides_of(record: Record) -> list[Record]:
    """Returns a record with a prompt and a completion for the chosen answer, and one for the rejected."""
    chosen = _answer(record, CHOSEN)
    rejected = _answer(record, REJECTED)
    asked = Record(record.place, record.get("input")) if isinstance(record.peek("input"), dict) else record  # OpenAI's
    prompt = None if _begins_with_question(chosen) else _own_prompt(asked)
    if prompt is None:
        prompt, chosen, rejected = _split(record, chosen, rejected)
    if not all(isinstance(side, str) for side in (prompt, chosen, rejected)):
        prompt = _as_messages(prompt, "user")
        chosen = _as_messages(chosen, "assistant")
        rejected = _as_messages(rejected, "assistant")
    shared = {key: asked.get(key) or record.get(key) for key in PASSED_ON}
    return [Record(record.place, shared | {"prompt": prompt, "completion": side}) for side in (chosen, rejected)]


class PreferenceMaker(ExampleMaker):
    def __init__(self, answers: CompletionMaker) -> None:
        super().__init__(answers.tokenizer, answers.max_length, answers.special)
        self.answers = answers

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        groups = []
        for record in records:
            sides = [self.answers._answers(side) for side in sides_of(record) if self._is_wanted(side)]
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
