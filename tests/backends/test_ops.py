import inspect

import numpy as np
import pytest

import fastseq
from fastseq.backends import cpu, doubles, reference
from fastseq.backends.assembly import own_ops
from fastseq.backends.contract import OPS, Backend
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import affine_loss as cpu_loss
from fastseq.backends.cpu import isa
from tests.backends.op_cases import (
    CASES,
    Arrays,
    affine_log_probs,
    affine_loss,
    empty,
    is_left_to_reference,
    packed_attention,
)
from tests.helpers import assert_close, assert_same_bits

IN_DOUBLES = "affine", "loss", "activations", "updates"


def assert_all_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert isinstance(result, float) or result.dtype == np.float32
        assert_close(result, wanted)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_instruction_set_matches_float64_with_the_same_bits_at_any_thread_count(case):
    expected = case(reference, Arrays(np.float64))
    assert_all_close(case(reference, Arrays(np.float32)), expected)
    if case.func.__name__ in IN_DOUBLES:
        for result, wanted in zip(case(doubles, Arrays(np.float64)), expected, strict=True):
            assert_close(result, wanted, 1e-12)
    for name in isa.available():
        isa.select(name)
        runs, calls = [], kernels.call_count()
        for threads in (1, 2, 5, 16, 64) if name == isa.available()[-1] else (1, 2, 5):
            fastseq.set_num_threads(threads)
            runs.append(case(cpu, Arrays(np.float32)))
        assert kernels.call_count() > calls or case.func is empty or is_left_to_reference(case, "cpu")
        assert_all_close(runs[0], expected)
        for run in runs[1:]:
            assert_same_bits(run, runs[0])


@pytest.mark.parametrize("options", [{}, {"kv_heads": 2, "L": 200}])
def test_attention_large_enough_to_prefetch_its_next_block(compiled, options):
    lengths = {"query_lengths": [3, 0, 200, 1, 70, 0], "key_lengths": [3, 2, 140, 9, 0, 5], "N": 5, "heads": 4, "d": 70}
    results = packed_attention(cpu, Arrays(np.float32), **lengths, **options)
    assert_all_close(results, packed_attention(reference, Arrays(np.float64), **lengths, **options))


def test_tiny_arrays_of_float64_do_not_reach_the_reference(monkeypatch):
    assert set(IN_DOUBLES) <= {case.func.__name__ for case in CASES.values()}
    for name in own_ops(doubles.__name__):
        monkeypatch.delattr(reference, name)
    model = fastseq.Sequential(fastseq.Affine(np.ones((2, 3)), np.zeros(3)), fastseq.Sigmoid())
    loss = fastseq.SoftmaxWithLoss()
    assert loss.forward(model.forward(np.ones((4, 2))), [0, 0, 0, 1]) == pytest.approx(np.log(3))
    model.backward(loss.backward())
    fastseq.SGD(1).update(model.params, model.grads)
    assert model.params[1].argsort().tolist() == [2, 1, 0]


def test_the_table_reaches_every_op():
    used = set()

    class Spy:
        def __getattr__(self, name):
            used.add(name)
            return getattr(reference, name)

    for case in {case.func: case for case in reversed(CASES.values())}.values():
        case(Spy(), Arrays(np.float64))
    assert used == set(OPS)


@pytest.mark.parametrize("backend", [reference, cpu])
@pytest.mark.parametrize("op", OPS)
def test_signatures_agree_with_the_contract(backend, op):
    wanted = list(inspect.signature(getattr(Backend, op)).parameters.values())[1:]
    assert list(inspect.signature(getattr(backend, op)).parameters.values()) == wanted


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows_per_block", [0, 1, 7, 20])
@pytest.mark.parametrize("V", [301, 2500])
@pytest.mark.parametrize("frozen", ["", "W", "b"])
def test_fused_loss_past_its_cap_works_in_blocks(monkeypatch, each_isa, order, rows_per_block, V, frozen):
    monkeypatch.setattr(cpu_loss, "KEPT_LOGITS_BYTES", 1000)
    monkeypatch.setattr(cpu_loss, "BLOCK_BYTES", rows_per_block * 4 * V)
    monkeypatch.setattr(cpu_loss, "TILED_FEWEST_ROWS", 1)
    sizes = {"R": 60, "D": 33, "V": V, "smoothing": 0.1, "ignored": 0.2, "order": order, "frozen": frozen}
    calls = kernels.call_count()
    results = affine_loss(cpu, Arrays(np.float32), **sizes)
    assert kernels.call_count() - calls > 8
    assert_all_close(results, affine_loss(reference, Arrays(np.float64), **sizes))
    sizes = {"R": 60, "D": 33, "V": V, "order": order, "frozen": frozen}
    results = affine_log_probs(cpu, Arrays(np.float32), **sizes)
    assert_all_close(results, affine_log_probs(reference, Arrays(np.float64), **sizes))
