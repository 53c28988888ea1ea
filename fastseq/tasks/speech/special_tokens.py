"""The special tokens that tell Whisper which language and task to use, and with which it gives times."""

from typing import Any

from fastseq import checks
from fastseq.data.mel import HOP
from fastseq.io.source import check_generation, source_of
from fastseq.tokenizer.tokenizer import Tokenizer

STEP = 2 * HOP  # samples from one timestamp to the next, and from one step of the encoder to the next
LATEST_START = 50  # the latest timestamp that a text may begin with, unless the checkpoint says otherwise
ENGLISH_ONLY_VOCABULARY = 51864  # such a model has the language tokens, but was not trained with them
LANGUAGE_CODES = """afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba
    basque:eu belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my cantonese:yue catalan:ca chinese:zh
    croatian:hr czech:cs danish:da dutch:nl english:en estonian:et faroese:fo finnish:fi french:fr galician:gl
    georgian:ka german:de greek:el gujarati:gu haitian:ht hausa:ha hawaiian:haw hebrew:he hindi:hi hungarian:hu
    icelandic:is indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk khmer:km korean:ko lao:lo
    latin:la latvian:lv lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml
    maltese:mt mandarin:zh maori:mi marathi:mr mongolian:mn myanmar:my nepali:ne norwegian:no nynorsk:nn occitan:oc
    pashto:ps persian:fa polish:pl portuguese:pt punjabi:pa romanian:ro russian:ru sanskrit:sa serbian:sr shona:sn
    sindhi:sd sinhala:si slovak:sk slovenian:sl somali:so spanish:es sundanese:su swahili:sw swedish:sv tagalog:tl
    tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz
    vietnamese:vi welsh:cy yiddish:yi yoruba:yo"""


class SpecialTokens:
    """Whisper's special tokens follow the text tokens, in this order: end, start, languages, tasks, others, times."""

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
        self.first_timestamp = self.no_timestamps + 1  # older tokenizers have no names for the timestamps
        self.has_timestamps = model.vocab_size > self.first_timestamp + model.n_frames // 2
        generation = source_of(model).generation
        latest_start = generation.get("max_initial_timestamp_index", LATEST_START)
        self.latest_start = checks.whole_number("the model's max_initial_timestamp_index", latest_start, 0)
        check_generation(model, "forced_decoder_ids", "begin_suppress_tokens")
        self.languages: dict[str, int] = {}
        if generation.get("is_multilingual", model.vocab_size != ENGLISH_ONLY_VOCABULARY):
            self.languages = {tokenizer._inner.id_to_token(i)[2:-2]: i for i in range(self.start + 1, self.translate)}
        self.suppressed = [i for i in (model.generation or {}).get("skip_ids", ()) if i < self.end]
        first = generation.get("begin_suppress_tokens", [self.end, *tokenizer.encode(" ")[:1]])
        self.suppressed_at_start = [i for i in first or () if i <= self.end]
        # Older checkpoints give the language and the task as the tokens that are forced after the start.
        forced = [token for _, token in generation.get("forced_decoder_ids") or ()]
        self.translates = generation["task"] == "translate" if generation.get("task") else self.translate in forced
        self.language = next((code for code, i in self.languages.items() if i in forced), None)
        if name := str(generation.get("language") or "").lower().strip("<|>").removesuffix(" creole"):
            self.language = dict(pair.split(":") for pair in LANGUAGE_CODES.split()).get(name, name)

    def check(self, language: str | None, translate: bool) -> None:
        if not isinstance(language, str | None):
            raise TypeError(f"language must be a code such as 'en', not {language!r}; pass a sample rate as rate=")
        if not self.languages and (translate or language not in (None, "en")):
            raise ValueError("this model knows only English, so it takes no other language and does not translate")
        if self.languages and language not in (None, *self.languages):
            raise ValueError(f"language must be one of the codes {', '.join(sorted(self.languages))}, not {language!r}")

    def prompt(self, language: str, translate: bool, timestamps: bool = False) -> list[int]:
        """Returns the tokens between the start token and the text."""
        task = self.translate if translate else self.transcribe
        tokens = [self.languages[language], task] if self.languages else []
        return tokens if timestamps else [*tokens, self.no_timestamps]
