"""The images in a request's prompt. They are encoded only when the KV cache lacks their tokens."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, to_cpu
from fastseq.layers.image_tokens import ImageTokens


class ReadsImages(Protocol):
    vocab_size: int
    image_token_id: int

    def embed_images(self, pixels: ArrayLike) -> Array: ...


class PromptImages:
    """Gives each image token a key, a negative number that stands for its contents wherever prefixes are compared.

    The K tokens of an image have the keys -1 - (digest * K + k), where the digest is a hash of its pixels.
    """

    def __init__(self, images: Sequence[ArrayLike], prompt: list[int], placeholder: int) -> None:
        keys = np.array(prompt, np.int64)
        positions = np.flatnonzero(keys == placeholder)
        self.tokens_per_image = K = len(positions) // len(images)
        if not K or len(positions) != K * len(images):
            raise ValueError(f"the prompt has {len(positions):,} image tokens, which do not fit {len(images)} images")
        self.images = images
        digests = [_digest(image) % (2**62 // K) for image in images]
        self._index_of = {digest: i for i, digest in enumerate(digests)}
        self._embeddings: dict[int, Array] = {}  # by digest; the end of a chunk of the prompt may divide an image
        keys[positions] = -1 - (np.array(digests)[:, None] * K + np.arange(K)).ravel()
        self.keys: list[int] = keys.tolist()  # of the whole prompt; an ordinary token's key is its id

    def rows(self, model: ReadsImages, keys: Iterable[int]) -> list[Array]:
        """Returns the embedding (D,) of each image token among the keys."""
        tokens = (divmod(-1 - key, self.tokens_per_image) for key in keys if key < 0)
        return [self._embedded(model, digest)[k] for digest, k in tokens]

    def _embedded(self, model: ReadsImages, digest: int) -> Array:
        if digest not in self._embeddings:
            pixels = checks.array("an image", self.images[self._index_of[digest]])
            (embedding,) = model.embed_images(pixels[None])
            if len(embedding) != self.tokens_per_image:
                raise ValueError(
                    f"a prompt has {self.tokens_per_image} tokens for an image that needs {len(embedding)}"
                )
            self._embeddings[digest] = embedding
        return self._embeddings[digest]


def _digest(image: ArrayLike) -> int:
    pixels = np.ascontiguousarray(to_cpu(checks.floats("an image", image, ("C", "H", "W"))))
    digest = hashlib.sha256(f"{pixels.dtype} {pixels.shape}".encode())
    digest.update(pixels.data)
    return int.from_bytes(digest.digest())


def numbered_images(model: ReadsImages, keys: Array, rows: list[Array]) -> tuple[Array, ImageTokens | None]:
    """Returns the ids (R,) that the model reads for these keys, and the `rows` of their image tokens, if any."""
    if not rows:
        return keys, None
    images = ImageTokens(array_module(rows[0]).stack(rows)[None], model.vocab_size, model.image_token_id)
    ids = keys.copy()
    ids[keys < 0] = model.vocab_size + np.arange(len(rows))
    return ids, images
