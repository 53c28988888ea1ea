"""Renders chat templates. They are a checkpoint's code, so they run in Jinja2's sandbox, set up as in transformers."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from itertools import count
from typing import Any

from fastseq.extras import require

Messages = Sequence[Mapping[str, Any]]
IMAGE_TYPES = "image", "image_url"  # of a part of a message's content
MEDIA_KEYS = "image", "images", "audio", "audios", "video", "videos"  # of a message, which a template would ignore
PROBE = "Lorem ipsum"
PRIVATE_CHARACTERS = 0xF0000  # the start of a Unicode private use area
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")  # this tag only labels the answers


def _raise(message: str) -> None:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja2's `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(16)
def _compiled(template: str) -> Any:
    sandbox = require("jinja2.sandbox").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(_as_jinja(template))


def _as_jinja(template: str) -> str:
    return GENERATION_TAG.sub(r"\1with\2", template)


def _with_object_arguments(call: Any, name: str) -> Any:
    """OpenAI's format has a call's arguments as JSON text, where chat templates expect the object."""
    if not isinstance(call, Mapping):
        raise TypeError(f"each of the 'tool_calls' of {name} must be a dict")
    if "function" in call:
        return {**call, "function": _with_object_arguments(call["function"], name)}
    try:
        return {**call, "arguments": json.loads(x or "{}")} if isinstance(x := call.get("arguments"), str) else call
    except ValueError as error:
        raise ValueError(f"the 'arguments' of a tool call in {name} are not JSON: {error}") from None


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    """Returns them as templates expect: with no key set to None, and with an empty content beside a tool call."""
    if not isinstance(messages, list | tuple) or not messages:
        raise TypeError("messages must be a list of one or more dicts, each with a 'role' and a 'content'")
    plain = []
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TypeError(f"messages[{i}] must be a dict with a 'role', such as 'user', and a 'content'")
        plain.append({key: value for key, value in message.items() if value is not None})
        if calls := plain[i].pop("tool_calls", None):
            plain[i]["tool_calls"] = [_with_object_arguments(call, f"messages[{i}]") for call in calls]
            plain[i].setdefault("content", "")
        if not isinstance(plain[i].get("content"), str | list):
            raise TypeError(f"messages[{i}] needs a 'content' that is a string")
    return plain


def with_plain_contents(messages: Messages) -> list[dict[str, Any]]:
    """Does what `checked_messages` does, and joins the parts of each content that has no image into a string."""
    plain = checked_messages(messages)
    for i, message in enumerate(plain):
        for key in MEDIA_KEYS:
            if key in message and not (isinstance(message[key], list) and not message[key]):
                raise ValueError(f"messages[{i}] has {key!r}, which is not read; an image is a part of the 'content'")
        if isinstance(parts := message["content"], list):
            kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
            texts = [part.get("text") for part, kind in zip(parts, kinds, strict=True) if kind == "text"]
            if any(kind not in ("text", *IMAGE_TYPES) for kind in kinds) or any(type(x) is not str for x in texts):
                raise ValueError(f"the 'content' of messages[{i}] has a part that is not text or an image")
            if len(texts) == len(parts):
                message["content"] = "".join(map(str, texts))
    return plain


@lru_cache(16)
def _reads_only_parts(template: str) -> bool:
    """Some templates loop over a content's parts. They would take a string for its characters, and write nothing."""

    def writes(content: object) -> bool:
        with suppress(Exception):
            messages = [{"role": "user", "content": content}]
            return PROBE in _compiled(template).render(messages=messages, bos_token="", eos_token="")
        return False

    return not writes(PROBE) and writes([{"type": "text", "text": PROBE}])


def _in_parts(message: Mapping[str, object]) -> Mapping[str, object]:
    is_text = isinstance(message["content"], str)
    return {**message, "content": [{"type": "text", "text": message["content"]}]} if is_text else message


@lru_cache(16)
def variables_of(template: str | None) -> frozenset[str]:
    """Returns the names that a template reads or assigns."""
    with _running(template) as source:
        tree = _compiled(source).environment.parse(_as_jinja(source))
    return frozenset(node.name for node in tree.find_all(require("jinja2.nodes").Name))


def render(template: str | None, variables: Mapping[str, Any]) -> str:
    with _running(template) as source:
        if _reads_only_parts(source):
            variables = {**variables, "messages": [_in_parts(message) for message in variables["messages"]]}
        return _compiled(source).render({"tools": None, "documents": None, **variables})


@contextmanager
def _running(template: str | None) -> Iterator[str]:
    if not isinstance(template, str):
        raise ValueError("this tokenizer has no chat template; use a model tuned for chat, or set chat_template")
    require("jinja2")
    try:
        yield template
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the chat template fails on these messages: {error or type(error).__name__}") from None


def guarded(value: Any, special_tokens: Collection[str], template: Any) -> tuple[Any, str]:
    """Inserts a guard character into each special token in the value's strings, so only the template's stay whole.

    Returns the new value, and that character, which occurs nowhere else in the value or the template.
    """
    strings = [str(template)]
    _each_string(value, strings.append)
    taken = set("".join(strings))
    guard = next(chr(code) for code in count(PRIVATE_CHARACTERS) if chr(code) not in taken)

    prefixes = {token[:end] for token in special_tokens for end in range(1, len(token)) if not token[0].isalnum()}
    longest = max(map(len, special_tokens), default=0)

    def with_guards(text: str) -> str:
        for token in special_tokens:
            text = text.replace(token, token[:1] + guard + token[1:])
        end = len(text.rstrip())
        for start in range(max(end - longest, 0), end):
            if text[start:end] in prefixes:  # the template's next string could complete this special token
                return text[: start + 1] + guard + text[start + 1 :]
        return text

    return _each_string(value, with_guards), guard


def with_plain_guard(text: str, guard: str) -> str:
    """Restores the guard character wherever the template has escaped it."""
    return text.replace(json.dumps(guard)[1:-1], guard).replace(repr(guard)[1:-1], guard)


def _each_string(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_each_string(item, change) for item in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a chat may hold only what JSON can, not a {type(value).__name__}; give a tool as its schema")
    return change(value) if isinstance(value, str) else value
