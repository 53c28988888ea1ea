"""Decoding with a user's written-out blocks, or with subclassed norms, in turns against the built-in Llama.

python -m benchmarks.own_blocks
"""

import copy
import statistics
import time

import fastseq
from tests.layers.written_out import with_own_blocks, with_subclassed_norms

TOKENS = 64
ROUNDS = 21


def seconds(model: fastseq.LanguageModel) -> float:
    start = time.perf_counter()
    fastseq.sample(model, [[1] * 16], TOKENS, temperature=0)
    return time.perf_counter() - start


def main() -> None:
    llama = fastseq.Llama(49152, n_kv_heads=3)  # SmolLM2-135M's shape
    models = {"built in": llama}
    models["own blocks"] = with_own_blocks(copy.deepcopy(llama))
    models["subclassed norms"] = with_subclassed_norms(copy.deepcopy(llama))
    for model in models.values():
        fastseq.quantize(model, "int8")
    rounds = [{name: seconds(model) for name, model in models.items()} for _ in range(ROUNDS)]
    for name in models:
        rate = TOKENS / statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times["built in"] for times in rounds)
        print(f"{name:18} {rate:6.1f} tokens/s, in {ratio:.3f} times the built-in time")


if __name__ == "__main__":
    main()
