"""Streams a long text: reads it in chunks, tokenizes it into a file of ids, and splits those into batches."""

import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from io import IncrementalNewlineDecoder
from pathlib import Path

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import Batch, LazyBatches, in_chunks
from fastseq.data.lines import decoded
from fastseq.files import StrPath
from fastseq.tokenizer.tokenizer import Tokenizer

CHUNK = 16_384  # bytes
CHUNKS_AT_ONCE = 16
LONGEST_WORD = 65_536  # characters. A longer run without whitespace is cut between characters.
# Split points that do not change the tokenization: before a single space, or else before any whitespace.
SPLIT_POINTS = re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S(?=\s)")


def _with_line_feeds(path: StrPath, encoding: str) -> Iterator[str]:
    """Yields the text with every line ending turned into one LF, and without blank lines at the end."""
    newlines = IncrementalNewlineDecoder(None, translate=True)
    newline_count = 0  # held back until more text follows
    with Path(path).open("rb") as file:
        for piece in map(newlines.decode, decoded(iter(partial(file.read, CHUNK), b""), encoding, str(path))):
            if text := piece.rstrip("\n"):
                yield "\n" * newline_count + text
            newline_count = len(piece) - len(text) + (0 if text else newline_count)
    yield "\n"


def read_chunks(path: StrPath, encoding: str = "utf-8") -> Iterator[str]:
    """Yields the text in chunks that are split between words."""
    rest = ""
    for text in _with_line_feeds(path, encoding):
        rest += text
        found = SPLIT_POINTS[0].match(rest) or SPLIT_POINTS[1].match(rest)
        if cut := found.end() if found else len(rest) * (len(rest) > LONGEST_WORD):
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def read_chunks_by_lines(path: StrPath, encoding: str) -> Iterator[str]:
    """Yields the chunks that the first release used, so that its runs resume on the same tokens."""
    newline_count = 0
    with Path(path).open(encoding=encoding) as file:
        chunk = file.read(1).removeprefix("\ufeff")
        while chunk := chunk + file.read(CHUNK - len(chunk)) + file.readline(CHUNK):
            if text := chunk.rstrip("\n"):
                yield "\n" * newline_count + text
            newline_count = len(chunk) - len(text) + (0 if text else newline_count)
            chunk = ""
    yield "\n"


def checksum(path: StrPath, encoding: str) -> str:
    """Hashes the text, ignoring its encoding and line endings. The file must be rereadable, and not empty."""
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
    """Returns the text's token ids, memory-mapped from a temporary file in `folder` that is deleted with them."""
    dtype, chunks = np.uint16 if len(tokenizer) <= 1 << 16 else np.uint32, iter(chunks)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(np.array(tokenizer._encoded([next(chunks, "")], special)[0], dtype).tobytes())
        for group in in_chunks(chunks, CHUNKS_AT_ONCE):
            for ids in tokenizer._continued(group, special):
                file.write(np.array(ids, dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r") if file.tell() else np.empty(0, dtype)


def unknown_fraction(ids: Array, tokenizer: Tokenizer) -> float:
    """Returns the fraction of unknown tokens, estimated from an evenly spaced sample if the text is long."""
    return float(np.mean(ids[:: 1 + len(ids) // 1_000_000] == tokenizer._unknown_id))


class TextBatches:
    """Batches for a language model, cut from one long sequence of token ids.

    The text is split into `batch_size` streams, and each batch takes the next `time_size` tokens of every stream. A
    recurrent model can therefore carry its state from one batch to the next.

    Pass the object to `fit` as `batches` or `valid`. In your own loop, call it with the number of an epoch to get that
    epoch's sequence of `Batch`. Each has the inputs ``(xs, ts)``, of shape (N, T), where `ts` holds the token after
    each of `xs`. The text wraps around, and each epoch starts at an offset that depends only on the epoch and `seed`.
    ``len(batches)`` is the number of batches in an epoch.

    Parameters
    ----------
    ids : int array of shape (tokens,)
        The text. A NumPy array is not copied, so it may be memory-mapped. An array on a GPU is copied to the CPU.
    batch_size : int
        The number of streams, N.
    time_size : int
        The number of tokens that a batch takes from each stream, T.
    shuffle : bool, default False
        Shuffle the order of the batches. Use this only for a model that carries no state.
    seed : int, default 0
        Seeds the offsets and the shuffling.

    Examples
    --------
    >>> batches = fastseq.TextBatches(np.arange(13), batch_size=2, time_size=3)
    >>> xs, ts = batches.once()[0].inputs
    >>> xs.tolist(), ts.tolist()
    ([[0, 1, 2], [6, 7, 8]], [[1, 2, 3], [7, 8, 9]])
    """

    def __init__(self, ids: Array, batch_size: int, time_size: int, *, shuffle: bool = False, seed: int = 0) -> None:
        self._ids = to_cpu(checks.integers("ids", ids, ("T",)))
        if len(self._ids) < 2:
            raise ValueError(f"the text has {len(self._ids)} tokens, but needs 2 at least")
        self._steps = checks.whole_number("time_size", time_size, 1)
        self._streams = checks.whole_number("batch_size", batch_size, 1)
        self._shuffle, self._seed = checks.flag("shuffle", shuffle), checks.whole_number("seed", seed, 0)

    def __len__(self) -> int:
        """Returns the number of batches in an epoch."""
        return -(-(len(self._ids) - 1) // (self._streams * self._steps))

    def __call__(self, epoch: int = 0) -> LazyBatches:
        random = np.random.default_rng([self._seed, checks.whole_number("epoch", epoch, 0)])
        order = random.permutation(len(self)) if self._shuffle else np.arange(len(self))
        return LazyBatches(order, partial(self._batch, offset=int(random.integers(len(self._ids) - 1))))

    def once(self) -> LazyBatches:
        """Return batches that predict every token but the first exactly once, for validation.

        Labels past the end of the text are -1. `fit` uses these batches when this object is its `valid`.
        """
        return LazyBatches(range(len(self)), partial(self._batch, offset=None))

    def _batch(self, number: int, offset: int | None) -> Batch:
        targets = len(self._ids) - 1
        stream_starts = np.arange(self._streams) * len(self) * self._steps
        if offset is None:
            stream_starts = stream_starts[stream_starts < targets]
        positions = stream_starts[:, None] + number * self._steps + np.arange(self._steps) + (offset or 0)
        loss_mask = positions < targets if offset is None else np.ones(positions.shape, bool)
        xs, ts = (np.asarray(self._ids[positions % targets + shift], np.int64) for shift in (0, 1))
        return Batch((xs, np.where(loss_mask, ts, -1)), int(loss_mask.sum()))
