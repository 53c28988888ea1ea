"""Trains word vectors on a text file, and writes them in word2vec's text format.

    python examples/word2vec.py corpus.txt vectors.txt

The corpus is UTF-8, with spaces between its words. gensim loads the result with
`KeyedVectors.load_word2vec_format("vectors.txt")`.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

import fastseq

WINDOW = 5  # words on each side of the one that is predicted
BATCH_SIZE = 100
COMMON = 1e-3  # words that make up more of the text than this are subsampled


def subsampled(corpus: np.ndarray) -> np.ndarray:
    """Drops some uses of very common words, which say little about their neighbours."""
    frequencies = np.bincount(corpus) / len(corpus)
    keep_probability = np.sqrt(COMMON / frequencies)
    return corpus[np.random.rand(len(corpus)) < keep_probability[corpus]]


def train(text_file: Path, vector_file: Path, width: int, epochs: int, min_count: int) -> None:
    if vector_file.exists() or not vector_file.parent.is_dir():
        raise ValueError(f"{vector_file} must be a new file in an existing folder")
    words = [word for line in fastseq.read_lines(text_file) for word in line.lower().split()]
    vocabulary = [word for word, count in Counter(words).most_common() if count >= min_count]
    if len(vocabulary) < 10:
        raise ValueError(f"{text_file} has fewer than 10 words that occur {min_count} times; are they split by spaces?")
    word_to_id = {word: i for i, word in enumerate(vocabulary)}
    corpus = np.array([word_to_id[word] for word in words if word in word_to_id], np.int32)

    model = fastseq.CBOW(len(vocabulary), width, WINDOW, corpus)
    fastseq.use_sparse_updates(model)  # a step updates only the vectors of its own words
    trainer = fastseq.Trainer(model, fastseq.Adam(lr=0.003))
    for epoch in range(epochs):
        contexts, targets = fastseq.create_contexts_target(subsampled(corpus), WINDOW)
        trainer.fit(contexts, targets, max_epoch=1, batch_size=BATCH_SIZE, eval_interval=None)
        print(f"epoch {epoch + 1} of {epochs}", flush=True)

    with vector_file.open("x", encoding="utf-8", newline="\n") as file:
        print(len(vocabulary), width, file=file)
        for word, vector in zip(vocabulary, model.word_vecs, strict=True):
            print(word, *vector, file=file)
    print(f"wrote {len(vocabulary):,} vectors to {vector_file}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("vector_file", type=Path)
    parser.add_argument("--width", type=int, default=100, help="the length of each vector (default: 100)")
    parser.add_argument("--epochs", type=int, default=10, help="passes over the text (default: 10)")
    parser.add_argument("--min-count", type=int, default=5, help="rarer words are left out (default: 5)")
    np.random.seed(0)
    try:
        train(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
