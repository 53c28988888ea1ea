"""The float32 arithmetic that this machine can do at best, on as many threads as fastseq uses."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fastseq

ROUNDS, TRIES = 20_000_000, 20


def peak_flops() -> float:
    with tempfile.TemporaryDirectory() as folder:
        library, flags = Path(folder, "peak.so"), ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        work = ctypes.CDLL(str(library)).multiply_and_add
    work.argtypes, work.restype, rates = [ctypes.c_long], ctypes.c_double, []
    with ThreadPoolExecutor(threads := fastseq.get_num_threads()) as pool:
        for _ in range(TRIES):
            started = time.perf_counter()
            rates.append(sum(pool.map(work, [ROUNDS] * threads)) / (time.perf_counter() - started))
    return max(rates)
