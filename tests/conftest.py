import io
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import fastseq
from fastseq import backends
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa, precision
from fastseq.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "Agg"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs, and their children, ignore it


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on the real CuPy, and fail without a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.was_skipped = report.skipped
    return report


@pytest.fixture(autouse=True)
def restore_settings():
    threads, instruction_set = fastseq.get_num_threads(), isa.current()
    np.random.seed(0)
    with backends.using_reference(False):
        yield
    fastseq.set_num_threads(threads)
    isa.select(instruction_set)
    kernels.use_bf16(False)
    precision._chosen = None


@pytest.fixture
def compiled(request):
    """Fails the test unless it reached a kernel, or was skipped."""
    before = kernels.call_count()
    yield
    assert kernels.call_count() > before or request.node.was_skipped, "the compiled path did not run"


@pytest.fixture(params=["compiled", "reference"])
def either_backend(request):
    """Runs a float32 test on each backend, and checks which one ran."""
    before = kernels.call_count()
    with backends.using_reference(request.param == "reference"):
        yield
    assert (kernels.call_count() > before) == (request.param == "compiled")


@pytest.fixture(params=isa.available())
def each_isa(request, compiled):
    isa.select(request.param)
    assert isa.current() == request.param


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass that a model makes with a KV cache."""
    counts, usual = [], fastseq.Cache.step_over
    monkeypatch.setattr(fastseq.Cache, "step_over", lambda *given: counts.append(given[3].sum()) or usual(*given))
    return counts


@pytest.fixture
def eager_threads():
    """Python's threads take turns so often that a race shows."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("FASTSEQ_DATA"):
        pytest.skip("FASTSEQ_DATA does not name a folder of real data")
    return Path(os.environ["FASTSEQ_DATA"])


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs a command line on some input -> its exit status, output and messages"""

    def run(line, data=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return main(line.split()), *capfd.readouterr()

    return run


@pytest.fixture
def refusal(command):
    """The one line with which a command fails."""

    def run(line, data=b""):
        status, output, messages = command(line, data)
        assert (status, output, messages.count("\n")) == (1, "", 1) and messages.startswith("fastseq: error: ")
        return messages

    return run
