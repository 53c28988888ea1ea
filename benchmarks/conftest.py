import os

# Before NumPy loads: these would hold its BLAS to an older, slower kernel.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where test_libraries.py runs")
