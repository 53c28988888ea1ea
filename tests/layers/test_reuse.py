import copy

import numpy as np
import pytest

import fastseq
from fastseq import Reuse, Sequential
from tests.helpers import assert_close, normal
from tests.layers.own_parts import Linear

MAKERS = {
    "block": lambda: fastseq.EncoderBlock.create(4, 2, 6, dropout=0),
    "lstm": lambda: fastseq.TimeLSTM(normal(4, 16), normal(4, 16), normal(16)),
    "own": lambda: Sequential(Linear(normal(4, 4), normal(4)), fastseq.Sigmoid()),
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_its_gradients_are_the_sums_of_those_of_copies(name, recompute, either_backend):
    layer = MAKERS[name]()
    copies = [copy.deepcopy(layer) for _ in range(3)]
    shared, apart = fastseq.Stack([Reuse(layer) for _ in copies]), fastseq.Stack(copies)
    shared.recompute = recompute
    assert len(shared.params) == len(layer.params)
    for _ in range(2):  # the second pass must overwrite
        xs, douts = normal(2, 3, 4), normal(2, 3, 4)
        assert_close(shared.forward(xs, [3, 2]), apart.forward(xs, [3, 2]))
        assert_close(shared.backward(douts), apart.backward(douts))
        for grad, *parts in zip(shared.grads, *(each.grads for each in copies), strict=True):
            assert_close(grad, sum(parts))


def test_uses_may_go_back_in_any_order_and_again():
    layer = Linear(normal(4, 4), normal(4))
    first, second = Reuse(layer), Reuse(layer)
    x, y, dout = normal(2, 4), normal(2, 4), normal(2, 4)
    first.forward(x)
    second.forward(y)
    for uses in (first, second), (second, first):
        for use in uses:
            use.backward(dout)
        assert_close(layer.grads[0], (x + y).T @ dout)
    first.forward(x)
    first.backward(dout)
    assert_close(layer.grads[0], x.T @ dout)


def test_a_use_without_one_is_refused():
    layer = fastseq.Affine(normal(4, 4))
    for model in Sequential(Reuse(layer), layer), Sequential(layer, Reuse(layer)):
        with pytest.raises(ValueError, match="give each use its own Reuse"):
            model.forward(np.ones((2, 4)))
    use = Reuse(layer)
    use.forward(layer.forward(np.ones((2, 4))))
    with pytest.raises(RuntimeError, match="its own Reuse"):
        layer.backward(use.backward(np.ones((2, 4))))


def test_parts_may_be_shared_at_any_depth():
    part = fastseq.Affine(normal(4, 4) / 2)
    inner = Sequential(Reuse(part), fastseq.Tanh(), Reuse(part))
    t5 = fastseq.T5(5, d_model=4, n_heads=2, head_width=2, n_layers=2, d_ff=4, dropout=0)
    for layers in (
        [Sequential(part, fastseq.Tanh()), Sequential(part, fastseq.Sigmoid())],
        [Sequential(part, fastseq.Tanh()), part],
        [inner, inner, part],
        [t5.encoder, t5.encoder],
    ):
        fastseq.check_gradients(fastseq.Stack(list(map(Reuse, layers))), normal(2, 3, 4))
    model = Sequential(Reuse(Sequential(part, fastseq.Tanh())), part)
    model.forward(normal(2, 4))
    with pytest.raises(RuntimeError, match="outside a Reuse"):
        model.backward(normal(2, 4))


def test_a_backward_whose_pass_was_overwritten_is_refused_and_what_backward_sets_is_kept():
    layer = MAKERS["lstm"]()
    first, second, later = (Reuse(layer) for _ in range(3))
    xs = normal(2, 3, 4)
    first.forward(xs)
    for use in second, later:
        use.backward(use.forward(xs))
    assert layer.dh.any()
    with pytest.raises(RuntimeError, match="overwritten"):
        first.backward(xs)
