"""Measures a model on answers and on preferences, which are read as `finetune` reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import cuts, in_chunks
from fastseq.data.examples import Example, ExampleMaker
from fastseq.data.preferences import PreferenceMaker
from fastseq.data.records import Rows, read_records
from fastseq.layers.modes import inferring
from fastseq.layers.tree import AnyLayer
from fastseq.notices import adding_up_notices
from fastseq.tasks.encoding import checked_finite
from fastseq.training.report import as_text
from fastseq.training.steps import finite, summed_loss

EVAL_BATCH_TOKENS = 2048
RECORDS_AT_ONCE = 1000


class RowScore(NamedTuple):
    loss: float  # nats per token of the answers
    tokens: int
    rows: int
    left_out: int  # the number of examples that were too long, or marked as bad

    def __str__(self) -> str:
        return f"loss {as_text(self.loss, 4)}, over {self.tokens:,} predicted tokens in {self.rows:,} examples"


def score_examples(model: AnyLayer, maker: ExampleMaker, rows: Rows, encoding: str) -> RowScore:
    totals = np.zeros(4)  # in the order of RowScore's fields
    with adding_up_notices():
        for records in in_chunks(read_records(rows, encoding), RECORDS_AT_ONCE):
            groups = maker.groups(records)
            examples = sorted((example for group in groups for example in group), key=maker.length)
            parts = cuts(np.array(list(map(maker.length, examples))), EVAL_BATCH_TOKENS)
            loss, tokens = summed_loss(model, (maker.batch(examples[part]) for part in parts))
            totals += loss, tokens, len(groups), len(records) - len(groups)
        if not totals[1]:
            raise ValueError(f"every example is longer than {maker.max_length:,} tokens (see --max-length), or is bad")
    return RowScore(finite("loss", totals[0] / totals[1]), *map(int, totals[1:]))


class PreferenceScore(NamedTuple):
    accuracy: float | None  # how often the chosen answer has gained more on the reference than the rejected one
    likelier: float  # how often the chosen answer is the more probable
    rows: int
    left_out: int

    def __str__(self) -> str:
        against = "" if self.accuracy is None else f"preference accuracy {self.accuracy:.2%} against the reference, "
        return f"{against}the chosen answer is the likelier in {self.likelier:.2%}, over {self.rows:,} examples"


def preference_margins(model: Any, maker: PreferenceMaker, examples: Sequence[Example]) -> Array:
    """Returns the log-probability of each chosen answer, minus that of the rejected one."""
    with inferring(model):
        chosen, rejected = model.log_probabilities(*maker.inputs(examples)).reshape(2, -1)
    return checked_finite(chosen - rejected)


def score_preferences(model: Any, reference: Any, maker: PreferenceMaker, rows: Rows, encoding: str) -> PreferenceScore:
    """`reference` may be None."""
    totals = np.zeros(4, np.int64)  # in the order of PreferenceScore's fields
    with adding_up_notices():
        for records in in_chunks(read_records(rows, encoding), RECORDS_AT_ONCE):
            examples = sorted((example for (example,) in maker.groups(records)), key=maker.length)
            totals[2:] += len(examples), len(records) - len(examples)
            for part in cuts(np.array(list(map(maker.length, examples))), EVAL_BATCH_TOKENS):
                margins = preference_margins(model, maker, examples[part])
                totals[1] += np.sum(margins > 0)
                if reference is not None:
                    totals[0] += np.sum(margins > preference_margins(reference, maker, examples[part]))
    gained, likelier, count, left_out = totals.tolist()
    if not count:
        raise ValueError(f"every example is longer than {maker.max_length:,} tokens (see --max-length), or is a tie")
    return PreferenceScore(None if reference is None else gained / count, likelier / count, count, left_out)
