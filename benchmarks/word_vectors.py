"""Trains the book's chapter 4 on Penn Treebank with dense and with sparse updates, and asks each its queries.

The book's few queries are noisy, so it also counts how often a word has its own form in -s among its ten nearest.

python -m benchmarks.word_vectors [SEED]
"""

import sys
import time
from typing import NamedTuple

import numpy as np

import fastseq

WIDTH, WINDOW, BATCH, EPOCHS = 100, 5, 100, 10
QUERIES = "you", "year", "car", "toyota"
FEWEST_USES, NEIGHBOURS = 10, 10


class Run(NamedTuple):
    sparse: bool
    lr: float


RUNS = Run(False, 0.001), Run(True, 0.001), Run(True, 0.003)


class Analogy(NamedTuple):
    """a is to b as c is to the answer"""

    a: str
    b: str
    c: str
    answer: str


ANALOGIES = [
    Analogy("king", "man", "queen", "woman"),
    Analogy("take", "took", "go", "went"),
    Analogy("car", "cars", "child", "children"),
    Analogy("good", "better", "bad", "worse"),
]


def trained_vectors(corpus: np.ndarray, run: Run) -> np.ndarray:
    model = fastseq.CBOW(corpus.max() + 1, WIDTH, WINDOW, corpus)
    if run.sparse:
        fastseq.use_sparse_updates(model)
    contexts, target = fastseq.create_contexts_target(corpus, WINDOW)
    fastseq.Trainer(model, fastseq.Adam(run.lr)).fit(contexts, target, EPOCHS, BATCH, eval_interval=None)
    return fastseq.normalize(model.word_vecs.copy())


def answer(vectors: dict[str, np.ndarray]) -> None:
    def nearest(direction: np.ndarray, *left_out: str) -> list[str]:
        return sorted(vectors.keys() - set(left_out), key=lambda word: -vectors[word] @ direction)

    for word in QUERIES:
        print(f"  {word}:", *nearest(vectors[word], word)[:5])
    for a, b, c, wanted in ANALOGIES:
        found = nearest(vectors[b] - vectors[a] + vectors[c], a, b, c)
        print(f"  {a}:{b} = {c}:{wanted} is in place {found.index(wanted) + 1}:", *found[:5])


def share_with_own_form_near(vectors: np.ndarray, ids: dict[str, int], uses: np.ndarray) -> float:
    common = {word for word, i in ids.items() if uses[i] >= FEWEST_USES}
    stems = [word for word in common if len(word) > 3 and f"{word}s" in common]
    cosines = vectors[[ids[word] for word in stems]] @ vectors.T  # (stems, V)
    own = cosines[np.arange(len(stems)), [ids[f"{word}s"] for word in stems]]
    return ((cosines > own[:, None]).sum(axis=1) <= NEIGHBOURS).mean()


def main(seed: str = "0") -> None:
    text = fastseq.datasets.ptb("train").read_text(encoding="utf-8").replace("\n", "<eos>").split()
    ids = {word: i for i, word in enumerate(dict.fromkeys(text))}
    corpus = np.array([ids[word] for word in text])
    for run in RUNS:
        np.random.seed(int(seed))
        began = time.perf_counter()
        vectors = trained_vectors(corpus, run)
        print(f"{run}: {time.perf_counter() - began:.0f} s", flush=True)
        print(f"  the form in -s is near for {share_with_own_form_near(vectors, ids, np.bincount(corpus)):.1%}")
        answer(dict(zip(ids, vectors, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
