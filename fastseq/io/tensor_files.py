"""Safetensors files in fastseq's own formats. Each has a version, and a checksum that detects corruption."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array


def _checksum(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    layout = {name: [x.dtype.str, x.shape] for name, x in tensors.items()}
    checksum = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return str(checksum)


class TensorFormat(NamedTuple):
    name: str
    version: str
    writer: str
    other_versions: tuple[str, ...] = ()  # versions that can also be read

    def encoded(self, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> bytes:
        from safetensors.numpy import save

        # safetensors writes an array's raw memory and ignores its strides.
        plain = {name: np.asarray(x, x.dtype.type, order="C") for name, x in tensors.items()}
        metadata = {"format": self.name, "version": self.version, **metadata}
        return save(plain, {**metadata, "crc32": _checksum(plain, metadata)})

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
