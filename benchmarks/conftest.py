import os

# Before NumPy loads: these would hold its BLAS to an older, slower kernel.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where test_libraries.py runs")


def pytest_benchmark_update_json(output_json):
    from benchmarks.peak import peak_flops
    from fastseq.config import isa, processor_name, threads

    facts = {"processor": processor_name(), "isa": isa.current(), "threads": threads.get_num_threads()}
    output_json["machine_info"]["fastseq"] = facts | {"flops": peak_flops()}
