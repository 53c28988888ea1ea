"""Greedy decoding of one prompt with distilgpt2 in float32, in fastseq, CTranslate2 and `transformers`.

    python -m benchmarks.gpt2_decoding

Each runs in a process of its own, on as many threads as fastseq, in turns. All must write the same tokens.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import fastseq

MODEL, PROMPT, TOKENS = "distilbert/distilgpt2", "The history of the city begins with", 64
LIBRARIES, ROUNDS, REPEATS = ("fastseq", "ctranslate2", "transformers"), 3, 5


def decoder(library: str, converted: str) -> Callable[[], list[int]]:
    tokenizer, threads = fastseq.Tokenizer.from_pretrained(MODEL), fastseq.get_num_threads()
    ids = tokenizer.encode(PROMPT)
    if library == "fastseq":
        model = fastseq.GPT.from_pretrained(MODEL)
        return lambda: fastseq.sample(model, [ids], TOKENS, temperature=0)[0]
    if library == "ctranslate2":
        import ctranslate2

        generator = ctranslate2.Generator(converted, compute_type="float32", intra_threads=threads)
        start, options = [tokenizer._inner.id_to_token(i) for i in ids], {"include_prompt_in_result": False}
        return lambda: generator.generate_batch([start], max_length=TOKENS, **options)[0].sequences_ids[0]
    import torch
    import transformers

    torch.set_num_threads(threads)
    other = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    return lambda: other.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)[0, len(ids) :].tolist()


def measure(library: str, converted: str) -> None:
    decode, seconds = decoder(library, converted), []
    ids = decode()
    for _ in range(REPEATS):
        started = time.perf_counter()
        decode()
        seconds.append(time.perf_counter() - started)
    print(json.dumps([ids, seconds]))


def main() -> None:
    from ctranslate2.converters import TransformersConverter

    times: dict[str, list[float]] = {library: [] for library in LIBRARIES}
    texts = set()
    with tempfile.TemporaryDirectory() as converted:
        TransformersConverter(MODEL).convert(converted, force=True)
        for library in LIBRARIES * ROUNDS:
            command = [sys.executable, "-m", __spec__.name, library, converted]
            ids, seconds = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            texts.add(tuple(ids))
            times[library] += seconds
    if len(texts) != 1 or len(texts.pop()) != TOKENS:
        raise SystemExit(f"the libraries did not write the same {TOKENS} tokens")
    for library, seconds in times.items():
        print(f"{library:13} {TOKENS / statistics.median(seconds):6.1f} tokens/s")


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
