"""Ranks sentences by how close they are in meaning to the first, with all-MiniLM-L6-v2.

python examples/sentence_similarity.py ["a sentence" "another" ...]
"""

import sys

import numpy as np

import fastseq

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The stock market fell sharply on Monday.",
    "A dog runs along the beach.",
    "The kitten naps on the couch.",
]


def embed(sentences: list[str]) -> np.ndarray:
    """Unit vectors (N, 384). This model was trained to give them as the mean of up to 256 tokens' states."""
    model, tokenizer = fastseq.Bert.from_pretrained(MODEL), fastseq.Tokenizer.from_pretrained(MODEL)
    ids, mask, type_ids = tokenizer.encode_padded(sentences, max_length=256)
    sums = model.encode(ids, mask, type_ids).sum(axis=1)  # padding gives zeros
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    sentences = sys.argv[1:] or SENTENCES
    vectors = embed(sentences)
    for cosine, sentence in sorted(zip(vectors @ vectors[0], sentences, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
