"""Tokenizes a chat so that each answer is trained after exactly the tokens that would prompt it."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastseq.data.chat_formats import Message, plain_tools
from fastseq.data.examples import Example
from fastseq.data.records import Record
from fastseq.io.parsing import Json
from fastseq.tokenizer.chat import MEDIA_KEYS, PROBE, checked_messages, variables_of
from fastseq.tokenizer.tokenizer import REPLACEMENT_CHAR, Tokenizer

ROLES = "system", "developer", "user", "assistant", "tool", "ipython"
REASONING = "reasoning_content", "reasoning", "thinking"
REFUSED = "function_call", "refusal", "train", "training", "loss", "mask", *MEDIA_KEYS  # keys of a message
OWN_VARIABLES = "messages", "add_generation_prompt", "special", "self"
FEW_TURNS = 4


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _probes(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> list[list[int]]:
    """Encodes the chat with two different answers. What the two have in common is the template's."""
    return [tokenizer.encode_chat([*messages, {"role": "assistant", "content": x}], **options) for x in "a1"]


def _checked(record: Record, messages: object, has_images: bool) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise record.fault("its 'messages' must be a list of objects, each with a 'role' and a 'content'")
    for i, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            found = f", not {message['role']!r}" if isinstance(message, dict) and "role" in message else ""
            raise record.fault(f"message {i} needs a 'role' of 'system', 'user', 'assistant' or 'tool'{found}")
        if refused := [key for key in REFUSED if message.get(key) is not None]:
            raise record.fault(f"message {i} has {refused[0]!r}, which is not supported; see 'weight' and 'tool_calls'")
        if message.get("weight") not in (None, 0, 1) or (message.get("weight") and message["role"] != "assistant"):
            raise record.fault(f"message {i} has a 'weight', which must be 0, or for an answer 0 or 1")
        if isinstance(message.get("content"), list):
            if not has_images:
                raise record.fault(f"message {i} has an image, but this model or this task reads only text")
        elif not message.get("tool_calls"):
            Record(f"{record.place}, message {i}", message).text("content", message["role"] != "assistant")
    if record.get("system"):
        if messages[0]["role"] == "system":
            raise record.fault("it has both a 'system' and a system message")
        return [{"role": "system", "content": record.text("system")}, *messages]
    return messages


def _with_every_reasoning_key(message: Message) -> Message:
    """Templates differ in the key that they read."""
    return {key: message[own] for own in REASONING if message.get(own) for key in REASONING} | message


def checked_variables(tokenizer: Tokenizer, variables: Json) -> Json:
    """Refuses a variable that the chat template would ignore, or that fastseq sets itself."""
    for name in variables:
        if name in OWN_VARIABLES:
            raise ValueError(f"{name!r} cannot be given as a variable of the chat template")
        if name not in variables_of(tokenizer._template_for(variables)):
            raise ValueError(f"the chat template leaves out its {name!r}; remove that, or choose another model")
    return variables


def refuse_lost_roles(tokenizer: Tokenizer, messages: list[Message], variables: Json) -> None:
    roles = [message["role"] for message in messages]
    for role in sorted(set(roles) - {"user", "assistant"}):
        first = roles.index(role)
        end = [*roles, "assistant"].index("assistant", first)
        probe = [*messages[:first], messages[first] | {"content": PROBE}, *messages[first + 1 : end]]
        if PROBE not in tokenizer.format_chat(probe, add_generation_prompt=True, **variables):
            raise ValueError(f"the chat template leaves out a message of the role {role!r}; give it another role")


class ChatTokenizer:
    """`end_ids` are the tokens that end an answer. It adds the template's own, which a base model does not stop at."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Collection[int], special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._options: dict[str, Any] = {}
        self._special = special
        self._ending: list[int] = []  # what the template writes after an answer
        self.writes_space = False  # whether it puts one between a prompt and its answer, as in "Assistant: Yes"
        with suppress(ValueError):  # a template that fails here will say why on the real messages
            question = [{"role": "user", "content": "a"}]
            answered = tokenizer.format_chat(messages=[*question, {"role": "assistant", "content": PROBE}])
            prompt = tokenizer.format_chat(messages=question, add_generation_prompt=True)
            self.writes_space = answered.startswith(f"{prompt} {PROBE}")
            first, second = _probes(tokenizer, question)
            self._ending = first[len(first) - shared_length(first[::-1], second[::-1]) :]
        added = tokenizer._inner.get_added_tokens_decoder()
        own_ends = [i for i in self._ending if i in added and added[i].content.strip() and i != tokenizer._unknown_id]
        self.end_ids = list(end_ids) if set(end_ids) & set(self._ending) else [*end_ids, *own_ends[:1]]

    def examples(
        self, record: Record, given: Any, first_answer: int, max_length: int, has_images: bool = False
    ) -> list[Example]:
        if self._tokenizer.chat_template is None:
            raise record.fault(
                "it is a chat, but the model has no chat template; choose a model that was tuned for chat, "
                "or give examples with a 'prompt' and a 'completion'"
            )
        messages = _checked(record, given, has_images)
        first_answer += len(messages) - len(given)
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i]
        scored = [i for i in answers if i >= first_answer and messages[i].get("weight") != 0]
        if not scored:
            raise record.fault("it has no answer to learn: no later message has the role 'assistant' and a weight")
        try:
            self._options = self._variables(record) | {"special": self._special}
            messages = [_with_every_reasoning_key(message) for message in checked_messages(messages[: scored[-1] + 1])]
            refuse_lost_roles(self._tokenizer, messages, self._options)
            examples = [self._turn(messages, record.place)]
            if len(examples[0].ids) > max_length + 1:  # the chat will be left out
                return examples
            if len(scored) > FEW_TURNS and self._score_locally(examples[0], messages, answers, set(scored)):
                return examples
            # Most templates render a turn the same way when later turns follow it. One example then covers them all.
            for i in reversed(scored[:-1]):
                turn = self._turn(messages[: i + 1], record.place)
                if np.array_equal(examples[-1].ids[: len(turn.ids)], turn.ids):
                    examples[-1].loss_mask[: len(turn.ids)] |= turn.loss_mask
                else:
                    examples.append(turn)
        except (TypeError, ValueError) as error:
            raise record.fault(str(error)) from None
        return examples[::-1]

    def _variables(self, record: Record) -> dict[str, Any]:
        given = {key: record.get(key) for key in ("chat_template_kwargs", "tools", "documents")}
        given = {key: json.loads(x) if isinstance(x, str) else x for key, x in given.items() if x}
        given = {key: plain_tools(x) if key == "tools" else x for key, x in given.items() if x}
        variables = dict(given.pop("chat_template_kwargs", {})) | given
        checked_variables(self._tokenizer, {key: x for key, x in variables.items() if key in ("tools", "documents")})
        return variables

    def _score_locally(self, whole: Example, messages: list[Message], answers: list[int], scored: set[int]) -> bool:
        """Builds a long chat's loss mask in linear time, by rendering each answer after only the exchange before it.

        Returns False, and changes nothing, unless those pieces join up to exactly the whole chat.
        """
        users = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
        masks = []
        end = 0
        for previous, i in zip([None, *answers], [i for i in answers if i <= max(scored)], strict=False):
            start = users[0] if previous is None else max((x for x in users if x < previous), default=users[0])
            system = messages[: min(users[0], i)]
            turn = self._turn(system + messages[min(start, i) : i + 1], "")
            before = turn.ids[:0] if previous is None else self._turn(system + messages[start : previous + 1], "").ids
            masks.append(turn.loss_mask[len(before) :] & (i in scored))
            if not np.array_equal(turn.ids, np.r_[before, whole.ids[end : end + len(masks[-1])]]):
                return False
            end += len(masks[-1])
        if end == len(whole.ids):
            whole.loss_mask[:] = np.concatenate(masks)
        return end == len(whole.ids)

    def _turn(self, messages: list[Message], place: str) -> Example:
        """Builds an example whose loss covers the last message, up to and including its end-of-turn token."""
        tokenizer = self._tokenizer
        prompt = tokenizer.encode_chat(messages[:-1], add_generation_prompt=True, **self._options)
        ids = tokenizer.encode_chat(messages, **self._options)
        answer = ids[len(prompt) :] if ids[: len(prompt)] == prompt else self._answer_after(prompt, ids, messages)
        self._refuse_lost_parts(messages)
        if ends := [i for i, token in enumerate(answer) if token in self.end_ids]:
            answer = answer[: ends[-1] + 1]
        else:  # the model must stop before an ending that is plain text, or it would be printed
            has_ending = self._ending and answer[-len(self._ending) :] == self._ending
            answer = [*(answer[: -len(self._ending)] if has_ending else answer), tokenizer.end_id]
        if len(answer) < 2:
            raise ValueError("the chat template does not write its answer")
        return Example.of(prompt, answer, place)

    def _answer_after(self, prompt: list[int], ids: list[int], messages: list[Message]) -> list[int]:
        """Finds the answer in the `ids` of a chat that do not begin with those of its `prompt`."""
        decode = self._tokenizer._decode_with_special
        prompt_text = decode(prompt)
        if not decode(ids).startswith(prompt_text):  # the template rewrites the question once it has an answer
            probes = _probes(self._tokenizer, messages[:-1], **self._options)
            return ids[min(shared_length(probe, ids) for probe in probes) :]
        end = shared_length(prompt, ids)  # this token has the end of the prompt and the start of the answer
        while end < len(ids) and (len(text := decode(ids[:end])) < len(prompt_text) or text[-1] == REPLACEMENT_CHAR):
            end += 1
        return self._tokenizer._continued([decode(ids[:end])[len(prompt_text) :]], False)[0] + ids[end:]

    def _refuse_lost_parts(self, messages: list[Message]) -> None:
        answer = messages[-1]
        parts = [("tool call", call.get("function", call).get("name")) for call in answer.get("tool_calls", ())]
        parts += [("reasoning", text) for text in {str(answer[key]) for key in REASONING if answer.get(key)}]
        if parts or "</think>" in answer["content"]:
            *thoughts, content = re.split("</?think>", answer["content"])
            parts += [*(("reasoning", thought) for thought in thoughts), ("content", content)]
            prompt = self._tokenizer.format_chat(messages[:-1], add_generation_prompt=True, **self._options)
            text = self._tokenizer.format_chat(messages, **self._options)
            bare = self._tokenizer.format_chat([*messages[:-1], {"role": "assistant", "content": "a"}], **self._options)
            for what, part in parts:
                if text[shared_length(prompt, text) :].count(str(part).strip()) < parts.count((what, part)):
                    raise ValueError(f"the chat template leaves out an answer's {what}; choose a model that writes it")
                if what == "reasoning" and bare.startswith(prompt) and not text.startswith(prompt):
                    raise ValueError("its answer has reasoning, but its prompt asks for none; see enable_thinking")
