import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fastseq.io import hub

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
DISTILGPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

slow = pytest.mark.skipif(not os.environ.get("FASTSEQ_SLOW_TESTS"), reason="takes minutes; set FASTSEQ_SLOW_TESTS=1")


def normal(*shape, seed=None, dtype=np.float32):
    """Without a seed, from the global stream, which every test starts afresh."""
    source = np.random if seed is None else np.random.default_rng(seed)
    return np.asarray(source.standard_normal(shape)).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected value, or of 1 if that is smaller. NaN never passes."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    limit = tolerance * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, equal_nan=False)


def assert_same_bits(actual, expected):
    assert [np.asarray(x).tobytes() for x in actual] == [np.asarray(x).tobytes() for x in expected]


def run_python(code, check=True, **env):
    """Runs code in a fresh interpreter with only the given FASTSEQ_ settings."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("FASTSEQ_")}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=clean | env, capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def lively(model, spread=0.3):
    """With biases and norms away from their neutral starts."""
    for param in model.params:
        param += spread * normal(*param.shape)
    return model


def from_hub(name, file_name="model.safetensors"):
    """The name, once the model is known to be at hand."""
    try:
        hub.ModelFiles(name).get(file_name)
    except OSError as error:
        pytest.skip(str(error))
    return name
