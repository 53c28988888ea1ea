"""Writes safetensors files. Those in fastseq's own formats have a version, and a checksum that detects corruption."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.files import replacing


def write_safetensors(path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Writes one tensor at a time. The library needs contiguous copies of all of them at once, which doubles memory."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        x = tensors[name]
        kind = "BOOL" if x.dtype == bool else f"{x.dtype.kind.upper()}{8 * x.dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name], tensors[name].dtype.newbyteorder("<")).data)


def _checksum(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    layout = {name: [x.dtype.str, x.shape] for name, x in tensors.items()}
    checksum = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(np.ascontiguousarray(tensors[name]).data, checksum)
    return str(checksum)


class TensorFormat(NamedTuple):
    name: str
    version: str
    writer: str
    other_versions: tuple[str, ...] = ()  # versions that can also be read

    def write(self, path: Path, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
        plain = {name: np.asarray(x, x.dtype.type) for name, x in tensors.items()}  # in the machine's byte order
        metadata = {"format": self.name, "version": self.version, **metadata}
        write_safetensors(path, plain, {**metadata, "crc32": _checksum(plain, metadata)})

    def read(self, path: Path) -> tuple[dict[str, Array], dict[str, str]]:
        from safetensors import safe_open

        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != self.name:
                raise ValueError(f"it was not written by {self.writer}")
            if metadata.get("version") not in (self.version, *self.other_versions):
                raise ValueError(f"it has format version {metadata.get('version')}, which needs a newer fastseq")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if metadata.pop("crc32", None) not in (None, _checksum(tensors, metadata)):
            raise ValueError("it is damaged: its checksum does not match")
        return tensors, metadata
