"""Sparse updates, which change only the rows of an embedding matrix that a step has read."""

from typing import Any

import numpy as np

from fastseq import checks
from fastseq.layers.embedding import EmbeddingLayer
from fastseq.layers.tree import layers_in, swap
from fastseq.optim.sparse import SparseGradient, as_sparse


def use_sparse_updates(model: Any) -> None:
    """Make the built-in optimizers update only the embedding rows that a step has read.

    The other rows, and their optimizer state, stay as they are, as in PyTorch's ``SparseAdam``. `SGD` and `AdaGrad`
    give the same weights as with dense updates. With the other optimizers, a row's momentum, moving averages and weight
    decay wait until the row is next read. Rare words then move less, so give `Adam` about three times its usual
    learning rate.

    Parameters
    ----------
    model : Layer
        A model on the CPU with a trainable `Embedding`, `TimeEmbedding` or word2vec embedding matrix. A `TokenTable` is
        not supported.

    Notes
    -----
    `grads` still holds whole matrices. You may assign to a sparse gradient, or change it in place with an operator or a
    ufunc, and that step then updates the whole matrix. To any other function it is read-only.

    A matrix is always updated whole if it is also an output layer, or if your own `Optimizer.update_weight` handles it.
    With gradient accumulation or MPI, a step updates the rows that any of its batches read, but summing the gradients
    takes as long as with dense updates.

    Call this function again after you unfreeze an embedding, or move it back from a GPU.
    """
    checks.layer("model", model)
    grads = [layer.grads[0] for layer in layers_in(model) if isinstance(layer, EmbeddingLayer)]
    if not any(type(grad) in (np.ndarray, SparseGradient) for grad in grads):
        raise ValueError(
            f"this {type(model).__name__} has no Embedding, TimeEmbedding or word2vec embedding that trains on the "
            "CPU; a Transformer's TokenTable is always updated whole"
        )
    swap(model, {id(grad): as_sparse(grad.copy()) for grad in grads if type(grad) is np.ndarray})
