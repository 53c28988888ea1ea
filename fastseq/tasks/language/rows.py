"""Rows of chats, completions or texts, made to fit a language model's context."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastseq.data.examples import Example, ExampleMaker, in_windows
from fastseq.data.records import Record


class Fitted(NamedTuple):
    rows: list[list[Example]]  # those of each record that is kept
    has_answers: bool  # and not only running text
    left_out: int
    notes: list[str]  # on the rows that were too long


def maker_for(generator: Any, as_chat: bool, special: bool) -> ExampleMaker:
    return ExampleMaker(generator.tokenizer, generator._usual_options()["end_id"], as_chat, special)


def fitted_rows(records: Sequence[Record], maker: ExampleMaker, max_length: int) -> Fitted:
    """A long text is cut into several. A row whose answer would be cut off is left out."""
    rows = []
    cut = []
    left_out = []
    longest = 0
    for record in records:
        examples = maker.examples(record)
        length = max(len(example.ids) - 1 for example in examples)
        if length <= max_length:
            rows.append(examples)
        elif maker.is_running_text(record):
            rows.append(list(in_windows(examples[0], max_length)))
            cut.append(record.place)
        else:
            left_out.append(record.place)
            longest = max(longest, length)

    too_long = f"of over {max_length:,} tokens"
    notes = [f"cut {len(cut):,} of the texts, {too_long}, into parts; the first is {cut[0]}"] if cut else []
    if left_out:
        advice = f"the first is {left_out[0]}, and the longest has {longest:,}, so see --max-length"
        if not rows:
            raise ValueError(f"every row is {too_long}; {advice}")
        notes.append(f"left out {len(left_out):,} of the rows, {too_long}; {advice}")
    return Fitted(rows, not all(map(maker.is_running_text, records)), len(left_out), notes)
