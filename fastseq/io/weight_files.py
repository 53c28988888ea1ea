"""The two kinds of weight file: safetensors by name, and the book's pickle. docs/folders.md describes both."""

import io
import json
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.compressed import GROUP_DEPTHS, STRIP, Arena, Codes, CompressedWeight, is_quantized_weight
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.files import write_atomically
from fastseq.io import array_pickle
from fastseq.io.tensor_files import TensorFormat
from fastseq.optim.ties import find_ties

# Versions 1 and 2 name each array by its position in `params`. Version 2 added quantised matrices.
FORMAT = TensorFormat("fastseq-params", "3", "save_params", other_versions=("1", "2"))


class SavedWeights(NamedTuple):
    arrays: list[Array]
    names: list[str] | None  # None if the file goes by position


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _to_pickle(params: Sequence[Array]) -> bytes:
    if any(map(is_quantized_weight, params)):
        raise ValueError("the book's format cannot hold quantised weights; save to a .safetensors file")
    with np.errstate(over="ignore"):
        halves = [np.asarray(param).astype(np.float16) for param in params]
    for i, (param, half) in enumerate(zip(params, halves, strict=True)):
        if (overflowed := np.isinf(half) & np.isfinite(param)).any():
            raise OverflowError(
                f"params[{i}] holds {param[overflowed][0]}, too large for the float16 of a .pkl file; "
                "save to a name that ends in .safetensors instead"
            )
    return pickle.dumps(halves, protocol=4)


def _write_safetensors(path: Path, weights: Mapping[str, Array]) -> None:
    """A tied weight is stored once. The entry "params" gives each name its tensor, and says if that is transposed."""
    names = list(weights)
    ties = find_ties(list(weights.values()))
    tensors: dict[str, Array] = {}
    layouts: dict[str, object] = {}
    for name in dict.fromkeys(names[tie.first] for tie in ties):
        param = weights[name]
        if isinstance(param, CompressedWeight) and isinstance(param.codes, Codes) and not param.first:
            tensors |= {f"{name}.{part}": array for part, array in param.codes.arrays.items()}
            layouts[name] = {"bits": param.codes.bits, "shape": param.shape, "transposed": param.is_transposed}
        else:
            tensors[name] = np.asarray(param)
    entries = {name: [names[tie.first], tie.transposed] for name, tie in zip(names, ties, strict=True)}
    FORMAT.write(path, tensors, {"params": json.dumps(entries), "quantized": json.dumps(layouts)})


def _quantized(name: str, layout: dict[str, Any], tensors: dict[str, Array]) -> CompressedWeight:
    depth, width = layout["shape"][:: -1 if layout["transposed"] else 1]
    codes = Codes(layout["bits"], depth, *(tensors[f"{name}.{part}"] for part in ("words", "scales", "levels")))
    group = GROUP_DEPTHS[codes.bits]
    sizes = -(-width // STRIP), -(-depth // group)
    found = [(x.dtype.name, x.shape) for x in (codes.words, codes.scales, codes.levels)]
    if found != [("uint32", (*sizes, group * codes.bits // 32, STRIP)), ("float32", (*sizes, STRIP)), ("int8", (16,))]:
        raise ValueError(f"the codes of array {name} do not fit its shape")
    aligned = Arena(Arena.lines_for(depth, width, codes.bits)).empty_codes(depth, width, codes.bits)
    aligned.words[...] = tensors.pop(f"{name}.words")
    aligned.scales[...] = tensors.pop(f"{name}.scales")
    return CompressedWeight(aligned._replace(levels=codes.levels), width, is_transposed=bool(layout["transposed"]))


def _from_safetensors(path: Path) -> SavedWeights:
    tensors, metadata = FORMAT.read(path)
    layouts = json.loads(metadata.get("quantized", "{}"))
    tensors |= {name: _quantized(name, layout, tensors) for name, layout in layouts.items()}
    entries = json.loads(metadata["params"])
    names = list(entries) if isinstance(entries, dict) else None
    pairs = entries if names is None else entries.values()
    return SavedWeights([tensors[str(key)].T if transposed else tensors[str(key)] for key, transposed in pairs], names)


def save(path: Path, weights: Mapping[str, Array]) -> None:
    on_host = {name: x if isinstance(x, CompressedWeight) else to_cpu(x) for name, x in weights.items()}
    if _is_safetensors(path):
        _write_safetensors(path, on_host)
    else:
        write_atomically(path, _to_pickle(list(on_host.values())))


def read(path: Path, params: Sequence[Array]) -> SavedWeights:
    """Return the saved arrays, unless the file is far too large for `params`."""
    with path.open("rb") as file:  # unlike safetensors, this names the path and the cause if it fails
        size, limit = file.seek(0, io.SEEK_END), 16 * sum(param.size for param in params) + (64 << 20)
    if size > limit:
        raise ValueError(f"{path} has {size:,} bytes, but weights for this model cannot take more than {limit:,}")
    try:
        return (
            _from_safetensors(path)
            if _is_safetensors(path)
            else SavedWeights(array_pickle.loads(path.read_bytes()), None)
        )
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        kind = "safetensors" if _is_safetensors(path) else "a pickle, since its name does not end in .safetensors"
        reason = str(error) or type(error).__name__
        raise ValueError(f"{path} cannot be loaded as weights (read as {kind}): {reason}") from error


def matched(path: Path, saved: SavedWeights, weights: Mapping[str, Array]) -> dict[str, Array]:
    """Return the saved array for each of the weights, after checking that all of them fit."""
    if saved.names is None and len(saved.arrays) != len(weights):
        raise ValueError(f"{path} holds {len(saved.arrays)} arrays, but the model has {len(weights)}")
    arrays = dict(zip(saved.names or weights, saved.arrays, strict=True))
    if unknown := [name for name in arrays if name not in weights]:
        raise ValueError(f"{path} holds {len(unknown)} weights that the model does not have, such as {unknown[0]}")
    if missing := [name for name in weights if name not in arrays]:
        raise ValueError(f"{path} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    names = list(weights)
    for name, (first, transposed) in zip(names, find_ties(list(weights.values())), strict=True):
        array = arrays[name]
        if array.shape != weights[name].shape:
            raise ValueError(f"{name} has shape {array.shape} in {path}, but {weights[name].shape} in the model")
        if array.dtype.itemsize > weights[name].dtype.itemsize:
            checks.narrowed(f"{name} of {path}", array, weights[name].dtype)
        tied = arrays[names[first]]
        if array is not tied and not np.array_equal(array.T if transposed else array, tied, equal_nan=True):
            raise ValueError(f"the model ties {names[first]} and {name}, but they differ in {path}")
    return arrays
