"""Incremental decoding of token ids to text."""

from collections.abc import Sequence

from fastseq.tokenizer.tokenizer import REPLACEMENT_CHAR, Tokenizer


class TextStream:
    """Decodes ids one at a time. If a token ends inside a character, that character is held until it is complete."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._shown = tokenizer._without_stray_bytes(before)  # these decide whether the next token has a space
        self._held: list[int] = []
        self._given = 0  # how many characters of the held tokens have been returned

    def add(self, token: int) -> str:
        self._held.append(token)
        held = self._tokenizer._without_stray_bytes(self._held)
        text = self._tokenizer.decode(self._shown + held)[len(self._tokenizer.decode(self._shown)) :]
        piece = text.rstrip(REPLACEMENT_CHAR)[self._given :]
        self._given += len(piece)
        if held and not text.endswith(REPLACEMENT_CHAR):
            self._shown = held
            self._held = []
            self._given = 0
        return piece
