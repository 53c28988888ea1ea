"""Tool calls in a model's answers. Their format is learned by having the chat template write one."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from fastseq import checks
from fastseq.data.chats import shared_length
from fastseq.io.parsing import Json
from fastseq.tasks.language.grammars import json_rule, literal
from fastseq.tokenizer.tokenizer import Tokenizer

PROBE_CALL = {"name": "lorem_ipsum", "arguments": {"dolor": "sit"}}
PROBE_TEXT = "Lorem ipsum"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolCall(NamedTuple):
    """A model's call of a tool, as a named tuple.

    Parameters
    ----------
    name : str
        The name of the function.
    arguments : dict
        Its arguments, by name.
    """

    name: str
    arguments: Json


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is `opening`, a JSON object with a "name" and an `arguments_key`, and `closing`."""

    opening: str  # such as "<tool_call>". If it is empty, an answer that starts with "{" is a call.
    arguments_key: str
    closing: str

    @classmethod
    def of(cls, tokenizer: Tokenizer, variables: Json) -> "ToolCallFormat":
        question = {"role": "user", "content": "a"}
        call = {"type": "function", "id": "call00000", "function": PROBE_CALL}
        calling = tokenizer.format_chat([question, {"role": "assistant", "tool_calls": [call]}], **variables)
        speaking = tokenizer.format_chat([question, {"role": "assistant", "content": PROBE_TEXT}], **variables)
        answer = calling[shared_length(calling, speaking) :]
        answer = answer.removesuffix(speaking.rpartition(PROBE_TEXT)[2])
        start = answer.find("{")
        with suppress(ValueError):
            written, end = json.JSONDecoder().raw_decode(answer, max(start, 0))
            keys = [key for key, value in written.items() if value == PROBE_CALL["arguments"]] if start >= 0 else []
            if keys and written.get("name") == PROBE_CALL["name"]:
                return cls(answer[:start].strip(), keys[0], answer[end:].strip())
        raise ValueError("the chat template does not write a tool call as a JSON object with its name and arguments")

    def grammar(self, tools: Sequence[Json], choice: str | Json, parallel: bool) -> str:
        """Returns a Lark grammar for an answer whose calls name one of the tools, and fit those that are strict."""
        functions = _chosen_functions(tools, choice)
        rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{0,2}/"]
        calls = []
        for i, function in enumerate(functions):
            # A schema fixes the order of the keys, which could make a model skip an optional argument.
            schema = (function.get("parameters") or NO_PARAMETERS) if function.get("strict") else {}
            rules.append(f"arguments_{i}: {json_rule({'type': 'object', **schema})}")
            head = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "{self.arguments_key}": '
            calls.append(f"{literal(head)} arguments_{i}")
        rules.append(f'call: ({" | ".join(calls)}) "}}"' + (f" SPACE {literal(self.closing)}" if self.closing else ""))
        if not self.opening:
            return "\n".join([*rules, "start: call" + (" | /([^{](?s:.*))?/" if choice == "auto" else "")])
        opening = literal(self.opening)
        rules.append(f"preamble[lazy]: TEXT {opening}")
        more = f"(SPACE {opening} SPACE call)*" if parallel and isinstance(choice, str) else ""
        return "\n".join([*rules, f"start: {'TEXT | preamble' if choice == 'auto' else opening} SPACE call {more}"])

    def start_in(self, text: str) -> int | None:
        """Returns where an answer's calls begin, if it has any so far."""
        if not self.opening:
            return 0 if text.startswith("{") else None
        return text.index(self.opening) if self.opening in text else None

    def calls_in(self, text: str) -> list[ToolCall]:
        """Parses the complete calls in a text that keeps to the `grammar`, and begins with a call."""
        calls = []
        while text := text.strip():
            text = text.removeprefix(self.opening).lstrip()
            try:
                call, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):  # the output was cut short, as its finish reason says
                break
            calls.append(ToolCall(call["name"], call[self.arguments_key]))
            text = text[end:].lstrip().removeprefix(self.closing)
        return calls


def _chosen_functions(tools: Sequence[Json], choice: str | Json) -> list[Json]:
    functions = [tool.get("function", tool) if isinstance(tool, Mapping) else None for tool in tools]
    if not all(isinstance(function, Mapping) and isinstance(function.get("name"), str) for function in functions):
        raise TypeError("each of the tools must be a dict, with a 'function' that has a 'name' and its 'parameters'")
    by_name = {function["name"]: function for function in filter(None, functions)}
    if len(by_name) < len(functions):
        raise ValueError("two of the tools have the same name")
    if isinstance(choice, Mapping):
        named = choice.get("function", choice)
        name = named.get("name") if isinstance(named, Mapping) else None
        return [by_name[checks.choice("the name in tool_choice", name, list(by_name))]]
    checks.choice("tool_choice", choice, ["auto", "required", "none"])
    return list(by_name.values())
