"""A command's settings: a preset, and the TOML file that changes it."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.files import LARGEST_SETTINGS, StrPath, read_at_most
from fastseq.optim.muon import Muon
from fastseq.optim.optimizers import AdamW
from fastseq.training.plan import SHORTEST_RUN, TrainingPlan

Settings = dict[str, dict[str, Any]]  # keyed by section
LIMITS = "max_steps", "max_epochs", "max_minutes", "patience"  # these may change on resuming
PLAN = {field.name: field.default for field in fields(TrainingPlan)}
# Every run has saved these keys. The default of any later field matches how fit behaved before it was added.
FIRST_PLAN_KEYS = (
    *LIMITS,
    *("schedule", "warmup_steps", "accumulate", "max_grad", "checkpoint_every", "average", "log_every", "seed"),
)


class Preset(NamedTuple):
    name: str
    settings: Settings


def read_settings(path: StrPath) -> Settings:
    data = read_at_most(path, LARGEST_SETTINGS)
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as TOML in UTF-8: {error}") from None


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    if not isinstance(changes, Mapping):
        raise TypeError(f"settings must be a dict of sections, not {type(changes).__name__}")
    for section, values in changes.items():
        if section not in settings or not isinstance(values, Mapping):
            raise ValueError(
                f"{section!r} is not a section of the settings, which are {', '.join(f'[{s}]' for s in settings)}"
            )
        if unknown := [key for key in values if key not in settings[section]]:
            raise ValueError(f"[{section}] has no setting {unknown[0]!r}; it has {', '.join(settings[section])}")
    result = {section: values | dict(changes.get(section, {})) for section, values in settings.items()}
    if "max_epochs" in (given := changes.get("training", {})) and "max_steps" not in given:
        result["training"]["max_steps"] = None
    for key in *LIMITS, "max_grad":
        if result["training"][key] is False:  # TOML has no None
            result["training"][key] = None
    return result


def resolve(preset: Settings, changes: Mapping[str, Any]) -> Settings:
    settings = changed(preset, changes)
    training = settings["training"]
    given = changes.get("training", {})
    if callable(training["schedule"]):
        raise TypeError("a model folder cannot store a function, so schedule must be a name; fit takes a function")
    TrainingPlan(**training)
    if training["max_steps"] is not None and "warmup_steps" not in given:
        training["warmup_steps"] = min(training["warmup_steps"], training["max_steps"] // SHORTEST_RUN)
    return settings


def optimizer_maker(section: Mapping[str, Any]) -> Callable[[Any], AdamW]:
    """Validates the [optimizer] section now, and returns a function that builds the optimizer for a model."""
    options = dict(section)
    kind = checks.choice("kind", options.pop("kind"), ["adamw", "muon"])
    plain = AdamW(**options)
    checks.positive("lr", plain.lr)
    return lambda model: Muon(model, **options) if kind == "muon" else plain


def inherited(settings: Settings, initial: Settings, changes: Mapping[str, Any]) -> Settings:
    """Takes the vocabulary and sizes from the initial model of a run. Raises if `changes` contradicts them."""
    fixed = {"text": {key: initial["text"].get(key) for key in ("tokenizer", "vocab_size")}, "model": initial["model"]}
    settings = settings | {"text": settings["text"] | fixed["text"], "model": fixed["model"]}
    wanted = changed(settings, changes)
    for section, values in fixed.items():
        for key, value in values.items():
            if not key.endswith(("dropout", "label_smoothing")) and wanted[section][key] != value:
                raise ValueError(
                    f"the initial model has {key} = {value!r}, which cannot become {wanted[section][key]!r}"
                )
    return settings


def with_added(config: Mapping[str, Any], added: Settings) -> dict[str, Any]:
    """Fills in the settings that an older config lacks. `added` holds the values that give the old behaviour."""
    later_plan = {key: value for key, value in PLAN.items() if key not in FIRST_PLAN_KEYS}
    filled = dict(config)
    for section, values in (added | {"training": later_plan | added.get("training", {})}).items():
        if isinstance(stored := config.get(section, {}), dict):
            filled[section] = values | stored
    return filled


def saved_settings(path: Path, config: Mapping[str, Any], like: Settings, added: Settings) -> Settings:
    """Returns a run's saved settings, with the sections and keys of `like`. No value ever comes from a preset."""
    filled = with_added(config, added)
    settings = {}
    for section, wanted in like.items():
        if not isinstance(filled.get(section), dict):
            raise ValueError(f"{path} is damaged: {section!r} does not hold that section's settings")
        if missing := [key for key in wanted if key not in filled[section]]:
            raise ValueError(f"{path} is damaged: {section!r} lacks {missing[0]!r}")
        if unknown := [key for key in config.get(section, ()) if key not in wanted]:
            raise ValueError(f"{path} is damaged, or needs a newer fastseq: {section!r} has {unknown[0]!r}")
        settings[section] = {key: filled[section][key] for key in wanted}
    return settings


class Difference(NamedTuple):
    key: str
    saved_value: Any
    wanted: Any


def _difference(saved: Settings, wanted: Settings, changes: Mapping[str, Any]) -> Difference | None:
    """Returns the first setting that differs, ignoring the limits and the settings derived from them."""
    for section, values in saved.items():
        for key, value in values.items():
            follows_limits = key in LIMITS or (key == "warmup_steps" and key not in changes.get("training", {}))
            if wanted[section][key] != value and not follows_limits:
                return Difference(key, value, wanted[section][key])
    return None


def _conflict_error(difference: Difference) -> ValueError:
    key, saved_value, wanted = difference
    return ValueError(f"the run has {key} = {saved_value!r}, and cannot be resumed with {wanted!r}")


def resumed(
    saved: Settings,
    saved_preset: str | None,
    preset: Preset | None,
    changes: Mapping[str, Any],
    say: Callable[[str], None],
) -> Settings:
    """Returns a run's saved settings with new limits. Other changes, and any different preset, must agree with them.

    The run's own preset may have changed since. If the run saved no preset name, the given one is taken as its own.
    """
    settings = changed(saved, changes)
    if difference := _difference(saved, settings, changes):
        raise _conflict_error(difference)
    if preset is not None and (difference := _difference(saved, resolve(preset.settings, changes), changes)):
        if saved_preset not in (None, preset.name):
            raise _conflict_error(difference)
        key, kept, wanted = difference
        say(f"the run keeps its own settings, such as {key} = {kept!r} where the preset {preset.name} has {wanted!r}")
    return settings
