"""Milliseconds for one step of decoding SmolLM2, by the rows in the batch. The sizes take turns.

python -m benchmarks.decoding_rows
"""

import time
from contextlib import nullcontext
from typing import Any

import numpy as np

import fastseq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, ROUNDS, STEPS = range(1, 17), 5, 4


def step_times(model: Any) -> list[float]:
    times = np.empty((len(ROWS), ROUNDS, STEPS))
    decodings = [model.start_decoding(np.full((rows, 8), 100)) for rows in ROWS]
    for rows, decoding in zip(ROWS, decodings, strict=True):
        for _ in range(2):  # the prompt, and the step that is recorded
            decoding.step(np.arange(rows))
    for turn in range(ROUNDS):
        for i, rows in enumerate(ROWS):
            for step in range(STEPS):
                began = time.perf_counter()
                decodings[i].step(np.arange(rows))
                times[i, turn, step] = time.perf_counter() - began
    return list(1e3 * np.median(times, axis=(1, 2)))


def main() -> None:
    print(f"{'rows':8}", *(f"{rows:4}" for rows in ROWS))
    for kind in "float32", "packed", "int8", "int4":
        model = fastseq.from_pretrained(MODEL, weights="float32" if kind == "packed" else kind)
        with fastseq.packed(model) if kind == "packed" else nullcontext():
            times = step_times(model)
        gain = max(1 - np.divide(times[1:], times[:-1]))
        summary = f"8 rows take {times[7] / times[0]:.2f}x one; one more row saves at most {max(gain, 0):.0%}"
        print(f"{kind:8}", *(f"{ms:4.0f}" for ms in times), f" {summary}", flush=True)


if __name__ == "__main__":
    main()
