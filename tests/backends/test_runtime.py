"""The pool, the recycled memory, and what the kernels do to the process around them."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastseq
from fastseq.backends import cpu
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa
from fastseq.backends.cpu.allowance import cgroup_cores, usable_memory
from fastseq.backends.cpu.arrays import new
from tests.backends.op_cases import CASES, Arrays, recurrent
from tests.helpers import assert_same_bits, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRODUCT = """
import os, numpy as np, fastseq
W = np.random.randn(300, 300).astype("f")
product = lambda: fastseq.TimeAffine(W, W[0]).forward(W[None]).tobytes()
threads = lambda: len(os.listdir("/proc/self/task"))
"""


@linux_only
def test_importing_is_silent_and_starts_and_loads_nothing():
    done = run_python("""
        import os, sys, numpy
        before = os.listdir("/proc/self/task"), dict(os.environ)
        import fastseq
        assert (os.listdir("/proc/self/task"), dict(os.environ)) == before
        late = "threadpoolctl matplotlib cupy safetensors torch tqdm tokenizers sacrebleu pooch"
        assert not set(late.split()) & set(sys.modules)
    """)
    assert done.stdout == done.stderr == ""


@linux_only
def test_workers_start_only_for_a_job_that_is_worth_them():
    code = """
before = threads()
fastseq.TimeAffine(W[:4, :4], W[0, :4]).forward(W[None, :4, :4])
print(threads() - before)
product()
print(threads() - before)
"""
    assert run_python(PRODUCT + code, FASTSEQ_NUM_THREADS="3").stdout.split() == ["0", "2"]


@linux_only
def test_a_forked_child_gets_its_own_workers_and_the_same_answer():
    code = """
import threading
expected, running = product(), True
def keep_busy():
    while running:
        product()
threading.Thread(target=keep_busy).start()
statuses = []
for _ in range(10):
    if os.fork() == 0:
        os._exit(0 if product() == expected and threads() == 2 else 1)
    statuses.append(os.wait()[1])
running = False
print(*statuses)
"""
    assert run_python(PRODUCT + code, FASTSEQ_NUM_THREADS="2").stdout.split() == ["0"] * 10


def test_concurrent_callers_get_the_same_bits(compiled):
    def work(threads):
        fastseq.set_num_threads(threads)
        return recurrent(cpu, Arrays(np.float32), "lstm", N=9, T=5, D=40, H=300)

    expected = work(1)
    with ThreadPoolExecutor(4) as executor:
        for results in executor.map(work, [2, 3, 5, 1] * 5):
            assert_same_bits(results, expected)


def test_the_callers_subnormals_survive_every_op(each_isa):
    for case in {case.func: case for case in CASES.values()}.values():
        case(cpu, Arrays(np.float32))
        assert (np.finfo("f").smallest_normal / np.float32(2)).view(np.uint32) == 1 << 22


@pytest.mark.parametrize("imports", ["fastseq, threadpoolctl", "threadpoolctl, fastseq"])
def test_threadpoolctl_limits_the_pool(imports):
    code = f"""
        import {imports}
        with threadpoolctl.threadpool_limits(1):
            print(fastseq.get_num_threads())
        print(*(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "fastseq"))
    """
    assert run_python(code, FASTSEQ_NUM_THREADS="3").stdout.split() == ["1", "3"]


@linux_only
def test_the_default_follows_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import fastseq; fastseq.show_config()"
    assert "threads          1\n" in run_python(code).stdout


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "800000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu,cpuacct:/job", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cores(tmp_path / "membership", tmp_path) == cores


def test_a_cgroup_limits_the_memory(tmp_path):
    (tmp_path / "membership").write_text("0::/job")
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "memory.max").write_text("max")
    assert usable_memory(tmp_path / "membership", tmp_path) > 10**8
    (tmp_path / "memory.max").write_text("5000")
    assert usable_memory(tmp_path / "membership", tmp_path) == 5000


@pytest.mark.parametrize("n", [0, 257, 2.0, "2", True])
def test_a_bad_thread_count(n):
    with pytest.raises((TypeError, ValueError), match=r"^n must be"):
        fastseq.set_num_threads(n)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FASTSEQ_ISA", "avx2" if "neon" in isa.available() else "neon"),
        ("FASTSEQ_NUM_THREADS", "0"),
        ("FASTSEQ_NUM_THREADS", "many"),
        ("FASTSEQ_BACKEND", "fast"),
        ("FASTSEQ_PRECISION", "half"),
    ],
)
def test_an_impossible_setting_is_an_error(name, value):
    assert f"ValueError: {name}='{value}'" in run_python("import fastseq", check=False, **{name: value}).stderr


def test_settings_come_from_the_environment():
    code = "product(); fastseq.show_config(); print(fastseq.backends.cpu._fastseq_kernels.call_count())"
    lines = run_python(PRODUCT + code, FASTSEQ_BACKEND="reference", FASTSEQ_ISA="scalar").stdout.splitlines()
    assert (lines[1].split()[1], lines[2].split()[2], lines[-1]) == ("reference", "scalar", "0")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64"
)
@pytest.mark.parametrize(("processor", "expected"), [("Nehalem", "scalar"), ("Haswell", "avx2")])
def test_an_older_processor_gets_kernels_that_it_can_run(processor, expected):
    code = """
import numpy as np, fastseq
model, ids = fastseq.BetterRnnlm(50, 20, 20), np.ones((3, 4), int)
loss = model.forward(ids, ids); model.backward(); fastseq.Adam().update(model.params, model.grads)
print(fastseq.backends.cpu.isa.current(), round(loss, 1))
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("FASTSEQ_", "OPENBLAS_"))}
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", code]
    assert subprocess.run(command, env=env, capture_output=True, text=True).stdout.split() == [expected, "3.9"]


def test_an_unbuilt_source_folder_says_so(tmp_path):
    shutil.copytree(fastseq.__path__[0], tmp_path / "fastseq", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    done = subprocess.run([sys.executable, "-c", "import fastseq"], cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: fastseq's kernels are not built" in done.stderr


def test_a_block_is_recycled_only_after_its_last_view():
    array = new(300, 1000)
    address, view = array.ctypes.data, array[5:].T
    del array
    other = new(300, 1000)
    assert not np.shares_memory(other, view)
    del view
    assert new(300, 1000).ctypes.data == address and address % 64 == 0


def test_an_idle_block_serves_a_somewhat_smaller_request_only():
    code = """
        from fastseq.backends.cpu.arrays import new
        address = new(1_000_000).ctypes.data
        print(new(800_000).ctypes.data == address, new(500_000).ctypes.data == address)
    """
    assert run_python(code).stdout.split() == ["True", "False"]


def test_idle_memory_is_capped():
    arrays = [new(8 << 20) for _ in range(12)] + [new(100 << 20)]
    del arrays
    assert kernels.IDLE_MEMORY_CAP // 2 < kernels.idle_memory() <= kernels.IDLE_MEMORY_CAP


@linux_only
def test_blocks_take_no_more_pages_than_the_cap_counts():
    code = """
        from fastseq.backends.cpu.arrays import kernels, new
        import os
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        before, arrays = resident(), [new(1 << 18) for _ in range(100)]
        for array in arrays:
            array.fill(1)
        del arrays, array
        print((resident() - before) / kernels.idle_memory())
    """
    assert float(run_python(code).stdout) < 1.05


def test_an_impossible_allocation_is_a_memory_error():
    with pytest.raises(MemoryError):
        new(1 << 58)
