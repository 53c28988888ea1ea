"""`log_probabilities`, and the losses that objectives are built from."""

import numpy as np
import pytest

import fastseq as fs
from tests.helpers import assert_close, lively

XS = np.array([[1, 2, 3, 4, 5], [1, 2, 3, 6, 0], [7, 0, 0, 0, 0]])
TS = np.array([[-1, -1, 4, 5, 6], [-1, -1, 6, 2, -1], [-1, -1, -1, -1, -1]])
LENGTHS = np.array([5, 4, 1])
SIZES = {"d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 32}


def with_lora_on_the_output():
    fresh = fs.Fresh(16)
    model = fs.LanguageModel(fresh.table(9), fs.Residual(fresh.attention(2, True), fresh.norm()), fresh.affine(16, 9))
    fs.add_lora(model, 2, targets=["output_layer"])
    return model


@pytest.mark.parametrize("make", [lambda: fs.Llama(9, **SIZES), lambda: fs.GPT(9, **SIZES), with_lora_on_the_output])
def test_each_sequence_gets_its_own_log_probability_and_its_own_weight(make, either_backend):
    model = make()
    lively(model)
    weights = np.array([0.7, -1.3, 5.0])
    expected = [0.0] * 3
    totals = [np.zeros(grad.shape) for grad in model.trainable().grads]
    for n in 0, 1:
        count = np.sum(TS[n] >= 0)
        expected[n] = -count * model.forward(XS[n : n + 1], TS[n : n + 1], False)
        model.backward(-count * weights[n])
        totals = [total + grad for total, grad in zip(totals, model.trainable().grads, strict=True)]
    assert_close(model.log_probabilities(XS, TS, LENGTHS), expected)
    with pytest.raises(RuntimeError, match="not log_probabilities"):
        model.backward()
    model.log_probabilities(XS, TS, LENGTHS)
    model.log_probabilities_backward(weights)
    assert_close(np.concatenate([x.ravel() for x in model.trainable().grads]), np.concatenate(totals, None), 1e-4)


def test_a_shared_prompt_is_computed_once(compiled):
    model = fs.Llama(9, **SIZES)
    model.log_probabilities(XS, TS, LENGTHS)
    assert model.saved_for_backward().scored.count == LENGTHS.sum() - 3
    model.forward(XS, TS)
    with pytest.raises(RuntimeError, match="needs log_probabilities"):
        model.log_probabilities_backward(np.ones(3))


def test_the_contrastive_loss_averages_over_positives_and_skips_what_is_ignored():
    anchors, candidates = np.random.randn(3, 4), np.random.randn(4, 4)
    relevance = [[1, 1, 0, -1], [0, 0, 0, 0], [-1, -1, -1, -1]]
    logits = 3 * candidates[:3] @ anchors[0] / np.linalg.norm(candidates[:3], axis=1) / np.linalg.norm(anchors[0])
    loss = fs.ContrastiveLoss(3)
    assert_close(loss.forward(anchors, candidates, relevance), np.log(np.exp(logits).sum()) - logits[:2].mean())
    danchors, dcandidates = loss.backward()
    assert not danchors[1:].any() and not dcandidates[3].any()
    step = 1e-6 * np.random.randn(4, 4)
    change = loss.forward(anchors, candidates + step, relevance) - loss.forward(anchors, candidates - step, relevance)
    assert change == pytest.approx(2 * np.sum(step * dcandidates), 1e-5)
