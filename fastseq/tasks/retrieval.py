"""Recall at k: how often a search by cosine finds the right text among its first k results."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.layers.contrastive import Normalized

QUERIES_AT_ONCE = 256


class RetrievalScore(NamedTuple):
    recall_at_1: float
    recall_at_5: float
    recall_at_10: float
    mrr: float  # the mean reciprocal rank
    rows: int  # the number of queries
    candidates: int

    def __str__(self) -> str:
        recalls = f"recall at 1 {self.recall_at_1:.2%}, at 5 {self.recall_at_5:.2%}, at 10 {self.recall_at_10:.2%}"
        return f"{recalls}, MRR {self.mrr:.4f}, over {self.rows:,} queries among {self.candidates:,} texts"


class Query(NamedTuple):
    """Each number is an index into the vectors."""

    text: int
    wanted: Sequence[int]  # finding any of these counts
    ignored: Sequence[int]  # these are neither right nor wrong


def pair_queries(pairs: Sequence[Sequence[int]]) -> list[Query]:
    """Each pair is an anchor, its positive and any negatives. The anchor's other positives are not held against it."""
    known: dict[int, list[int]] = {}
    for anchor, positive, *_ in pairs:
        known.setdefault(anchor, [anchor]).append(positive)
    return [Query(anchor, [positive], known[anchor]) for anchor, positive, *_ in pairs]


def label_queries(labels: Sequence[Hashable]) -> list[Query]:
    """Each text looks for another of its label, if there is one."""
    members: dict[Hashable, list[int]] = {}
    for i, label in enumerate(labels):
        members.setdefault(label, []).append(i)
    return [Query(i, members[label], members[label]) for i, label in enumerate(labels) if len(members[label]) > 1]


def retrieval_score(vectors: Array, queries: Sequence[Query], candidates: Sequence[int]) -> RetrievalScore:
    """A tie counts against the query, so that a model which gives every text one vector scores badly."""
    if not queries:
        raise ValueError("no two texts have the same label, so there is nothing to retrieve")
    units = Normalized.of(vectors).units
    is_candidate = np.zeros(len(units), bool)
    is_candidate[list(candidates)] = True
    ranks = []
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        some = queries[start : start + QUERIES_AT_ONCE]
        for (text, wanted, ignored), cosines in zip(some, units[[x.text for x in some]] @ units.T, strict=True):
            best = cosines[[i for i in wanted if i != text] or [text]].max()
            cosines[list(ignored)] = -np.inf
            ranks.append(1 + np.count_nonzero(is_candidate & (cosines >= best)))
    found = np.array(ranks)
    at_1, at_5, at_10 = (float(np.mean(found <= k)) for k in (1, 5, 10))
    return RetrievalScore(at_1, at_5, at_10, float(np.mean(1 / found)), len(found), int(is_candidate.sum()))


def pair_score(vectors: Array, pairs: Sequence[Sequence[int]]) -> RetrievalScore:
    """The candidates are all the positives and negatives."""
    return retrieval_score(vectors, pair_queries(pairs), [i for pair in pairs for i in pair[1:]])


def label_score(vectors: Array, labels: Sequence[Hashable]) -> RetrievalScore:
    return retrieval_score(vectors, label_queries(labels), range(len(labels)))
