"""Inference with each matrix laid out once."""

import contextvars

import numpy as np
import pytest

import fastseq
from fastseq.backends.cpu import packing
from tests.helpers import assert_close, assert_same_bits, normal
from tests.models.catalog import FAMILIES
from tests.models.test_common import forward


@pytest.fixture
def packs(monkeypatch):
    """The shape of each matrix that has been packed."""
    shapes, usual = [], packing.matrix
    monkeypatch.setattr(packing, "matrix", lambda W: shapes.append(W.shape) or usual(W))
    return shapes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("R", "D", "H"), [(1, 300, 999), (8, 4200, 70), (96, 130, 129), (200, 800, 301), (0, 200, 90)])
def test_a_product_is_the_same_and_packs_once(R, D, H, order, each_isa, packs):
    W, b, x = np.asarray(normal(D, H) / 30, order=order), normal(H), normal(R, D)
    layer = fastseq.FeedForward(W, b, normal(H, 3), None, "gelu")
    expected, results = layer.forward(x), []
    with fastseq.packed(layer):
        for threads in 1, 2, 5:
            fastseq.set_num_threads(threads)
            results.append(layer.forward(x))
    assert packs == [(D, H)]
    assert_close(results[0], expected)
    assert_same_bits(results[1:], results[:2])


@pytest.mark.parametrize("name", FAMILIES)
def test_every_model_gives_its_loss(name, monkeypatch, compiled):
    monkeypatch.setattr(packing, "SMALLEST", 1)
    family = FAMILIES[name]
    expected = forward(family.model(), family.batch())
    np.random.seed(0)
    with fastseq.packed(model := family.model()):
        assert_close(forward(model, family.batch()), expected)


def test_decoding_packs_a_tied_output_too(packs, compiled):
    model = fastseq.Llama(300, d_model=128, n_heads=2, n_layers=1, d_ff=128, init_std=0.2)
    expected = fastseq.sample(model, [[1], [2, 3]], 9, temperature=0)
    with fastseq.packed(model):
        assert [fastseq.sample(model, [[1], [2, 3]], 9, temperature=0) for _ in range(2)] == [expected] * 2
    assert len(packs) == 5 and (128, 300) in packs


def test_weights_cannot_change_until_it_ends(compiled, tmp_path):
    model = fastseq.Llama(300, d_model=128, n_heads=2, n_layers=1, d_ff=128)
    model.save_params(tmp_path / "w.safetensors")
    W = model.stack.blocks[0].feed_forward.down.params[0]
    changes = [
        lambda: W.fill(0),
        lambda: fastseq.SGD().update(model.params, model.grads),
        lambda: model.load_params(tmp_path / "w.safetensors"),
    ]
    with fastseq.packed(model):
        with fastseq.packed(model):
            before = model.predict([[1, 2]])
        for change in changes:
            with pytest.raises(ValueError, match="read-only"):
                change()
    W *= 50
    with fastseq.packed(model):
        assert np.abs(model.predict([[1, 2]]) - before).max() > 0.01


def test_a_view_of_a_larger_array_is_never_stale(compiled):
    whole = normal(200, 400)
    layer = fastseq.Affine(whole[:, :200])
    other_view, x = whole[:], normal(3, 200)
    with fastseq.packed(layer):
        layer.forward(x)
        other_view.fill(0)
        assert not layer.forward(x).any()


def test_the_weights_are_read_only_until_the_last_of_two_contexts_ends():
    layer = fastseq.Affine(W := normal(3, 3).T)
    first, second = (contextvars.Context() for _ in range(2))  # as in two threads
    one, other = fastseq.packed(layer), fastseq.packed(layer)
    first.run(one.__enter__), second.run(other.__enter__), first.run(one.__exit__, None, None, None)
    assert not W.flags.writeable
    second.run(other.__exit__, None, None, None)
    assert W.flags.writeable
