"""Puts the embeddings of images among those of a text, in place of its placeholder tokens."""

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.helpers import as_rows, copied
from fastseq.layers.tree import AnyLayer


class ImageTokens:
    """The embeddings (M, K, D) of M images, for one pass of a language model.

    Their M * K rows get the ids that follow the vocabulary's. Two sequences then have the same ids only where they
    have the same embeddings, as sharing a prefix requires. `encoder` is the layer that has just computed them, if it
    needs their gradient.
    """

    def __init__(self, embeddings: Array, vocab_size: int, placeholder: int, encoder: AnyLayer | None = None) -> None:
        self.embeddings = embeddings
        self.vocab_size = vocab_size
        self.placeholder = placeholder
        self.encoder = encoder

    def numbered(self, ids: Array) -> Array:
        """Return the packed ids (R,), with the id of the next row in place of each placeholder."""
        M, K, _ = self.embeddings.shape
        positions = np.flatnonzero(ids == self.placeholder)
        if len(positions) != M * K:
            raise ValueError(f"xs has {len(positions):,} image tokens, but {M} images need {K} each, or {M * K:,}")
        ids = ids.astype(np.int64)
        ids[positions] = self.vocab_size + np.arange(M * K)
        return ids

    def for_table(self, ids: Array) -> Array:
        """Return the numbered ids (R,) with their placeholders again, so that the embedding matrix has them all."""
        return np.where(ids < self.vocab_size, ids, self.placeholder)

    def forward(self, x: Array, ids: Array) -> Array:
        """Return the token embeddings `x` (R, D) with the images' rows wherever the numbered `ids` (R,) name one."""
        positions = np.flatnonzero(ids >= self.vocab_size)
        self._positions = on_device_of(x, positions)
        self._rows = on_device_of(x, ids[positions] - self.vocab_size)
        checks.floats("the embeddings of the images", self.embeddings, ("M", "K", x.shape[1]), x)
        x = copied(x)
        x[self._positions] = as_rows(self.embeddings)[self._rows]
        return x

    def backward(self, dout: Array) -> Array:
        """Run the encoder's backward pass, and return the gradient (R, D) of the token embeddings."""
        if self.encoder is not None:
            drows = array_module(dout).zeros_like(as_rows(self.embeddings))
            drows[self._rows] = dout[self._positions]
            self.encoder.backward(drows.reshape(self.embeddings.shape))
        dx = copied(dout)
        dx[self._positions] = 0
        return dx
