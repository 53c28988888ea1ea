"""What `train lm` and `train translation` share: presets, a vocabulary learned from the data, and `--init`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from fastseq import checks
from fastseq.io import generation_config, layout
from fastseq.io.parsing import Json
from fastseq.io.source import source_of
from fastseq.models.bases.config import MAX_WEIGHTS, build
from fastseq.tasks.base import Task
from fastseq.tasks.job import Job
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.checkpoints import assign
from fastseq.training.plan import SHORTEST_RUN, TrainingPlan
from fastseq.training.settings import Settings, changed, inherited


class NewModelJob(Job):
    task_class: ClassVar[type[Task]]
    presets: ClassVar[Mapping[str, Settings]]  # "laptop" has every setting, and the others only their changes
    default_preset: ClassVar[str]
    initial: Task | None = None  # the model that a new run starts from

    def model_section(self, section: Json, changes: Json) -> Json:
        """Return the [model] section, from the preset's `section` or from the initial model if there is one."""
        raise NotImplementedError

    def constructor(self, vocab_size: int) -> tuple[Any, Json]:
        """Returns the model's class, and its arguments."""
        raise NotImplementedError

    def learn_vocabulary(self) -> Tokenizer:
        raise NotImplementedError

    def new_settings(self, changes: Settings) -> Settings:
        record = self.run.record
        init = record.base["name"]
        record.preset = record.preset or (self.default_preset if init is None else "finetune")
        preset = self.presets[checks.choice("preset", record.preset, list(self.presets))]
        if init is None and record.preset == "finetune":
            raise ValueError("the preset 'finetune' needs a model to start from (--init)")
        self.initial = None if init is None else self.task_class.load(init, weights="float32")
        settings = changed(self.presets["laptop"], preset)
        settings["model"] = self.model_section(settings["model"], changes.get("model", {}))
        if self.initial is not None:
            settings = inherited(settings, self.initial._saved.get("data", {}), changes)
        settings = changed(settings, changes)
        plan = TrainingPlan(**settings["training"])
        if plan.max_steps is not None and "warmup_steps" not in changes.get("training", {}):
            settings["training"]["warmup_steps"] = min(plan.warmup_steps, plan.max_steps // SHORTEST_RUN)
        return settings

    def _new_tokenizer(self, path: Path) -> Tokenizer:
        tokenizer = self.learn_vocabulary() if self.initial is None else self.initial.tokenizer
        path.parent.mkdir(exist_ok=True)
        tokenizer.save(path)  # learning it again could give other ids
        return tokenizer

    def build_parts(self) -> tuple[Any, Tokenizer]:
        """Returns the model and its tokenizer. A resumed run needs nothing outside its own folder."""
        out, record, is_new, group, _ = self.run
        path = out / layout.CHECKPOINTS / layout.TOKENIZER
        tokenizer = group.run_on_rank_zero(lambda: self._new_tokenizer(path) if is_new else Tokenizer.load(path))
        initial: Any = getattr(self.initial, "model", None)
        self.initial = None  # so that its weights are freed when this returns
        if is_new:
            record.vocab_size = len(tokenizer) if initial is None else initial.vocab_size
        vocab_size = checks.whole_number("vocab_size", record.vocab_size, 1)
        model = build(*self.constructor(vocab_size), MAX_WEIGHTS, blank=record.base["name"] is not None)
        if initial is not None:
            assign(model.params, initial.params)
        if getattr(initial, "generation", None) is not None:
            record.generation = generation_config.config_for(initial.generation, vocab_size)
            record.generation |= source_of(initial).generation
        if isinstance(record.generation, dict):
            model.generation = generation_config.sampling_options(record.generation, vocab_size, str(out))
            source_of(model).generation = generation_config.other_keys(record.generation)
        return model, tokenizer
