"""The contents of `last.safetensors`, which docs/training.md describes.

Version 2 has no names and no buffers. Version 1 also lacks the frozen weights, and the state of a custom optimizer.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.io.tensor_files import TensorFormat
from fastseq.layers.state import map_state
from fastseq.training.optimizer_state import OptimizerState
from fastseq.training.progress import Progress

FORMAT = TensorFormat("fastseq-checkpoint", "3", "fit", other_versions=("1", "2"))


class FrozenWeight(NamedTuple):
    position: int  # its index in a weight file
    name: str
    crc32: int  # at the start of the run


class Checkpoint(NamedTuple):
    progress: Progress
    params: dict[int, Array]  # the trainable weights, keyed by their positions among the untied weights
    names: list[str] | None  # of all the weights
    frozen: list[FrozenWeight]
    buffers: dict[int, Array]  # the frozen weights that the run has changed, keyed by their `position`
    optimizer_kind: str
    optimizer: OptimizerState
    states: list[Any]  # for each rank, the recurrent state that the model carries from batch to batch


def write(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"param.{position}": x for position, x in checkpoint.params.items()} | checkpoint.optimizer.tensors
    tensors |= {f"buffer.{position}": x for position, x in checkpoint.buffers.items()}

    def add_state(x: Array) -> str:
        name = f"state.{len(tensors)}"
        tensors[name] = x
        return name

    state, *other_states = map_state(add_state, checkpoint.states) or [None]
    metadata = {
        "progress": asdict(checkpoint.progress),
        "names": checkpoint.names,
        "frozen": [weight._asdict() for weight in checkpoint.frozen],
        "optimizer": {
            "kind": checkpoint.optimizer_kind,
            "attributes": checkpoint.optimizer.layout,
            "unsaved": checkpoint.optimizer.unsaved,
        },
        "state": state,
        "other_states": other_states,
    }
    on_host = {name: to_cpu(x) for name, x in tensors.items()}
    FORMAT.write(path, on_host, {key: json.dumps(value) for key, value in metadata.items()})


def read(path: Path) -> Checkpoint:
    tensors, metadata = FORMAT.read(path)
    state_names = [json.loads(metadata.get("state", "null")), *json.loads(metadata.get("other_states", "[]"))]
    states = map_state(lambda name: tensors.pop(str(name)), state_names)
    params = _take_numbered(tensors, "param.")
    buffers = _take_numbered(tensors, "buffer.")
    optimizer = json.loads(metadata["optimizer"])
    if metadata["version"] == "1":
        frozen = []
        state = _v1_optimizer_state(optimizer["iter"], tensors, len(params))
    else:
        frozen = [FrozenWeight(**weight) for weight in json.loads(metadata["frozen"])]
        state = OptimizerState(optimizer["attributes"], tensors, optimizer["unsaved"])
    progress = Progress(**json.loads(metadata["progress"]))
    names = json.loads(metadata.get("names", "null"))
    return Checkpoint(progress, params, names, frozen, buffers, optimizer["kind"], state, states)


def _take_numbered(tensors: dict[str, Array], prefix: str) -> dict[int, Array]:
    numbers = sorted(int(name.removeprefix(prefix)) for name in tensors if name.startswith(prefix))
    return {number: tensors.pop(f"{prefix}{number}") for number in numbers}


def _v1_optimizer_state(updates: int | None, tensors: dict[str, Array], weights: int) -> OptimizerState:
    """Version 1 has one tensor, such as `m.3`, for each of the optimizer's state lists and each weight."""
    layout: dict[str, Any] = {} if updates is None else {"iter": updates}
    for attribute in {name.partition(".")[0] for name in tensors}:
        layout[attribute] = {"list": [{"array": f"{attribute}.{i}"} for i in range(weights)]}
    return OptimizerState(layout, tensors, [])
