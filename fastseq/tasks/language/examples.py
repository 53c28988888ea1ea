"""Tokenizes chats, completions or texts into examples that fit a language model's context."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastseq.data.examples import Example, ExampleMaker, in_windows
from fastseq.data.records import Record


class Fitted(NamedTuple):
    groups: list[list[Example]]  # the examples of each record that is kept
    has_answers: bool  # False if every record is plain text
    left_out: int
    notes: list[str]  # messages about the records that were too long


def maker_for(generator: Any, as_chat: bool, special: bool) -> ExampleMaker:
    return ExampleMaker(generator.tokenizer, generator._default_options()["end_id"], as_chat, special)


def fit_to_context(records: Sequence[Record], maker: ExampleMaker, max_length: int) -> Fitted:
    """Splits a long text into several examples, and skips a record whose answer would be truncated."""
    groups = []
    cut = []
    left_out = []
    longest = 0
    for record in records:
        examples = maker.examples(record)
        length = max(len(example.ids) - 1 for example in examples)
        if length <= max_length:
            groups.append(examples)
        elif maker.is_running_text(record):
            groups.append(list(in_windows(examples[0], max_length)))
            cut.append(record.place)
        else:
            left_out.append(record.place)
            longest = max(longest, length)

    too_long = f"longer than {max_length:,} tokens"
    notes = [f"cut {len(cut):,} of the texts into parts for being {too_long}; the first is {cut[0]}"] if cut else []
    if left_out:
        advice = f"the first is {left_out[0]}, and the longest has {longest:,}, so see --max-length"
        if not groups:
            raise ValueError(f"every example is {too_long}; {advice}")
        notes.append(f"left out {len(left_out):,} of the examples for being {too_long}; {advice}")
    return Fitted(groups, not all(map(maker.is_running_text, records)), len(left_out), notes)
