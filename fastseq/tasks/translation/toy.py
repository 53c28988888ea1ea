"""The demo's task: translating generated English into romanised Japanese, which has a different word order."""

import copy
import statistics
import time

import numpy as np

from fastseq import backends
from fastseq.data.batches import Ragged, TokenBatches
from fastseq.generation.beam import beam_search
from fastseq.layers.modes import inferring
from fastseq.models.transformer import Transformer
from fastseq.optim.optimizers import AdamW
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan

ANIMALS = {
    "bear": "kuma",
    "bird": "tori",
    "cat": "neko",
    "dog": "inu",
    "fox": "kitsune",
    "frog": "kaeru",
    "horse": "uma",
    "monkey": "saru",
}
QUALITIES = {
    "big": "ookii",
    "small": "chiisai",
    "white": "shiroi",
    "black": "kuroi",
    "young": "wakai",
    "clever": "kashikoi",
}
VERBS = {
    "sees": "miru",
    "calls": "yobu",
    "helps": "tasukeru",
    "chases": "oikakeru",
    "draws": "kaku",
    "finds": "mitsukeru",
}
PLACES = {"garden": "niwa", "forest": "mori", "park": "kouen", "town": "machi", "field": "hatake"}
START, END = 0, 1
STEPS, BATCH_TOKENS, LEARNING_RATE = 600, 600, 0.005


def _word(words: dict[str, str]) -> tuple[str, str]:
    return list(words.items())[np.random.randint(len(words))]


def _animal() -> tuple[str, str]:
    english, japanese = zip(*[_word(QUALITIES)] * np.random.randint(2), _word(ANIMALS), strict=True)
    return f"the {' '.join(english)}", " ".join(japanese)


def sentence_pair() -> tuple[str, str]:
    (who, dare), (does, suru), (whom, nani), (place, doko) = _animal(), _word(VERBS), _animal(), _word(PLACES)
    if np.random.randint(4):
        return f"{who} {does} {whom} in the {place}", f"{dare} ga {doko} de {nani} o {suru}"
    return f"{who} {does} {whom}", f"{dare} ga {nani} o {suru}"


class Task:
    """Samples distinct sentence pairs with NumPy's global RNG, and holds a model for them."""

    def __init__(self, sampled: int = 10000, held_out: int = 300) -> None:
        pairs = list(dict.fromkeys(sentence_pair() for _ in range(sampled)))
        self.held_out, self.pairs = pairs[:held_out], pairs[held_out:]
        self.words = ["", "", *sorted({word for pair in pairs for side in pair for word in side.split()})]
        self._id_of = {word: i for i, word in enumerate(self.words)}
        sources, targets = ([self._ids(sentence) for sentence in side] for side in zip(*self.pairs, strict=True))
        self.batches = TokenBatches(sources, ([START, *ids, END] for ids in targets), BATCH_TOKENS)
        self.model = Transformer(len(self.words), d_model=64, n_heads=4, n_layers=2, d_ff=128, pre_norm=True)

    def _ids(self, sentence: str) -> list[int]:
        return [self._id_of[word] for word in sentence.split()]

    def train(self) -> None:
        plan = TrainingPlan(
            max_steps=STEPS, schedule="cosine", warmup_steps=STEPS // 10, max_grad=1.0, log_every=STEPS // 4
        )
        fit(self.model, AdamW(LEARNING_RATE, beta2=0.98), self.batches, plan)

    def translations(self) -> list[str]:
        """Translates the held-out sentences."""
        xs = Ragged("sources", (self._ids(source) for source, _ in self.held_out)).padded(np.arange(len(self.held_out)))
        with inferring(self.model):
            found = beam_search(self.model, xs, START, END, 12)
        return [" ".join(self.words[i] for i in best.ids).strip() for (best,) in found]

    def accuracy(self) -> float:
        return statistics.mean(
            found == wanted for found, (_, wanted) in zip(self.translations(), self.held_out, strict=True)
        )

    def seconds_per_step(self, reference: bool, steps: int = 20) -> float:
        """Returns the median time of a training step on one backend, measured on a copy of the model."""
        model, optimizer, times = copy.deepcopy(self.model), AdamW(LEARNING_RATE), []
        # The batch has no padding, since the reference backend is slowest on packed sentences.
        xs, ts = np.random.randint(len(self.words), size=(2, BATCH_TOKENS // 10, 10))
        with backends.using_reference(reference):
            for _ in range(steps):
                started = time.perf_counter()
                model.forward(xs, ts)
                model.backward()
                optimizer.update(model.params, model.grads)
                times.append(time.perf_counter() - started)
        return statistics.median(times)
