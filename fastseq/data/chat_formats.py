"""Converts the chats of ShareGPT, Alpaca and LLaMA-Factory to messages with a role and a content."""

import json
from typing import Any

from fastseq.data.records import Record
from fastseq.tokenizer.chat import IMAGE_TYPES

Message = dict[str, Any]
CHAT_KEYS = "messages", "conversations", "conversation"
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
SHAREGPT_ROLES |= {
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def _tool_calls(record: Record, text: str) -> list[Message]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        raise record.fault("its tool call must be JSON with a 'name' and 'arguments'")
    return [{"type": "function", "function": call} for call in calls]


def _from_parts(record: Record, parts: list[object]) -> Message:
    texts: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    content: list[object] = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in IMAGE_TYPES:
            content.append(part)
            continue
        if not isinstance(part, dict) or not isinstance(kind, str) or kind not in texts:
            raise record.fault(f"its 'content' has a part of the type {kind!r}, but only text and images can be read")
        texts[kind].append(Record(record.place, part).text("value" if "value" in part else "text", True))
        if kind == "text":
            content.append({"type": "text", "text": texts[kind][-1]})
    calls = [call for text in texts["tool_call"] for call in _tool_calls(record, text)]
    others = {"reasoning_content": "".join(texts["reasoning"]), "tool_calls": calls}
    joined = content if len(content) > len(texts["text"]) else "".join(texts["text"])
    return {"content": joined} | {key: value for key, value in others.items() if value}


def plain_message(place: str, given: object) -> Any:
    """Returns anything but a dict as it is, to be refused with the other malformed messages."""
    if not isinstance(given, dict):
        return given
    record = Record(place, given)
    message = dict(given)
    if "from" in message and "role" not in message:
        message["role"] = record.text("from").strip().lower()
        message["content"] = message.pop("value", None)
        del message["from"]
    if message.get("role") == "function_call":
        message["tool_calls"] = _tool_calls(record, Record(place, message).text("content"))
        message["content"] = ""
    if isinstance(role := message.get("role"), str):
        message["role"] = SHAREGPT_ROLES.get(role, role)
    if "loss_weight" in message:
        message.setdefault("weight", message.pop("loss_weight"))
    if isinstance(message.get("content"), list):
        message |= _from_parts(record, message["content"])
    return message


def plain_messages(record: Record, key: str) -> Any:
    given = record.get(key)
    if not isinstance(given, list):
        return given
    return [plain_message(f"{record.place}, message {i}", message) for i, message in enumerate(given, 1)]


def plain_tools(tools: Any) -> Any:
    """ShareGPT lists bare functions, but templates expect each inside an object that gives its type."""
    if not isinstance(tools, list):
        return tools
    return [{"type": "function", "function": x} if isinstance(x, dict) and "type" not in x else x for x in tools]


def alpaca_answer_key(record: Record) -> str | None:
    """Returns None unless the record is in Alpaca's format."""
    keys = (record._name(key) for key in ("output", "response") if record.peek(key) is not None)
    return next(keys, None) if record.peek("instruction") is not None else None


def alpaca_prompt(record: Record) -> list[Message]:
    """Returns the earlier turns, and then the instruction with its input on the next line."""
    messages = []
    for turn in record.items("history") if record.has("history") else ():
        if not isinstance(turn, list) or len(turn) != 2:
            raise record.fault("its 'history' must be a list of pairs, each of an instruction and its answer")
        messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    texts = [record.text(key, True) for key in ("instruction", "input", "context") if record.get(key) is not None]
    if not (question := "\n".join(text for text in texts if text.strip())):
        raise record.fault("its 'instruction' is empty")
    return [*messages, {"role": "user", "content": question}]
