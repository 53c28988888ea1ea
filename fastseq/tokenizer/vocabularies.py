"""The vocabularies that the commands learn: for running text, and for a translator's sentences."""

import re
from collections.abc import Iterable, Sequence

from fastseq import checks
from fastseq.extras import require
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.tokenizer.untrained import (
    LARGEST_VOCABULARY,
    MERGES_SAMPLE,
    UNKNOWN,
    Kind,
    character_bpe,
    train,
    untrained,
)

KINDS: tuple[Kind, ...] = "bpe", "word", "char"  # for running text


def train_on_running_text(chunks: Iterable[str], kind: Kind, vocab_size: int) -> Tokenizer:
    """No space is put before the text, and a line feed is a token.

    A "word" is whatever stands between whitespace, and <unk> is the unknown one, as in prepared corpora.
    """
    lib, size = require("tokenizers"), checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
    inner, trainer = character_bpe(size, for_sentences=False) if kind == "bpe" else untrained(kind, size)
    if kind == "word":
        cutters, decoders = lib.pre_tokenizers, lib.decoders
        words = cutters.Split(lib.Regex(r"\n|\S+"), "removed", invert=True)
        inner.pre_tokenizer = cutters.Sequence([words, cutters.Metaspace(split=False)])
        tidy_lines = decoders.Replace(lib.Regex(" ?\n ?"), "\n")
        inner.decoder = decoders.Sequence([decoders.Metaspace(), decoders.Fuse(), tidy_lines])
        chunks = (re.sub(rf"(?<!\S)▁?{UNKNOWN}(?!\S)", "", chunk) for chunk in chunks)  # or it would get two ids
    train(inner, trainer, chunks)
    return Tokenizer(inner)


def _sample(lines: Sequence[str]) -> list[str]:
    """An even one, and every other line that brings a new character."""
    stride = -(-sum(len(line.encode()) for line in lines) // MERGES_SAMPLE)
    seen: set[str] = set()
    sample = []
    for i, line in enumerate(lines):
        if i % stride == 0 or not seen.issuperset(line):
            seen.update(line)
            sample.append(line)
    return sample


def train_on_sentences(lines: Sequence[str], kind: Kind, vocab_size: int) -> Tokenizer:
    if kind != "bpe":
        return Tokenizer.train(_sample(lines) if kind == "wordpiece" else lines, kind, vocab_size)
    size = checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
    inner, trainer = character_bpe(size, for_sentences=True)
    train(inner, trainer, _sample(lines))
    return Tokenizer(inner)
