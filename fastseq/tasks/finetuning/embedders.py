"""Fine-tuning an encoder as an embedder, on pairs of similar texts or on labelled texts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.data.batches import Batch, ExampleBatches, LazyBatches, Ragged
from fastseq.data.examples import Example, ExampleMaker, padded
from fastseq.data.labelled import (
    Columns,
    label_of,
)
from fastseq.data.records import Record
from fastseq.data.similar_texts import AnchorColumns, embedding_columns
from fastseq.io import layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json
from fastseq.io.source import source_of
from fastseq.layers.base import Layer
from fastseq.layers.contrastive import ContrastiveLoss
from fastseq.layers.pooling import MeanPooling
from fastseq.models.bases.encoder import EncoderModel
from fastseq.notices import count_of
from fastseq.tasks.embedding import Embedder, Pooling, embedding_options
from fastseq.tasks.encoding import encode_sequences
from fastseq.tasks.finetuning.heads import (
    ENCODER_DATA,
    EncoderJob,
)
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.retrieval import label_score, pair_score
from fastseq.training.validation import Metrics

MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}  # and their folders


class EmbeddingObjective(Layer):
    """The contrastive loss of an encoder. Anchors and candidates go through it together, packed without padding."""

    def __init__(self, model: EncoderModel, pooling: Pooling, scale: float) -> None:
        self.model = model
        self.pooling = pooling
        self.mean = MeanPooling()
        self.loss_layer = ContrastiveLoss(scale)

    def forward(self, ids: Array, relevance: Array, train_flg: bool = True) -> np.float64:
        """`ids` are padded with -1. For `relevance` (N, M), the first N are anchors, and the last M candidates."""
        is_real = ids >= 0
        hs = self.model.encode(ids, is_real, train_flg=train_flg)
        steps = np.arange(ids.shape[1])
        last = is_real.sum(axis=1, keepdims=True) - 1
        is_pooled = {"mean": is_real, "cls": is_real & (steps == 0), "last": steps == last}[self.pooling]
        vectors = self.mean.forward(hs, is_pooled)
        N, M = relevance.shape
        loss = self.loss_layer.forward(vectors[:N], vectors[-M:], relevance)
        self.save_for_backward(vectors)
        return loss

    def backward(self, dout: float = 1) -> None:
        vectors = self.saved_for_backward()
        danchors, dcandidates = self.loss_layer.backward(dout)
        dvectors = array_module(vectors).zeros_like(vectors)
        dvectors[: len(danchors)] += danchors
        dvectors[-len(dcandidates) :] += dcandidates  # a text may be both
        self.model.encode_backward(self.mean.backward(dvectors))


def _tuned_files(files: Json, width: int, max_length: int) -> Json:
    """Returns the files of sentence-transformers. A base without them gets mean pooling and normalisation."""
    if layout.MODULES not in files:
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(MODULES.items())
        ]
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        files = {layout.MODULES: modules, f"{MODULES['Pooling']}/{layout.CONFIG}": pooling}
    changes = {layout.TRANSFORMER: {"max_seq_length": max_length}, layout.PROMPTS: {"similarity_fn_name": "cosine"}}
    return files | {name: files.get(name, {}) | changed for name, changed in changes.items()}


class EmbedderJob(EncoderJob):
    """Each anchor's negatives are its own, and the other examples' positives and negatives."""

    data_defaults = ENCODER_DATA | {"batch_tokens": 8192, "pair_column": None}
    loss_settings = ("scale",)
    epochs = 3
    min_batch_size = 16  # since a batch supplies the negatives
    lr_factor = 0.2
    reports_first_loss = True
    task: Embedder

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        data = self.data
        self.columns = embedding_columns(
            self.records["train"][0], data.text_column, data.label_column, data.pair_column
        )
        self.task = base = Embedder.load(checkpoint)
        model = base._model
        if model.head != "none":
            raise ValueError(f"{checkpoint._files.name} has a head; fine-tune its base encoder as an embedder")
        if base.pooling == "max":
            raise ValueError(f"{checkpoint._files.name} pools by the maximum, which finetune cannot train")
        source = source_of(model)
        source.pooling = _tuned_files(source.pooling, model.table.W.shape[1], self.choose_max_length(base.max_length))
        self.task = Embedder(model, base.tokenizer, **embedding_options(source.pooling, str(checkpoint.name)))
        if isinstance(self.columns, AnchorColumns):
            data.text_column, data.pair_column = self.columns
        else:
            data.text_column, data.label_column, _ = self.columns
        return self

    def _examples(self, texts: list[str], places: list[str]) -> list[Example]:
        sequences = encode_sequences(self.task.tokenizer, self.task._inputs(texts), self.task.max_length, places)
        return [Example.of(sequences[i], [], place) for i, place in enumerate(places)]

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        assert isinstance(self.columns, AnchorColumns)
        found = [(record.place, self.columns.texts_of(record)) for record in records]
        flat = [(text, place) for place, pairs in found for texts in pairs for text in texts]
        encoded = iter(self._examples([text for text, _ in flat], [place for _, place in flat]))

        def joined(count: int) -> Example:
            anchor, *others = islice(encoded, count)
            return anchor._replace(others=tuple(others))

        return [[joined(len(texts)) for texts in pairs] for _, pairs in found]

    def length(self, example: Example) -> int:
        return sum(len(text.ids) for text in (example, *example.others))

    def describe(self, examples: Sequence[Example]) -> None:
        negatives = sum(len(example.others) - 1 for example in examples)
        if not negatives and self.data.batch_size == 1:
            raise ValueError("the examples have no negatives, so a batch needs at least two of them")
        self.run.say(f"they have {count_of(negatives, 'negative')}; the other examples in a batch serve as more")
        self._known_pairs = {(self.key(example), self.key(example.others[0])) for example in examples}
        self.preview(examples[0])

    def validation_batches(self, batches: ExampleBatches) -> LazyBatches | None:
        if len({self.key(text) for example in batches.examples for text in example.others}) > 1:
            return batches(0)
        self.run.say("the validation examples have no text that could be a negative, so nothing is validated")
        return None

    def shown(self, example: Example) -> str:
        positive, *negatives = map(super().shown, example.others[:2])
        return "\n".join(
            [super().shown(example), f"[[is like]] {positive}", *(f"[[is unlike]] {x}" for x in negatives)]
        )

    def batch(self, examples: Sequence[Example]) -> Batch:
        """A candidate is no negative if it is the anchor itself, or is known to be one of its positives."""
        candidates = [example.others[0] for example in examples] + [
            x for example in examples for x in example.others[1:]
        ]
        anchor_keys = list(map(self.key, examples))
        keys = list(map(self.key, candidates))
        here = set(zip(anchor_keys, keys, strict=False))
        is_alike = [[a == b or (a, b) in here or (a, b) in self._known_pairs for b in keys] for a in anchor_keys]
        relevance = -np.array(is_alike, np.int64)
        np.fill_diagonal(relevance, 1)
        return Batch((padded([text.ids for text in (*examples, *candidates)], -1), relevance), len(examples))

    def objective(self) -> Layer:
        return EmbeddingObjective(self.task._model, self.task.pooling, self.tuning.scale)

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        index_of: dict[bytes, int] = {}
        pairs = [[index_of.setdefault(self.key(text), len(index_of)) for text in (x, *x.others)] for x in valid]
        texts = Ragged("texts", (np.frombuffer(key, np.int32).tolist() for key in index_of))
        return {"recall at 1": lambda _: pair_score(self.task._vectors(texts), pairs).recall_at_1}


class LabelledEmbedderJob(EmbedderJob):
    """Every text of a batch is an anchor, and its positives are the others with its label."""

    max_batch_size = 64
    lr_factor = 0.5

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        assert isinstance(self.columns, Columns)
        records = list(records)
        labels = [label_of(record, self.columns.label) for record in records]
        examples = self._examples(list(map(self.columns.text_of, records)), [record.place for record in records])
        return [[example._replace(label=label)] for example, label in zip(examples, labels, strict=True)]

    def validation_batches(self, batches: ExampleBatches) -> LazyBatches | None:
        if any(len({batches.examples[i].label for i in some}) < len(some) for some in batches.members(0)):
            return batches(0)
        self.run.say("no two validation examples have the same label, so nothing is validated")
        return None

    def describe(self, examples: Sequence[Example]) -> None:
        counts = Counter(example.label for example in examples)
        if not 1 < len(counts) < len(examples):
            raise ValueError("an embedder needs texts of at least two labels, and two texts that have the same one")
        self.describe_labels(counts)
        self.preview(examples[0])

    def shown(self, example: Example) -> str:
        return TuningJob.shown(self, example)

    def _batches(self, maker: ExampleMaker, examples: list[Example], batch_size: int) -> ExampleBatches:
        size = checks.whole_number("batch_size", batch_size, 3)  # an anchor, a positive and a negative
        return replace(super()._batches(maker, examples, size), labels=[example.label for example in examples])

    def batch(self, examples: Sequence[Example]) -> Batch:
        labels = np.array([example.label for example in examples])
        relevance = (labels[:, None] == labels).astype(np.int64)
        np.fill_diagonal(relevance, -1)
        anchors = int(np.sum(relevance.max(axis=1) > 0))
        return Batch((padded([example.ids for example in examples], -1), relevance), anchors)

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        texts = Ragged("texts", (example.ids.tolist() for example in valid))
        labels = [example.label for example in valid]
        return {"recall at 1": lambda _: label_score(self.task._vectors(texts), labels).recall_at_1}
