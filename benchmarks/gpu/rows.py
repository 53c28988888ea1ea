"""The workloads that are timed on a GPU, and the speed-ups that fastseq aims for."""

from typing import NamedTuple

OURS = "fastseq"


class Row(NamedTuple):
    title: str
    aims: dict[str, float]  # for each peer, its time over fastseq's
    seconds: float = 10  # for each library, which includes importing it and checking its results


ROWS = {
    "xent": Row("Softmax cross-entropy", {"torch": 1.5}),
    "embedding": Row("Embedding layer", {"torch": 1.0}),
    "attention": Row("Causal attention", {"torch": 0.8}),
    "better_rnnlm": Row("Two-layer LSTM language model", {"torch": 0.7, "book": 8.0}),
    "transformer": Row("Transformer", {"torch": 1.2}),
    "lora": Row("SmolLM2-135M, LoRA, 4x128 tokens", {"transformers": 1.2}, 20),
    "decode": Row("SmolLM2-135M generates 64 tokens", {"transformers": 3.0}, 20),
}
PEER_TITLES = {"torch": "PyTorch", "transformers": "transformers", "book": "The book's code"}


def packages_for(workload: str, library: str) -> list[str]:
    if library in (OURS, "book"):
        return ["cupy"]
    return list(dict.fromkeys(["torch", library])) + ["peft"] * (workload == "lora")
