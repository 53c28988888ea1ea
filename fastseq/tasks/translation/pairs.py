"""Cleans and checks a parallel corpus, holds out a validation set, and batches it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fastseq.data.batches import Ragged, TokenBatches
from fastseq.data.lines import checked_pairs
from fastseq.data.running_text import unknown_fraction
from fastseq.tasks.translation.translator import stripped
from fastseq.tokenizer.tokenizer import LINES_AT_ONCE, Tokenizer

HELD_OUT, MAX_HELD_OUT = 0.05, 1000  # without validation files: the fraction of pairs held out, and its cap
Parallel = tuple[Iterable[str], Iterable[str]]
LONGEST_TOKEN = 40  # a line with more characters than this per allowed token is dropped without being tokenized


class Pairs:
    """The sentence pairs of a corpus that have text on both sides."""

    def __init__(self, name: str, pairs: Parallel) -> None:
        if not isinstance(pairs, tuple | list) or len(pairs) != 2:
            raise TypeError(f"the {name} data must be two lists of lines: the sources and the targets")
        sources, targets = checked_pairs((f"{name} sources", f"{name} targets"), *pairs)
        filled = [pair for pair in zip(map(stripped, sources), map(stripped, targets), strict=True) if all(pair)]
        self.name = name
        self.empty = len(sources) - len(filled)
        self.filled = len(filled)
        self.max_length = 0  # set by `limit`
        self.sources = [source for source, _ in filled]
        self.targets = [target for _, target in filled]

    def _not_too_long(self, max_length: int) -> list[int]:
        longest = map(max, map(len, self.sources), map(len, self.targets))
        return [i for i, characters in enumerate(longest) if characters <= LONGEST_TOKEN * max_length]

    def _keep(self, indices: Iterable[int]) -> None:
        self.sources = [self.sources[i] for i in indices]
        self.targets = [self.targets[i] for i in indices]

    def limit(self, max_length: int) -> None:
        """Drops the pairs that are too long judging by their characters alone."""
        self.max_length = max_length
        self._keep(self._not_too_long(max_length))
        self._require(len(self.sources))

    def _require(self, count: int) -> None:
        if count == 0:
            cause = (
                f"every pair has a source or target of over {self.max_length} tokens"
                if self.filled
                else "no pair has text on both sides"
            )
            raise ValueError(f"the {self.name} data is empty: {cause}")

    def checksum(self, max_length: int) -> str:
        """Returns a checksum of the pairs that `limit` keeps."""
        indices = self._not_too_long(max_length)
        digest = hashlib.sha256()
        for side in self.sources, self.targets:
            for i in indices:
                digest.update(side[i].encode() + b"\n")
        return digest.hexdigest()

    def hold_out(self) -> "Pairs":
        """Removes and returns validation pairs from all over the corpus. The run's seed does not affect which."""
        count = len(self.sources)
        if count < 2:
            raise ValueError("there is only one pair, so none can be held out; give validation files")
        wanted = min(max(int(HELD_OUT * count), 1), MAX_HELD_OUT)
        indices = np.argsort(np.random.PCG64(0).random_raw(count))  # these bits are the same in every NumPy version
        held = Pairs("validation", (self.sources, self.targets))
        held._keep(indices[:wanted])
        held.filled = wanted
        held.max_length = self.max_length
        self._keep(np.sort(indices[wanted:]))
        self.filled -= wanted
        return held

    def batches(self, tokenizer: Tokenizer, max_tokens: int, seed: int, say: Callable[[str], None]) -> TokenBatches:
        def encoded(lines: list[str]) -> Iterator[list[int]]:
            for start in range(0, len(lines), LINES_AT_ONCE):
                yield from tokenizer.encode_batch(lines[start : start + LINES_AT_ONCE])

        sources, targets = Ragged("sources", encoded(self.sources)), Ragged("targets", encoded(self.targets))
        kept = np.flatnonzero(np.maximum(sources.lengths, targets.lengths) <= self.max_length).tolist()
        self._require(len(kept))
        say(f"{len(kept):,} {self.name} pairs; skipped {self.empty:,} empty and {self.filled - len(kept):,} over-long")
        if unknown := max(unknown_fraction(side.ids, tokenizer) for side in (sources, targets)):
            say(f"{unknown:.1%} of the {self.name} tokens on one side are unknown to the vocabulary")
        start, end = tokenizer.start_id, tokenizer.end_id
        sequences = ([*sources[i], end] for i in kept), ([start, *targets[i], end] for i in kept)
        return TokenBatches(*sequences, max_tokens, seed=seed)
