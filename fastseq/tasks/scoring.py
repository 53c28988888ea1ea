"""Measures a model's loss on the answers of examples, which are read as `finetune` reads them."""

from typing import NamedTuple

import numpy as np

from fastseq.data.batches import cuts, in_chunks
from fastseq.data.examples import ExampleMaker
from fastseq.data.records import Rows, read_records
from fastseq.layers.tree import AnyLayer
from fastseq.notices import adding_up_notices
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
