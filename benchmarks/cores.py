"""How the two large models use the cores: two threads against one, and two processes at once against one alone.

python -m benchmarks.cores
"""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.worker import Worker

SECONDS_EACH, ROUNDS = 3, 3


def seconds_a_step(worker: Worker) -> float:
    deadline, seconds = time.perf_counter() + SECONDS_EACH, []
    while time.perf_counter() < deadline:
        seconds.append(worker.ask("step"))
    return statistics.mean(seconds)


def started(workload: str, threads: int) -> Worker:
    os.environ["FASTSEQ_NUM_THREADS"] = str(threads)
    worker = Worker("fastseq", workload)
    worker.ask("step")
    return worker


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in "better_rnnlm", "transformer":
        with (
            started(name, 1) as single,
            started(name, 2) as first,
            started(name, 2) as second,
            ThreadPoolExecutor() as pool,
        ):
            rounds = [
                (seconds_a_step(single), seconds_a_step(first), max(pool.map(seconds_a_step, (first, second))))
                for _ in range(ROUNDS)
            ]
        one, two, shared = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: two threads give {one / two:.2f}x one; the slower of two processes keeps {two / shared:.0%}")


if __name__ == "__main__":
    main()
