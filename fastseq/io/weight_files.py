"""The two files that hold a model's `params`. docs/reference.md describes both."""

import io
import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.quantized import GROUP_DEPTHS, STRIP, Codes, Quantized, Shelf
from fastseq.files import write_atomically
from fastseq.io.tensor_files import TensorFormat
from fastseq.optim.ties import find_ties

FORMAT = TensorFormat("fastseq-params", "1", "save_params", other_versions=("2",))
WITH_CODES = FORMAT._replace(version="2")  # only for a model that is quantised


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _to_pickle(params: Sequence[Array]) -> bytes:
    if any(isinstance(param, Quantized) for param in params):
        raise ValueError(
            "the book's format cannot hold quantised weights; save to a name that ends in .safetensors instead"
        )
    with np.errstate(over="ignore"):
        halves = [np.asarray(param).astype(np.float16) for param in params]
    for i, (param, half) in enumerate(zip(params, halves, strict=True)):
        if (overflowed := np.isinf(half) & np.isfinite(param)).any():
            raise OverflowError(
                f"params[{i}] holds {param[overflowed][0]}, too large for the float16 of a .pkl file; "
                "save to a name that ends in .safetensors instead"
            )
    return pickle.dumps(halves, protocol=4)


def _from_pickle(path: Path) -> list[Array]:
    from fastseq.io import array_pickle

    return array_pickle.loads(path.read_bytes())


def _to_safetensors(params: Sequence[Array]) -> bytes:
    ties = find_ties(params)
    tensors: dict[str, Array] = {}
    layouts = {}
    for name, param in {str(tie.first): params[tie.first] for tie in ties}.items():
        if isinstance(param, Quantized) and param.first:
            tensors[name] = param.astype(np.float32)  # some columns of a wider matrix
        elif isinstance(param, Quantized):
            tensors |= {f"{name}.{part}": getattr(param.codes, part) for part in ("words", "scales", "levels")}
            layouts[name] = {"bits": param.codes.bits, "shape": param.shape, "transposed": param.is_transposed}
        else:
            tensors[name] = param
    if not layouts:
        return FORMAT.encoded(tensors, {"params": json.dumps(ties)})
    return WITH_CODES.encoded(tensors, {"params": json.dumps(ties), "quantized": json.dumps(layouts)})


def _quantized(name: str, layout: dict[str, Any], tensors: dict[str, Array]) -> Quantized:
    depth, width = layout["shape"][:: -1 if layout["transposed"] else 1]
    codes = Codes(layout["bits"], depth, *(tensors[f"{name}.{part}"] for part in ("words", "scales", "levels")))
    group = GROUP_DEPTHS[codes.bits]
    sizes = -(-width // STRIP), -(-depth // group)
    found = [(x.dtype.name, x.shape) for x in (codes.words, codes.scales, codes.levels)]
    if found != [("uint32", (*sizes, group * codes.bits // 32, STRIP)), ("float32", (*sizes, STRIP)), ("int8", (16,))]:
        raise ValueError(f"the codes of array {name} do not fit its shape")
    aligned = Shelf(Shelf.lines_for(depth, width, codes.bits)).empty_codes(depth, width, codes.bits)
    aligned.words[...] = tensors.pop(f"{name}.words")
    aligned.scales[...] = tensors.pop(f"{name}.scales")
    return Quantized(aligned._replace(levels=codes.levels), width, is_transposed=bool(layout["transposed"]))


def _from_safetensors(path: Path) -> list[Array]:
    tensors, facts = FORMAT.read(path)
    tensors |= {name: _quantized(name, x, tensors) for name, x in json.loads(facts.get("quantized", "{}")).items()}
    return [tensors[str(i)].T if transposed else tensors[str(i)] for i, transposed in json.loads(facts["params"])]


def save(path: Path, params: Sequence[Array]) -> None:
    write_atomically(path, _to_safetensors(params) if _is_safetensors(path) else _to_pickle(params))


def load(path: Path, params: Sequence[Array]) -> list[Array]:
    """The saved arrays, once they are known to fit `params`."""
    arrays = read(path, params)
    check_fit(path, arrays, params)
    return arrays


def read(path: Path, params: Sequence[Array]) -> list[Array]:
    """The saved arrays, unless the file is far too large for `params`."""
    with path.open("rb") as file:  # unlike safetensors, this names the path and the cause if it fails
        size, limit = file.seek(0, io.SEEK_END), 16 * sum(param.size for param in params) + (64 << 20)
    if size > limit:
        raise ValueError(f"{path} has {size:,} bytes, but weights for this model cannot take more than {limit:,}")
    try:
        return _from_safetensors(path) if _is_safetensors(path) else _from_pickle(path)
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        kind = "safetensors" if _is_safetensors(path) else "a pickle, since its name does not end in .safetensors"
        reason = str(error) or type(error).__name__
        raise ValueError(f"{path} cannot be loaded as weights (read as {kind}): {reason}") from error


def check_fit(path: Path, arrays: Sequence[Array], params: Sequence[Array]) -> None:
    if len(arrays) != len(params):
        raise ValueError(f"{path} holds {len(arrays)} arrays, but the model has {len(params)}")
    for i, (array, param) in enumerate(zip(arrays, params, strict=True)):
        if array.shape != param.shape:
            raise ValueError(f"array {i} of {path} has shape {array.shape}, but params[{i}] has {param.shape}")
        if array.itemsize > param.dtype.itemsize:
            checks.narrowed(f"array {i} of {path}", array, param.dtype)
    for i, (first, transposed) in enumerate(find_ties(params)):
        if first != i and not np.array_equal(arrays[i].T if transposed else arrays[i], arrays[first], equal_nan=True):
            raise ValueError(f"the model ties params[{first}] and params[{i}], but they differ in {path}")
