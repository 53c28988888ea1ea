"""Holds an output to a JSON schema, a regular expression or a list of choices. llguidance computes the token masks."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.lines import checked_lines
from fastseq.extras import require
from fastseq.io.parsing import Json
from fastseq.tokenizer.token_bytes import token_bytes
from fastseq.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

JSON_STYLE = {
    "whitespace_flexible": False,  # or a small model could write spaces for ever
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,  # or the escape of "á" would be led to another character
}
LONGEST_CAUSE = 300  # characters of an error of llguidance, which may quote the whole grammar
LARGEST_INTEGER = 2**53  # llguidance reads a schema's numbers as float64


def literal(text: str) -> str:
    """Spells a string in Lark, the notation of llguidance's grammars."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _exact_integer(digits: str) -> int:
    if abs(int(digits)) > LARGEST_INTEGER:
        raise ValueError(f"the schema has the integer {digits}, but those beyond 2**53 cannot be enforced exactly")
    return int(digits)


def json_rule(schema: Json) -> str:
    if not isinstance(schema, Mapping):
        raise TypeError(f"a JSON schema must be a dict, not {type(schema).__name__}")
    text = json.dumps({**schema, "x-guidance": JSON_STYLE}, allow_nan=False)
    json.loads(text, parse_int=_exact_integer)
    return f"%json {text}"


def checked_strings(name: str, strings: object) -> list[str]:
    if not isinstance(strings, list | tuple):  # a dict would give its keys
        raise TypeError(f"{name} must be a list of strings, not {type(strings).__name__}")
    return checked_lines(name, strings)


def format_rule(json_schema: Json | None, regex: str | None, choices: Sequence[str] | None) -> str | None:
    """Returns the body of the Lark rule for whichever of the three is given."""
    if sum(given is not None for given in (json_schema, regex, choices)) > 1:
        raise ValueError("give only one of json_schema, regex and choices")
    if json_schema is not None:
        return json_rule(json_schema)
    if regex is not None:
        (pattern,) = checked_lines("regex", [regex])
        return f"/{require('llguidance').regex_to_lark(pattern, '')}/"
    if choices is not None:
        if not (texts := checked_strings("choices", choices)):
            raise ValueError("choices is empty")
        return " | ".join(map(literal, texts))
    return None


class Vocabulary(SimpleNamespace):
    """What llguidance needs to know of a tokenizer. It calls this object to tokenize the text that a grammar forces."""

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer._continued([text], False)[0]


@lru_cache(4)
def _token_trie(tokenizer: Tokenizer, size: int, vocab_size: int, end_ids: tuple[int, ...]) -> "LLTokenizer":
    """Building it takes a good part of a second. `size` is the tokenizer's length, which `add_tokens` changes."""
    lib = require("llguidance")
    special = {*end_ids, tokenizer.start_id, tokenizer.end_id, tokenizer._unknown_id} - {None}
    tokens = [b"" if i in special else x for i, x in enumerate(token_bytes(tokenizer))] + [b""] * (vocab_size - size)
    tokens = [b"" if token.startswith(b"\xff") else token for token in tokens]  # llguidance reserves that byte
    own = copy.deepcopy(tokenizer)  # so that a step never waits while another thread tokenizes a long prompt
    vocabulary = Vocabulary(tokenizer=own, tokens=tokens, eos_token_id=end_ids[0], bos_token_id=None)
    return lib.LLTokenizer(lib.TokenizerWrapper(vocabulary), eos_token=list(end_ids))


class GrammarMask:
    """A logits processor for one request. It allows only tokens that keep to a Lark grammar, and EOS at its end."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int]) -> None:
        lib = require("llguidance")
        trie = _token_trie(tokenizer, len(tokenizer), vocab_size, tuple(end_ids))
        if trie.decode_str(trie.tokenize_str("a")) != "a":  # it adds a space, so forced text would be spelled wrongly
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        limits = lib.LLParserLimits(verbose_errors=False)
        self._matcher = lib.LLMatcher(trie, lib.LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
        self._has_started = False
        self._check("the output's format cannot be enforced")

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())
            raise ValueError(f"{problem}: {cause[:LONGEST_CAUSE]}")

    def __call__(self, ids: list[int], logits: Array) -> Array:
        if self._has_started:
            self._matcher.consume_token(ids[-1])
        self._has_started = True
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check("the model's vocabulary cannot continue the output in its format")
        is_allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, -np.inf)
