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
    """The book's training loop, for examples that are shuffled in each epoch.

    Tied weights are updated once, with the sum of their gradients. Frozen weights are left alone.

    Parameters
    ----------
    model : model
        Any object with `params`, `grads`, a ``forward(x, t)`` that returns the loss, and ``backward()``.
    optimizer : optimizer
        Any object with ``update(params, grads)``, such as `Adam`.

    Attributes
    ----------
    loss_list : list of float
        The mean loss at each progress report. It keeps growing over calls of `Trainer.fit`.
    current_epoch : int
        The number of epochs that have been completed.

    See Also
    --------
    RnnlmTrainer : The loop for language models that read running text.
    fit : A loop with learning rate schedules, validation and checkpoints.

    Examples
    --------
    >>> corpus = np.arange(100) % 10
    >>> contexts, target = fastseq.create_contexts_target(corpus)
    >>> model = fastseq.CBOW(vocab_size=10, hidden_size=8, window_size=1, corpus=corpus)
    >>> trainer = fastseq.Trainer(model, fastseq.Adam())
    >>> trainer.fit(contexts, target, max_epoch=2, eval_interval=None)
    >>> trainer.current_epoch
    2
    """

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
        """Train the model, and print its progress.

        Parameters
        ----------
        x : array of shape (examples, ...)
            The inputs. They are shuffled with NumPy's global RNG.
        t : array of shape (examples, ...)
            The labels.
        max_epoch : int, default 10
            The number of epochs to train for in this call.
        batch_size : int, default 32
            Each epoch skips the examples that are left after its last full batch.
        max_grad : float, optional
            If given, the gradients are clipped to this joint norm, as by `clip_grads`.
        eval_interval : int or None, default 20
            The number of steps between reports, counted from each epoch's first step. A report prints the mean loss
            since the previous one, and appends it to `loss_list`. None switches the reports off.

        Raises
        ------
        ValueError
            If there are too few examples for one batch.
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
        """Plot `loss_list`, with `ylim` as the optional (bottom, top) of the y-axis.

        This needs matplotlib, which the ``plot`` extra installs.
        """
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
    """The book's training loop for language models, with truncated backpropagation through time.

    The text is read as parallel streams that start at evenly spaced offsets. Each batch continues where the previous
    one ended, so a stateful model carries its hidden state along. Tied weights are updated once, with the sum of their
    gradients. Frozen weights are left alone.

    Parameters
    ----------
    model : model
        A language model whose ``forward(xs, ts)`` returns the mean loss, such as `Rnnlm` or `GPT`.
    optimizer : optimizer
        Any object with ``update(params, grads)``, such as `SGD`.

    Attributes
    ----------
    ppl_list : list of float
        The perplexity at each progress report of the last `RnnlmTrainer.fit`.
    current_epoch : int
        The number of epochs that have been completed.
    time_idx : int
        How many words each stream has advanced.

    See Also
    --------
    eval_perplexity : Measure the trained model on other text.
    fit : A loop with learning rate schedules, validation and checkpoints.

    Examples
    --------
    >>> corpus = np.arange(201) % 10
    >>> model = fastseq.Rnnlm(vocab_size=10, wordvec_size=8, hidden_size=8)
    >>> trainer = fastseq.RnnlmTrainer(model, fastseq.SGD(lr=1.0))
    >>> trainer.fit(corpus[:-1], corpus[1:], max_epoch=2, batch_size=4, time_size=10, eval_interval=None)
    >>> trainer.current_epoch
    2
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        self.time_idx = 0
        self.ppl_list: list[float] = []

    def get_batch(self, x: ArrayLike, t: ArrayLike, batch_size: int, time_size: int) -> tuple[Array, Array]:
        """Return the next inputs and labels, each of shape (batch_size, time_size), and advance `time_idx`.

        `x` and `t` are the ids and the labels of the whole text. Each sequence continues from the previous batch, and
        wraps around at the end of the text.
        """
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
        """Train the model from the start of the text, and print its progress.

        Parameters
        ----------
        xs : int array of shape (words,)
            The input ids, usually ``corpus[:-1]``.
        ts : int array of shape (words,)
            The labels, usually ``corpus[1:]``.
        max_epoch : int, default 10
            The number of epochs to train for in this call.
        batch_size : int, default 20
            The number of parallel streams.
        time_size : int, default 35
            The number of time steps in a batch. Gradients flow back no further than this.
        max_grad : float, optional
            If given, the gradients are clipped to this joint norm, as by `clip_grads`.
        eval_interval : int or None, default 20
            The number of steps between reports, counted from each epoch's first step. A report prints the perplexity
            since the previous one, and appends it to `ppl_list`. None switches the reports off.

        Raises
        ------
        ValueError
            If the text is too short for one batch.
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
        """Plot `ppl_list`, with `ylim` as the optional (bottom, top) of the y-axis.

        This needs matplotlib, which the ``plot`` extra installs.
        """
        self._plot(self.ppl_list, phrases().perplexity, ylim)
