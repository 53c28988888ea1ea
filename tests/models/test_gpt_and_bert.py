import copy

import numpy as np
import pytest

import fastseq
from fastseq import GPT, Bert
from tests.helpers import assert_close, assert_same_bits, lively, normal

SIZES = {"d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 24, "max_len": 8}
IDS, LENGTHS = np.array([[1, 2, 3, 4, 10], [4, 0, -7, 99, 3], [2, 2, 6, 0, 5]]), np.array([5, 2, 4])
REAL = np.arange(5) < LENGTHS[:, None]


def assert_gradients(model, loss_of):
    """Along the gradient itself, where float32 can measure the slope. Dropout is the same each time."""

    def seeded_loss():
        np.random.seed(1)
        return loss_of()

    seeded_loss()
    model.backward()
    for param, grad in zip(model.params, [grad.copy() for grad in model.grads], strict=True):
        before, slope, losses = param.copy(), np.linalg.norm(grad), []
        for h in 0.004, -0.004:
            param[...] = before + h * grad / slope
            losses.append(seeded_loss())
        param[...] = before
        assert (losses[0] - losses[1]) / 0.008 == pytest.approx(slope, rel=0.01, abs=2e-4)


def test_gpt_padding_has_no_effect(either_backend):
    model = lively(GPT(11, **SIZES))
    for row, ids, length in zip(model.predict(IDS, LENGTHS), IDS, LENGTHS, strict=True):
        assert_close(row[:length], model.predict([ids[:length]])[0])
    model = lively(GPT(11, **SIZES, attention_dropout=0.1))
    assert_gradients(model, lambda: model.forward(IDS, np.where(IDS == 2, -1, IDS), lengths=LENGTHS))


@pytest.mark.parametrize(("head", "classes"), [("masked", None), ("token", 11), ("sequence", 11)])
def test_each_bert_head_has_the_gradients_of_its_loss(head, classes, either_backend):
    model = lively(Bert(11, **SIZES, head=head, n_classes=classes))
    labels = IDS[:, 0] if head == "sequence" else np.where(IDS == 2, -1, IDS)
    assert_gradients(model, lambda: model.forward(IDS, labels, REAL, IDS % 2))


def test_bert_padding_keeps_each_tokens_position_and_has_no_effect(either_backend):
    model, mask = lively(Bert(11, **SIZES)), np.array([[0, 1, 0, 1, 1]])
    hs = model.encode([[9, 2, -5, 4, 1]], mask)
    assert_same_bits([hs], [model.encode([[0, 2, 77, 4, 1]], mask == 1)])
    assert not hs[mask == 0].any() and not np.allclose(hs[0, [1, 3, 4]], model.encode([[2, 4, 1]])[0], atol=0.01)


def test_a_loss_of_ones_own_reaches_the_encoder_and_not_the_head(compiled):
    model, dhs = lively(Bert(11, **SIZES)), normal(3, 5, 16)
    model.forward(IDS, IDS, REAL)
    model.backward()
    model.encode(IDS, REAL)
    model.encode_backward(dhs)
    assert not any(grad.any() for grad in [model.grads[1], *model.grads[-4:]])
    before, slope = np.sum(model.encode(IDS, REAL) * dhs), np.linalg.norm(model.grads[0])
    model.params[0] += 1e-3 * model.grads[0] / slope
    assert (np.sum(model.encode(IDS, REAL) * dhs) - before) / 1e-3 == pytest.approx(slope, rel=0.02)


def test_gpt_learns_with_the_books_trainer(compiled):
    corpus, model = np.arange(3000) % 7, GPT(7, **SIZES)
    fastseq.RnnlmTrainer(model, fastseq.Adam(0.01)).fit(corpus[:-1], corpus[1:], 3, 10, 8, eval_interval=1000)
    model.reset_state()
    assert fastseq.eval_perplexity(copy.deepcopy(model), corpus, 10, 8) < 1.05


def test_bert_learns_masked_tokens_from_scratch(compiled):
    ids = np.random.randint(0, 6, (64, 1)) + np.zeros(8, int)  # any other token gives the masked one away
    model = Bert(7, **SIZES, dropout=0.0)
    plan = fastseq.TrainingPlan(max_steps=150, warmup_steps=20)
    fastseq.fit(model, fastseq.AdamW(0.01), lambda n: [fastseq.mask_tokens(ids, 6, 7, seed=n)], plan, progress=False)
    assert model.predict([[3, 3, 6, 3, 3, 3, 3, 3], [5] * 7 + [6]]).argmax(axis=2).tolist() == [[3] * 8, [5] * 8]


def test_masking_keeps_berts_proportions():
    ids = np.random.randint(0, 1000, (400, 500))
    inputs, labels = fastseq.mask_tokens(ids, 1000, 1001, skip_ids=[3, 4])
    chosen = labels >= 0
    assert (labels[chosen] == ids[chosen]).all() and (inputs[~chosen] == ids[~chosen]).all()
    assert not chosen[np.isin(ids, [3, 4])].any()
    shares = chosen.mean(), np.mean(inputs[chosen] == 1000), np.mean(inputs[chosen] == ids[chosen])
    assert shares == pytest.approx((0.15, 0.8, 0.1), abs=0.01)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GPT(11, **SIZES).predict(np.ones((1, 9), int)), ValueError, "max_len is 8"),
        (lambda: GPT(11, **SIZES).predict(IDS), IndexError, "xs holds id -7"),
        (lambda: GPT(11, **SIZES).backward(), RuntimeError, "needs forward"),
        (lambda: Bert(11, **SIZES).encode(np.ones((1, 9), int)), ValueError, "max_len"),
        (lambda: Bert(11, **SIZES).encode(IDS, REAL * 1.0), ValueError, "mask must hold"),
        (lambda: Bert(11, **SIZES).encode(IDS, REAL, IDS), IndexError, "type_ids holds"),
        (lambda: Bert(11, **SIZES, head="none").predict(IDS, REAL), ValueError, "no head"),
        (lambda: Bert(11, **SIZES, head="token"), ValueError, "n_classes"),
        (lambda: Bert(11, **SIZES, head="sequence", n_classes=2).predict([[1]], [[0]]), ValueError, "no token"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
