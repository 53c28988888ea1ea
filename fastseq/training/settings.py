"""A command's settings: a preset, and the TOML file that changes it."""

import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from fastseq.files import LARGEST_SETTINGS, StrPath, read_at_most
from fastseq.training.plan import TrainingPlan

Settings = dict[str, dict[str, Any]]  # by section
LIMITS = "max_steps", "max_epochs", "max_minutes", "patience"  # may change on resuming
SHORTEST_RUN = 5  # in warm-ups
PLAN = {field.name: field.default for field in fields(TrainingPlan)}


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
    training, given = settings["training"], changes.get("training", {})
    TrainingPlan(**training)
    if training["max_steps"] is not None and "warmup_steps" not in given:
        training["warmup_steps"] = min(training["warmup_steps"], training["max_steps"] // SHORTEST_RUN)
    return settings


def saved_settings(path: Path, config: Mapping[str, Any], like: Settings) -> Settings:
    for section, values in like.items():
        if not isinstance(config.get(section), dict) or config[section].keys() != values.keys():
            raise ValueError(f"{path} is damaged: {section!r} does not hold that section's settings")
    return {section: config[section] for section in like}


def resumed(saved: Settings, preset: Settings | None, changes: Mapping[str, Any]) -> Settings:
    """A run's own settings with new limits. Anything else that is given has to agree with them."""
    settings = changed(saved, changes)
    wanted = settings if preset is None else resolve(preset, changes)
    for section, values in saved.items():
        for key, value in values.items():
            follows_limits = key in LIMITS or (key == "warmup_steps" and key not in changes.get("training", {}))
            if wanted[section][key] != value and not follows_limits:
                raise ValueError(f"the run has {key} = {value!r}, and cannot be resumed with {wanted[section][key]!r}")
    return settings
