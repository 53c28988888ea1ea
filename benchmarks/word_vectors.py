"""Trains the book's chapter 4 on Penn Treebank with dense and with sparse updates, and asks both its queries.

python -m benchmarks.word_vectors [SEED]
"""

import sys
import time
from typing import NamedTuple

import numpy as np

import fastseq

WIDTH, WINDOW, BATCH, EPOCHS = 100, 5, 100, 10
QUERIES = "you", "year", "car", "toyota"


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


def trained_vectors(corpus: np.ndarray, sparse: bool) -> np.ndarray:
    model = fastseq.CBOW(corpus.max() + 1, WIDTH, WINDOW, corpus)
    if sparse:
        fastseq.use_sparse_updates(model)
    contexts, target = fastseq.create_contexts_target(corpus, WINDOW)
    fastseq.Trainer(model, fastseq.Adam()).fit(contexts, target, EPOCHS, BATCH, eval_interval=None)
    return fastseq.normalize(model.word_vecs.copy())


def answer(vectors: dict[str, np.ndarray]) -> None:
    def nearest(direction: np.ndarray, *left_out: str) -> list[str]:
        return sorted(vectors.keys() - set(left_out), key=lambda word: -vectors[word] @ direction)

    for word in QUERIES:
        print(f"  {word}:", *nearest(vectors[word], word)[:5])
    for a, b, c, wanted in ANALOGIES:
        found = nearest(vectors[b] - vectors[a] + vectors[c], a, b, c)
        print(f"  {a}:{b} = {c}:{wanted} is in place {found.index(wanted) + 1}:", *found[:5])


def main(seed: str = "0") -> None:
    text = fastseq.datasets.ptb("train").read_text(encoding="utf-8").replace("\n", "<eos>").split()
    ids = {word: i for i, word in enumerate(dict.fromkeys(text))}
    corpus = np.array([ids[word] for word in text])
    for sparse in False, True:
        np.random.seed(int(seed))
        began = time.perf_counter()
        vectors = trained_vectors(corpus, sparse)
        print(f"{'sparse' if sparse else 'dense'}: {time.perf_counter() - began:.0f} s", flush=True)
        answer(dict(zip(ids, vectors, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
