"""The names of a classifier's classes, as a checkpoint's config has them."""

from collections.abc import Mapping
from typing import Any

from fastseq import Checkpoint


def has_several_labels(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("problem_type") not in (None, "single_label_classification", "regression")


def labels_in(checkpoint: Checkpoint, count: int | None) -> list[str] | None:
    names = checkpoint.config.get("id2label")
    if not isinstance(names, dict) or len(names) != count:
        return None
    return [str(names.get(str(i), f"LABEL_{i}")) for i in range(len(names))]


def labels_config(given: list[str] | None, count: int | None) -> dict[str, Any]:
    if count is None:
        return {}
    if isinstance(given, Mapping):
        raise TypeError("labels must be a list of the classes' names, in the order of their ids")
    labels = [f"LABEL_{i}" for i in range(count)] if given is None else list(map(str, given))
    if len(labels) != count:
        raise ValueError(f"labels has {len(labels)} names, but the model has {count} classes")
    return {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}
