"""Seconds from starting a process to its first token, for `fastseq generate` and for a script on `transformers`.

python -m benchmarks.cold_start [MODEL]
"""

import statistics
import subprocess
import sys
import time

PROMPT = "Once upon a time"
ROUNDS = 5
SCRIPT = """
import sys, transformers
name, prompt = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
(ids,) = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids), flush=True)
"""


def seconds_to_first_line(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode or len(line.strip()) <= len(PROMPT):
        sys.exit(f"{command[:3]} failed, and wrote {line!r}")
    return seconds


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = [sys.executable, "-m", "fastseq", "generate", name, "--prompt", PROMPT, "--max-tokens=1", "--temperature=0"]
    commands = {"fastseq": ours, "transformers": [sys.executable, "-c", SCRIPT, name, PROMPT]}
    times: dict[str, list[float]] = {library: [] for library in commands}
    for _ in range(1 + ROUNDS):  # the first fills the caches
        for library, command in commands.items():
            times[library].append(seconds_to_first_line(command))
    own, other = (statistics.median(taken[1:]) for taken in times.values())
    print(f"fastseq {own:.2f} s, transformers {other:.2f} s: {own / other:.0%}")


if __name__ == "__main__":
    main()
