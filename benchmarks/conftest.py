import os

# Before NumPy loads: these would hold its BLAS to an older, slower kernel.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--tiny", action="store_true", help="use tiny random models and no downloads")


def pytest_benchmark_update_machine_info(machine_info):
    from fastseq.config import isa, processor_name, threads

    machine_info["fastseq"] = {
        "processor": processor_name(),
        "isa": isa.current(),
        "threads": threads.get_num_threads(),
    }
    for varying in "hz_actual", "hz_actual_friendly", "hz_advertised", "hz_advertised_friendly":
        machine_info["cpu"].pop(varying, None)  # or two runs on one machine would count as runs on different ones


def pytest_benchmark_update_json(output_json):
    from benchmarks.peak import peak_flops

    output_json["peak_flops"] = peak_flops()
