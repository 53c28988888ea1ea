import time

import numpy as np

from fastseq import backends
from fastseq.backends.cpu import isa, threads
from fastseq.book import toy_stories


def run_demo(epochs: int = 3) -> None:
    np.random.seed(0)
    task = toy_stories.Task()
    print(f"Training Rnnlm on {len(task.corpus):,} generated words, from a vocabulary of {len(task.words):,}.")
    print("It starts out knowing only how common each word is. The stories go like this:")
    print(f"  {' '.join(task.held_out[0])}\n")

    before, started = task.recall(), time.perf_counter()
    task.train(epochs)
    print(f"\nTrained in {time.perf_counter() - started:.1f} s. It finishes stories that it has not seen:")
    for story, ending in zip(task.held_out[:4], task.endings(), strict=False):
        print(f"  {' '.join(story[: -len(ending)])} [{' '.join(ending)}]")
    print(
        f"Right endings on {len(task.held_out)} such stories: {task.recall():.0%}, from {before:.0%} before training.\n"
    )

    compiled, reference = task.seconds_per_step(reference=False), task.seconds_per_step(reference=True)
    if backends.reference_only():
        print("FASTSEQ_BACKEND=reference ran the training above; the timing below uses both backends.")
    print(f"One training step, {isa.current()} kernels, threads={threads.get_num_threads()}: {compiled * 1e3:.1f} ms")
    print(f"The same step on the NumPy reference backend: {reference * 1e3:.1f} ms")
    print(f"Speed-up: {reference / compiled:.1f}x")
