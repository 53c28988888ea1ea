"""Incremental decoding of token ids to text."""

from collections.abc import Sequence

from fastseq.tokenizer.tokenizer import REPLACEMENT_CHAR, Tokenizer


class TextStream:
    """Decodes ids one at a time. If a token ends inside a character, that character is held until it is complete."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        # Whether a token begins with a space can depend on the previous tokens, so they are decoded with it.
        self._tokenizer, self._shown, self._held = tokenizer, list(before), list[int]()

    def add(self, token: int) -> str:
        self._held.append(token)
        old, new = self._tokenizer.decode(self._shown), self._tokenizer.decode(self._shown + self._held)
        if new.endswith(REPLACEMENT_CHAR):
            return ""
        self._shown, self._held = self._held, []
        return self._tokenizer._without_stray_bytes(new[len(old) :])
