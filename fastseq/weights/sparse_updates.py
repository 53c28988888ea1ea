"""Opting in to updates of only those rows of an embedding that a step has read."""

from typing import Any

import numpy as np

from fastseq import checks
from fastseq.layers.embedding import EmbeddingLayer
from fastseq.layers.tree import layers_in, swap
from fastseq.optim.sparse import SparseGradient, as_sparse


def use_sparse_updates(model: Any) -> None:
    """From now on, our optimizers leave a row of its embeddings, and that row's state, alone in a step that skips it.

    For SGD and AdaGrad that changes nothing but the time. A row's momentum no longer moves it between its steps.
    """
    checks.layer("model", model)
    grads = [layer.grads[0] for layer in layers_in(model) if isinstance(layer, EmbeddingLayer)]
    if not any(type(grad) in (np.ndarray, SparseGradient) for grad in grads):
        raise ValueError(
            f"this {type(model).__name__} has no Embedding, TimeEmbedding or word2vec embedding that trains on the "
            "CPU; a Transformer's TokenTable is always updated whole"
        )
    swap(model, {id(grad): as_sparse(grad.copy()) for grad in grads if type(grad) is np.ndarray})
