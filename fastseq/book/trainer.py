import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import fetched
from fastseq.book.batches import batch_positions, count_batches
from fastseq.book.phrases import phrases
from fastseq.extras import require
from fastseq.optim.gradients import Selection, TrainedWeights, checked_max_norm, clip_and_read
from fastseq.training.run_weights import check_something_trains
from fastseq.training.stepper import Stepper, current_grads
from fastseq.training.updates import follows_freezing, update_in_place


def train_step(
    model: Any,
    optimizer: Any,
    xs: Array,
    ts: Array,
    max_grad: float | None,
    check: Callable[[Selection], None] | None = None,
    trained: TrainedWeights | None = None,
    stepper: Stepper | None = None,
) -> float:
    """Updates the unfrozen weights once, after passing them to `check`. Returns the loss before the update."""
    stepper = stepper or Stepper(model)
    stepper.begin()
    loss = model.forward(xs, ts)
    stepper.backward()
    trained = trained or TrainedWeights()
    trained.gather(model.params, current_grads(model) if stepper.has_frozen else model.grads)
    params = trained.params
    grads = trained.grads
    check_something_trains(model, params)
    if check is not None:
        check(params)
    if max_grad is not None:
        loss = clip_and_read(grads, max_grad, loss)
    elif not isinstance(loss, float):
        (loss,) = fetched(loss)
    update_in_place(optimizer, params, grads)
    return float(loss)


class BaseTrainer:
    """The training loop, the progress reports and the plot that the two trainers share."""

    _last_update: tuple[Any, int, Sequence[int]] = None, 0, ()  # the optimizer, and the total and positions

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        self.eval_interval: int | None = None
        self.current_epoch = 0

    @staticmethod
    def _check_options(max_epoch: int, max_grad: float | None, eval_interval: int | None) -> None:
        checks.whole_number("max_epoch", max_epoch, 0)
        if max_grad is not None:
            checked_max_norm("max_grad", max_grad)
        if eval_interval is not None:
            checks.whole_number("eval_interval", eval_interval, 1)

    def _check_same_frozen(self, params: Selection) -> None:
        """Rejects a change of frozen weights, since a book-style optimizer keeps its state by list position."""
        optimizer, total, positions = self._last_update
        is_same_model = optimizer is self.optimizer and total == params.total
        if is_same_model and positions != params.positions and not follows_freezing(optimizer):
            kind = type(optimizer).__name__
            raise ValueError(f"other weights are frozen than when {kind} made its state; use a new {kind}")
        self._last_update = self.optimizer, params.total, params.positions

    def _train(
        self,
        epoch: Callable[[], Iterable[tuple[Array, Array]]],
        batches: int,
        max_epoch: int,
        max_grad: float | None,
        record: Callable[[float], tuple[str, float]],
    ) -> None:
        """`record` takes the mean loss since the last report, and returns the name and the value to print."""
        total, count, started, interval = 0.0, 0, time.perf_counter(), self.eval_interval
        trained = TrainedWeights()
        stepper = Stepper(self.model)
        for _ in range(max_epoch):
            for batch, (xs, ts) in enumerate(epoch()):
                total += train_step(
                    self.model, self.optimizer, xs, ts, max_grad, self._check_same_frozen, trained, stepper
                )
                count += 1
                if interval is not None and batch % interval == 0:
                    position = self.current_epoch + 1, batch + 1, batches, int(time.perf_counter() - started)
                    print(phrases().progress.format(*position, *record(total / count)))
                    total, count = 0.0, 0
            self.current_epoch += 1

    def _plot(self, values: list[float], name: str, ylim: tuple[float, float] | None) -> None:
        pyplot = require("matplotlib.pyplot")
        axes = pyplot.gca()
        axes.plot(values, label="train")
        axes.set(xlabel=phrases().iterations.format(self.eval_interval), ylabel=name)
        if ylim is not None:
            axes.set_ylim(*ylim)
        pyplot.show()


class Trainer(BaseTrainer):
    """Trains a model on examples that are shuffled for each epoch."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        self.loss_list: list[float] = []

    def fit(
        self,
        x: ArrayLike,
        t: ArrayLike,
        max_epoch: int = 10,
        batch_size: int = 32,
        max_grad: float | None = None,
        eval_interval: int | None = 20,
    ) -> None:
        """Trains on the examples x and their labels t. Each epoch skips the examples after its last full batch.

        Every `eval_interval` steps, the mean loss since the last report is printed and added to `loss_list`.
        """
        x, t = _examples("x", x), _examples("t", t)
        size = x.shape[0]
        if t.shape[0] != size:
            raise ValueError(f"x has {size} examples, but t has {t.shape[0]}")
        if size < checks.whole_number("batch_size", batch_size, 1):
            raise ValueError(f"x has {size} examples, but one batch takes {batch_size}")
        self._check_options(max_epoch, max_grad, eval_interval)
        order, batches = np.arange(size), size // batch_size

        take_x = _taker(x)
        take_t = _taker(t)

        def epoch() -> Iterable[tuple[Array, Array]]:
            np.random.shuffle(order)  # as in the book, each epoch reshuffles the previous order
            return (
                (take_x(indices), take_t(indices))
                for indices in order[: batches * batch_size].reshape(batches, batch_size)
            )

        def record(loss: float) -> tuple[str, float]:
            self.loss_list.append(loss)
            return phrases().loss, loss

        self.eval_interval = eval_interval
        self._train(epoch, batches, max_epoch, max_grad, record)

    def plot(self, ylim: tuple[float, float] | None = None) -> None:
        """Shows the losses of every fit so far. Needs matplotlib."""
        self._plot(self.loss_list, phrases().loss, ylim)


def _taker(examples: Any) -> Callable[[Array], Any]:
    """`take` is several times faster than indexing, but it first copies an array that is not contiguous."""
    if type(examples) is np.ndarray and examples.flags.c_contiguous:
        return lambda indices: examples.take(indices, 0)
    return examples.__getitem__


def _examples(name: str, value: Any) -> Any:
    """Converts the value to an array, unless it has a shape, in which case the model receives it unchanged."""
    array = value if hasattr(value, "shape") else checks.array(name, value)
    if not array.shape:
        raise TypeError(f"{name} must be an array of examples, not {type(value).__name__}")
    return array


class RnnlmTrainer(BaseTrainer):
    """Trains a language model by truncated backpropagation through time."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        self.time_idx = 0
        self.ppl_list: list[float] = []

    def get_batch(self, x: ArrayLike, t: ArrayLike, batch_size: int, time_size: int) -> tuple[Array, Array]:
        """Returns the next (batch_size, time_size) inputs and labels. Each sequence continues from the last batch."""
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
        self._check_options(max_epoch, max_grad, eval_interval)

        def epoch() -> Iterable[tuple[Array, Array]]:
            return (self.get_batch(xs, ts, batch_size, time_size) for _ in range(batches))

        def record(loss: float) -> tuple[str, float]:
            self.ppl_list.append(float(np.exp(loss)))
            return phrases().perplexity, self.ppl_list[-1]

        self.time_idx, self.ppl_list, self.eval_interval = 0, [], eval_interval
        self._train(epoch, batches, max_epoch, max_grad, record)

    def plot(self, ylim: tuple[float, float] | None = None) -> None:
        """Shows the last fit's perplexities. Needs matplotlib."""
        self._plot(self.ppl_list, phrases().perplexity, ylim)
