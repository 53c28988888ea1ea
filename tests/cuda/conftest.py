"""These tests run on the stand-in for CuPy, or with --gpu on the real one."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from fastseq.backends.devices import usable_cupy
from tests.helpers import ROOT

STAND_IN = Path(__file__).with_name("stand_in")


@pytest.fixture(scope="session")
def chosen_cupy(pytestconfig, tmp_path_factory):
    """-> the module, and the environment in which other processes get it too"""
    if pytestconfig.getoption("gpu"):
        return usable_cupy(), {}
    if sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++")):
        pytest.skip("the stand-in for CuPy needs Linux and a C++ compiler")
    path = os.pathsep.join(map(str, [STAND_IN, ROOT]))
    env = {"PYTHONPATH": path, "CUPY_CACHE_DIR": str(tmp_path_factory.mktemp("kernels"))}
    return importlib.import_module("tests.cuda.stand_in.cupy"), env


@pytest.fixture
def cupy(chosen_cupy, monkeypatch):
    module, env = chosen_cupy
    monkeypatch.setitem(sys.modules, "cupy", module)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return module


@pytest.fixture
def launcher(cupy):
    return importlib.import_module("fastseq.backends.cuda.launcher")


@pytest.fixture
def launched(launcher, monkeypatch, request):
    """The names of the kernels that have run. Fails the test unless one did, or it was skipped."""
    names, find = [], launcher._kernel
    monkeypatch.setattr(launcher, "_kernel", lambda name: names.append(name) or find(name))
    yield names
    assert names or request.node.was_skipped, "no CUDA kernel ran"


@pytest.fixture
def counts(cupy, pytestconfig):
    if pytestconfig.getoption("gpu"):
        pytest.skip("only the stand-in counts waits")
    return cupy._counts
