"""Small runs that work on the book's code and on fastseq alike. `lib` is a namespace of either one's names.

tools/record_book_results.py keeps the book's results as a few numbers each, so that they can be checked without it.
"""

import contextlib
import importlib
import io
import re
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np

from fastseq.book.runner.fingerprints import MODULE_OF, MODULES
from tests.helpers import normal
from tests.layers import catalog

MODEL_MODULES = ["ch07.seq2seq", "ch07.peeky_seq2seq", "ch08.attention_seq2seq"]
NOT_COMPARABLE = {  # with the book's numbers; the tests of each say how they are checked instead
    "Dropout", "TimeDropout",  # other random numbers
    "Simple_TimeAffine", "NegativeSamplingLoss",  # have cases of their own below
}  # fmt: skip
TEXT = "The cat sat on the mat. A dog sat on a log and the cat saw the dog.  It ran."


def the_book(checkout):
    sys.path[:0] = [str(checkout), f"{checkout}/ch07"]
    modules = map(importlib.import_module, [*MODULES, *MODEL_MODULES])
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def printed(call):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        call()
    return re.sub(r"time \d+", "time 0", out.getvalue())


def layer(lib, name):
    example = catalog.EXAMPLES[name]
    return catalog.both_passes(getattr(lib, name)(*example.weights()), example.arguments())


def simple_time_affine(lib):
    """Its backward crashes in the book, whose TimeAffine stands in."""
    example = catalog.EXAMPLES["Simple_TimeAffine"]
    return [lib.Simple_TimeAffine(*example.weights()).forward(*example.arguments())]


def fix_negatives(*losses):
    for loss in losses:
        loss.sampler.get_negative_sample = lambda target: (3 * target[:, None] + np.arange(1, 6)) % catalog.V


def negative_sampling(lib):
    loss = lib.NegativeSamplingLoss(normal(catalog.V, 4), np.arange(40) % 9 % catalog.V)
    fix_negatives(loss)
    value, dh = loss.forward(normal(3, 4), np.array([1, 6, 1])), loss.backward(1.7)
    return [loss.sampler.word_p, value, dh, *lib.remove_duplicate(loss.params, loss.grads)[1]]


def word2vec(lib, name):
    corpus = np.arange(60) ** 2 % 13 % catalog.V
    model = getattr(lib, name)(catalog.V, 5, 2, np.r_[corpus, : catalog.V])
    fix_negatives(*(model.loss_layers if hasattr(model, "loss_layers") else [model.ns_loss]))
    trainer = lib.Trainer(model, lib.Adam(0.05))
    log = printed(lambda: trainer.fit(*lib.create_contexts_target(corpus, 2), 3, 9, eval_interval=4))
    return [log, trainer.loss_list, model.word_vecs]


def seq2seq(lib, name):
    xs = np.random.randint(0, 8, (50, 4))
    ts = np.c_[np.full(50, 8), xs[:, ::-1]]
    ts[::7, -2:] = -1
    model = getattr(lib, name)(9, 5, 12)
    trainer = lib.Trainer(model, lib.Adam(0.02))
    log = printed(lambda: [trainer.fit(xs, ts, 2, 8, 1.0, 3) for _ in range(2)])
    answers = [model.generate(xs[[i]], 8, 4) for i in range(6)]
    report = printed(lambda: print(lib.eval_seq2seq(model, xs[[1]], ts[[1]], dict(enumerate("abcdefgh_")), True, True)))
    weights = [model.decoder.attention.attention_weights] if name == "AttentionSeq2seq" else []
    return [log, trainer.loss_list, answers, report, *weights, *model.params]


def sampling(lib, name):
    model = getattr(lib, name)(11, 6, 6)
    for param in model.params:
        param *= 3
    draw = np.random.choice
    np.random.choice = lambda n, size=None, p=None: draw(n, p=p)  # the book's array of one fails on NumPy 2.4
    try:
        return [model.generate(3, [0, 1, 2], 30), model.get_state()]
    finally:
        np.random.choice = draw


def optimizer(lib, name):
    params, update = [normal(3, 4), normal(5)], getattr(lib, name)(0.1).update
    for _ in range(5):
        update(params, [normal(3, 4), normal(5)])
    return params


def functions(lib):
    x, y = normal(3, 4), lib.softmax(normal(3, 4))
    entropies = [lib.cross_entropy_error(*pair) for pair in [(y, np.array([0, 3, 1])), (y, np.eye(3, 4)), (y[0], y[1])]]
    return [lib.sigmoid(x), lib.relu(x), y, lib.softmax(x[0]), entropies, lib.Dropout(0.3).forward(x, False)]


def counting(lib):
    corpus, word_to_id, id_to_word = lib.preprocess(TEXT)
    counts, pairs = lib.create_co_matrix(corpus, len(word_to_id), 2), lib.create_contexts_target(corpus, 3)
    one_hots = [lib.convert_one_hot(ids, len(word_to_id)) for ids in pairs]
    arrays = [corpus, counts, *pairs, *one_hots, lib.ppmi(counts)]
    types = " ".join(x.dtype.name for x in arrays)
    return [repr((word_to_id, id_to_word)), printed(lambda: lib.ppmi(counts, True)), types, *arrays]


def similarity(lib):
    _, *words = lib.preprocess(TEXT)
    vectors = normal(len(words[0]), 6)
    halves = vectors.astype(np.float16)  # as chapter 4 has them; their few digits print alike on any processor

    def queries():
        for query in "cat", "unicorn":
            lib.most_similar(query, *words, halves, 3)
            lib.analogy(query, "mat", "dog", *words, halves, 3, "log")

    return [printed(queries), lib.cos_similarity(*vectors[:2]), lib.normalize(vectors[0]), lib.normalize(vectors)]


def all_cases():
    groups = {
        layer: [name for name in catalog.EXAMPLES if name in MODULE_OF and name not in NOT_COMPARABLE],
        word2vec: ["CBOW", "SkipGram"],
        seq2seq: ["Seq2seq", "PeekySeq2seq", "AttentionSeq2seq"],
        sampling: ["RnnlmGen", "BetterRnnlmGen"],
        optimizer: MODULES["common.optimizer"].split(),
    }
    for case, names in groups.items():
        yield from ((name, partial(case, name=name)) for name in names)
    for case in simple_time_affine, negative_sampling, functions, counting, similarity:
        yield case.__name__, case


CASES = dict(all_cases())


def digest(result):
    """Text as it is. An array as its shape, its norm and three random projections, which any change would move."""
    if isinstance(result, str):
        return result
    x = np.asarray(result, np.float64)
    figures = np.linalg.norm(x.ravel()), *normal(3, x.size, seed=0, dtype=float) @ x.ravel()
    return [list(x.shape), [float(f"{figure:.7g}") for figure in figures]]


def digests(case, lib):
    np.random.seed(3)
    return [digest(result) for result in case(lib)]
