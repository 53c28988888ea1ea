import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.book.batches import batch_positions, count_batches
from fastseq.optim.gradients import checked_max_norm, clip_grads, remove_duplicate


def train_step(model: Any, optimizer: Any, xs: Array, ts: Array, max_grad: float | None) -> float:
    """One update; returns the loss before it."""
    loss = model.forward(xs, ts)
    model.backward()
    params, grads = remove_duplicate(model.params, model.grads)
    if max_grad is not None:
        clip_grads(grads, max_grad)
    optimizer.update(params, grads)
    return float(loss)


class RnnlmTrainer:
    """Trains a language model by truncated backpropagation through time."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        self.time_idx = 0
        self.ppl_list: list[float] = []
        self.eval_interval: int | None = None
        self.current_epoch = 0

    def get_batch(self, x: ArrayLike, t: ArrayLike, batch_size: int, time_size: int) -> tuple[Array, Array]:
        """The next (batch_size, time_size) inputs and labels. Each row continues the same row of the last batch."""
        x = checks.integers("x", x, ("words",))
        t = checks.integers("t", t, x.shape)
        if not len(x):
            raise ValueError("x is empty")
        sizes = checks.whole_number("batch_size", batch_size, 1), checks.whole_number("time_size", time_size, 1)
        positions = batch_positions(len(x), self.time_idx, *sizes)
        self.time_idx += time_size
        return x[positions], t[positions]

    def fit(
        self,
        xs: ArrayLike,
        ts: ArrayLike,
        max_epoch: int = 10,
        batch_size: int = 20,
        time_size: int = 35,
        max_grad: float | None = None,
        eval_interval: int | None = 20,
    ) -> None:
        """Trains on ids `xs` and their labels `ts`, usually `corpus[:-1]` and `corpus[1:]`.

        Every `eval_interval` steps, the perplexity since the last report is printed and added to `ppl_list`.
        """
        xs = checks.integers("xs", xs, ("words",))
        ts = checks.integers("ts", ts, xs.shape)
        batches = count_batches("xs", len(xs), batch_size, time_size)
        checks.whole_number("max_epoch", max_epoch, 0)
        if max_grad is not None:
            checked_max_norm("max_grad", max_grad)
        if eval_interval is not None:
            checks.whole_number("eval_interval", eval_interval, 1)

        self.time_idx, self.ppl_list, self.eval_interval = 0, [], eval_interval
        losses, started = [], time.perf_counter()
        for _ in range(max_epoch):
            for batch in range(batches):
                batch_xs, batch_ts = self.get_batch(xs, ts, batch_size, time_size)
                losses.append(train_step(self.model, self.optimizer, batch_xs, batch_ts, max_grad))
                if eval_interval is not None and batch % eval_interval == 0:
                    self.ppl_list.append(float(np.exp(np.mean(losses))))
                    losses.clear()
                    print(
                        f"| epoch {self.current_epoch + 1} |  iter {batch + 1} / {batches} "
                        f"| time {int(time.perf_counter() - started)}[s] | perplexity {self.ppl_list[-1]:.2f}"
                    )
            self.current_epoch += 1

    def plot(self, ylim: tuple[float, float] | None = None) -> None:
        """Shows the last fit's perplexities. Needs matplotlib."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot needs matplotlib: pip install matplotlib") from error
        axes = pyplot.gca()
        axes.plot(self.ppl_list, label="train")
        axes.set(xlabel=f"iterations (x{self.eval_interval})", ylabel="perplexity")
        if ylim is not None:
            axes.set_ylim(*ylim)
        pyplot.show()
