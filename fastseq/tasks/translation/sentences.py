"""Splits a line into sentences, since a model that learned from single sentences leaves out much of a paragraph."""

import re
from collections.abc import Sequence

# The end of a sentence, with any closing quotes. With spaces, the next one's first letter is captured.
END = re.compile(r"""[.!?]+["'”’»)]*\s+(?=["'“„«¿¡(]*(\w))|[。！？]+[」』）]*+(?![とっ])\s*""")  # noqa: RUF001
# A full stop after one of these, after an initial or after a short number, such as a German ordinal, is not an end.
ABBREVIATION = re.compile(
    r"(?i)(?:^|[\s.(])(?:[^\W\d]|\d\d?|mrs?|ms|dr|prof|st|mt|jr|sr|vs|no|nr|fig|gen|bzw|ca)\.\s+$"
)
MOST_PARAGRAPHS = 0.1  # as a fraction of the lines


def split_sentences(line: str) -> list[str]:
    starts = [0]
    for end in END.finditer(line):
        before = line[max(end.start() - 8, 0) : end.end()]
        if not (end[1] or "").islower() and not ABBREVIATION.search(before):
            starts.append(end.end())
    return [text for start, stop in zip(starts, [*starts[1:], None], strict=True) if (text := line[start:stop].strip())]


def are_single_sentences(lines: Sequence[str]) -> bool:
    sample = lines[:: 1 + len(lines) // 10_000]
    return sum(len(split_sentences(line)) > 1 for line in sample) <= MOST_PARAGRAPHS * len(sample)
