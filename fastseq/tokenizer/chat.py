"""A chat template is a checkpoint's code, so it runs in Jinja2's sandbox, with what transformers gives it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from fastseq.extras import require

Messages = Sequence[Mapping[str, Any]]
PRIVATE_CHARACTERS = 0xF0000  # the first of some that Unicode leaves to programs
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")  # which only labels the answers


def _raise(message: str) -> None:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja2's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(16)
def _compiled(template: str) -> Any:
    sandbox = require("jinja2.sandbox").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(GENERATION_TAG.sub(r"\1with\2", template))


def checked_messages(messages: Messages) -> Messages:
    if not isinstance(messages, list | tuple) or not messages:
        raise TypeError("messages must be a list of one or more dicts, each with a 'role' and a 'content'")
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TypeError(f"messages[{i}] must be a dict with a 'role', such as 'user', and a 'content'")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise TypeError(f"messages[{i}] needs a 'content' that is a string")
    return messages


def render(template: Any, variables: Mapping[str, Any]) -> str:
    if not isinstance(template, str):
        raise ValueError(
            "this tokenizer has no chat template; use a model that was tuned for chat, or set chat_template"
        )
    require("jinja2")
    try:
        return _compiled(template).render({"tools": None, "documents": None, **variables})
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the chat template fails on these messages: {error or type(error).__name__}") from None


class Guarded(NamedTuple):
    value: Any
    guard: str  # a character that stands nowhere else


def guarded(value: Any, marks: Collection[str], template: Any) -> Guarded:
    """Puts a guard inside each mark that the value's strings spell, so that only the template's own marks are whole."""
    strings = [str(template)]
    _each_string(value, strings.append)
    taken = set("".join(strings))
    guard = next(chr(code) for code in count(PRIVATE_CHARACTERS) if chr(code) not in taken)

    beginnings = {mark[:end] for mark in marks for end in range(1, len(mark)) if not mark[0].isalnum()}
    longest = max(map(len, marks), default=0)

    def broken(text: str) -> str:
        for mark in marks:
            text = text.replace(mark, mark[:1] + guard + mark[1:])
        end = len(text.rstrip())
        for start in range(max(end - longest, 0), end):
            if text[start:end] in beginnings:  # the string that the template writes next could finish it
                return text[: start + 1] + guard + text[start + 1 :]
        return text

    return Guarded(_each_string(value, broken), guard)


def with_plain_guard(text: str, guard: str) -> str:
    """A template may have escaped it."""
    return text.replace(json.dumps(guard)[1:-1], guard).replace(repr(guard)[1:-1], guard)


def _each_string(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_each_string(item, change) for item in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a chat may hold only what JSON can, not a {type(value).__name__}; give a tool as its schema")
    return change(value) if isinstance(value, str) else value
