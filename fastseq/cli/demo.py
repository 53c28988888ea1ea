"""The `demo` command."""

import argparse
import time

import numpy as np

from fastseq import backends
from fastseq.backends.cpu import isa, threads
from fastseq.tasks.translation import toy


def add_demo(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=lambda _: run_demo())


def run_demo() -> None:
    np.random.seed(0)
    task = toy.Task()
    print(f"Training a Transformer on {len(task.pairs):,} generated pairs of English and Japanese, such as:")
    print("  {}\n  {}\n".format(*task.pairs[0]), flush=True)

    before, started = task.accuracy(), time.perf_counter()
    task.train()
    print(f"\nTrained in {time.perf_counter() - started:.1f} s. It translates sentences that it has not seen:")
    for (source, _), translation in zip(task.held_out[:4], task.translations(), strict=False):
        print(f"  {source}  ->  {translation}")
    print(f"Exactly right, of {len(task.held_out)} such: {task.accuracy():.0%}, from {before:.0%} before training.\n")

    compiled, reference = task.seconds_per_step(reference=False), task.seconds_per_step(reference=True)
    if backends.reference_only():
        print("FASTSEQ_BACKEND=reference ran the training above; the timing below uses both backends.")
    print(f"One training step, {isa.current()} kernels, threads={threads.get_num_threads()}: {compiled * 1e3:.1f} ms")
    print(f"The same step on the NumPy reference backend: {reference * 1e3:.1f} ms")
    print(f"Speed-up: {reference / compiled:.1f}x")
