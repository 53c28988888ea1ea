"""Loads a model of a given family from a checkpoint, merges any adapter, and compresses it as it is read."""

from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import address_of, memory_of
from fastseq.backends.pages import paged_zeros
from fastseq.io import generation_config, layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import check_keys, versioned
from fastseq.io.source import Origin, source_of
from fastseq.layers.base import Layer
from fastseq.layers.tree import walk
from fastseq.layers.weight_lists import weights_of
from fastseq.models.bases.config import build
from fastseq.models.bases.heads import (
    MULTI_LABEL,
    PROBLEM_TYPES,
    REGRESSION,
    RERANKER_KEYS,
    count_classes,
    labels_in,
    set_problem_type,
)
from fastseq.weights.comparing import checksum, deciding_settings, saved_weights, structure_of, value_checksums
from fastseq.weights.lora import lora_layers, merge_if_possible, remove_lora
from fastseq.weights.quantizing import compress_in_turn, large_layers, with_weights


def load_model(family: Any, checkpoint: Checkpoint, head: str | None, n_classes: int | None) -> Any:
    adapter = checkpoint._adapter
    keeps_head = head is None and n_classes is None
    if adapter is not None and not keeps_head:
        raise ValueError(f"{adapter.name} is an adapter, whose head is its own; for another, export it first")
    if adapter is not None:
        head, n_classes = adapter.head, adapter.n_classes
    if checkpoint._is_own:
        model = _from_weight_file(family, checkpoint, head, n_classes)
    else:
        model = family.from_checkpoint(checkpoint, head, n_classes)
    _read_weights(model, checkpoint)
    _read_settings(model, checkpoint, keeps_head)
    if n_classes is not None and adapter is None:
        source_of(model).task.pop("data", None)  # which describes the examples of another head
    return model


def _from_weight_file(family: Any, checkpoint: Checkpoint, head: str | None, n_classes: int | None) -> Any:
    path = checkpoint._base.get(layout.WEIGHTS)
    try:
        model = build(family, checkpoint.config["settings"], 2 * path.stat().st_size)  # a weight takes 4 bits or more
    except (TypeError, ValueError) as error:
        cause = f"{layout.CONFIG} is wrong, or {layout.WEIGHTS} is cut short"
        raise ValueError(f"{checkpoint.name} is damaged: {cause}: {error}") from None
    if head not in (None, getattr(model, "head", None)) or n_classes not in (None, count_classes(model)):
        raise ValueError(f"{checkpoint.name} loads only with its own head; use the model that it was made from")
    model.load_params(path)
    checkpoint._filled = {id(memory_of(param)) for param in model.params}
    if (classes := count_classes(model)) is not None:
        model.labels = labels_in(checkpoint, classes)
    return model


def _same_view(view: Array, whole: Array, other: Array) -> Array:
    """Return the view of `other` that matches this `view` of `whole`. The two arrays have the same layout."""
    return np.ndarray(view.shape, view.dtype, other.ravel("K"), address_of(view) - address_of(whole), view.strides)


def _read_weights(model: Any, checkpoint: Checkpoint) -> None:
    """Finish loading. When compressing, each large matrix is read, merged with any adapter and rounded in turn.

    Over bfloat16 an adapter is not merged, since its changes are mostly smaller than that format's steps.
    """
    kind: Any = checkpoint._weights
    adapter = checkpoint._adapter
    unmerged = adapter if kind == "bfloat16" or checkpoint._trains_adapter else None
    adapter = None if unmerged else adapter
    unread = checkpoint._unread
    if unread:
        layers = walk(model)
        large = {id(memory_of(layers[path].params[0])) for path in large_layers(model, kind)}
        checkpoint._read([reading for key in set(unread) - large for reading in unread.pop(key)])
    for weight in weights_of(model):
        if id(memory_of(weight.param)) in checkpoint._filled:
            weight.owner._is_loaded = True  # `add_lora` leaves any other head trainable
    # Only matrices start from random values, so the checkpoint decides all the rest.
    loaded = {k for k, x in saved_weights(model).items() if x.ndim < 2 or id(memory_of(x)) in checkpoint._filled}

    def checksums_so_far() -> dict[str, int]:
        weights = saved_weights(model)
        return value_checksums({name: weights[name] for name in loaded if id(memory_of(weights[name])) not in unread})

    checksums = {} if adapter is None else checksums_so_far()
    replaced = () if adapter is None else adapter.add_to(model)
    adapted = lora_layers(model)

    def values_of(path: str, W: Array) -> Array:
        """Read a matrix into pages of its own, since the allocator might never free those of W once written."""
        values = W
        if readings := unread.pop(id(memory_of(W)), None):
            values = paged_zeros(W.shape, W.dtype, "C" if W.flags.c_contiguous else "F")
            checkpoint._read([reading._replace(view=_same_view(reading.view, W, values)) for reading in readings])
            checksums.update({} if adapter is None else {f"{path}.W": checksum(values)})
        if path in adapted:
            adapted[path].add_to(values)
        return values

    if unread:
        if adapted:
            for whole in Layer.trainable(model).params:  # the adapter has its own values for these
                unread.pop(id(memory_of(whole)), None)
            remove_lora(model)
        compress_in_turn(model, kind, values_of)
        for path in set(adapted) - set(large_layers(model, kind)):
            adapted[path].add_to(adapted[path].base.params[0])
    elif adapted:
        merge_if_possible(model)
    with_weights(model, kind, checkpoint.name)
    if adapter is None:
        checksums = checksums_so_far()
        model._origin = Origin(checkpoint._base, structure_of(model), checksums, deciding_settings(model))
    else:
        adapter.check_base(model, checksums, replaced)
    if unmerged is not None:
        unmerged.check_base(model, checksums, unmerged.add_to(model))


def _read_settings(model: Any, checkpoint: Checkpoint, keeps_head: bool) -> None:
    """Read the settings that go with the weights. The model's `Source` keeps the unused ones, to save them again."""
    source = source_of(model)
    vocab_size = getattr(model, "vocab_size", 0)
    ids = {key: checkpoint.config.get(key) for key in ("bos_token_id", "pad_token_id")}
    source.config = {key: i for key, i in ids.items() if type(i) is int and 0 <= i < vocab_size}
    adapter = checkpoint._adapter
    labelled = adapter.facts if adapter and adapter.facts else checkpoint._json(layout.CONFIG)
    if keeps_head and (classes := count_classes(model)) is not None:
        check_keys(labelled, checkpoint._files.name, {"problem_type": PROBLEM_TYPES})
        source.config |= {key: x for key, x in checkpoint.config.items() if key in RERANKER_KEYS}
        if labelled.get("problem_type") in (REGRESSION, MULTI_LABEL):
            set_problem_type(model, labelled["problem_type"], is_own=bool(adapter and adapter.facts))
        if adapter and not adapter.facts:
            model.labels = labels_in(checkpoint, classes)
    if hasattr(model, "start_decoding") and (not checkpoint._is_own or checkpoint._generation_config()):
        model.generation = checkpoint.generation(vocab_size)
        source.generation = generation_config.other_keys(checkpoint._generation_config())
    if getattr(model, "input_kind", "text") != "text" or getattr(model, "image_encoder", None) is not None:
        model.preprocessing = checkpoint._preprocessing()
    elif hasattr(model, "encode"):
        source.pooling = checkpoint._pooling_files()
    if task := checkpoint._json(layout.TASK):
        source.task = versioned(task, f"{layout.TASK} of {checkpoint._files.name}", 1)
