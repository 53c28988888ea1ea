"""Vocabularies, trained and applied by the `tokenizers` package."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.batches import Ragged
from fastseq.data.lines import checked_lines, checked_pairs
from fastseq.data.pretrained import from_vocabulary_files
from fastseq.extras import require
from fastseq.files import LARGEST_VOCABULARY_FILE, StrPath, read_at_most, write_atomically
from fastseq.weights import hub

Kind = Literal["bpe", "wordpiece", "word", "char"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# Every kind cuts text at punctuation, so no text can spell one of these.
START, END, UNKNOWN = "<s>", "</s>", "<unk>"
MARKS = ("<|endoftext|>", "<|endoftext|>"), ("[CLS]", "[SEP]"), (START, END)
LARGEST_VOCABULARY = 10_000_000
LINES_AT_ONCE = 2000  # the package keeps far more than ids for each line


def untrained(kind: Kind, vocab_size: int) -> tuple[Any, Any]:
    """-> a tokenizer and its trainer"""
    lib = require("tokenizers")
    cutters, decoders, trainers = lib.pre_tokenizers, lib.decoders, lib.trainers
    options = {"vocab_size": vocab_size, "show_progress": False}
    if kind == "bpe":
        tokenizer = lib.Tokenizer(lib.models.BPE())
        # The first word gets a space like any other. ByteLevel's own option would lose one that was there.
        tokenizer.normalizer = lib.normalizers.Prepend(" ")
        tokenizer.pre_tokenizer = cutters.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(lib.Regex(r"\A "), "")])
        alphabet = cutters.ByteLevel.alphabet()
        return tokenizer, trainers.BpeTrainer(special_tokens=[START, END], initial_alphabet=alphabet, **options)
    if kind == "char":
        tokenizer = lib.Tokenizer(lib.models.WordLevel(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer, tokenizer.decoder = cutters.Split(lib.Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
        return tokenizer, trainers.WordLevelTrainer(special_tokens=[START, END, UNKNOWN], **options)

    # A word carries the space before it as ▁, so that decoding knows where punctuation stood.
    whole, unknown = kind == "word", f"▁{UNKNOWN}"
    model = (
        lib.models.WordLevel(unk_token=unknown)
        if whole
        else lib.models.WordPiece(unk_token=unknown, max_input_chars_per_word=500)
    )
    tokenizer = lib.Tokenizer(model)
    tokenizer.pre_tokenizer = cutters.Sequence([cutters.Metaspace(), cutters.Punctuation()])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(lib.Regex(r"\A##"), ""), decoders.Metaspace()])
    trainer = trainers.WordLevelTrainer if whole else trainers.WordPieceTrainer
    return tokenizer, trainer(special_tokens=[START, END, unknown], **options)


class Tokenizer:
    """Text to ids and back. Make one with `train`, `load` or `from_pretrained`.

    `start_id`, `end_id` and `mask_id`, which only BERT's vocabularies have, never come out of text.
    """

    def __init__(self, inner: Any) -> None:
        inner.encode_special_tokens = True  # "</s>" in a sentence stays text
        inner.no_truncation()  # some checkpoints ask for both
        inner.no_padding()
        self._inner, self._size = inner, inner.get_vocab_size()
        if (last := max(inner.get_vocab().values(), default=0)) >= self._size:
            raise ValueError(f"the vocabulary has {self._size:,} tokens, but an id of {last:,}")
        special = {token.content: i for i, token in inner.get_added_tokens_decoder().items() if token.special}
        marks = [(special[start], special[end]) for start, end in MARKS if start in special and end in special]
        if not marks:
            raise ValueError(f"the vocabulary lacks {START} or {END}, and the marks of GPT-2 and BERT too")
        self.start_id: int = marks[0][0]
        self.end_id: int = marks[0][1]
        self.mask_id: int | None = special.get("[MASK]")
        self._unknown_id = inner.token_to_id(getattr(inner.model, "unk_token", None) or "")

    @classmethod
    def train(cls, lines: Iterable[str], kind: Kind = "bpe", vocab_size: int = 8000) -> Self:
        """Up to `vocab_size` tokens, though "bpe" always has its 256 bytes and "wordpiece" every character.

        "bpe" gives back any text exactly. The others have one id for what they have not seen.
        """
        size = checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
        inner, trainer = untrained(checks.choice("kind", kind, KINDS), size)
        inner.train_from_iterator(checked_lines("lines", lines), trainer)
        return cls(inner)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        lib, data = require("tokenizers"), read_at_most(path, LARGEST_VOCABULARY_FILE)
        try:
            return cls(lib.Tokenizer.from_str(data.decode("utf-8-sig")))
        except Exception as error:  # the package raises the base class
            raise ValueError(f"{path} cannot be loaded as a tokenizer: {error}") from None

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath) -> Self:
        """That of a GPT-2 or BERT checkpoint, by its Hugging Face name or from a folder."""
        path = hub.find(name_or_folder, "tokenizer.json")
        return cls(from_vocabulary_files(name_or_folder)) if path is None else cls.load(path)

    def save(self, path: StrPath) -> None:
        """In the JSON format of the `tokenizers` package."""
        write_atomically(Path(path), self._inner.to_str().encode())

    def encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}; encode_batch takes a list")
        return self.encode_batch([text])[0]

    def encode_batch(self, lines: Iterable[str]) -> list[list[int]]:
        lines = checked_lines("lines", lines)
        chunks = (lines[start : start + LINES_AT_ONCE] for start in range(0, len(lines), LINES_AT_ONCE))
        try:
            return [x.ids for chunk in chunks for x in self._inner.encode_batch_fast(chunk, add_special_tokens=False)]
        except Exception as error:  # the package raises the base class
            raise ValueError(f"the tokenizer is damaged: {error}") from None

    def encode_padded(
        self, lines: Iterable[str], pairs: Iterable[str] | None = None, max_length: int | None = None
    ) -> tuple[Array, Array, Array]:
        """The ids, mask and type ids that `Bert` takes, each (N, T), of: start, line, end, and then any pair, end.

        Past `max_length` tokens, the longer of the two texts loses its end.
        """
        sides = [lines] if pairs is None else checked_pairs(("lines", "pairs"), lines, pairs)
        marks = len(sides) + 1
        room = np.inf if max_length is None else checks.whole_number("max_length", max_length, marks) - marks
        rows = []
        for first, *others in zip(*map(self.encode_batch, sides), strict=True):
            if len(first) + (extra := sum(map(len, others))) > room:
                first = first[: int(max(room - extra, (room + (len(first) > extra)) // 2))]
                others = [other[: int(room) - len(first)] for other in others]
            rows.append(([self.start_id, *first, self.end_id], [i for other in others for i in (*other, self.end_id)]))
        ids = Ragged("lines", (first + second for first, second in rows)).padded(np.arange(len(rows)))
        types = np.arange(ids.shape[1]) >= np.array([len(first) for first, _ in rows], np.int64)[:, None]
        return np.maximum(ids, 0), ids >= 0, (types & (ids >= 0)).astype(np.int64)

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

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(self), (self._inner,)  # the package forgets encode_special_tokens

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self._inner.model).__name__}, {len(self)} tokens)"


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
