"""Reads records with named fields from JSON Lines, CSV and TSV files."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastseq.data.lines import read_lines, read_parallel
from fastseq.files import StrPath

MAX_FILE_BYTES = 2 << 30  # bytes, since the rows are held in memory
MAX_FIELD_LENGTH = 1 << 24  # characters
DELIMITERS = ",", "\t", ";"
Rows = StrPath | Iterable[Mapping[str, Any]]  # a file, or dicts


class Record(NamedTuple):
    place: str  # such as "chats.jsonl, line 7"
    fields: Mapping[str, Any]

    def fault(self, cause: str) -> ValueError:
        return ValueError(f"{self.place}: {cause}")


def read_records(rows: Rows, encoding: str = "utf-8", name: str = "rows") -> list[Record]:
    """Skips blank lines. A file is read as CSV or TSV unless its suffix or first character shows that it is JSON."""
    if not isinstance(rows, str | Path):
        if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
            raise TypeError(f"{name} must be a file's name or a list of dicts, not {type(rows).__name__}")
        records = [_record(f"{name}[{i}]", row) for i, row in enumerate(rows)]
    else:
        name = str(rows)
        records = list(_from_file(Path(rows), encoding))
    if not records:
        raise ValueError(f"{name} holds no rows")
    return records


def parallel_records(sources: StrPath, targets: StrPath, encoding: str = "utf-8") -> list[Record]:
    """Reads each pair of lines as a prompt and its completion. A pair that is blank on both sides is skipped."""
    records = []
    for number, (source, target) in enumerate(zip(*read_parallel(sources, targets, encoding), strict=True), 1):
        if source.strip() and target.strip():
            records.append(
                Record(f"{sources} and {targets}, line {number:,}", {"prompt": source, "completion": target})
            )
        elif source.strip() or target.strip():
            blank, filled = (targets, sources) if source.strip() else (sources, targets)
            raise ValueError(f"line {number:,} is blank in {blank} but not in {filled}; they must pair up")
    if not records:
        raise ValueError(f"{sources} and {targets} hold no text")
    return records


def _record(place: str, fields: Any) -> Record:
    if isinstance(fields, Record):
        return fields
    if not isinstance(fields, Mapping):
        raise ValueError(f"{place}: a row must be an object with named fields, not a {type(fields).__name__}")
    return Record(place, fields)


def _from_file(path: Path, encoding: str) -> Iterator[Record]:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, but a file of rows may have {MAX_FILE_BYTES:,}; take a sample")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise ValueError(f"{path} is not a text file; save it as CSV in UTF-8, or as JSONL")
    lines = read_lines(path, encoding)
    first = next((line.lstrip() for line in lines if line.strip()), "")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv") or (suffix not in (".json", ".jsonl", ".ndjson") and first[:1] not in "{["):
        return _from_table(path, lines)
    return _from_json_array(path, lines) if first.startswith("[") else _from_json_lines(path, lines)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1:,}"
        advice = "each line must hold one whole object"
        raise ValueError(f"{place}: it is not JSON ({error.msg}, at column {error.colno}); {advice}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {first_line:,}: it cannot be read as JSON: {error}") from None


def _from_json_lines(path: Path, lines: list[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line := line.removeprefix("\ufeff").strip():  # concatenated files may each have a BOM
            yield _record(f"{path}, line {number:,}", _parsed(line, path, number))


def _from_json_array(path: Path, lines: list[str]) -> Iterator[Record]:
    for number, row in enumerate(_parsed("\n".join(lines), path, 1), 1):
        yield _record(f"{path}, row {number:,}", row)


def _from_table(path: Path, lines: list[str]) -> Iterator[Record]:
    header = next((line for line in lines if line.strip()), "")
    delimiter = "\t" if path.suffix.lower() == ".tsv" and "\t" in header else max(DELIMITERS, key=header.count)
    if header.strip().lower() in ("sep=,", "sep=;"):  # some programs write this line for Excel
        delimiter = header.strip()[-1]
        lines[lines.index(header)] = ""
    elif delimiter not in header and any(other in line for line in lines[:5] for other in "\t;"):
        raise ValueError(f"the first line of {path} must name its columns, but it is {header[:40]!r}")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_LENGTH))
    filled = [line for line in lines if line.strip()]
    one_row_per_line = delimiter == "\t" and len({line.count("\t") for line in filled}) == 1
    try:
        records = list(_rows_of_table(path, lines, delimiter, csv.QUOTE_MINIMAL))
        if not (one_row_per_line and any("\n" in field for record in records for field in record.fields.values())):
            return iter(records)
    except ValueError:
        if delimiter != "\t":
            raise
    # Spreadsheets quote the fields of a TSV file, but in most other TSV files a quotation mark is ordinary text.
    return _rows_of_table(path, lines, delimiter, csv.QUOTE_NONE)


def _rows_of_table(path: Path, lines: list[str], delimiter: str, quoting: Any) -> Iterator[Record]:
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    names: list[str] = []
    while True:
        place = f"{path}, line {reader.line_num + 1:,}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place}: {error}; a quoted field must be closed, and a quotation mark in it doubled"
            ) from None
        if row is None:
            return
        if not "".join(row).strip():
            continue
        if not names:
            names = [name.strip() for name in row]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"{place}: the first line must name the columns, but it has {twice[0]!r} twice")
        elif "".join(row[len(names) :]).strip() or (len(row) < len(names) and any(names[len(row) :])):
            raise ValueError(
                f"{place}: it has {len(row)} fields, but the first line names {len(names)} columns; "
                f"remove any title above them, and quote a field that holds {delimiter!r}"
            )
        elif [field.strip() for field in row] != names:  # concatenated files each have a header
            yield Record(place, {name: field for name, field in zip(names, row, strict=False) if name})
