"""`TuningJob`: the steps that fine-tuning shares for every kind of model and data."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from itertools import groupby
from pathlib import Path
from typing import ClassVar

import numpy as np

from fastseq import checks
from fastseq.data.batches import ExampleBatches, LazyBatches
from fastseq.data.examples import Example, ExampleMaker
from fastseq.data.lines import printable
from fastseq.data.prefixes import Prefixes
from fastseq.data.records import OnError, Record, unused_columns
from fastseq.data.splitting import hold_out
from fastseq.generation.decoding import LONGEST
from fastseq.io import hub, layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.layers.base import Layer, set_frozen
from fastseq.layers.sequential import BlockStack
from fastseq.layers.weight_lists import weights_of
from fastseq.models.bases.language_model import LanguageModel
from fastseq.notices import UNKNOWN_TEXT, count_of, notify
from fastseq.optim.ties import untied
from fastseq.tasks.finetuning.settings import TRAINING, DataSettings, Method, TuningSettings, choose, choose_plan
from fastseq.tasks.job import Data, Job, Run
from fastseq.training.settings import OptimizerSettings, Settings, changed
from fastseq.training.validation import Metrics
from fastseq.weights.lora import add_lora, lora_layers
from fastseq.weights.roles import declared_layers

HELD_OUT = 0.05  # the fraction of the examples that is held out when there is no validation file
MOST_UNSPELLED = 0.02  # the fraction of the answers that may be left out because the vocabulary cannot spell them
DEFAULT_MAX_LENGTH = 2048  # tokens per example
MIN_BATCHES = 16  # per epoch, if there are enough examples
LOSS_SETTINGS = "beta", "scale"
LORA_SETTINGS = "rank", "alpha", "dropout"
LONGEST_SHOWN = 400  # characters that are printed of each span of an example


def _as_text(value: object) -> str:
    """A Pillow image prints its address, which differs from run to run."""
    is_image = type(value).__module__.startswith("PIL.")
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest() if is_image else str(value)


class TuningJob(Job):
    data_defaults: ClassVar[dict[str, object]]  # the fields of `DataSettings` that this job uses
    method: ClassVar[Method] = "lora"
    epochs: ClassVar[int] = 3
    log_every: ClassVar[int] = 10
    max_held_out: ClassVar[int] = 500
    max_batch_size: ClassVar[int] = 16  # the largest that is chosen automatically
    min_batch_size: ClassVar[int] = 4
    loss_settings: ClassVar[tuple[str, ...]] = ()  # those of `LOSS_SETTINGS` that this job uses
    left_out: ClassVar[str] = "too long (see --max-length), marked as bad, or unreadable"  # why an example may be
    valid_batches: LazyBatches | None
    lr_factor = 1.0  # of the default learning rate

    def __init__(
        self, run: Run, checkpoint: Checkpoint, records: dict[str, list[Record]], on_error: OnError, finding: str
    ) -> None:
        super().__init__(run)
        self.checkpoint = checkpoint
        self.records = records  # for "train", and any for "valid"
        self.on_error = on_error
        self.finding = finding  # tells the user which task this is, and why

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        """Set `task`, and return the `ExampleMaker` for its model."""
        raise NotImplementedError

    def describe(self, examples: Sequence[Example]) -> None:
        """Print the size of the training data, and one example."""
        tokens = sum(len(example.ids) for example in examples)
        scored = sum(int(example.loss_mask.sum()) for example in examples)
        self.run.say(f"they have {tokens:,} tokens, of which {scored:,} count in the loss")
        tokenizer = self.task.tokenizer
        for example in examples:
            notify(tokenizer._unknown_id in example.ids, "example", UNKNOWN_TEXT, example.place)
        self.preview(examples[0])

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        return {}

    def validation_batches(self, batches: ExampleBatches) -> LazyBatches | None:
        """Return None if no loss can be measured on them."""
        return batches(0)

    def objective(self) -> Layer | None:
        """Return a layer around the model that computes the loss, unless the model's own `forward` does."""
        return None

    def _adapter_settings(self) -> dict[str, object]:
        """An adapter that is trained further keeps its own."""
        if (adapter := self.checkpoint._adapter) is None:
            return {}
        alpha = round(adapter.scale * adapter.rank, 10)
        return {"rank": adapter.rank, "alpha": alpha, "dropout": adapter.config.get("lora_dropout") or 0.0}

    def new_settings(self, changes: Settings) -> Settings:
        unused = set(LOSS_SETTINGS) - set(self.loss_settings)
        model = {field.name: field.default for field in fields(TuningSettings) if field.name not in unused}
        kept = self._adapter_settings()
        model |= kept | {"method": "lora" if kept else self.method}
        optimizer = asdict(OptimizerSettings(lr=None, weight_decay=0.01))
        training = TRAINING | {"log_every": self.log_every}
        defaults = {
            "data": {"task": None} | self.data_defaults,
            "model": model,
            "optimizer": optimizer,
            "training": training,
        }
        settings = changed(defaults, changes)
        for key in set(LORA_SETTINGS) & set(changes.get("model", {})):
            if settings["model"]["method"] == "full":
                raise ValueError(f"{key} is for the method 'lora', but the method is 'full'")
            if kept and settings["model"][key] != kept[key]:
                advice = "to change that, export it, and fine-tune the export"
                raise ValueError(f"the adapter has {key} = {kept[key]!r}; {advice}")
        return settings

    def resumed_settings(self, saved: Settings, changes: Settings) -> Settings:
        """The user may name the format that the run chose by default."""
        tuning = saved.get("model", {})
        wanted = changes.get("model", {})
        if (
            wanted.get("weights") == "bfloat16"
            and tuning.get("weights") is None
            and self._stays_16_bit(tuning["method"])
        ):
            changes = changes | {"model": wanted | {"weights": None}}
        return super().resumed_settings(saved, changes)

    def _stays_16_bit(self, method: Method) -> bool:
        return method == "lora" and self.checkpoint._is_stored_in_bfloat16

    def files_of(self, record: Record) -> list[Path]:
        """Return the files that an example refers to, which must be the same when a run is resumed."""
        return []

    def checksums(self) -> dict[str, str]:
        digests = {name: hashlib.sha256() for name in self.records}
        for name, records in self.records.items():
            for record in records:
                digests[name].update(json.dumps(sorted(record.fields.items(), key=str), default=_as_text).encode())
                for path in self.files_of(record):
                    with suppress(OSError), path.open("rb") as file:  # reading the examples will report it
                        digests[name].update(hashlib.file_digest(file, "sha256").digest())
        return {name: digest.hexdigest() for name, digest in digests.items()}

    def choose_max_length(self, usual: int | None = None) -> int:
        limit = self.task._model.max_len or LONGEST  # a model may have no limit
        self.data.max_length = self.data.max_length or min(limit, usual or limit, DEFAULT_MAX_LENGTH)
        return checks.whole_number("max_length", self.data.max_length, 4, limit)

    def preview(self, example: Example) -> None:
        shown = "\n".join(map(printable, self.shown(example).split("\n")))
        self.run.say(f"{example.place}, as the model sees it, with the part that it learns between [[ and ]]:\n{shown}")

    def shown(self, example: Example) -> str:
        tokenizer = self.task.tokenizer
        ids, loss_mask, _, label, *_ = example
        text = ""
        for scored, group in groupby(range(len(ids)), loss_mask.__getitem__):
            positions = list(group)
            before = tokenizer._decode_with_special(ids[: positions[0]])
            span = tokenizer._decode_with_special(ids[: positions[-1] + 1])[len(before) :]
            if len(span) > LONGEST_SHOWN:
                span = f"{span[: LONGEST_SHOWN // 2]} ... {span[-LONGEST_SHOWN // 2 :]}"
            text += f"[[{span}]]" if scored else span
        return text + (label and f" [[{label}]]")

    def _split(self, maker: ExampleMaker) -> list[list[Example]]:
        """Returns the training examples, and the validation examples."""
        maker.checks_spelling = not self.run.record.splits_duplicates  # an older run keeps the examples that it had
        parts = [maker.groups(records) for records in self.records.values()]
        if maker.unspelled > MOST_UNSPELLED * sum(map(len, self.records.values())):
            raise ValueError(f"{maker.misspelling}; replace such characters, or choose another model")
        for records, groups in zip(self.records.values(), parts, strict=True):
            if not groups:
                raise ValueError(f"every example is {self.left_out}, such as {records[0].place}")
        unused = unused_columns(record for records in self.records.values() for record in records)
        notify(len(unused), "column", f"will not be used: {', '.join(map(repr, unused))}")
        self.run.say(printable(self.finding))
        if len(parts) == 1:
            (groups,) = parts
            count = len(groups)
            keys = range(count) if self.run.record.splits_duplicates else [maker.key(x[-1]) for x in groups]
            wanted = min(max(round(HELD_OUT * count), min(count // 10, 20), 1), self.max_held_out)
            split = hold_out(keys, wanted, [group[0].label for group in groups], self.run.say)
            parts = [[groups[i] for i in indices] for indices in split]
        self.run.say(f"{count_of(len(parts[0]), 'example')} to train on")
        return [[example for group in groups for example in group] for groups in parts]

    def _batches(self, maker: ExampleMaker, examples: list[Example], batch_size: int) -> ExampleBatches:
        lengths = list(map(maker.length, examples))
        seed = self.run.record.settings["training"]["seed"]
        model = self.task._model
        is_older_run = self.run.record.splits_duplicates  # it keeps the batches that it had
        prefixes = None
        if isinstance(model, LanguageModel) and model._can_share_prefixes() and not is_older_run:
            prefixes = Prefixes([maker.shareable_ids(example) for example in examples])
        return ExampleBatches(examples, lengths, maker.batch, batch_size, self.data.batch_tokens, seed, prefixes)

    def prepare(self) -> Data:
        out, record, is_new, group, say = self.run
        settings = record.settings
        self.data = DataSettings(**settings["data"])
        self.tuning = tuning = TuningSettings(**settings["model"])
        checkpoint = Checkpoint(record.base["name"], revision=record.base.get("revision"), weights=tuning.weights)
        if tuning.weights is None and not self._stays_16_bit(tuning.method):
            checkpoint._weights = "float32"  # which also refuses a quantised folder
        checkpoint._trains_adapter = tuning.method == "lora"
        record.base["revision"] = checkpoint._files.revision  # a resumed run uses the same commit
        if not is_new and layout.found_in(out, [layout.CONFIG, layout.ADAPTER_CONFIG]):
            checkpoint._files = hub.ModelFiles(out)  # it also keeps its own tokenizer and generation settings
        maker = self.open(checkpoint)
        model = self.task._model
        for layer in model.named_layers().values():
            if isinstance(layer, BlockStack):
                layer.recompute = tuning.recompute
        if tuning.method == "full" and lora_layers(model):
            raise ValueError(f"the adapter {record.base['name']} cannot be merged, so it needs the method 'lora'")
        if tuning.method == "lora" and checkpoint._adapter is None:
            add_lora(model, tuning.rank, tuning.alpha or 0, tuning.dropout)
            for head in declared_layers(model, "head_layers").values():
                set_frozen(head, [weight.name for weight in weights_of(head)], False)  # even the checkpoint's own

        train, valid = self._split(maker)
        self.describe(train)
        size = self.data.batch_size or min(max(len(train) // MIN_BATCHES, self.min_batch_size), self.max_batch_size)
        self.data.batch_size = size
        batches = self._batches(maker, train, size)
        valid_batches = self.validation_batches(self._batches(maker, valid, size)) if valid else None
        self.valid_batches = valid_batches
        settings["data"] = {key: getattr(self.data, key) for key in settings["data"]}
        settings["model"] = {
            key: x for key, x in asdict(tuning).items() if key not in LOSS_SETTINGS or key in self.loss_settings
        }
        choose(settings["optimizer"], lr=tuning.learning_rate(model.architecture(), self.lr_factor))
        choose_plan(settings["training"], len(batches(0)), len(valid_batches or ()), self.epochs, group.size)

        trained = sum(param.size for param in model.trainable().params)
        weights = sum(param.size for param in untied(model.params))
        how = f"LoRA of rank {tuning.rank}" if tuning.method == "lora" else "full fine-tuning"
        say(f"{trained:,} of {weights:,} weights train ({how}), at a learning rate of {settings['optimizer']['lr']}")
        say(f"batches have up to {size} examples, and an epoch has {len(batches(0)):,}")
        return Data(batches, valid_batches, self.metrics(valid) if valid_batches else None, self.objective())
