"""What it costs to call np.dot between layers, when both thread pools want the same cores."""

import time

import numpy as np
import pytest

import fastseq
from benchmarks.workloads import Data


@pytest.mark.parametrize("library", ["np.dot", "layer", "both"])
@pytest.mark.parametrize("width", [256, 650])
@pytest.mark.parametrize("kind", ["TimeAffine", "TimeLSTM"])
def test_alternating(benchmark, kind, width, library):
    data = Data()
    xs, W = data.floats(20, 35, width), data.floats(width, width)
    weights = [W, W[0]] if kind == "TimeAffine" else data.lstm_weights(width)
    layer, rows = getattr(fastseq, kind)(*weights), xs.reshape(-1, width)
    exact = getattr(fastseq, kind)(*(w.astype(float) for w in weights)).forward(xs)
    np.testing.assert_allclose(layer.forward(xs), exact, rtol=0, atol=1e-5 * np.abs(exact).max())

    def step():
        if library != "layer":
            np.dot(rows, W)
        if library != "np.dot":
            layer.forward(xs)

    time.sleep(0.3)  # until the BLAS threads stop spinning
    benchmark.group = f"`{kind}` of width {width}"
    benchmark.pedantic(step, rounds=100, warmup_rounds=5)
    benchmark.extra_info["checked"] = True
