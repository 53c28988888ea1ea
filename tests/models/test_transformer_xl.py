import math

import numpy as np
import pytest

import fastseq
from fastseq import RelativeAttention, TransformerXL
from tests.helpers import assert_close, assert_same_bits, lively, normal
from tests.models import plain_transformer as plain

SIZES = {"d_model": 12, "n_heads": 3, "n_layers": 2, "d_ff": 20, "dropout": 0.0}
TEXT = np.random.default_rng(0).integers(0, 11, (2, 90))


def looped_attention(x, memory, W, Wr, u, v, Wo, bo, n_heads):
    """The paper's equations for one sequence, a query, a head and a key at a time."""
    context, (Wq, Wk, Wv), (T, D) = np.vstack([memory, x]), np.hsplit(W, 3), x.shape
    sinusoids, mixed = plain.positions(len(context), D), np.zeros((T, D))
    for i in range(T):
        place, q = len(memory) + i, x[i] @ Wq
        for h in np.split(np.arange(D), n_heads):
            scores = [
                (q + u)[h] @ (context[j] @ Wk)[h] + (q + v)[h] @ (sinusoids[place - j] @ Wr)[h]
                for j in range(place + 1)
            ]
            mixed[i, h] = (
                np.exp(plain.log_softmax(np.array(scores) / math.sqrt(len(h)))) @ (context @ Wv)[: place + 1, h]
            )
    return mixed @ Wo + bo


def looped_model(params, ids, memories, pre_norm):
    """-> the scores, and each layer's inputs"""
    E, bias, *rest = params
    x, inputs = E[ids] * math.sqrt(E.shape[1]), []
    for i, memory in enumerate(memories):
        *attention, gamma, beta, W1, b1, W2, b2, gamma2, beta2 = rest[14 * i : 14 * i + 14]
        inputs.append(plain.norm(x, gamma, beta) if pre_norm else x)
        x = x + looped_attention(inputs[-1], memory, *attention, n_heads=3)
        x = x if pre_norm else plain.norm(x, gamma, beta)
        x = x + np.maximum((plain.norm(x, gamma2, beta2) if pre_norm else x) @ W1 + b1, 0) @ W2 + b2
        x = x if pre_norm else plain.norm(x, gamma2, beta2)
    return (plain.norm(x, *rest[-2:]) if pre_norm else x) @ E.T + bias, inputs


def test_three_queries_over_two_memory_slots_follow_a_direct_loop(either_backend):
    weights = [normal(*shape) for shape in [(4, 12), (4, 4), (4,), (4,), (4, 4), (4,)]]
    layer, xs, memory = RelativeAttention(*weights, n_heads=2, mem_len=2), normal(1, 3, 4), normal(1, 2, 4)
    layer.set_state(memory)
    out = layer.forward(xs)
    assert_close(out[0], looped_attention(xs[0], memory[0], *weights, n_heads=2))
    assert_same_bits([layer.memory], [xs[:, 1:]])

    xs[0, 2] = np.nan
    layer.set_state(memory)
    assert_close(layer.forward(xs)[0, :2], out[0, :2])


@pytest.mark.parametrize("pre_norm", [False, True])
def test_scores_and_gradients_follow_the_equations_with_the_memory_held_still(pre_norm, either_backend):
    model = lively(TransformerXL(11, **SIZES, mem_len=3, pre_norm=pre_norm))
    params, (text,) = [param.astype(np.float64) for param in model.params], TEXT[:1]
    scores, inputs = looped_model(params, text[:5], [np.empty((0, 12))] * 2, pre_norm)
    assert_close(model.predict([text[:5]])[0], scores)

    def loss_of(params):
        logs = plain.log_softmax(looped_model(params, text[5:9], [x[-3:] for x in inputs], pre_norm)[0])
        return -logs[np.arange(4), text[6:10]].mean()

    assert_close(model.forward([text[5:9]], [text[6:10]]), loss_of(params))
    model.backward()
    for i, grad in enumerate(model.grads):
        direction = normal(*grad.shape, dtype=np.float64)
        up, down = (loss_of([*params[:i], params[i] + h * direction, *params[i + 1 :]]) for h in (1e-7, -1e-7))
        assert_close(np.sum(grad * direction), (up - down) / 2e-7, 1e-4)


@pytest.mark.parametrize("cuts", [[1, 2, 3], [7, 80], range(1, 90)])
def test_segments_with_memory_for_all_of_it_equal_the_whole_text(cuts, either_backend):
    model = lively(TransformerXL(11, **SIZES, mem_len=4))
    whole = model.predict(TEXT)
    model.reset_state()
    model.mem_len = 90
    assert_close(np.concatenate([model.predict(part) for part in np.hsplit(TEXT, cuts)], axis=1), whole)


def test_a_refused_batch_leaves_the_memory_alone():
    model = TransformerXL(11, **SIZES, mem_len=4)
    model.predict(TEXT)
    before = model.get_state()
    for xs, ts, message in [
        (TEXT[:1], TEXT[:1], "reset_state"),
        (TEXT, TEXT + 1, "label 11"),
        (TEXT - 1, TEXT, "id -1"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            model.forward(xs, ts)
    assert_same_bits(model.get_state(), before)
    with pytest.raises(ValueError, match="takes no lengths"):
        model.stack.forward(normal(2, 3, 12), [1, 3])


def test_with_the_books_trainer_memory_reaches_across_segments(compiled):
    words = np.random.randint(0, 4, 4000)
    corpus = np.stack([words, np.full(4000, 4), np.full(4000, 5), words + 6], axis=1).ravel()  # 3 steps back decides
    model = TransformerXL(10, d_model=32, n_heads=2, n_layers=1, d_ff=32, mem_len=4, dropout=0.0, init_std=0.1)
    trainer = fastseq.RnnlmTrainer(model, fastseq.Adam(0.003))
    trainer.fit(corpus[:-1], corpus[1:], max_epoch=2, batch_size=20, time_size=2, max_grad=1.0, eval_interval=1000)
    perplexities = []
    for model.mem_len in 4, 0:
        model.reset_state()
        perplexities.append(fastseq.eval_perplexity(model, corpus[:2001], 10, 2))
    assert perplexities[0] < 1.1 * 4**0.25 and perplexities[1] > 0.95 * 4**0.5
