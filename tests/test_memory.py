"""Peak resident memory beyond the inputs, weights and their gradient arrays, in a fresh process."""

import sys

import pytest

from tests.helpers import SMOLLM, from_hub, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MEASURE = """
import re, numpy as np, fastseq
from fastseq.backends.cpu import _fastseq_kernels as kernels
normal = lambda *shape: np.random.default_rng(0).standard_normal(shape, dtype="f")
megabytes = lambda field: int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
{setup}
before = megabytes("VmRSS")
results = {passes}
assert kernels.call_count() and all(np.isfinite(result).all() for result in results)
print(megabytes("VmHWM") - before)
"""


def peak_megabytes(setup, passes):
    peak = float(run_python(MEASURE.format(setup=setup, passes=passes)).stdout)
    print(f"{peak:.0f} MB")
    return peak


def test_attention_over_16384_tokens():
    setup = "layer, (q, k, v, dout) = fastseq.ScaledDotProductAttention(), normal(4, 1, 1, 16384, 64)"
    assert peak_megabytes(setup, "layer.forward(q, k, v), *layer.backward(dout)") < 300


def test_fused_loss_over_4096_tokens_and_200000_words():
    setup = """
layer = fastseq.TimeAffineSoftmaxWithLoss(normal(128, 200000), normal(200000))
xs, ts = normal(8, 512, 128) / 10, np.random.randint(0, 200000, (8, 512))
layer.grads[0].fill(1)
"""
    assert peak_megabytes(setup, "layer.forward(xs, ts), layer.backward()") < 300


@pytest.mark.parametrize("model", ["BetterRnnlm(500, 32, 32)", "Transformer(500, d_model=32, n_layers=1, d_ff=64)"])
def test_memory_stays_flat_over_2000_steps_of_varying_shapes(model):
    setup = f"""
np.random.seed(0)
model, optimizer = fastseq.{model}, fastseq.Adam()
def train(steps):
    for _ in range(steps):
        ids = np.random.randint(0, 500, np.random.randint(2, 20, 2))
        getattr(model, "reset_state", int)(), model.forward(ids, ids), model.backward()
        optimizer.update(*fastseq.remove_duplicate(model.params, model.grads))
    return model.params
train(300)
"""
    assert peak_megabytes(setup, "train(2000)") < 3


def test_bert_base_under_no_backward():
    setup = """
model = fastseq.Bert(30522, head="none", init_std=0)
for param in model.params:
    param.fill(0.01)  # or its pages would not be resident yet
ids = np.random.randint(0, 30522, (4, 512))
"""
    assert peak_megabytes(setup, "[fastseq.no_backward()(model.encode)(ids, ids > 100)]") < 120


def test_loading_a_checkpoint_in_bfloat16():
    setup = "fastseq.from_pretrained"
    weights = 134_515_008 * 4 / 1e6
    assert (
        weights
        < peak_megabytes(setup, f"[fastseq.from_pretrained({from_hub(SMOLLM)!r}).predict([[1]])]")
        < 1.25 * weights
    )


def test_an_lstm_scores_only_the_last_step_of_256_prompts():
    setup = "model, prompts = fastseq.Rnnlm(20000, 64, 64), np.random.randint(20000, size=(256, 128))"
    assert peak_megabytes(setup, "fastseq.sample(model, prompts, 2)") < 200


def test_a_frozen_output_keeps_no_scores():
    setup = """
layer = fastseq.TimeAffineSoftmaxWithLoss(normal(300, 50000), None)
layer.freeze()
xs, ts = normal(4, 256, 300) / 10, np.random.randint(0, 50000, (4, 256))
"""
    assert peak_megabytes(setup, "layer.forward(xs, ts), layer.backward()") < 50


def test_lora_keeps_less_than_full_training_and_recomputing_far_less():
    setup = """
model = fastseq.Llama(50, d_model=128, n_heads=2, n_layers=16, d_ff=384)
ids = np.random.randint(50, size=(8, 256))
{}
"""
    passes = "[model.forward(ids, ids), model.backward() or 0]"
    changes = "", "fastseq.add_lora(model)", "fastseq.add_lora(model); model.stack.recompute = True"
    full, lora, recomputed = (peak_megabytes(setup.format(change), passes) for change in changes)
    assert lora < 0.8 * full and recomputed < 0.3 * full
