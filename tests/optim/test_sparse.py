"""`use_sparse_updates`."""

import copy
import pickle

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close, assert_same_bits, normal

V = 3000


def pair(kind):
    model = kind(V, 20, 2, np.arange(V))
    sparse = copy.deepcopy(model)
    fastseq.use_sparse_updates(sparse)
    return model, sparse


def passes(model, step):
    np.random.seed(step)
    model.forward(np.random.randint(-V, V, (200, 4)), np.random.randint(0, V, 200))
    model.backward()
    return fastseq.remove_duplicate(model.params, model.grads)


@pytest.mark.parametrize("kind", [fastseq.CBOW, fastseq.SkipGram])
@pytest.mark.parametrize("optimizer", [fastseq.SGD, fastseq.AdaGrad])
def test_gradients_and_rules_without_momentum_are_unchanged(kind, optimizer, either_backend):
    models = pair(kind)
    for model in models:
        own = optimizer(0.5)
        for step in range(3):
            params, grads = passes(model, step)
            fastseq.clip_grads(grads, 0.001)
            own.update(params, grads)
    assert all(0 < len(grad.rows) < V for grad in models[1].grads)
    assert_same_bits(models[1].params + models[1].grads, models[0].params + models[0].grads)


@pytest.mark.parametrize("name", ["Momentum", "RMSprop", "Adam", "AdamW"])
@pytest.mark.parametrize("threads", [1, 5])
def test_a_row_that_was_not_read_stays_as_it_is_with_its_state(name, threads, either_backend):
    fastseq.set_num_threads(threads)
    _, model = pair(fastseq.CBOW)
    optimizer = getattr(fastseq, name)(0.1)
    optimizer.update(*passes(model, 0))
    params, grads = passes(model, 1)
    dense, moved = copy.deepcopy([optimizer, params])
    before = copy.deepcopy([params, *(getattr(optimizer, state) for state in optimizer.state_names)])
    dense.update(moved, [np.array(grad) for grad in grads])
    optimizer.update(params, grads)
    whole = [moved, *(getattr(dense, state) for state in optimizer.state_names)]
    now = [params, *(getattr(optimizer, state) for state in optimizer.state_names)]
    for arrays, old, new in zip(now, before, whole, strict=True):
        for i, grad in enumerate(grads):
            assert_same_bits([arrays[i]], [np.where(grad.any(axis=1, keepdims=True), new[i], old[i])])


@pytest.mark.parametrize(
    "write",
    [
        lambda grad: grad.__iadd__(1),
        lambda grad: grad[5:].__setitem__(7, 1),
        lambda grad: grad.T.fill(1),
        lambda grad: np.add.at(grad, [9], 1),
        lambda grad: np.copyto(grad, 1),
    ],
)
def test_what_else_is_written_to_it_is_applied_and_then_cleared(write, compiled):
    models = pair(fastseq.CBOW)
    for model in models:
        params, grads = passes(model, 0)
        write(grads[0])
        fastseq.SGD(1).update(params, grads)
        passes(model, 1)
    assert_same_bits(models[1].params + models[1].grads, models[0].params + models[0].grads)


@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_write_that_it_could_not_notice_is_refused(copied, compiled):
    _, (grad, _) = passes(copied(pair(fastseq.CBOW)[1]), 0)
    for write in lambda: np.asarray(grad).fill(1), lambda: np.put(grad, 0, 1), lambda: np.fill_diagonal(grad, 1):
        with pytest.raises(ValueError, match="read-only"):
            write()


def test_an_output_over_the_table_writes_all_of_its_rows_and_a_lookup_clears_them(compiled):
    table = fastseq.Embedding(normal(9, 2))
    output = fastseq.TiedOutput(table)
    fastseq.use_sparse_updates(table)
    moved = []
    for layer, x in (table, [4]), (output, normal(1, 2)), (table, [4]):
        layer.backward(np.ones_like(layer.forward(x)))
        before = table.W.copy()
        fastseq.SGD(1).update(table.params, table.grads)
        moved.append(((before != table.W).any(axis=1).sum(), table.grads[0].any(axis=1).sum()))
    assert moved == [(1, 1), (9, 9), (1, 1)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fit_moves_only_the_rows_that_were_read_and_resumes(accumulate, tmp_path, compiled):
    def table_after(*stops, out):
        for steps in stops:
            np.random.seed(0)
            model = fastseq.Rnnlm(50, 8, 8)
            fastseq.use_sparse_updates(model)
            first = model.params[0].copy()
            plan = fastseq.TrainingPlan(max_steps=steps, accumulate=accumulate, max_grad=0.1)
            fastseq.fit(model, fastseq.AdamW(), batches, plan, out=tmp_path / out, resume=True, progress=False)
        assert (first != model.params[0]).any(axis=1).nonzero()[0].tolist() == list(range(8))
        return [model.params[0]]

    batches = [(ids, ids) for ids in np.arange(8).reshape(2, 2, 2)]
    assert_same_bits(table_after(2, 4, out="stopped"), table_after(4, out="whole"))


def test_a_tied_table_gets_all_of_its_gradient(compiled):
    models = [fastseq.BetterRnnlm(9, 4, 4, 0.0)]
    models.append(copy.deepcopy(models[0]))
    fastseq.use_sparse_updates(models[1])
    for model in models:
        fastseq.RnnlmTrainer(model, fastseq.SGD(1)).fit(np.arange(8), np.arange(1, 9), 1, 1, 2, eval_interval=None)
    assert_same_bits(models[1].params, models[0].params)


def test_a_list_in_the_books_style_and_a_copy_follow(compiled):
    class Model:
        def __init__(self):
            self.embed = fastseq.Embedding(normal(9, 2))
            self.params, self.grads = list(self.embed.params), list(self.embed.grads)

        forward = backward = print

    model = Model()
    fastseq.use_sparse_updates(model)
    assert model.grads[0] is model.embed.grads[0]
    model.embed.forward([4])
    model.embed.backward([[1, 2]])
    layer = pickle.loads(pickle.dumps(model.embed))
    layer.forward([1, 1])
    layer.backward(np.ones((2, 2)))
    assert layer.grads[0].rows.tolist() == [1]
    assert_close(layer.grads[0].sum(axis=1), 4 * np.eye(9)[1])
    with pytest.raises(ValueError, match="no Embedding"):
        fastseq.use_sparse_updates(fastseq.Affine(normal(2, 2)))
