"""Examples with a tag for each word, and the spans that their tags mark."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fastseq.data.labelled import label_of
from fastseq.data.records import Record

WORD_NAMES = "tokens", "words"
TAG_NAMES = "ner_tags", "tags", "ner", "labels", "label"
OUTSIDE = "O"
PREFIXED = re.compile(r"([BIESUL])[-_](.+)")  # begin, inside, end or last, and single or unit


class TagColumns(NamedTuple):
    words: str
    tags: str

    def read(self, record: Record, names: Sequence[str] | None) -> tuple[list[str], list[str]]:
        """Returns the words and their tags. `names` are those of tags that are given as numbers."""
        words = [record.part(self.words, word).text(self.words, True) for word in record.items(self.words)]
        tags = [label_of(record.part(self.tags, tag), self.tags) for tag in record.items(self.tags)]
        if len(words) != len(tags):
            raise record.fault(f"it has {len(words)} words but {len(tags)} tags")
        if tags and all(tag.removeprefix("-").isdecimal() for tag in tags):
            if names is None:
                raise record.fault("its tags are numbers; give their names in order, as in --tag-names O,B-PER,I-PER")
            if unnamed := [tag for tag in tags if not 0 <= int(tag) < len(names)]:
                raise record.fault(f"it has the tag {unnamed[0]}, but --tag-names has {len(names)} names")
            tags = [names[int(tag)] for tag in tags]
        elif names is not None and (unlisted := [tag for tag in tags if tag not in names]):
            raise record.fault(f"it has the tag {unlisted[0]!r}, which --tag-names lacks")
        return words, tags


def kind_of_tag(tag: str) -> str:
    """Returns "PER" for "B-PER", and any tag without a prefix as it is."""
    match = PREFIXED.fullmatch(tag)
    return match[2] if match else tag


def find_tag_columns(first: Record, words: str | None, tags: str | None) -> TagColumns | None:
    """Takes the named columns, or else the usual ones. Both must hold lists."""
    words = next(filter(first.holds_list, [words] if words else WORD_NAMES), None)
    tags = next(filter(first.holds_list, [tags] if tags else TAG_NAMES), None)
    return TagColumns(first._name(words), first._name(tags)) if words and tags else None


def tag_columns(first: Record, words: str | None, tags: str | None) -> TagColumns:
    if (columns := find_tag_columns(first, words, tags)) is None:
        found = ", ".join(map(repr, first.fields))
        raise first.fault(
            f"a tagger needs lists in {words or 'tokens'!r} and {tags or 'ner_tags'!r}, but it has {found}; name "
            "them with --text-column and --label-column, or end the name of a CoNLL file in .conll"
        )
    return columns


class WordSpan(NamedTuple):
    label: str
    start: int  # the index of its first word
    end: int  # and of the word after its last


def spans_of(tags: Sequence[str], has_outside: bool) -> list[WordSpan]:
    """Reads any of the schemes IO, IOB1, IOB2, BIOES and BILOU. As in CoNLL's scorer, an I- tag may begin a span.

    A scheme with neither prefixes nor the tag O, such as parts of speech, gives each word a span of its own.
    """
    spans: list[WordSpan] = []
    is_open = False
    for i, tag in enumerate(tags):
        match = PREFIXED.fullmatch(tag)
        prefix, label = match.groups() if match else ("I" if has_outside else "S", tag)
        if tag == OUTSIDE:
            is_open = False
            continue
        if is_open and prefix in "IEL" and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=i + 1)
        else:
            spans.append(WordSpan(label, i, i + 1))
        is_open = prefix in "BI"
    return spans
