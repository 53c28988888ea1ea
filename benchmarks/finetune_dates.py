"""Teaches SmolLM2 the book's date task with the defaults of `finetune`, and counts exact answers before and after.

python -m benchmarks.finetune_dates DATA/book/date.txt OUT [int8]
"""

import sys
import time

import fastseq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROWS, TEST_ROWS, MINUTES = 3000, 500, 10


def exact_share(generator: fastseq.TextGenerator, rows: list[dict[str, str]]) -> float:
    answers = generator.generate_batch([row["prompt"] for row in rows], 16, temperature=0)
    return sum(answer == row["completion"] for answer, row in zip(answers, rows, strict=True)) / len(rows)


def main(path: str, out: str, weights: str = "float32") -> None:
    pairs = [line.split("_") for line in fastseq.read_lines(path)]
    rows = [{"prompt": question.strip(), "completion": answer} for question, answer in pairs]
    training = rows[:TRAINING_ROWS]
    seen = {row["prompt"] for row in training}
    test = [row for row in rows[TRAINING_ROWS:] if row["prompt"] not in seen][:TEST_ROWS]
    print(f"before: {exact_share(fastseq.TextGenerator.load(MODEL), test):.1%} exact")
    began = time.perf_counter()
    settings = {"model": {"weights": weights}, "training": {"max_minutes": MINUTES}}
    fastseq.finetune(MODEL, training, out, settings=settings)
    print(f"finetune took {(time.perf_counter() - began) / 60:.1f} minutes")
    print(f"after: {exact_share(fastseq.TextGenerator.load(out), test):.1%} exact")


if __name__ == "__main__":
    main(*sys.argv[1:])
