"""Trains on real data with the defaults of `finetune`, and prints the result on the test set.

    python -m benchmarks.quality {tagger,transformers-tagger,embedder} FOLDER [--seed N]

For a tagger, the folder has WNUT 17 as {train,dev,test}.conll. For an embedder, it has Banking77 as {train,test}.csv.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import fastseq
from benchmarks.tasks.cases import MINILM
from fastseq.data.records import read_records

PEER_EPOCHS, PEER_LR = 6, 3e-4  # as in fastseq


def tagger(folder: Path, out: str, seed: int) -> str:
    settings = {"training": {"seed": seed}}
    tuned = fastseq.finetune(MINILM, folder / "train.conll", out, valid=folder / "dev.conll", settings=settings)
    return str(tuned.evaluate(folder / "test.conll"))


def transformers_tagger(folder: Path, out: str, seed: int) -> str:
    """It keeps the epoch with the best span F1 on the development set."""
    import torch
    import transformers
    from seqeval.metrics import f1_score

    from benchmarks.tasks.with_peers import tagged

    rows = {name: [x.fields for x in read_records(folder / f"{name}.conll")] for name in ("train", "dev", "test")}
    tags = sorted({tag for row in rows["train"] for tag in row["ner_tags"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    data = {name: [tagged(tokenizer, row, tags) for row in some] for name, some in rows.items()}

    def measure(output: transformers.EvalPrediction) -> dict[str, float]:
        pairs = list(zip(output.label_ids, output.predictions.argmax(axis=2), strict=True))
        true = [[tags[i] for i in labels[labels >= 0]] for labels, _ in pairs]
        return {"f1": f1_score(true, [[tags[i] for i in found[labels >= 0]] for labels, found in pairs])}

    torch.manual_seed(seed)
    model = transformers.AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(tags))
    options = {"num_train_epochs": PEER_EPOCHS, "learning_rate": PEER_LR, "warmup_steps": 0.06, "weight_decay": 0.01}
    options |= {"per_device_train_batch_size": 32, "train_sampling_strategy": "group_by_length", "seed": seed}
    options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "f1", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(out, use_cpu=True, bf16=True, load_best_model_at_end=True, **options)
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    trainer = transformers.Trainer(model, arguments, collator, data["train"], data["dev"], compute_metrics=measure)
    trainer.train()
    return f"span F1 {trainer.evaluate(data['test'])['eval_f1']:.2%}"


def nearest_mean_accuracy(model: fastseq.Embedder, folder: Path) -> float:
    """Gives each test text the class whose training vectors have the mean that is nearest to it by cosine."""
    train, test = ([x.fields for x in read_records(folder / f"{name}.csv")] for name in ("train", "test"))
    labels = np.array([row["category"] for row in train])
    classes = np.unique(labels)
    vectors = model.embed([row["text"] for row in train])
    means = np.array([vectors[labels == label].mean(axis=0) for label in classes])
    cosines = model.embed([row["text"] for row in test]) @ means.T / np.linalg.norm(means, axis=1)
    return float(np.mean(classes[cosines.argmax(axis=1)] == [row["category"] for row in test]))


def embedder(folder: Path, out: str, seed: int) -> str:
    tuned = fastseq.finetune(MINILM, folder / "train.csv", out, task="embedding", settings={"training": {"seed": seed}})
    before, after = (nearest_mean_accuracy(model, folder) for model in (fastseq.Embedder.load(MINILM), tuned))
    return f"the nearest class mean labels {after:.2%}, and {before:.2%} before tuning"


if __name__ == "__main__":
    runs = {"tagger": tagger, "transformers-tagger": transformers_tagger, "embedder": embedder}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=runs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    fastseq.set_precision("bf16")  # as the command does
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{runs[given.run](given.folder, scratch, given.seed)}, in {time.perf_counter() - started:.0f} seconds")
