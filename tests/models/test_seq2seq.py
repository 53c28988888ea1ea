import copy

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close

XS, TS = np.array([[1, 2, 3, 4], [4, 0, 5, 1], [2, 2, 6, 0]]), np.array([[6, 1, 2], [6, 0, -1], [6, 5, 5]])


@pytest.fixture(params=["Seq2seq", "PeekySeq2seq", "AttentionSeq2seq"])
def model(request):
    model = getattr(fastseq, request.param)(7, 3, 5)
    for param in model.params:  # lively enough to give different answers
        param[...] = np.random.standard_normal(param.shape) * (1 if param.ndim == 2 else 0.1)
    return model


def test_a_batch_generates_what_each_source_does_alone(model, either_backend):
    xs = np.random.randint(0, 7, (20, 4))
    alone = [model.generate(xs[[n]], 6, 5) for n in range(20)]
    assert len(set(map(tuple, alone))) > 1 and all(type(i) is int for i in alone[0])
    assert model.generate(xs, 6, 5) == model.generate_batch(xs, 6, 5).tolist() == alone
    assert [model.generate_batch(xs[:n], 6, 5).shape for n in (0, 1)] == [(0, 5), (1, 5)]


def test_each_source_may_have_its_own_start(model, compiled):
    assert model.generate(XS, [0, 3, 6], 4) == [model.generate(XS[[n]], 3 * n, 4) for n in range(3)]


def test_generation_follows_the_scores_of_forward(model, compiled):
    ids = model.generate_batch(XS, 6, 4)
    scores = model.decoder.forward(np.c_[[6] * 3, ids[:, :-1]], model.encoder.forward(XS))
    assert (scores.argmax(axis=2) == ids).all()


def test_padded_sources_change_nothing(model, either_backend):
    lengths, counts = [4, 1, 2], (TS[:, 1:] >= 0).sum(axis=1)
    loss = model.forward(XS, TS, lengths)
    model.backward()
    grads, rest = [grad.copy() for grad in model.grads], loss
    for n, share in enumerate(counts / counts.sum()):
        rest -= share * model.forward(XS[[n], : lengths[n]], TS[[n]])
        model.backward(share)
        grads = [total - grad for total, grad in zip(grads, model.grads, strict=True)]
    assert abs(rest) < 1e-5 and max(np.abs(grad).max() for grad in grads) < 1e-5
    assert model.generate(XS, 6, 5, lengths) == [model.generate(XS[[n], : lengths[n]], 6, 5) for n in range(3)]


def test_attention_weights_are_one_array_for_each_step(compiled):
    model = fastseq.AttentionSeq2seq(7, 3, 5)
    model.forward(XS, TS, [4, 1, 2])
    weights = np.array(model.decoder.attention.attention_weights)
    assert weights.shape == (2, 3, 4) and not weights[:, 1, 1:].any()
    assert_close(weights.sum(axis=2), np.ones((2, 3)))


def test_the_parts_can_be_the_callers_own(model, compiled):
    class Wrapped:
        def __init__(self, part):
            self.forward, self.backward = (lambda xs: part.forward(xs)), part.backward

    expected = model.forward(XS, TS), model.generate(XS, 6, 3)
    model.encoder = Wrapped(model.encoder)
    assert (model.forward(XS, TS), model.generate(XS, 6, 3)) == expected


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl"])
def test_a_model_is_saved_and_copied_whole(model, name, tmp_path, compiled):
    loss, other = model.forward(XS, TS), type(model)(7, 3, 5)
    model.save_params(tmp_path / name)
    other.load_params(tmp_path / name)
    assert other.forward(XS, TS) == pytest.approx(loss, rel=1e-2 if name.endswith("pkl") else 0)
    assert copy.deepcopy(model).forward(XS, TS) == loss


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forward(XS, TS[:2]), "ts has shape"),
        (lambda model: model.forward(XS, TS[:, :1]), "needs the start id and one more"),
        (lambda model: model.forward(XS[:, :0], TS), "the source has no steps"),
        (lambda model: model.generate(XS[0], 6, 3), "xs has shape"),
        (lambda model: model.generate(XS, 7, 3), "start_id holds id 7"),
        (lambda model: model.generate(XS, [6, 6], 3), "start_id has shape"),
        (lambda model: model.generate(XS, 6, -1), "sample_size must be at least 0"),
        (lambda model: model.backward(), "called before forward"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
        call(model)


@pytest.mark.parametrize("kind", [fastseq.Seq2seq, fastseq.PeekySeq2seq, fastseq.AttentionSeq2seq])
def test_minus_ones_at_either_end_of_a_source_are_padding(kind, compiled):
    model, ts = kind(10, 4, 5), [[1, 2, 3]] * 2
    assert model.forward([[2, 3, -1, -1], [4, -1, 5, 6]], ts) == model.forward([[2, 3, 0, 0], [4, 9, 5, 6]], ts, [2, 4])
    assert model.forward([[-1, -1, 3, 2], [-1, 6, 5, 4]], ts) == model.forward([[3, 2, 0, 0], [6, 5, 4, 0]], ts, [2, 3])


@pytest.mark.parametrize("kind", ["Seq2seq", "AttentionSeq2seq", "RnnlmGen", "BetterRnnlmGen"])
def test_weights_of_nan_generate_nothing(kind, compiled):
    model = getattr(fastseq, kind)(7, 4, 4)
    model.params[-1][...] = np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        model.generate(XS, 0, 3) if "Seq" in kind else model.generate(0)
