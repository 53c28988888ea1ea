"""A command's settings: its defaults, and the TOML file that changes them."""

import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from fastseq import checks
from fastseq.files import LARGEST_SETTINGS, StrPath, read_at_most
from fastseq.optim.muon import Muon
from fastseq.optim.optimizers import AdamW
from fastseq.training.plan import TrainingPlan

Settings = dict[str, dict[str, Any]]  # the sections of the file, each with the fields of one dataclass
LIMITS = "max_steps", "max_epochs", "max_minutes", "patience"  # these may change on resuming
PLAN = {field.name: field.default for field in fields(TrainingPlan)}


@dataclass(kw_only=True)
class OptimizerSettings:
    kind: str = "adamw"
    lr: float | None
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1
    eps: float = 1e-8

    def build(self, model: Any) -> AdamW:
        options: dict[str, Any] = asdict(self) | {"lr": checks.positive("lr", self.lr)}
        is_muon = checks.choice("kind", options.pop("kind"), ["adamw", "muon"]) == "muon"
        return Muon(model, **options) if is_muon else AdamW(**options)


def read_settings(path: StrPath) -> Settings:
    data = read_at_most(path, LARGEST_SETTINGS)
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as TOML in UTF-8: {error}") from None


def checked_changes(settings: object, **more: Mapping[str, object]) -> Settings:
    """Returns a copy of the caller's settings, with those in `more` that are not None put over them."""
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings must be a dict of sections, not {type(settings).__name__}")
    changes: Settings = {}
    for section, values in (*(settings or {}).items(), *more.items()):
        if not isinstance(values, Mapping):
            raise ValueError(f"{section!r} is not a section of the settings; put it under one, such as [training]")
        given = {key: x for key, x in values.items() if x is not None or values is not more.get(section)}
        changes[section] = changes.get(section, {}) | given
    if callable(changes.get("training", {}).get("schedule")):
        raise TypeError("a run's folder cannot store a function, so schedule must be a name; fit takes a function")
    return changes


def changed(settings: Settings, changes: Settings) -> Settings:
    for section, values in changes.items():
        if section not in settings:
            sections = ", ".join(f"[{name}]" for name in settings)
            raise ValueError(f"{section!r} is not a section of the settings, which are {sections}")
        if unknown := [key for key in values if key not in settings[section]]:
            raise ValueError(f"[{section}] has no setting {unknown[0]!r}; it has {', '.join(settings[section])}")
    result = {section: values | changes.get(section, {}) for section, values in settings.items()}
    if "max_epochs" in (given := changes.get("training", {})) and "max_steps" not in given:
        result["training"]["max_steps"] = None
    for key in *LIMITS, "max_grad":
        if result["training"].get(key) is False:  # TOML has no None
            result["training"][key] = None
    return result


def inherited(settings: Settings, text: Mapping[str, object], changes: Settings) -> Settings:
    """For a run whose vocabulary and [model] come from an initial model. `text` is how that model was trained."""
    vocabulary = {key: text.get(key) for key in ("tokenizer", "vocab_size")}
    for section, values in ("text", vocabulary), ("model", settings["model"]):
        for key, wanted in changes.get(section, {}).items():
            if not key.endswith(("dropout", "label_smoothing")) and values.get(key, wanted) != wanted:
                raise ValueError(f"the initial model has {key} = {values[key]!r}, which cannot become {wanted!r}")
    return settings | {"text": settings["text"] | vocabulary}


def resumed(saved: Settings, changes: Settings) -> Settings:
    """Returns a run's saved settings. Only its limits may change, and `recompute`, which affects no result."""
    sections = {"model", "optimizer", "training", "data" if "data" in saved else "text"}
    if set(saved) != sections or not all(isinstance(values, dict) for values in saved.values()):
        raise ValueError(f"the run's record is damaged: it must have the sections {', '.join(sorted(sections))}")
    settings = changed(saved, changes)
    if "data" in saved and "max_steps" in (given := changes.get("training", {})) and "max_epochs" not in given:
        settings["training"]["max_epochs"] = None  # finetune has one limit on its length
    for section, values in saved.items():
        for key, value in values.items():
            wanted = settings[section][key]
            has_same_values = key == "weights" and (value, wanted) == (None, "float32")  # the default loses nothing
            if wanted != value and key not in (*LIMITS, "recompute") and not has_same_values:
                used = f"the default {key}" if value is None else f"{key} = {value!r}"
                raise ValueError(f"the run has {used}, and cannot be resumed with {wanted!r}")
    return settings
