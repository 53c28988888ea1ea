"""What encoders share in loading a checkpoint's head: which one it is, and the names of its classes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.io import layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.source import source_of
from fastseq.layers.activation import Tanh
from fastseq.layers.dropout import TimeDropout
from fastseq.layers.fresh import Fresh
from fastseq.layers.regression import MeanSquaredError
from fastseq.layers.sequential import Sequential
from fastseq.layers.sigmoid_losses import BinaryCrossEntropy
from fastseq.models.bases.encoder import HEADS, EncoderModel

REGRESSION, MULTI_LABEL = "regression", "multi_label_classification"
PROBLEM_TYPES = "single_label_classification", REGRESSION, MULTI_LABEL
RERANKER_KEYS = "sbert_ce_default_activation_function", "sentence_transformers"  # of config.json


class HeadChoice(NamedTuple):
    kind: Any  # None for one that fastseq lacks
    classes: int | None = None


def chosen_head(checkpoint: Checkpoint, saved: HeadChoice, head: str | None, n_classes: int | None) -> HeadChoice:
    """Return the head that the caller asks for, which by default is the checkpoint's."""
    head = head or (saved.kind if n_classes is None or saved.classes else "sequence")
    if head is None:
        raise ValueError(f"{checkpoint.refusal('architectures')}; head='none' loads the encoder without that head")
    return HeadChoice(head, saved.classes if n_classes is None and head == saved.kind else n_classes)


def check_head(head: str, n_classes: int | None) -> None:
    checks.choice("head", head, HEADS)
    if (n_classes is None) == (head in ("sequence", "token")):
        raise ValueError(f"n_classes goes with the 'sequence' and 'token' heads, but is {n_classes} for {head!r}")


def tanh_head(fresh: Fresh, dropout: float) -> Sequential:
    """Return the layers that RoBERTa and its successors put before a sequence's classes."""
    return Sequential(TimeDropout(dropout), fresh.affine(fresh.d_model, fresh.d_model), Tanh(), TimeDropout(dropout))


def saved_classes(checkpoint: Checkpoint, layer: str) -> int:
    return (*checkpoint.shape(f"{layer}.bias"), 1)[0]


def initialise(views: dict[str, Array], names: list[str], checkpoint: Checkpoint) -> None:
    """Give the matrices among the `names` of a new head random values, and remove all those names from `views`."""
    fresh = Fresh(1, checkpoint.options({"init_std": "std", "initializer_range": "std"}, std=0.02)["std"])
    for name in names:
        if (view := views.pop(name)).ndim == 2:
            view.T[...] = fresh.matrix(*view.T.shape)


def plain_pooler(width: int) -> dict[str, Array]:
    """Return an identity pooler, since transformers expects a pooler in an encoder with no head."""
    return {"pooler.dense.weight": np.eye(width, dtype=np.float32), "pooler.dense.bias": np.zeros(width, np.float32)}


def has_sequence_head(checkpoint: Checkpoint) -> bool:
    if checkpoint._adapter is not None and checkpoint._adapter.head == "sequence":
        return True
    if checkpoint._is_own:
        return "id2label" in checkpoint.config
    return any(str(name).endswith("ForSequenceClassification") for name in checkpoint.config.get("architectures") or ())


def has_several_labels(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("problem_type") == MULTI_LABEL


def problem_type_of(model: object) -> str | None:
    """Return `REGRESSION`, `MULTI_LABEL`, or None for any other head."""
    return source_of(model).config.get("problem_type")


def set_problem_type(model: EncoderModel, problem_type: str, is_own: bool) -> None:
    """Record what the head predicts, and give the model its loss. `is_own` says that fastseq trains the head."""
    config = source_of(model).config
    config["problem_type"] = problem_type
    if model.head == "sequence":
        model.loss_layer = MeanSquaredError() if problem_type == REGRESSION else BinaryCrossEntropy()
    if is_own and problem_type == REGRESSION:  # or a CrossEncoder of sentence-transformers would apply a sigmoid
        config["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}


def count_classes(model: Any) -> int | None:
    if getattr(model, "head", None) in ("sequence", "token"):
        return model.output_layer.params[0].shape[-1]
    return getattr(getattr(model, "config", None), "n_classes", None)


def labels_in(checkpoint: Checkpoint, count: int | None) -> list[str] | None:
    names = checkpoint._json(layout.CONFIG).get("id2label")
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
