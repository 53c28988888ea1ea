"""Reads a CoNLL file: each line has a word first and its tag last, and a blank line ends a sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from fastseq.io.parsing import Json

SUFFIXES = ".conll", ".conll03", ".conll2003", ".conllu", ".bio", ".iob", ".iob2"
TAGGED_LINE = re.compile(r"\S.*[ \t](O|[BIESUL][-_]\S+)")
TAG = re.compile(r"O|[BIESUL][-_]\S+")
COMMENT = re.compile(r"# *(id\b|[\w ]+=).*")
HEADER = re.compile(r"(?i)(word|token)s?[ \t](.*[ \t])?(ner[_ ]?)?(tag|label|ner)s?")
LINES_LOOKED_AT = 20


def _content(line: str) -> str:
    return line.removeprefix("\ufeff").strip(" \t")  # concatenated files may each have a BOM


def _is_skipped(line: str) -> bool:
    """For a line between sentences."""
    is_comment = COMMENT.fullmatch(line) and not TAGGED_LINE.fullmatch(line)
    return bool(is_comment or HEADER.fullmatch(line) or line.startswith("-DOCSTART-"))


def looks_like_conll(lines: Iterable[str]) -> bool:
    filled = (line for line in map(_content, lines) if line and not _is_skipped(line))
    first = list(islice(filled, LINES_LOOKED_AT))
    return bool(first) and all(map(TAGGED_LINE.fullmatch, first))


def conll_sentences(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, Json]]:
    """Yields each sentence's place, and its fields."""
    sentence: list[list[str]] = []
    columns = 0
    is_first = True
    for number, line in enumerate(map(_content, chain(lines, [""])), 1):
        if line and (sentence or not _is_skipped(line)):
            fields = re.split(r" *\t *" if "\t" in line else " +", line)
            columns = columns or max(len(fields), 2)
            if len(fields) != columns:
                advice = "each line needs a word first and its tag last, and a blank line ends a sentence"
                raise ValueError(f"{path}, line {number:,}: it has {len(fields)} columns, not {columns}; {advice}")
            sentence.append(fields)
        elif sentence:
            place = f"{path}, line {number - len(sentence):,}"
            words = [fields[0] for fields in sentence]
            tags = [fields[-1] for fields in sentence]
            is_numbered = words[:3] in (["1", "2", "3"], ["0", "1", "2"]) or (is_first and "".join(words).isdecimal())
            if columns > 2 and is_numbered:
                raise ValueError(f"{place}: its first column holds numbers; keep only the words and their tags")
            if all(map(TAG.fullmatch, words)) and not all(map(TAG.fullmatch, tags)) and (is_first or len(words) > 1):
                raise ValueError(f"{place}: its tags come first, but each line needs a word first and its tag last")
            is_first = False
            yield place, {"tokens": words, "ner_tags": tags}
            sentence = []
