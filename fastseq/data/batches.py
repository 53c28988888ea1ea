"""Groups sequences of similar length into batches with about the same number of tokens."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from operator import index
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.prefixes import Prefixes

Item = TypeVar("Item")
SAME_LABEL = 2  # examples in a chunk
FEWEST_CHUNKS = 4  # so that a full batch has at least this many independent samples of the data


class Batch(NamedTuple):
    """A batch for `fit`, with the number of tokens that its loss is averaged over.

    `fit` weights batches by this number when it accumulates gradients or averages losses. A plain tuple of arguments is
    often enough, because the built-in losses count the labels that they use. With a loss of your own, a plain tuple is
    weighted by the length of its first array.

    Parameters
    ----------
    inputs : tuple
        The arguments of the model's `forward`.
    tokens : int
        The number of terms in the mean loss. A batch with none adds nothing to the loss or the gradients.
    """

    inputs: tuple[Array, ...]
    tokens: int


class LazyBatches:
    """One epoch's list of batches, each of which is built from its entry in `members` when it is indexed."""

    def __init__(self, members: Sequence[Any] | Array, make: Callable[[Any], Batch]) -> None:
        self._members = members
        self._make = make

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, position: int) -> Batch:
        return self._make(self._members[index(position)])


def in_chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


class Ragged:
    """Sequences of token ids with different lengths, stored at four bytes per id."""

    def __init__(self, name: str, sequences: Iterable[Sequence[int]]) -> None:
        lengths: list[int] = []

        def counted(sequence: Sequence[int]) -> Sequence[int]:
            lengths.append(len(sequence))
            return sequence

        try:
            self.ids = np.fromiter(map(index, chain.from_iterable(map(counted, sequences))), np.int32)
        except (TypeError, OverflowError) as error:
            raise TypeError(f"{name} must be lists of ids: {error}") from None
        self.lengths = np.array(lengths, np.int64)
        self.starts = self.lengths.cumsum() - self.lengths

    def __getitem__(self, i: int) -> list[int]:
        return self.ids[self.starts[i] : self.starts[i] + self.lengths[i]].tolist()

    def padded(self, indices: Array, pad_id: int = -1) -> Array:
        steps = np.arange(self.lengths[indices].max(initial=0))
        real = steps < self.lengths[indices, None]
        sequences = np.full(real.shape, pad_id, np.int64)
        sequences[real] = self.ids[(self.starts[indices, None] + steps)[real]]
        return sequences


def cuts(sorted_lengths: Array, max_tokens: int) -> list[slice]:
    """Splits sorted lengths into batches of at most `max_tokens` padded tokens. A longer sequence gets its own."""
    starts = [0]
    for i, length in enumerate(sorted_lengths.tolist()):
        if (i + 1 - starts[-1]) * length > max_tokens and i > starts[-1]:
            starts.append(i)
    return [slice(start, end) for start, end in pairwise([*starts, len(sorted_lengths)]) if end > start]


class TokenBatches:
    """Padded batches of source and target sequences, grouped by length, for a sequence-to-sequence model.

    Pass the object to `fit` as `batches` or `valid`. In your own loop, call it with the number of an epoch to get that
    epoch's sequence of `Batch`, each with the inputs ``(xs, ts)``. Their contents and order depend only on the epoch
    and `seed`. ``len(batches)`` is the number of batches in an epoch.

    Parameters
    ----------
    sources : iterable of list of int
    targets : iterable of list of int
        One for each source. Each begins with BOS, and has at least one more token.
    max_tokens : int
        The most tokens on each side of a batch, counting padding but not BOS. A longer pair gets a batch to itself.
    pad_id : int, default -1
        The id to pad with.
    seed : int, default 0
        Seeds the shuffling.

    Examples
    --------
    >>> batches = fastseq.TokenBatches([[5, 6, 7], [8]], [[0, 7, 6, 5, 1], [0, 8, 1]], max_tokens=100)
    >>> xs, ts = batches(0)[0].inputs
    >>> xs
    array([[ 8, -1, -1],
           [ 5,  6,  7]])
    """

    def __init__(
        self,
        sources: Iterable[Sequence[int]],
        targets: Iterable[Sequence[int]],
        max_tokens: int,
        *,
        pad_id: int = -1,
        seed: int = 0,
    ) -> None:
        self._pad_id, self._seed = checks.whole_number("pad_id", pad_id), checks.whole_number("seed", seed, 0)
        self._sources, self._targets = Ragged("sources", sources), Ragged("targets", targets)
        if (count := len(self._sources.lengths)) != len(self._targets.lengths):
            raise ValueError(f"there are {count:,} sources but {len(self._targets.lengths):,} targets")
        if (short := np.flatnonzero(self._targets.lengths < 2)).size:
            raise ValueError(f"targets[{short[0]}] needs the start id and one more at least")
        self._lengths = np.maximum(self._sources.lengths, self._targets.lengths - 1)
        self._cuts = cuts(np.sort(self._lengths), checks.whole_number("max_tokens", max_tokens, 1))

    def __len__(self) -> int:
        """Returns the number of batches in an epoch."""
        return len(self._cuts)

    def __call__(self, epoch: int = 0) -> LazyBatches:
        random = np.random.default_rng([self._seed, checks.whole_number("epoch", epoch, 0)])
        order = random.permutation(len(self._lengths))
        order = order[np.argsort(self._lengths[order], kind="stable")]
        return LazyBatches([order[self._cuts[i]] for i in random.permutation(len(self._cuts))], self._batch)

    def _batch(self, indices: Array) -> Batch:
        inputs = self._sources.padded(indices, self._pad_id), self._targets.padded(indices, self._pad_id)
        return Batch(inputs, int(self._targets.lengths[indices].sum()) - len(indices))


def in_groups(order: list[int], groups: Sequence[Hashable], longest: int, random: "np.random.Generator") -> list[int]:
    """Regroup a shuffled order into chunks of up to `longest` examples of one group, and shuffle the chunks."""
    chunks: list[list[int]] = []
    newest: dict[Hashable, list[int]] = {}  # by group
    for example in order:
        group = groups[example]
        if group not in newest or len(newest[group]) >= longest:
            newest[group] = []
            chunks.append(newest[group])
        newest[group].append(example)
    if len(chunks) == len(order):
        return order
    return [example for i in random.permutation(len(chunks)) for example in chunks[i]]


@dataclass
class ExampleBatches:
    """Call it for an epoch's batches. A batch ends at `batch_size` examples, or before it exceeds `batch_tokens`.

    With `prefixes`, the tokens that the examples of a batch share count once. With `labels`, examples of the same
    label come in chunks, so that each has others of its class in its batch.
    """

    examples: Sequence[Any]
    lengths: Sequence[int]
    make: Callable[[list[Any]], Batch]
    batch_size: int
    batch_tokens: int
    seed: int
    prefixes: Prefixes | None = None
    labels: Sequence[str] | None = None

    def __call__(self, epoch: int) -> LazyBatches:
        return LazyBatches(self.members(epoch), lambda batch: self.make([self.examples[i] for i in batch]))

    def members(self, epoch: int) -> list[list[int]]:
        """Returns the indices of the examples in each batch."""
        random = np.random.default_rng([self.seed, epoch])
        order = random.permutation(len(self.lengths)).tolist()
        if self.prefixes is not None:
            order = in_groups(order, self.prefixes.groups, self.batch_size // FEWEST_CHUNKS, random)
        if self.labels is not None:
            order = in_groups(order, self.labels, SAME_LABEL, random)
        members: list[list[int]] = []
        tokens = 0
        for example in order:
            tokens += self.lengths[example]
            if self.prefixes is not None and members:
                tokens -= self.prefixes.shared_with(example, members[-1])
            if not members or len(members[-1]) == self.batch_size or tokens > self.batch_tokens:
                members.append([])
                tokens = self.lengths[example]
            members[-1].append(example)
        return members
