"""Peak resident memory of a whole process that loads a model and takes two LoRA steps on one row. For Linux.

python -m tools.lora_memory
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import fastseq
from benchmarks.worker import peak_megabytes

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = 32000  # both models have at least as many


def save_a_billion_weights(folder: str) -> None:
    """Random ones, in the shape of TinyLlama 1.1B."""
    model = fastseq.Llama(WORDS, d_model=2048, n_heads=32, n_kv_heads=4, n_layers=22, d_ff=5632, tied=False)
    model.save_pretrained(folder)


def report_steps(title: str, name: str, weights: str, tokens: int, recompute: bool) -> None:
    model = fastseq.from_pretrained(name, weights=weights)
    np.random.seed(0)
    fastseq.add_lora(model)
    model.stack.recompute = recompute
    optimizer = fastseq.AdamW(1e-4)
    ids = np.random.default_rng(0).integers(WORDS, size=(1, tokens + 1))
    for _ in range(2):
        began = time.perf_counter()
        loss = model.forward(ids[:, :-1], ids[:, 1:])
        model.backward()
        optimizer.update(*model.trainable())
        seconds = time.perf_counter() - began
    work = f"{title}, {weights}, {tokens} tokens, {recompute=}"
    print(f"{work}: {peak_megabytes():.0f} MB, {seconds:.1f} s a step, loss {loss:.2f}", flush=True)


def in_a_new_process(function: Callable[..., None], *args: Any) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, args)


def main() -> None:
    in_a_new_process(report_steps, "SmolLM2", SMALL_MODEL, "float32", 4096, True)
    with tempfile.TemporaryDirectory() as folder:
        in_a_new_process(save_a_billion_weights, folder)
        for recompute in False, True:
            in_a_new_process(report_steps, "Llama 1.1B", folder, "int8", 512, recompute)


if __name__ == "__main__":
    main()
