"""Reads a checkpoint's tensors, in `model.safetensors` or in the shards that an index lists."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.cpu.threads import get_num_threads
from fastseq.extras import require
from fastseq.io.hub import ModelFiles
from fastseq.io.layout import WEIGHTS
from fastseq.io.parsing import read_json

INDEX = "model.safetensors.index.json"
FLOATS = "BF16", "F16", "F32", "F64"
CHUNK_SIZE = 1 << 17  # elements per chunk, few enough to stay in the CPU cache while they are transposed
READ_AT_ONCE = 1 << 22  # elements that each thread reads per opening of a file
MAX_READERS = 4
HOW_TO_CONVERT = (
    ". Pickled weights, such as pytorch_model.bin, are refused, since reading them can run code. If you trust them, "
    "load the model in transformers and call its save_pretrained(FOLDER), which writes safetensors"
)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


class Tensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    kind: str  # such as "F32"


class Chunk(NamedTuple):
    tensor: Tensor
    rows: slice
    target: Array  # has the same shape as those rows of the tensor


def _batches(tensors: Iterable[Tensor], targets: Iterable[Array]) -> list[list[Chunk]]:
    """Groups chunks into batches, each of which has about READ_AT_ONCE elements from a single file."""
    batches: list[list[Chunk]] = []
    size = 0
    for tensor, target in zip(tensors, targets, strict=True):
        step = max(CHUNK_SIZE // math.prod(tensor.shape[1:]), 1)
        for start in range(0, len(target), step):
            if not batches or size >= READ_AT_ONCE or batches[-1][0].tensor.path != tensor.path:
                batches.append([])
                size = 0
            rows = slice(start, min(start + step, len(target)))
            batches[-1].append(Chunk(tensor, rows, target[rows]))
            size += batches[-1][-1].target.size
    return batches


def _values(file: Any, chunk: Chunk) -> Array:
    tensor = chunk.tensor
    values = file.get_slice(tensor.key)[chunk.rows]
    is_wide = tensor.kind == "F64"
    return checks.narrowed(f"{tensor.key} of {tensor.path}", values, chunk.target.dtype) if is_wide else values


def read_with(use: Callable[[Array, Array], Any], tensors: Collection[Tensor], targets: Iterable[Array]) -> list[Any]:
    """Calls use(target rows, tensor rows) on every chunk of rows, on several threads, and returns the results."""
    if any(tensor.kind == "BF16" for tensor in tensors):
        require("ml_dtypes")  # adds bfloat16 to NumPy

    def read(batch: list[Chunk]) -> list[Any]:
        # Reopened each time, since an open file's pages count as used memory.
        with _opened(batch[0].tensor.path) as file:
            return [use(chunk.target, _values(file, chunk)) for chunk in batch]

    with ThreadPoolExecutor(min(get_num_threads(), MAX_READERS)) as pool:
        return [result for results in pool.map(read, _batches(tensors, targets)) for result in results]


def weight_paths(files: ModelFiles) -> list[Path]:
    if (whole := files.find(WEIGHTS)) is not None:
        return [whole]
    if (index := files.find(INDEX)) is None:
        raise files.lacks(WEIGHTS, HOW_TO_CONVERT)
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
        raise ValueError(f"{index} is damaged: its weight_map must name a file beside it for each tensor")
    return [files.get(name) for name in sorted(set(shards.values()))]


def tensors_in(path: Path) -> Iterator[Tensor]:
    with _opened(path) as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            header = file.get_slice(key)
            yield Tensor(path, key, tuple(header.get_shape()), header.get_dtype())


def metadata_of(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}
