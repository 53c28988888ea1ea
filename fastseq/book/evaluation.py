import inspect
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.book.batches import batch_positions, count_batches


def _evaluation_options(model: Any) -> dict[str, bool]:
    """Asks the signature, since retrying on a TypeError would hide one raised inside the model."""
    try:
        inspect.signature(model.forward).bind(None, None, train_flg=False)
    except TypeError:
        return {}
    return {"train_flg": False}


def eval_perplexity(model: Any, corpus: ArrayLike, batch_size: int = 10, time_size: int = 35) -> np.float64:
    """The model's perplexity on a corpus of ids, with dropout off. Call `model.reset_state()` first."""
    corpus = checks.integers("corpus", corpus, ("words",))
    targets = max(len(corpus) - 1, 0)
    batches = count_batches("corpus", targets, batch_size, time_size)
    options = _evaluation_options(model)

    print("evaluating perplexity ...")
    total = 0.0
    for batch in range(batches):
        positions = batch_positions(targets, batch * time_size, batch_size, time_size)
        total += float(model.forward(corpus[positions], corpus[positions + 1], **options))
        print(f"\r{batch} / {batches}", end="", flush=True)
    print()
    return np.float64(np.exp(total / batches))
