"""A long text as a stream: read in chunks, turned into ids on disk, and cut into batches."""

import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from io import IncrementalNewlineDecoder
from itertools import islice
from operator import index
from pathlib import Path

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Batch
from fastseq.data.lines import decoded
from fastseq.files import StrPath
from fastseq.tokenizer.tokenizer import Tokenizer

CHUNK = 16_384  # bytes
CHUNKS_AT_ONCE = 16
LONGEST_WORD = 65_536  # characters. A longer run without whitespace is cut between characters.
# Where a cut leaves the tokens as they would be: before a lone space, or else before any whitespace.
CUTS = re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S(?=\s)")


def _with_line_feeds(path: StrPath, encoding: str) -> Iterator[str]:
    """Without blank lines at the end, and with every line ended by one line feed."""
    newlines = IncrementalNewlineDecoder(None, translate=True)
    feeds = 0  # held back until more text follows
    with Path(path).open("rb") as file:
        for piece in map(newlines.decode, decoded(iter(partial(file.read, CHUNK), b""), encoding, str(path))):
            if text := piece.rstrip("\n"):
                yield "\n" * feeds + text
            feeds = len(piece) - len(text) + (0 if text else feeds)
    yield "\n"


def read_chunks(path: StrPath, encoding: str = "utf-8") -> Iterator[str]:
    """The text in pieces, which are cut between words."""
    rest = ""
    for text in _with_line_feeds(path, encoding):
        rest += text
        found = CUTS[0].match(rest) or CUTS[1].match(rest)
        if cut := found.end() if found else len(rest) * (len(rest) > LONGEST_WORD):
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def read_chunks_by_lines(path: StrPath, encoding: str) -> Iterator[str]:
    """As the first release cut them, for its runs to resume on the same tokens."""
    feeds = 0
    with Path(path).open(encoding=encoding) as file:
        chunk = file.read(1).removeprefix("\ufeff")
        while chunk := chunk + file.read(CHUNK - len(chunk)) + file.readline(CHUNK):
            if text := chunk.rstrip("\n"):
                yield "\n" * feeds + text
            feeds = len(chunk) - len(text) + (0 if text else feeds)
            chunk = ""
    yield "\n"


def checksum(path: StrPath, encoding: str) -> str:
    """Of the text, however it was saved. An empty one is refused, as is a pipe, since it has to be read again."""
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"{path} is not a plain file")
    digest, blank = hashlib.sha256(), True
    for chunk in read_chunks(path, encoding):
        digest.update(chunk.encode())
        blank = blank and not chunk.strip()
    if blank:
        raise ValueError(f"{path} is empty")
    return digest.hexdigest()


def mapped_ids(chunks: Iterable[str], tokenizer: Tokenizer, folder: Path | None = None, special: bool = False) -> Array:
    """The text's ids, mapped from a nameless file in `folder`, which vanishes with them."""
    kind, chunks = np.uint16 if len(tokenizer) <= 1 << 16 else np.uint32, iter(chunks)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(np.array(tokenizer._encoded([next(chunks, "")], special)[0], kind).tobytes())
        while some := list(islice(chunks, CHUNKS_AT_ONCE)):
            for ids in tokenizer._continued(some, special):
                file.write(np.array(ids, kind).tobytes())
        file.flush()
        return np.memmap(file, kind, "r") if file.tell() else np.empty(0, kind)


def unknown_share(ids: Array, tokenizer: Tokenizer) -> float:
    """Judged from an even sample of a long text."""
    return float(np.mean(ids[:: 1 + len(ids) // 1_000_000] == tokenizer._unknown_id))


class TextBatches:
    """One long run of ids as batches (xs, ts) for a language model, each of `batch_size` x `time_size`.

    The text is cut into `batch_size` lanes, and a batch takes the next ids of each, so a state can be carried along.
    Calling this with an epoch's number gives that epoch's batches: the text is a ring, which each epoch enters at a
    place that depends only on its number and `seed`. `shuffle` is for models with no state. Host `ids` are not copied.
    """

    def __init__(self, ids: Array, batch_size: int, time_size: int, *, shuffle: bool = False, seed: int = 0) -> None:
        self._ids = to_cpu(checks.integers("ids", ids, ("T",)))
        if len(self._ids) < 2:
            raise ValueError(f"the text has {len(self._ids)} tokens, but needs 2 at least")
        self._steps = checks.whole_number("time_size", time_size, 1)
        self._lanes = checks.whole_number("batch_size", batch_size, 1)
        self._shuffle, self._seed = checks.flag("shuffle", shuffle), checks.whole_number("seed", seed, 0)

    def __len__(self) -> int:
        """Batches in an epoch."""
        return -(-(len(self._ids) - 1) // (self._lanes * self._steps))

    def __call__(self, epoch: int = 0) -> "Windows":
        random = np.random.default_rng([self._seed, checks.whole_number("epoch", epoch, 0)])
        order = random.permutation(len(self)) if self._shuffle else np.arange(len(self))
        return Windows(self, order, int(random.integers(len(self._ids) - 1)))

    def once(self) -> "Windows":
        """Batches that score every id but the first exactly once, for validation. The last ones are padded with -1."""
        return Windows(self, np.arange(len(self)), None)


class Windows:
    """A list of batches that are made on request."""

    def __init__(self, data: TextBatches, order: Array, entry: int | None) -> None:
        self._data, self._order, self._entry = data, order, entry

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, position: int) -> Batch:
        data, targets = self._data, len(self._data._ids) - 1
        starts = (np.arange(data._lanes) * len(self) + self._order[index(position)]) * data._steps
        if self._entry is None:
            places = starts[np.arange(data._lanes) * len(self) * data._steps < targets, None] + np.arange(data._steps)
            scored = places < targets
        else:
            places = starts[:, None] + np.arange(data._steps) + self._entry
            scored = np.ones(places.shape, bool)
        xs, ts = (np.asarray(data._ids[places % targets + shift], np.int64) for shift in (0, 1))
        return Batch((xs, np.where(scored, ts, -1)), int(scored.sum()))
