import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastseq
from fastseq.backends import cpu
from fastseq.backends.cpu import _fastseq_kernels as kernels
from tests.helpers import normal
from tests.layers.arbitrary import check
from tests.layers.catalog import EXAMPLES


@pytest.mark.parametrize("name", EXAMPLES)
def test_any_input_gives_the_references_result_or_a_clear_error(name):
    endings, calls = set(), kernels.call_count()

    @settings(max_examples=40)
    @given(st.randoms(use_true_random=True))
    def run(choose):
        endings.add(check(name, choose))

    run()
    assert "equal" in endings and kernels.call_count() > calls


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda y: y * np.float32(1.001), AssertionError), (lambda y: y.reshape(-7, -7), ValueError)]
)
def test_a_wrong_result_and_an_unclear_error_are_noticed(monkeypatch, fault, error):
    sound = cpu.affine_forward
    monkeypatch.setattr(cpu, "affine_forward", lambda *arguments: fault(sound(*arguments)))
    with pytest.raises(error):
        for seed in range(20):
            check("TimeAffine", random.Random(seed))


def test_a_norm_over_one_value_passes_no_gradient(each_isa):
    layer = fastseq.LayerNorm(normal(1), normal(1))
    layer.forward(normal(50, 1))
    assert not layer.backward(normal(50, 1)).any()
