"""Makes requests for an `Engine` from texts and chats, with a task's default options."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.data.chat_images import checked_images, split_images, user_content
from fastseq.data.chats import ChatTokenizer, checked_variables, refuse_lost_roles
from fastseq.data.lines import checked_lines
from fastseq.generation.engine import Engine, vocab_size_of
from fastseq.generation.sampler import Sampler
from fastseq.io import generation_config
from fastseq.io.parsing import Json
from fastseq.io.source import check_generation
from fastseq.tasks.language.grammars import GrammarMask, checked_strings, format_rule
from fastseq.tasks.language.outputs import Output
from fastseq.tasks.language.tool_calls import ToolCallFormat
from fastseq.tasks.vision.tiles import Tiler, Tiles, tiler_for
from fastseq.tokenizer.chat import Messages
from fastseq.tokenizer.tokenizer import Tokenizer

Prompt = str | Messages
IMPLY_SAMPLING = "top_k", "top_p", "min_p"
MOST_STOP_STRINGS = 64


class ChatPrompt(NamedTuple):
    ids: list[int]
    tiles: Tiles | None = None  # of its images


def greedy_unless_asked(defaults: Json) -> Json:
    return defaults if set(defaults) & set(generation_config.WHEN_SAMPLING) else defaults | {"temperature": 0}


def only_text(options: Json) -> Json:
    """Refuses the options whose results a caller who gets only the text would never see."""
    for name in "logprobs", "tools":
        if options.get(name) is not None:
            raise TypeError(f"{name} is an option of TextGenerator.complete, since this gives only the text")
    return options


class Prompter:
    """The `options` of its methods are those of `TextGenerator.generate`."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, defaults: Json) -> None:
        check_generation(engine.model)
        self.engine = engine
        self.tokenizer = tokenizer
        self.defaults = defaults

    @cached_property
    def tiler(self) -> Tiler | None:
        """It is None unless the model reads images."""
        return tiler_for(self.engine.model, self.tokenizer)

    def output(self, prompt: Prompt, max_tokens: int, options: Json, index: int = 0, folder: Path = Path()) -> Output:
        """Returns the output of a request that has not been submitted yet. The paths of images start from `folder`."""
        options = dict(options)
        if images := checked_images(options.pop("images", None)):
            if not isinstance(prompt, str):
                raise TypeError("images goes with a prompt that is a string; a chat has its images in its messages")
            prompt = [{"role": "user", "content": user_content(prompt, images)}]
        if isinstance(prompt, str):
            return self.text_output(self.text_ids(prompt, options), max_tokens, options, index)
        if not isinstance(prompt, list | tuple):
            raise TypeError(f"a prompt must be a string or a list of messages, not {type(prompt).__name__}")
        return self.chat_output(self.chat_prompt(prompt, options, folder), max_tokens, options, index)

    def text_ids(self, text: str, options: Json) -> list[int]:
        """An empty text becomes the special token that separates documents, unless the model has never seen it."""
        tokenizer = self.tokenizer
        unseen = self.defaults.get("skip_ids", tokenizer._unseen_special_ids())
        separators = [i for i in (tokenizer.start_id, tokenizer.end_id) if i not in unseen]
        prefix = tokenizer._prompt_prefix_ids()
        (ids,) = tokenizer._encoded_prompts(checked_lines("prompt", [text]), options.get("special", False))
        return (ids if ids[: len(prefix)] == prefix else prefix + ids) or separators[:1] or tokenizer.encode("\n")

    def chat_prompt(self, messages: Messages, options: Json, folder: Path = Path()) -> ChatPrompt:
        messages, images = split_images(messages, folder)
        if images and self.tiler is None:
            raise ValueError(f"this {type(self.engine.model).__name__} reads only text, so it cannot be given images")
        variables = self._template_variables(options)
        if messages[-1]["role"] == "assistant":
            raise ValueError("the last message is the assistant's, so there is nothing to answer; leave it out")
        refuse_lost_roles(self.tokenizer, messages, variables)
        special = options.get("special", False)
        ids = self.tokenizer.encode_chat(messages, add_generation_prompt=True, special=special, **variables)
        return ChatPrompt(ids) if self.tiler is None else ChatPrompt(*self.tiler.prompt(ids, images))

    def _template_variables(self, options: Json) -> Json:
        given = options.get("template_variables") or {}
        if not isinstance(given, Mapping):
            raise TypeError(f"template_variables must be a dict, not {type(given).__name__}")
        shows_tools = options.get("tools") and options.get("tool_choice") != "none"
        return checked_variables(self.tokenizer, {**given, **({"tools": options["tools"]} if shows_tools else {})})

    def text_output(
        self, ids: list[int], max_tokens: int, options: Json, index: int = 0, source: list[int] | None = None
    ) -> Output:
        for name in "tools", "tool_choice", "parallel_tool_calls", "template_variables":
            if options.get(name):
                raise ValueError(f"{name} is for a chat, but the prompt is plain text")
        has_space = source is not None  # an encoder-decoder's first word has a space like any other
        return self._output(ids, max_tokens, self.defaults, options, index, has_space, source=source)

    def chat_output(self, prompt: ChatPrompt, max_tokens: int, options: Json, index: int = 0) -> Output:
        defaults = greedy_unless_asked(self.defaults) | {"end_id": self._chats.end_ids}
        return self._output(
            prompt.ids, max_tokens, defaults, options, index, self._chats.writes_space, tiles=prompt.tiles
        )

    @cached_property
    def _chats(self) -> ChatTokenizer:
        return ChatTokenizer(self.tokenizer, self.defaults["end_id"])

    def _output(
        self,
        ids: list[int],
        max_tokens: int,
        defaults: Json,
        options: Json,
        index: int,
        first_word_has_space: bool,
        *,
        source: list[int] | None = None,
        tiles: Tiles | None = None,
    ) -> Output:
        options = dict(options)
        stop = _checked_stop(options.pop("stop", None))
        truncate = options.pop("truncate", False)
        grammar, tool_format = self._grammar(options, first_word_has_space)
        if stop and grammar:
            raise ValueError(
                "stop cannot be combined with tools, json_schema, regex or choices, whose format it breaks"
            )
        for name in "special", "template_variables", "tools":  # the prompt has them already
            options.pop(name, None)

        vocab_size = vocab_size_of(self.engine.model)
        if defaults.get("temperature") == 0 and any(options.get(name) is not None for name in IMPLY_SAMPLING):
            defaults = defaults | {"temperature": 1.0}
        chosen: Json = defaults | options
        tokenless = range(len(self.tokenizer), vocab_size)
        chosen["skip_ids"] = [*_as_list(chosen.get("skip_ids")), *tokenless]
        if grammar:  # only EOS can end it, even for a model that has never seen one
            end_ids = _as_list(chosen["end_id"]) or [self.tokenizer.end_id]
            chosen["end_id"] = checks.host_ids("end_id", end_ids, vocab_size)
            chosen["skip_ids"] = [i for i in chosen["skip_ids"] if i not in end_ids]
            mask = GrammarMask(grammar, self.tokenizer, vocab_size, end_ids)
            chosen["logits_processors"] = [*chosen.get("logits_processors", ()), mask]
        sampler = Sampler(vocab_size, **chosen)
        request = self.engine._request("prompt", ids, max_tokens, sampler, index, source, truncate, tiles)
        shows_end = "end_id" in options and not grammar
        return Output(self.engine, request, self.tokenizer, stop, tool_format, shows_end, first_word_has_space)

    def _grammar(self, options: Json, first_word_has_space: bool) -> tuple[str | None, ToolCallFormat | None]:
        """Removes the options that set the output's format. Returns its Lark grammar, and the format of tool calls."""
        rule = format_rule(*(options.pop(name, None) for name in ("json_schema", "regex", "choices")))
        variables = self._template_variables(options)
        choice = options.pop("tool_choice", None) or "auto"
        parallel = checks.flag("parallel_tool_calls", options.pop("parallel_tool_calls", True))
        if not options.get("tools") and choice not in ("auto", "none"):
            raise ValueError("tool_choice asks for a tool call, but no tools are given")
        if not options.get("tools") or choice == "none":
            space = '" "' if first_word_has_space else ""
            return rule and f"start: {space} output\noutput: {rule}", None
        if rule is not None:
            raise ValueError(
                "tools cannot be combined with json_schema, regex or choices, unless tool_choice is 'none'"
            )
        tool_format = ToolCallFormat.of(self.tokenizer, variables)
        return tool_format.grammar(options["tools"], choice, parallel), tool_format


def _as_list(ids: ArrayLike | None) -> list[int]:
    return [] if ids is None else np.ravel(ids).tolist()


def _checked_stop(stop: str | Sequence[str] | None) -> list[str]:
    strings = checked_strings("stop", [stop] if isinstance(stop, str) else stop or [])
    if "" in strings or len(strings) > MOST_STOP_STRINGS:
        raise ValueError(f"stop must hold at most {MOST_STOP_STRINGS} strings, and none of them may be empty")
    return strings
