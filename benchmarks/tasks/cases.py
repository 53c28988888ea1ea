"""A base model and examples for each task of `finetune`. The texts are Multi30k's, and the labels are made up."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastseq
from benchmarks.checkpoints.cases import SMOLLM
from benchmarks.worker import Job
from fastseq.models.bases.heads import set_problem_type

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 20
WARM_UP = 2  # steps that are not timed
LR, BETA2, RANK = 1e-4, 0.99, 8
CLASSES = 5
TAGS = ["O", "B-long", "I-long"]
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
Row = dict[str, Any]


class Case(NamedTuple):
    title: str
    peer: str
    batch_size: int
    texts: int  # how many sentences an example is made from
    row: Callable[[list[str], fastseq.Tokenizer], Row]
    head: str | None = None  # None for a language model
    outputs: int | None = None
    problem_type: str | None = None

    @property
    def is_grouped(self) -> bool:
        """A language model's examples have one length anyway, and an embedder's batch decides its negatives."""
        return self.head in ("sequence", "token")

    @property
    def timed_steps(self) -> int:
        return STEPS if self.head else STEPS // 2


def _tokens(sentences: list[str], tokenizer: fastseq.Tokenizer, count: int) -> str:
    return tokenizer.decode(tokenizer.encode(" ".join(sentences))[:count]).strip()


def _chat(texts: list[str], tokenizer: fastseq.Tokenizer) -> Row:
    question = {"from": "human", "value": _tokens(texts[:8], tokenizer, 40)}
    return {"conversations": [question, {"from": "gpt", "value": _tokens(texts[8:], tokenizer, 50)}]}


def _preference(texts: list[str], tokenizer: fastseq.Tokenizer) -> Row:
    chosen, rejected = (" " + _tokens(some, tokenizer, 50) for some in (texts[:8], texts[8:16]))
    return {"prompt": _tokens(texts[16:], tokenizer, 200), "chosen": chosen, "rejected": rejected}


def _tagged(texts: list[str], _: object) -> Row:
    words = " ".join(texts).split()
    is_long = [len(word) > 4 for word in words]
    return {"tokens": words, "ner_tags": [TAGS[x * (1 + y)] for x, y in zip(is_long, [0, *is_long], strict=False)]}


def _pair(texts: list[str], label: object) -> Row:
    return {"text": texts[0], "text_pair": texts[1], "label": label}


def _several(texts: list[str], _: object) -> Row:
    return {"text": " ".join(texts), "label": [int(letter in texts[0]) for letter in "bfkvy"]}


def _triple(texts: list[str], _: object) -> Row:
    return dict(zip(("anchor", "positive", "negative"), texts, strict=True))


CASES = {
    "chat": Case("Chat, SmolLM2-135M with LoRA, 4 chats", "trl", 4, 16, _chat),
    "preference": Case("DPO, SmolLM2-135M with LoRA, 2 pairs of 200 + 2 x 50 tokens", "trl", 2, 44, _preference),
    "pairs": Case(
        "Pairs of texts, MiniLM", "transformers", 32, 2, lambda x, _: _pair(x, len(x[0]) % CLASSES), "sequence", CLASSES
    ),
    "regression": Case(
        "Regression, MiniLM", "transformers", 32, 2, lambda x, _: _pair(x, len(x[0]) / 99), "sequence", 1, "regression"
    ),
    "multi-label": Case(
        "Several labels, MiniLM", "transformers", 32, 2, _several, "sequence", CLASSES, "multi_label_classification"
    ),
    "reranking": Case(
        "Reranking, MiniLM", "sentence-transformers", 32, 2, lambda x, _: _pair(x, len(x[0]) % 2), "sequence", 1
    ),
    "tagging": Case("Tagging, MiniLM", "transformers", 32, 2, _tagged, "token", len(TAGS)),
    "embedding": Case("Embeddings, MiniLM, triples", "sentence-transformers", 32, 3, _triple, "none"),
}


def _sentences(count: int, is_tiny: bool) -> list[str]:
    """They are all different, so that no batch has a duplicate."""
    if is_tiny:
        words = np.random.default_rng(0).choice(["a", "big", "dog", "walks", "over", "fifty", "bridges"], (count, 9))
        return [" ".join(some[: 5 + i % 5]) for i, some in enumerate(words)]
    lines = fastseq.read_lines(fastseq.datasets.multi30k()[0])
    return list({line.lower(): line for line in lines}.values())[:count]


def _tiny_base(case: Case, folder: Path) -> Path:
    tokenizer = fastseq.Tokenizer.train(_sentences(50, True), "bpe", 300)
    tokenizer.chat_template = TEMPLATE
    family = fastseq.Bert if case.head else fastseq.Llama
    family(len(tokenizer), d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=512).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def prepare(case: Case, folder: Path, is_tiny: bool, has_dropout: bool) -> tuple[Path, list[Row]]:
    """Saves the weights that every library starts from, and returns the examples in the order of training.

    A grouped batch has examples of about one length, so that the other libraries lose little to padding.
    """
    np.random.seed(0)
    name = _tiny_base(case, folder / "base") if is_tiny else MINILM if case.head else SMOLLM
    tokenizer = fastseq.Tokenizer.from_pretrained(name)
    model = fastseq.from_pretrained(name, head=case.head, n_classes=case.outputs)
    start = folder / "start"
    if case.head is None:
        fastseq.add_lora(model, RANK, 2 * RANK)
        fastseq.save_adapter(model, start)
    else:
        if not has_dropout:
            model.config.dropout = model.config.attention_dropout = model.config.head_dropout = 0.0
        model.labels = TAGS if case.head == "token" else None
        if case.problem_type:
            set_problem_type(model, case.problem_type, is_own=True)
        model.save_pretrained(start)
    tokenizer.save_pretrained(start)

    size = 4 if is_tiny else case.batch_size
    sentences = sorted(_sentences(STEPS * size * case.texts, is_tiny), key=lambda x: len(tokenizer.encode(x)))
    if not case.is_grouped:
        np.random.shuffle(sentences)
    batches = np.array(sentences).reshape(STEPS, size, case.texts)[np.random.permutation(STEPS)]
    rows = [case.row(texts, tokenizer) for batch in batches.tolist() for texts in batch]
    if case.problem_type == "regression":  # fastseq would standardise the labels, and the other library would not
        labels = np.array([row["label"] for row in rows])
        rows = [row | {"label": float((row["label"] - labels.mean()) / labels.std())} for row in rows]
    return start, rows


class Trained(NamedTuple):
    losses: list[float]
    ends: list[float]  # the time at which each step ended, in seconds


@dataclass
class TaskJob(Job):
    library: str
    task: str
    start: Path
    rows: list[Row]
    threads: int
    keeps_order: bool = True  # otherwise fastseq makes its own batches, which need not be grouped by length

    @property
    def batch_size(self) -> int:
        return len(self.rows) // STEPS

    def _module(self) -> Any:
        is_ours = self.library.startswith(("fastseq", "reference"))
        return importlib.import_module(f"benchmarks.tasks.with_{'fastseq' if is_ours else 'peers'}")

    def train(self, steps: int, out: Path) -> Trained:
        return self._module().train(self, steps, out)

    def outputs(self, folder: Path) -> np.ndarray:
        """Returns the probabilities, scores or vector that the model in that folder gives for one input."""
        return self._module().outputs(self, folder, self.rows[0])
