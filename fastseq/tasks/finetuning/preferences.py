"""Fine-tuning a language model on preferences, by direct preference optimisation (DPO)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch, ExampleBatches
from fastseq.data.examples import Example, ExampleMaker
from fastseq.data.preferences import PreferenceMaker
from fastseq.io.checkpoint import Checkpoint
from fastseq.layers.base import Layer
from fastseq.layers.modes import inferring
from fastseq.layers.sigmoid_losses import DPOLoss
from fastseq.models.bases.language_model import LanguageModel
from fastseq.tasks.finetuning.generators import DECODER_DATA, DecoderJob
from fastseq.training.checkpoints import assign
from fastseq.training.validation import Metrics


class PreferenceObjective(Layer):
    """The DPO loss of a model. It applies no dropout, since the reference has none."""

    def __init__(self, model: LanguageModel, beta: float) -> None:
        self.model = model
        self.loss_layer = DPOLoss(beta)

    def forward(self, xs: Array, ts: Array, lengths: Array, reference: Array) -> np.float64:
        """The N chosen answers come before the N rejected ones. `reference` (2N,) has their first log-probabilities."""
        log_ratios = self.model.log_probabilities(xs, ts, lengths) - reference
        return self.loss_layer.forward(*log_ratios.reshape(2, -1))

    def backward(self, dout: float = 1) -> None:
        self.model.log_probabilities_backward(np.concatenate(self.loss_layer.backward(dout)))


class Reference:
    """The model as it was before training. With a new adapter, whose B is zero, that is the base with its adapter off.

    Only the weights that train are copied. Each example's log-probabilities are computed once, when they are first
    needed, in the batch that it has in the first epoch. So a resumed run gets the same bits.
    """

    def __init__(self, model: LanguageModel, maker: PreferenceMaker) -> None:
        self._model = model
        self._maker = maker
        self._first_weights = [param.copy() for param in model.trainable().params]
        self._batch_of: dict[int, list[Example]] = {}  # by the id of each example
        self._known: dict[int, Array] = {}

    def add(self, batches: ExampleBatches) -> None:
        for members in batches.members(0):
            batch = [batches.examples[i] for i in members]
            self._batch_of |= dict.fromkeys(map(id, batch), batch)

    @contextmanager
    def _untrained(self) -> Iterator[None]:
        params = self._model.trainable().params
        trained = [param.copy() for param in params]
        try:
            assign(params, self._first_weights)
            with inferring(self._model):
                yield
        finally:
            for param, values in zip(params, trained, strict=True):
                param[...] = values

    def log_probabilities(self, examples: Sequence[Example]) -> Array:
        """Returns (2N,), for the chosen answers and then the rejected ones."""
        for example in examples:
            if id(example) not in self._known:
                batch = self._batch_of[id(example)]
                with self._untrained():
                    found = self._model.log_probabilities(*self._maker.inputs(batch))
                self._known |= zip(map(id, batch), found.reshape(2, -1).T, strict=True)
        return np.array([self._known[id(example)] for example in examples]).T.ravel()


class PreferenceJob(DecoderJob):
    data_defaults = DECODER_DATA | {"batch_tokens": 2048}
    loss_settings = ("beta",)
    unit = "pairs"
    epochs = 1
    max_held_out = 100
    max_batch_size = 8
    lr_factor = 0.1
    reports_first_loss = False  # it is always log 2
    reference: Reference | None = None

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        if self.tuning.dropout and checkpoint._adapter is None:
            raise ValueError("DPO trains without dropout, since it compares the model with a reference; leave it out")
        super().open(checkpoint)
        self.task._saved["reference_has_adapter"] = checkpoint._adapter is not None
        self.pairs = PreferenceMaker(self.maker)
        return self.pairs

    def shown(self, example: Example) -> str:
        (rejected,) = example.others
        start = int(rejected.loss_mask.argmax())
        answer = Example(rejected.ids[start:], rejected.loss_mask[start:], example.place)
        return f"{super().shown(example)}\nand the answer that it learns to avoid:\n{super().shown(answer)}"

    def _batches(self, maker: ExampleMaker, examples: list[Example], batch_size: int) -> ExampleBatches:
        self.reference = reference = self.reference or Reference(self.task._model, self.pairs)

        def batch(some: list[Example]) -> Batch:
            return Batch((*self.pairs.inputs(some), reference.log_probabilities(some)), len(some))

        batches = replace(super()._batches(maker, examples, batch_size), make=batch)
        reference.add(batches)
        return batches

    def objective(self) -> Layer:
        return PreferenceObjective(self.task._model, self.tuning.beta)

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        def accuracy(_: object) -> float:
            assert self.valid_batches is not None
            gains = []
            for i in range(len(self.valid_batches)):
                *inputs, reference = self.valid_batches[i].inputs
                chosen, rejected = (self.task._model.log_probabilities(*inputs) - reference).reshape(2, -1)
                gains.append(chosen - rejected)
            return float(np.mean(np.concatenate(gains) > 0))

        return {"preference accuracy": accuracy}
