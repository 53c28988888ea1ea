"""Each task through `finetune`."""

from pathlib import Path

import numpy as np

import fastseq
from benchmarks.tasks.cases import BETA2, CASES, LR, Row, TaskJob, Trained
from fastseq.training.report import read_log


def train(job: TaskJob, steps: int, out: Path) -> Trained:
    order = np.random.default_rng([0, 0]).permutation(len(job.rows))  # of the first epoch
    rows = [job.rows[i] for i in np.argsort(order)] if job.keeps_order else job.rows
    plan = {"max_steps": steps, "schedule": "constant", "warmup_steps": 0, "log_every": 1, "checkpoint_every": 1000}
    settings = {
        "data": {"batch_size": job.batch_size, "batch_tokens": 100_000},
        "optimizer": {"lr": LR, "beta2": BETA2, "weight_decay": 0.0},
        "training": plan,
    }
    fastseq.finetune(job.start, rows, out, valid=rows[:2], settings=settings, progress=False)
    records = [record for record in read_log(out / "log.jsonl") if "loss" in record]
    return Trained([record["loss"] for record in records], [record["seconds"] for record in records])


def outputs(job: TaskJob, folder: Path, row: Row) -> np.ndarray:
    head = CASES[job.task].head
    if head == "none":
        return fastseq.Embedder.load(folder).embed([row["anchor"]])
    if head == "sequence":
        return fastseq.Classifier.load(folder).probabilities([row["text"]], row.get("text_pair") and [row["text_pair"]])
    if head == "token":
        (spans,) = fastseq.Tagger.load(folder).tag([" ".join(row["tokens"])])
        return np.array([(span.start, span.end, span.probability) for span in spans])
    return fastseq.softmax(fastseq.from_pretrained(folder, weights="float32").predict([range(5, 25)])[0])[None]
