"""Vocabularies, trained and applied by the `tokenizers` package."""

import copy
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data import chat, tokenizer_files
from fastseq.data.lines import checked_lines
from fastseq.data.pretrained import MARK_KEYS, VOCABULARY, read_parts
from fastseq.data.template import FIRST_TEXT, Aligned, Slot, Text, laid_out, slots_of
from fastseq.data.untrained import END, KINDS, LARGEST_VOCABULARY, START, Kind, untrained
from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.weights import hub

# The start and end marks that are looked for, where no config names them.
USUAL_MARKS = ("<|endoftext|>", "<|endoftext|>"), ("[CLS]", "[SEP]"), (START, END)
LINES_AT_ONCE = 2000  # the package keeps far more than ids for each line
Lines = Iterable[str] | Iterable[Sequence[str]]  # texts, or lists of their words


class Tokenizer:
    """Text to ids and back. Make one with `train`, `load` or `from_pretrained`.

    A mark, such as `end_id`, never comes out of a text that spells it, unless `special` asks for that.
    """

    def __init__(self, inner: Any, config: Mapping[str, Any] | None = None) -> None:
        """`config` is what a checkpoint says of its marks. A vocabulary that was learned here has none."""
        inner = tokenizer_files.with_plain_bytes(inner)
        inner.no_truncation()  # some checkpoints ask for both
        inner.no_padding()
        self._inner = inner
        self._config = None if config is None else dict(config)
        self._lock = threading.RLock()
        self._size = inner.get_vocab_size()
        has_gaps = None in map(inner.id_to_token, range(self._size))  # sooner found than the greatest id
        if has_gaps and (last := max(inner.get_vocab().values())) >= self._size:
            raise ValueError(f"the vocabulary has {self._size:,} tokens, but an id of {last:,}")
        self.chat_template: str | None = (config or {}).get("chat_template")
        self._find_marks()

    def _find_marks(self) -> None:
        added = self._inner.get_added_tokens_decoder()
        self._marks: dict[str, int] = {token.content: i for i, token in added.items() if token.special}
        named = {key: self._marks.get(text) for key, text in (self._config or {}).items() if key in MARK_KEYS}
        ends = [(named.get("bos_token"), named.get("eos_token")), (named.get("cls_token"), named.get("sep_token"))]
        if list(ends[1]) == self._inner.encode("").ids:  # an encoder's, which may name the others too
            ends.reverse()
        ends += [(self._marks[start], self._marks.get(end)) for start, end in USUAL_MARKS if start in self._marks]
        start, end = next((pair for pair in ends if pair[1] is not None), (None, None))
        if end is None:
            raise ValueError(f"the vocabulary lacks {START} or {END}, and no config names another end mark that it has")
        self.end_id: int = end
        self.start_id: int = end if start is None else start
        self.pad_id: int | None = named.get("pad_token")
        self.mask_id: int | None = named.get("mask_token", self._marks.get("[MASK]", self._marks.get("<mask>")))
        self._is_unigram = type(self._inner.model).__name__ == "Unigram"
        unknown = "<unk>" if self._is_unigram else getattr(self._inner.model, "unk_token", None)
        self._unknown_id = self._inner.token_to_id(unknown or "")

    @classmethod
    def train(cls, lines: Iterable[str], kind: Kind = "bpe", vocab_size: int = 8000) -> Self:
        """Up to `vocab_size` tokens, though "bpe" always has its 256 bytes and "wordpiece" every character.

        "bpe" gives back any text exactly. The others have one id for what they have not seen.
        """
        size = checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
        inner, trainer = untrained(checks.choice("kind", kind, KINDS), size)
        inner.train_from_iterator(checked_lines("lines", lines), trainer)
        marks = [(mark, inner.token_to_id(mark)) for mark in (END, START)]
        inner.post_processor = require("tokenizers").processors.BertProcessing(*marks)
        return cls(inner)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls._checked_from(path, *tokenizer_files.read(path))

    @classmethod
    def _checked_from(cls, source: StrPath, inner: Any, config: Any) -> Self:
        try:
            return cls(inner, config)
        except Exception as error:  # the package raises the base class
            raise ValueError(f"{source} cannot be loaded as a tokenizer: {error}") from None

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath | hub.ModelFiles, *, revision: str | None = None) -> Self:
        """That of a checkpoint, by its Hugging Face name or from a folder."""
        files = hub.files_of(name_or_folder, revision)
        if files.json(hub.CONFIG).get("format") == hub.OWN_FORMAT:
            return cls.load(files.get(VOCABULARY))
        return cls._checked_from(files.name, *read_parts(files))

    def _whole_config(self) -> dict[str, Any]:
        marks = {"bos_token": self.start_id, "eos_token": self.end_id, "mask_token": self.mask_id}
        found = {key: self._inner.id_to_token(i) for key, i in marks.items() if i is not None}
        named = self._config is not None and {"eos_token", "sep_token"} & set(self._config)
        return ({} if named else found) | (self._config or {}) | {"chat_template": self.chat_template}

    def save(self, path: StrPath) -> None:
        """In the JSON format of the `tokenizers` package."""
        is_plain = self._config is None and self.chat_template is None
        with self._lock:
            tokenizer_files.write(Path(path), self._inner, None if is_plain else self._whole_config())

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes the files from which `transformers` and `from_pretrained` give the same ids."""
        with self._lock:
            tokenizer_files.export(folder, self._inner, self._whole_config())

    def add_tokens(self, tokens: Iterable[str], *, special: bool = False) -> list[int]:
        """-> their ids. Each is found in text from now on; or if `special`, it is a mark. Grow the model to match."""
        tokens = checked_lines("tokens", tokens)
        if "" in tokens:
            raise ValueError("tokens holds an empty string")
        with self._lock:
            if checks.flag("special", special):
                self._inner.add_special_tokens(tokens)
            else:
                self._inner.add_tokens([token for token in tokens if token not in self._marks])
            self._size = self._inner.get_vocab_size()
            self._find_marks()
            return list(map(self._inner.token_to_id, tokens))

    @contextmanager
    def _encoder(self, special: bool, cutter: Any = None) -> Iterator[Any]:
        """The package's tokenizer, set for one call. `cutter` stands in for its pre-tokenizer."""
        checks.flag("special", special)
        with self._lock:
            inner = self._inner
            usual = inner.pre_tokenizer
            if self._is_unigram and not special:
                cutter = _also_cutting_inside(self._marks, cutter or usual)
            inner.encode_special_tokens = not special
            try:
                if cutter is not None:
                    inner.pre_tokenizer = cutter
                yield inner
            except Exception as error:  # the package raises the base class
                raise ValueError(f"the tokenizer is damaged: {error}") from None
            finally:
                if cutter is not None:
                    inner.pre_tokenizer = usual

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """It adds no mark."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}; encode_batch takes a list")
        return self.encode_batch([text], special=special)[0]

    def encode_batch(self, lines: Iterable[str], *, special: bool = False) -> list[list[int]]:
        return [text.ids for text in self._texts(checked_lines("lines", lines), special, aligned=False)]

    def _texts(self, lines: list[Any], special: bool, aligned: bool) -> list[Text]:
        are_words = bool(lines) and not isinstance(lines[0], str)
        # Where the space before a word belongs to its first token, a word that comes alone is given one.
        space = " " if are_words and self.encode("a a") != 2 * self.encode("a") else ""
        if space:
            lines = [[space + word for word in words] for words in lines]
        texts = []
        with self._encoder(special) as inner:
            encode = inner.encode_batch if aligned else inner.encode_batch_fast
            for start in range(0, len(lines), LINES_AT_ONCE):
                for found in encode(lines[start : start + LINES_AT_ONCE], are_words, add_special_tokens=False):
                    texts.append(_aligned(found, len(space)) if aligned else Text(found.ids))
        return texts

    def _slots(self, texts: int) -> list[Slot]:
        with self._encoder(False) as inner:
            if self._config is not None or inner.post_processor is not None:
                return slots_of(inner, texts)
        pair = [Slot(FIRST_TEXT + 1, 1), Slot(self.end_id, 1)] if texts > 1 else []
        return [Slot(self.start_id, 0), Slot(FIRST_TEXT, 0), Slot(self.end_id, 0), *pair]

    def _batch(
        self, lines: Lines, pairs: Lines | None, max_length: int | None, special: bool, aligned: bool
    ) -> Aligned:
        sides = [_checked_texts("lines", lines), *([] if pairs is None else [_checked_texts("pairs", pairs)])]
        if len(sides[0]) != len(sides[-1]):
            raise ValueError(f"there are {len(sides[0]):,} lines but {len(sides[-1]):,} pairs")
        slots = self._slots(len(sides))
        marks = len(slots) - len(sides)
        longest = sys.maxsize if max_length is None else checks.whole_number("max_length", max_length, marks)
        rows = list(zip(*(self._texts(side, special, aligned) for side in sides), strict=True))
        cut_start = (self._config or {}).get("truncation_side") == "left"
        return laid_out(rows, slots, longest - marks, self.pad_id or 0, cut_start)

    def encode_padded(
        self, lines: Lines, pairs: Lines | None = None, max_length: int | None = None, *, special: bool = False
    ) -> tuple[Array, Array, Array]:
        """The ids, mask and type ids that `Bert` takes, each (N, T), with the marks of the checkpoint's template.

        A line may also be a list of words. Past `max_length` tokens, the longer of the two texts is cut.
        """
        batch = self._batch(lines, pairs, max_length, special, aligned=False)
        return batch.ids, batch.mask, batch.type_ids

    def encode_aligned(
        self, lines: Lines, pairs: Lines | None = None, max_length: int | None = None, *, special: bool = False
    ) -> Aligned:
        """`encode_padded`, and where each token came from, for tagging."""
        return self._batch(lines, pairs, max_length, special, aligned=True)

    def format_chat(self, messages: chat.Messages, *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """The messages as the chat template writes them. `add_generation_prompt` also begins the model's answer."""
        marks = {key: text for key, text in self._whole_config().items() if key in MARK_KEYS}
        given = {"messages": chat.checked_messages(messages), "add_generation_prompt": add_generation_prompt}
        return chat.render(self.chat_template, marks | variables | given)

    def encode_chat(
        self, messages: chat.Messages, *, add_generation_prompt: bool = False, special: bool = False, **variables: Any
    ) -> list[int]:
        """The ids of `format_chat`. The template's marks are marks, and any that a message spells are text."""
        given = {"messages": chat.checked_messages(messages), **variables}
        given, guard = chat.guarded(given, () if special else self._marks, self.chat_template)
        text = self.format_chat(add_generation_prompt=add_generation_prompt, **given)
        if guard not in text:
            return self.encode(text, special=True)
        (whole,) = self._texts(checked_lines("messages", [text]), special=True, aligned=True)
        assert whole.offsets is not None
        is_mark = np.isin(whole.ids, [i for i in self._marks.values() if i != self._unknown_id])
        ids = []
        for are_marks, group in groupby(range(len(whole.ids)), is_mark.__getitem__):
            first, *_, last = 2 * list(group)
            start = whole.offsets[first - 1][1] if first else 0
            between = text[start : whole.offsets[last + 1][0] if last + 1 < len(whole.ids) else None]
            is_guarded = guard in between and not are_marks
            ids += self._part(between.replace(guard, ""), not first) if is_guarded else whole.ids[first : last + 1]
        return ids

    def _part(self, text: str, is_first: bool) -> list[int]:
        """The ids of the text between two marks. Some vocabularies put a space before the first part alone."""
        with self._lock:
            usual = self._inner.pre_tokenizer
            spaced = not is_first and getattr(usual, "prepend_scheme", None) == "first"
            with self._encoder(
                False, type(usual)(usual.replacement, "never", usual.split) if spaced else None
            ) as inner:
                return inner.encode(text, add_special_tokens=False).ids

    def _unused_marks(self) -> list[int]:
        """Those that running text never holds, if the vocabulary was learned here."""
        return [self.start_id, self.end_id] if self._config is None and self.start_id != self.end_id else []

    def _prompt_marks(self) -> list[int]:
        """What the template puts before a text, unless it also closes the text as an encoder's does."""
        *before, last = self._slots(1)
        return [slot.id for slot in before] if last.id == FIRST_TEXT else []

    def _for_prompts(self) -> "Tokenizer":
        """Itself, or a copy without a template that no prompt gets."""
        if self._slots(1)[-1].id == FIRST_TEXT:
            return self
        twin = copy.deepcopy(self)
        twin._inner.post_processor = None
        return twin

    def _checked(self, ids: ArrayLike) -> list[int]:
        ids = checks.integers("ids", ids, ("T",))
        if (bad := checks.outlier(ids, 0, len(self))) is not None:
            raise IndexError(f"ids holds {bad}, but the vocabulary has {len(self)} tokens")
        return ids.tolist()

    def decode(self, ids: ArrayLike) -> str:
        """The text, without start and end marks."""
        kept = [i for i in self._checked(ids) if i not in (self.start_id, self.end_id)]
        return self._inner.decode(kept, skip_special_tokens=False)

    def pieces(self, ids: ArrayLike) -> list[str]:
        """A readable label for each id."""
        return [self._inner.decode([i], skip_special_tokens=False) for i in self._checked(ids)]

    def __len__(self) -> int:
        return self._size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner, self._config), {"chat_template": self.chat_template}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._inner.model).__name__}, {len(self)} tokens)"


def _also_cutting_inside(marks: Iterable[str], cutter: Any) -> Any:
    """In a unigram vocabulary a mark is a piece like any other, unless the text is cut after its first character."""
    lib = require("tokenizers")
    starts = "|".join(f"{re.escape(mark[0])}(?={re.escape(mark[1:])})" for mark in marks)
    inside = lib.pre_tokenizers.Split(lib.Regex(starts), "merged_with_previous")
    return lib.pre_tokenizers.Sequence([inside] if cutter is None else [cutter, inside])


def _checked_texts(name: str, lines: Lines) -> list[Any]:
    given: Any = list(lines) if isinstance(lines, Iterable) and not isinstance(lines, str | bytes) else lines
    if isinstance(given, list) and given and isinstance(given[0], list | tuple):
        return [checked_lines(f"{name}[{i}]", words) for i, words in enumerate(given)]
    return checked_lines(name, given)


def _aligned(found: Any, added_before: int) -> Text:
    """`added_before` counts the characters that were put in front of each word."""
    offsets = [(max(start - added_before, 0), max(end - added_before, 0)) for start, end in found.offsets]
    return Text(found.ids, offsets, [-1 if word is None else word for word in found.word_ids])


class TextStream:
    """Decodes ids as they come. A token can end inside a character, which is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        # Whether a token begins with a space can depend on the ones before it, so those are decoded with it.
        self._tokenizer, self._shown, self._held = tokenizer, list(before), list[int]()

    def add(self, token: int) -> str:
        self._held.append(token)
        old, new = self._tokenizer.decode(self._shown), self._tokenizer.decode(self._shown + self._held)
        if new.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return new[len(old) :]
