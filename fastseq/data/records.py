"""Reads records with named fields from JSON, CSV, TSV, CoNLL and Parquet files."""

import ast
import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from fastseq.data import conll
from fastseq.data.lines import SURROGATE, iter_lines, read_parallel
from fastseq.data.parquet import parquet_rows
from fastseq.files import StrPath

MAX_FILE_BYTES = 2 << 30  # since training holds the examples in memory
MAX_FIELD_LENGTH = 1 << 24  # characters
DELIMITERS = ",", "\t", ";"
LIST_IN_A_CELL = re.compile(r"""(?s)\[\s*(\[*[-\d'"].*)?]""")
LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
Rows = StrPath | Iterable[Mapping[str, Any]]  # a file, or dicts
OnError = Callable[[Exception], None] | None  # called with the error of each unreadable file; None raises it
Lines = Callable[[], Iterable[str]]  # each call reads a file from its start


@dataclass(slots=True)
class Record:
    """One example's fields. It finds a field by its name in any letter case, and notes which ones were used."""

    place: str  # such as "chats.jsonl, line 7"
    fields: Mapping[str, Any]
    used: tuple[str, ...] = ()
    folder: Path = Path()  # where a relative path in a field starts: that of the record's file

    def fault(self, cause: str) -> ValueError:
        return ValueError(f"{self.place}: {cause}")

    def _name(self, key: str) -> str:
        return key if key in self.fields else next((x for x in self.fields if str(x).lower() == key.lower()), key)

    def peek(self, key: str) -> Any:
        return self.fields.get(self._name(key))

    def get(self, key: str) -> Any:
        if (name := self._name(key)) in self.fields and name not in self.used:
            self.used += (name,)
        return self.fields.get(name)

    def has(self, key: str) -> bool:
        value = self.peek(key)
        return bool(value) if isinstance(value, str) else value is not None

    def first_of(self, keys: Iterable[str]) -> str | None:
        """Returns the first of these keys that has a value."""
        return next((self._name(key) for key in keys if self.has(key)), None)

    def holds_list(self, key: str) -> bool:
        value = self.peek(key)
        return isinstance(value, list | tuple | np.ndarray) or bool(
            isinstance(value, str) and LIST_IN_A_CELL.fullmatch(value.strip())
        )

    def items(self, key: str) -> list[Any]:
        """Returns a list, which a table's cell may hold as JSON, Python or NumPy prints it."""
        if not self.holds_list(key):
            raise self.fault(f"its {key!r} must be a list" if self.has(key) else f"it has no {key!r}")
        if not isinstance(value := self.get(key), str):
            return value.tolist() if isinstance(value, np.ndarray) else list(value)
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, RecursionError):
            items = [ast.literal_eval(item) for item in LIST_ITEM.findall(value.strip()[1:-1])]
            if Ellipsis not in items:  # with which NumPy shortens a long array
                return items
        raise self.fault(f"its {key!r} cannot be read as a list; write it as JSON")

    def part(self, name: str, value: object) -> "Record":
        """Returns a record of one value, which `text` can then check."""
        return Record(self.place, {name: value})

    def text(self, key: str, may_be_empty: bool = False) -> str:
        if (value := self.get(key)) is None:
            raise self.fault(f"it has no {key!r}, only {', '.join(map(repr, self.fields)) or 'an empty object'}")
        if not isinstance(value, str):
            raise self.fault(f"its {key!r} must be a string, not {type(value).__name__}")
        if SURROGATE.search(value):
            raise self.fault(f"its {key!r} holds half of a surrogate pair, which is not a character")
        if not (may_be_empty or value.strip()):
            raise self.fault(f"its {key!r} is empty")
        return value


def unused_columns(records: Iterable[Record]) -> list[str]:
    """Returns the names of the fields that no record has used."""
    is_used: dict[str, bool] = {}
    for record in records:
        is_used |= {name: is_used.get(name) or name in record.used for name in record.fields}
    return [name for name, used in is_used.items() if not used]


def read_records(rows: Rows, encoding: str = "utf-8", name: str = "rows") -> Iterator[Record]:
    """Streams the records. A file is read as CSV or TSV, unless its suffix or its first lines show another format."""
    if isinstance(rows, str | os.PathLike):
        name = str(rows)
        records = _in_folder(_from_file(Path(rows), encoding), Path(rows).parent if Path(rows).is_file() else Path())
    elif isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise TypeError(f"{name} must be a file's name or a list of dicts, not {type(rows).__name__}")
    else:
        records = (_record(f"{name}[{i}]", row) for i, row in enumerate(rows))
    if (first := next(records, None)) is None:
        raise ValueError(f"{name} holds no examples")
    return chain([first], records)


def _in_folder(records: Iterator[Record], folder: Path) -> Iterator[Record]:
    for record in records:
        record.folder = folder
        yield record


def with_first(records: Iterator[Record]) -> tuple[Record, Iterator[Record]]:
    """Returns the first record, and all of them."""
    first = next(records)
    return first, chain([first], records)


def parallel_records(sources: StrPath, targets: StrPath, encoding: str = "utf-8") -> list[Record]:
    """Reads each pair of lines as a prompt and its completion. A pair that is blank on both sides is skipped."""
    records = []
    for number, (source, target) in enumerate(zip(*read_parallel(sources, targets, encoding), strict=True), 1):
        if source.strip() and target.strip():
            place = f"{sources} and {targets}, line {number:,}"
            records.append(Record(place, {"prompt": source, "completion": target}))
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
        raise ValueError(f"{place}: an example must be an object with named fields, not a {type(fields).__name__}")
    return Record(place, fields)


def _from_file(path: Path, encoding: str) -> Iterator[Record]:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, but a file of examples may have {MAX_FILE_BYTES:,}; sample it")
    if path.suffix.lower() in (".parquet", ".pq"):
        return (Record(f"{path}, row {i:,}", row) for i, row in enumerate(parquet_rows(path, MAX_FILE_BYTES), 1))
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is not a text file; save it as CSV in UTF-8, or as JSONL")
    lines: Lines = partial(iter_lines, path, encoding)
    if not path.is_file():  # a pipe can be read only once
        lines = list(lines()).__iter__
    first = next((line.lstrip() for line in lines() if line.strip()), "")
    suffix = path.suffix.lower()
    may_be_conll = suffix not in (".csv", ".json", ".jsonl", ".ndjson") and not first.startswith('{"')
    if suffix in conll.SUFFIXES or (may_be_conll and conll.looks_like_conll(lines())):
        return (Record(place, fields) for place, fields in conll.conll_sentences(path, lines()))
    if suffix in (".csv", ".tsv") or (suffix not in (".json", ".jsonl", ".ndjson") and first[:1] not in "{["):
        return _from_table(path, lines)
    return _from_json_array(path, lines()) if first.startswith("[") else _from_json_lines(path, lines())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice, so one value would be lost")
    return fields


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1:,}"
        advice = "each line must hold one whole object"
        raise ValueError(f"{place}: it is not JSON ({error.msg}, at column {error.colno}); {advice}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {first_line:,}: it cannot be read as JSON: {error}") from None


def _from_json_lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line := line.removeprefix("\ufeff").strip():  # concatenated files may each have a BOM
            yield _record(f"{path}, line {number:,}", _parsed(line, path, number))


def _from_json_array(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, row in enumerate(_parsed("\n".join(lines), path, 1), 1):
        yield _record(f"{path}, item {number:,}", row)


def _from_table(path: Path, lines: Lines) -> Iterator[Record]:
    header = next((line for line in lines() if line.strip()), "")
    delimiter = "\t" if path.suffix.lower() == ".tsv" and "\t" in header else max(DELIMITERS, key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_LENGTH))
    if header.strip().lower() in ("sep=,", "sep=;"):  # some programs write this line for Excel
        return _rows_of_table(path, ("" if x == header else x for x in lines()), header.strip()[-1], csv.QUOTE_MINIMAL)
    if delimiter not in header and any(other in line for line in islice(lines(), 5) for other in "\t;"):
        raise ValueError(f"the first line of {path} must name its columns, but it is {header[:40]!r}")
    is_quoted = delimiter != "\t" or _is_quoted_tsv(path, lines)
    return _rows_of_table(path, lines(), delimiter, csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)


def _is_quoted_tsv(path: Path, lines: Lines) -> bool:
    """Spreadsheets quote the fields of a TSV file, but in most other TSV files a quotation mark is ordinary text."""
    is_one_per_line = len({line.count("\t") for line in lines() if line.strip()}) == 1
    records = _rows_of_table(path, lines(), "\t", csv.QUOTE_MINIMAL)
    try:
        return not any(is_one_per_line and "\n" in field for record in records for field in record.fields.values())
    except ValueError:
        return False


def _rows_of_table(path: Path, lines: Iterable[str], delimiter: str, quoting: Any) -> Iterator[Record]:
    ended, ahead = tee(line + "\n" for line in lines)
    header = next((line for line in ahead if line.strip()), "")
    del ahead  # or `tee` would keep every line for it
    # A space after a delimiter is only layout, except where it may be the one between a prompt and its completion.
    is_layout = not re.search("completion|chosen", header.lower()) or f"{delimiter} " in header
    reader = csv.reader(ended, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_layout)
    names: list[str] = []
    while True:
        place = f"{path}, line {reader.line_num + 1:,}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            advice = "a quoted field must be closed, and a quotation mark in it doubled"
            raise ValueError(f"{place}: {error}; {advice}") from None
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
