"""bfloat16 products: on the scalar kernels, which imitate the instruction, and on AVX-512 BF16 where there is that."""

import numpy as np
import pytest

import fastseq
from fastseq.backends import cpu, reference
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa, precision
from fastseq.weights.rounding import compressed
from tests.backends.op_cases import CELLS, DRAW, Arrays, affine, affine_loss, attention, feed_forward, recurrent
from tests.helpers import assert_close, assert_same_bits, normal, run_python


@pytest.fixture(params=["scalar", "avx512"])
def bf16(request, compiled):
    if request.param in isa.available():
        isa.select(request.param)
        kernels.use_bf16(True)
    if not kernels.uses_bf16():
        pytest.skip("this processor has no AVX-512 BF16")


def rounded(x):
    """To 8 significant bits, ties to even."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.rint(256 * fraction) / 256, exponent)


class RoundedArrays(Arrays):
    def normal(self, *shape, **options):
        return rounded(super().normal(*shape, **options))


def at_any_thread_count(case):
    runs = [(fastseq.set_num_threads(threads), case())[1] for threads in (1, 3)]
    assert_same_bits(*runs)
    return runs[0]


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("sizes", [(48, 48, 48), (49, 67, 51), (101, 1603, 48), (50, 49, 1031), (4201, 50, 49)])
def test_a_product_is_the_float32_sum_of_rounded_operands(bf16, sizes, orders):
    y, dx, dW, db = at_any_thread_count(lambda: affine(cpu, Arrays(np.float32), *sizes, *orders))
    wanted_y, wanted_dx, wanted_dW, wanted_db = affine(reference, RoundedArrays(np.float64), *sizes, *orders)
    new, (R, D, H) = Arrays(np.float64), sizes
    *_, b = new.normal(R, D), new.normal(D, H), new.normal(H)
    assert_close(y - b, wanted_y - rounded(b))  # the bias is no operand
    assert_close(dx, wanted_dx)
    assert_close(dW, wanted_dW)
    assert_close(db, wanted_db, 1e-5 if orders[1] == "C" else 1e-2)  # a tied weight's is summed unrounded


@pytest.mark.parametrize("sizes", [(48, 48, 48), (49, 67, 51), (101, 1603, 48), (50, 49, 2531)])
def test_a_matrix_that_is_stored_in_bfloat16_is_multiplied_by_rounded_inputs(bf16, sizes):
    R, D, H = sizes
    x, W, dy = normal(R, D), normal(D, H), normal(R, H)
    stored = compressed("W", W, "bfloat16")
    y, dx = at_any_thread_count(
        lambda: [cpu.affine_forward(x, stored, None), cpu.affine_backward(x, stored, dy, None, None)]
    )
    assert_close(y, rounded(x) @ rounded(W))
    assert_close(dx, rounded(dy) @ rounded(W).T)


@pytest.mark.parametrize(("D", "H"), [(48, 48), (67, 51), (70, 2531), (4301, 64)])
def test_with_such_a_matrix_a_few_rows_are_rounded_too_and_each_gets_the_bits_that_it_has_alone(bf16, D, H):
    x, W, b = normal(64, D), normal(D, H), normal(H)
    stored = compressed("W", W, "bfloat16")
    whole = at_any_thread_count(lambda: cpu.affine_forward(x, stored, b))
    assert_close(whole, rounded(x) @ rounded(W) + b)
    for R in *range(10), 23:
        assert_same_bits(cpu.affine_forward(x[:R], stored, b), whole[:R])


def test_rounding_keeps_what_is_not_finite_and_breaks_ties_to_even(bf16):
    values = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0x7F800001], "u4")
    x = np.zeros((49, 49), np.float32)
    x[range(7), [0, 48, 24, 25, 1, 2, 30]] = values.view("f")
    y = cpu.affine_forward(x, np.ones((49, 49), np.float32), None)
    np.testing.assert_array_equal(y[:8, 0], [1, 1 + 2**-6, 1 + 2**-7, np.inf, -np.inf, np.nan, np.nan, 0])


def test_a_thin_product_stays_in_float32(bf16):
    x, W = normal(47, 100), normal(100, 100)
    assert_close(cpu.affine_forward(x, W, None), x @ W)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("N", "T", "H"), [(5, 10, 49), (100, 2, 48), (7, 7, 301)])
def test_a_recurrence_rounds_and_stays_close(bf16, cell, N, T, H, order):
    sizes = cell, N, T, 3, H, order  # the input's product is too thin to be rounded
    results = at_any_thread_count(lambda: recurrent(cpu, Arrays(np.float32), *sizes))
    expected = recurrent(reference, Arrays(np.float64), *sizes)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 2e-2)
    assert np.abs(results[0] - expected[0]).max() > 1e-4


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_an_activation_follows_a_rounded_product(bf16, activation):
    results = at_any_thread_count(lambda: feed_forward(cpu, Arrays(np.float32), 70, 49, 131, activation))
    expected = feed_forward(reference, Arrays(np.float64), 70, 49, 131, activation)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 2e-2)
    assert np.abs(results[0] - expected[0]).max() > 1e-4


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sizes", [(70, 33, 2100), (231, 130, 2090), (70, 300, 2100)])  # the last is too wide for tiles
def test_the_output_loss_rounds_and_stays_close(bf16, sizes, order):
    results = at_any_thread_count(lambda: affine_loss(cpu, Arrays(np.float32), *sizes, 0.1, order=order))
    expected = affine_loss(reference, Arrays(np.float64), *sizes, 0.1, order=order)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-2)
    assert np.abs(results[1] - expected[1]).max() > 1e-4


@pytest.mark.parametrize("sizes", [(48, 48, 50), (179, 67, 1500)])
def test_the_likeliest_outputs_come_from_rounded_operands(bf16, sizes):
    R, D, V = sizes
    x, W, b = normal(R, D), normal(V, D).T, normal(V)
    log_probs, ids = at_any_thread_count(lambda: cpu.affine_likeliest(x, W, b, 3))
    wanted_log_probs, wanted_ids = reference.affine_likeliest(rounded(x), rounded(W), b.astype(np.float64), 3)
    assert_close(log_probs, wanted_log_probs)
    assert np.array_equal(ids, wanted_ids)


@pytest.mark.parametrize(
    "options",
    [
        {"Tq": 64, "Tk": 64, "d": 32},
        {"Tq": 99, "Tk": 99, "d": 33, "dv": 67, "causal": True, "L": 99},
        {"Tq": 167, "Tk": 301, "d": 64, "heads": 4, "kv_heads": 2, "causal": True, "strided": True},
        {"Tq": 45, "Tk": 171, "d": 131, "mask": "random", "bias": True, "dropout": DRAW},
        # In these, enough queries read each key for it to be rounded beforehand.
        {"Tq": 301, "Tk": 333, "d": 33, "dv": 67, "mask": "random"},
        {"Tq": 300, "Tk": 301, "d": 64, "N": 1, "window": 131},
        {
            "Tq": 650,
            "Tk": 700,
            "d": 32,
            "query_offsets": np.array([0, 351, 650]),
            "key_offsets": np.array([0, 33, 700]),
        },
    ],
)
def test_attention_rounds_and_stays_close(bf16, options):
    results = at_any_thread_count(lambda: attention(cpu, Arrays(np.float32), **options))
    expected = attention(reference, Arrays(np.float64), **options)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 2e-2)
        assert np.abs(result - wanted).max() > 1e-4


def test_without_the_instruction_it_says_so_and_stays_in_float32(command):
    isa.select("scalar")
    with pytest.warns(UserWarning, match="stays in float32"):
        fastseq.set_precision("bf16")
    assert fastseq.get_precision() == "float32"
    assert command("generate absent/ --precision bf16")[2].startswith("bf16 needs AVX-512 BF16")
    done = run_python("import fastseq; fastseq.show_config()", FASTSEQ_PRECISION="bf16", FASTSEQ_ISA="scalar")
    assert "the kernels are scalar" in done.stderr and "float32 (available: float32)" in done.stdout


def test_the_setting_reaches_the_kernels(monkeypatch, command):
    if not precision.has_bf16():
        isa.select("scalar")
        monkeypatch.setattr(precision, "has_bf16", lambda: True)
    command("generate absent/ --precision bf16")
    assert fastseq.get_precision() == "bf16" and kernels.uses_bf16()
    fastseq.set_precision("float32")
    assert not kernels.uses_bf16()
    with pytest.raises(ValueError, match="precision must be"):
        fastseq.set_precision("fp16")
