"""Cleans and checks a parallel corpus, holds out a validation set, and batches it."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fastseq.data.batches import Ragged, TokenBatches
from fastseq.data.lines import checked_pairs
from fastseq.data.splitting import hold_out
from fastseq.notices import notify
from fastseq.tokenizer.tokenizer import LINES_AT_ONCE, Tokenizer

HELD_OUT, MAX_HELD_OUT = 0.05, 1000  # without validation files: the fraction of pairs held out, and its cap
Parallel = tuple[Iterable[str], Iterable[str]]
LONGEST_TOKEN = 40  # a line with more characters than this per allowed token is dropped without being tokenized


class Pairs:
    """The sentence pairs of a corpus that have text on both sides, and that may fit in `max_length` tokens."""

    def __init__(self, name: str, corpus: Parallel, max_length: int) -> None:
        if not isinstance(corpus, tuple | list) or len(corpus) != 2:
            raise TypeError(f"the {name} data must be two lists of lines: the sources and the targets")
        sources, targets = checked_pairs((f"{name} sources", f"{name} targets"), *corpus)
        filled = [pair for pair in zip(map(str.strip, sources), map(str.strip, targets), strict=True) if all(pair)]
        kept = [pair for pair in filled if max(map(len, pair)) <= LONGEST_TOKEN * max_length]
        self.name = name
        self.max_length = max_length
        self.empty = len(sources) - len(filled)
        self.too_long = len(filled) - len(kept)
        self.sources = [source for source, _ in kept]
        self.targets = [target for _, target in kept]
        self._require(len(kept))

    def _require(self, count: int) -> None:
        if count == 0:
            cause = f"no pair has text on both sides, with at most {self.max_length} tokens on each"
            raise ValueError(f"the {self.name} data is empty: {cause}")

    def _keep(self, indices: Sequence[int]) -> None:
        self.sources = [self.sources[i] for i in indices]
        self.targets = [self.targets[i] for i in indices]

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for line in self.sources + self.targets:
            digest.update(line.encode() + b"\n")
        return digest.hexdigest()

    def hold_out(self, splits_duplicates: bool, say: Callable[[str], None]) -> "list[Pairs]":
        """Removes the validation pairs, and returns them in a list, which is empty if there are none."""
        keys = range(len(self.sources)) if splits_duplicates else self.sources
        split = hold_out(keys, min(max(int(HELD_OUT * len(keys)), 1), MAX_HELD_OUT), [""] * len(keys), say)
        held = copy.copy(self)
        held.name = "validation"
        held.empty = held.too_long = 0
        held._keep(split.valid)
        self._keep(split.train)
        return [held] if split.valid else []

    def batches(self, tokenizer: Tokenizer, max_tokens: int, seed: int, say: Callable[[str], None]) -> TokenBatches:
        def encoded(lines: list[str]) -> Iterator[list[int]]:
            for start in range(0, len(lines), LINES_AT_ONCE):
                yield from tokenizer.encode_batch(lines[start : start + LINES_AT_ONCE])

        sources, targets = Ragged("sources", encoded(self.sources)), Ragged("targets", encoded(self.targets))
        kept = np.flatnonzero(np.maximum(sources.lengths, targets.lengths) <= self.max_length).tolist()
        self._require(len(kept))
        say(f"{len(kept):,} {self.name} pairs")
        notify(self.empty, f"{self.name} pair", "skipped for an empty side")
        too_long = self.too_long + len(self.sources) - len(kept)
        notify(too_long, f"{self.name} pair", f"skipped for a side of over {self.max_length:,} tokens")
        unknown = sum(int(np.count_nonzero(side.ids == tokenizer._unknown_id)) for side in (sources, targets))
        notify(unknown, f"{self.name} token", "unknown to the vocabulary")
        start, end = tokenizer.start_id, tokenizer.end_id
        sequences = ([*sources[i], end] for i in kept), ([start, *targets[i], end] for i in kept)
        return TokenBatches(*sequences, max_tokens, seed=seed)
