"""Reads the rows of a Parquet file, through pyarrow."""

import json
from collections.abc import Iterator
from pathlib import Path

from fastseq.extras import require
from fastseq.io.parsing import Json

ROWS_AT_ONCE = 1000


def _class_names(feature: object) -> list[str] | None:
    """Returns the names of a `ClassLabel` of Hugging Face's `datasets`, or of a list of them."""
    if isinstance(feature, list) and len(feature) == 1:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    return feature.get("names") if feature.get("_type") == "ClassLabel" else _class_names(feature.get("feature"))


def _named(value: object, names: list[str]) -> object:
    """An id outside the names, such as the -1 of a hidden test set, is no label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else None


def _without_nulls(value: object) -> object:
    """Parquet gives each object in a column the keys of all the others, with null for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def parquet_rows(path: Path, max_bytes: int) -> Iterator[Json]:
    arrow = require("pyarrow")
    try:
        with require("pyarrow.parquet").ParquetFile(path) as file:
            size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            if size > max_bytes:
                raise ValueError(f"{path} unpacks to {size:,} bytes, but may have {max_bytes:,}; sample it")
            schema = file.schema_arrow
            if len(set(schema.names)) < len(schema.names):
                raise ValueError(f"{path} has two columns of the same name, so one would be lost")
            described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
            features = described.get("info", {}).get("features") or {}
            classes = {column: names for column in schema.names if (names := _class_names(features.get(column)))}
            for batch in file.iter_batches(ROWS_AT_ONCE):
                for row in batch.to_pylist():
                    row |= {column: _named(row[column], names) for column, names in classes.items()}
                    yield {column: _without_nulls(value) for column, value in row.items()}
    except (arrow.ArrowException, OSError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
