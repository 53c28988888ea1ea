"""Trains the commands' vocabularies: on a language model's continuous text, or on a translator's sentences."""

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

KINDS: tuple[Kind, ...] = "bpe", "word", "char"  # the kinds that work on continuous text


def train_on_running_text(chunks: Iterable[str], kind: Kind, vocab_size: int) -> Tokenizer:
    """Trains a tokenizer that adds no space before the text, and that treats a newline as a token.

    A "word" is anything between whitespace, and <unk> is the unknown word, as in preprocessed corpora.
    """
    lib, size = require("tokenizers"), checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
    inner, trainer = character_bpe(size, for_sentences=False) if kind == "bpe" else untrained(kind, size)
    if kind == "word":
        pre_tokenizers, decoders = lib.pre_tokenizers, lib.decoders
        words = pre_tokenizers.Split(lib.Regex(r"\n|\S+"), "removed", invert=True)
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace(split=False)])
        tidy_lines = decoders.Replace(lib.Regex(" ?\n ?"), "\n")
        inner.decoder = decoders.Sequence([decoders.Metaspace(), decoders.Fuse(), tidy_lines])
        chunks = (re.sub(rf"(?<!\S)▁?{UNKNOWN}(?!\S)", "", chunk) for chunk in chunks)  # otherwise <unk> gets two ids
    train(inner, trainer, chunks)
    return Tokenizer(inner)


def _sample(lines: Sequence[str]) -> list[str]:
    """Returns evenly spaced lines, plus each line that contains a character not seen so far."""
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
