"""Text from ids that come one at a time."""

from collections.abc import Sequence

from fastseq.tokenizer.tokenizer import BROKEN, Tokenizer


class TextStream:
    """Decodes ids as they come. A token can end inside a character, which is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        # Whether a token begins with a space can depend on the ones before it, so those are decoded with it.
        self._tokenizer, self._shown, self._held = tokenizer, list(before), list[int]()

    def add(self, token: int) -> str:
        self._held.append(token)
        old, new = self._tokenizer.decode(self._shown), self._tokenizer.decode(self._shown + self._held)
        if new.endswith(BROKEN):
            return ""
        self._shown, self._held = self._held, []
        return self._tokenizer._without_broken(new[len(old) :])
