"""What the quick paths for plain lists and tiny arrays have to leave to the general ones."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_same_bits, normal


@pytest.mark.parametrize("container", [tuple, deque, np.array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [fastseq.SGD, fastseq.Adam])
def test_any_sequence_serves_as_a_list(container, dtype, kind):
    weights, grads = normal(2, 2, 5000).astype(dtype)
    listed, given = list(weights.copy()), container(list(weights))
    kind().update(listed, list(grads))
    kind().update(given, container(list(grads)))
    assert_same_bits(list(given), listed)


def test_a_dict_is_refused_by_name():
    with pytest.raises(TypeError, match=r"params\[0\] must be an array, not str"):
        fastseq.SGD().update({"W": normal(2)}, {"W": normal(2)})


def test_a_gradient_may_overlap_its_weight():
    both = np.arange(4.0)
    fastseq.SGD(0.5).update([both[1:]], [both[:-1]])
    assert both.tolist() == [0, 1, 1.5, 2]


def test_a_tiny_float64_product_obeys_errstate():
    layer = fastseq.Affine(np.full((2, 2), 1e200), None)
    with np.errstate(all="raise"):
        with pytest.raises(FloatingPointError):
            layer.forward(np.full((1, 2), 1e200))
        layer.forward(np.ones((1, 2)))
        with pytest.raises(FloatingPointError):
            layer.backward(np.full((1, 2), 1e200))


def test_a_trainer_does_not_compare_its_optimizers():
    @dataclass
    class Counting:
        counts: np.ndarray

        def update(self, params, grads):
            self.counts += 1

    trainer = fastseq.RnnlmTrainer(fastseq.SimpleRnnlm(5, 2, 2), None)
    for _ in range(2):
        trainer.optimizer = Counting(np.zeros(2))
        trainer.fit(np.arange(4), np.arange(4), 1, 1, 2, eval_interval=None)
        assert trainer.optimizer.counts.tolist() == [2, 2]
