"""Vocabularies for text that is not cut into sentences: no space is put before it, and a line feed is a token."""

import re
from collections.abc import Iterable
from typing import Any

from fastseq import checks
from fastseq.data.tokenizer import Tokenizer
from fastseq.data.untrained import END, LARGEST_VOCABULARY, START, UNKNOWN, Kind, untrained
from fastseq.extras import require

KINDS: tuple[Kind, ...] = "bpe", "word", "char"
# What merges stay within: letters, digits or signs with any space before them, or whitespace. Unsegmented text could
# make such a run endless, and training is quadratic in its length.
RUNS = r" ?[\p{L}\p{M}]{1,40}| ?\p{N}{1,40}| ?[^\s\p{L}\p{M}\p{N}]{1,40}|\s{1,40}(?!\S)|\s"


def _character_bpe(lib: Any, vocab_size: int) -> tuple[Any, Any]:
    """Merges of bytes would straddle Japanese characters, and a prompt would then end where no token of the training
    text does. So this merges characters, and spells only unseen ones in bytes."""
    inner = lib.Tokenizer(lib.models.BPE(byte_fallback=True))
    inner.pre_tokenizer = lib.pre_tokenizers.Split(lib.Regex(RUNS), "isolated")
    inner.decoder = lib.decoders.Sequence([lib.decoders.ByteFallback(), lib.decoders.Fuse()])
    special = [START, END, *(f"<0x{byte:02X}>" for byte in range(256))]
    return inner, lib.trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=special, show_progress=False)


def train_on_running_text(chunks: Iterable[str], kind: Kind, vocab_size: int) -> Tokenizer:
    """A "word" is whatever stands between whitespace, and <unk> is the unknown one, as in prepared corpora."""
    lib, size = require("tokenizers"), checks.whole_number("vocab_size", vocab_size, 4, LARGEST_VOCABULARY)
    inner, trainer = _character_bpe(lib, size) if kind == "bpe" else untrained(kind, size)
    if kind == "word":
        cutters, decoders = lib.pre_tokenizers, lib.decoders
        words = cutters.Split(lib.Regex(r"\n|\S+"), "removed", invert=True)
        inner.pre_tokenizer = cutters.Sequence([words, cutters.Metaspace(split=False)])
        tidy_lines = decoders.Replace(lib.Regex(" ?\n ?"), "\n")
        inner.decoder = decoders.Sequence([decoders.Metaspace(), decoders.Fuse(), tidy_lines])
        chunks = (re.sub(rf"(?<!\S)▁?{UNKNOWN}(?!\S)", "", chunk) for chunk in chunks)  # or it would get two ids
    inner.train_from_iterator(chunks, trainer)
    return Tokenizer(inner)
