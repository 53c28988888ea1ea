"""The special tokens that tell Whisper which language and task to use."""

from typing import Any

from fastseq.tokenizer.tokenizer import Tokenizer

ENGLISH_ONLY_VOCABULARY = 51864  # such a model has the language tokens, but was not trained with them


class SpecialTokens:
    """Whisper's special tokens follow the text tokens, in this order: end, start, languages, tasks, and others."""

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        def find(*names: str) -> int:
            for name in names:
                if (found := tokenizer._inner.token_to_id(f"<|{name}|>")) is not None and found < model.vocab_size:
                    return found
            raise ValueError(f"the tokenizer has no <|{names[0]}|> that the model knows, so it is not Whisper's")

        self.end = find("endoftext")
        self.start = find("startoftranscript")
        self.translate = find("translate")
        self.transcribe = find("transcribe")
        self.no_speech = find("nospeech", "nocaptions")
        self.no_timestamps = find("notimestamps")
        generation = model._carried_generation
        self.languages: dict[str, int] = {}
        if generation.get("is_multilingual", model.vocab_size != ENGLISH_ONLY_VOCABULARY):
            self.languages = {tokenizer._inner.id_to_token(i)[2:-2]: i for i in range(self.start + 1, self.translate)}
        self.suppressed = [i for i in (model.generation or {}).get("skip_ids", ()) if i < self.end]
        self.suppressed_at_start = [self.end, *tokenizer.encode(" ")[:1]]

    def check(self, language: str | None, translate: bool) -> None:
        if not isinstance(language, str | None):
            raise TypeError(f"language must be a code such as 'en', not {language!r}; pass a sample rate as rate=")
        if not self.languages and (translate or language not in (None, "en")):
            raise ValueError("this model knows only English, so it takes no other language and does not translate")
        if self.languages and language not in (None, *self.languages):
            raise ValueError(f"language must be one of the codes {', '.join(sorted(self.languages))}, not {language!r}")

    def prompt(self, language: str, translate: bool) -> list[int]:
        """Returns the tokens between the start token and the text."""
        if not self.languages:
            return [self.no_timestamps]
        return [self.languages[language], self.translate if translate else self.transcribe, self.no_timestamps]
