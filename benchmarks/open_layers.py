"""What a part of your own costs inside a block, and what freezing saves.

python -m benchmarks.open_layers
"""

import statistics
import time
from collections.abc import Callable

import numpy as np

import fastseq

Step = Callable[[], object]


class Gain:
    """A layer in the book's style, on NumPy."""

    def __init__(self, width: int) -> None:
        self.params = [np.ones(width, np.float32)]
        self.grads = [np.zeros(width, np.float32)]

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.x = x
        return x * self.params[0]

    def backward(self, dout: np.ndarray) -> np.ndarray:
        self.grads[0][...] = (dout * self.x).sum(axis=0)
        return dout * self.params[0]


class Timed:
    """Adds up the time that a layer spends in its own two passes."""

    def __init__(self, layer: Gain) -> None:
        self.layer = layer
        self.params = layer.params
        self.grads = layer.grads
        self.seconds = 0.0

    def _timed(self, method: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
        start = time.perf_counter()
        result = method(x)
        self.seconds += time.perf_counter() - start
        return result

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._timed(self.layer.forward, x)

    def backward(self, dout: np.ndarray) -> np.ndarray:
        return self._timed(self.layer.backward, dout)


def milliseconds_in_turns(steps: list[Step], rounds: int) -> list[float]:
    """The median of each. The first round only warms up."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(1 + rounds):
        for step, taken in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken[1:]) for taken in times]


def own_part() -> None:
    xs = np.random.randn(16, 128, 256).astype(np.float32)
    stock = fastseq.EncoderStack.create(4, 256, 4, 1024, pre_norm=True)
    mixed = fastseq.EncoderStack.create(4, 256, 4, 1024, pre_norm=True)
    mixed.replace("blocks.*.feed_forward", lambda old: fastseq.Sequential(old, Timed(Gain(256))))
    parts = [layer for layer in mixed.named_layers().values() if isinstance(layer, Timed)]
    rounds = 60
    steps = [lambda stack=stack: stack.backward(stack.forward(xs)) for stack in (stock, mixed)]
    without, with_parts = milliseconds_in_turns(steps, rounds)
    own = 1000 * sum(part.seconds for part in parts) / (1 + rounds)
    print(
        f"four stock blocks: {without:.1f} ms; with a NumPy layer in each: {with_parts:.1f} ms, {own:.1f} inside them"
    )


def training_step(model: fastseq.Bert) -> Step:
    ids = np.random.randint(model.vocab_size, size=(4, 512))
    labels = np.array([0, 1, 1, 0])
    optimizer = fastseq.AdamW(1e-5)

    def step() -> None:
        model.forward(ids, labels)
        model.backward()
        params, grads = model.trainable()
        fastseq.clip_grads(grads, 1.0)
        optimizer.update(params, grads)

    return step


def freezing() -> None:
    whole = fastseq.Bert(30522, head="sequence", n_classes=2)
    top = fastseq.Bert(30522, head="sequence", n_classes=2)
    top.freeze()
    for pattern in "stack.blocks.1[01]", "head_layer", "output_layer":
        top.unfreeze(pattern)
    whole_ms, top_ms = milliseconds_in_turns([training_step(whole), training_step(top)], 5)
    print(f"BERT-base: {whole_ms:.0f} ms; its top two blocks and head: {top_ms:.0f} ms, or {top_ms / whole_ms:.0%}")


if __name__ == "__main__":
    own_part()
    freezing()
