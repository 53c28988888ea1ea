"""What `last.safetensors` holds. docs/training.md describes it.

Version 1 knew nothing of frozen weights, and held the state of fastseq's own optimizers alone.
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

FORMAT = TensorFormat("fastseq-checkpoint", "2", "fit", other_versions=("1",))


class FrozenWeight(NamedTuple):
    position: int  # in a weight file
    name: str  # for messages only, so that renaming an attribute strands no run
    crc32: int


class Checkpoint(NamedTuple):
    progress: Progress
    params: dict[int, Array]  # those that train, by their places among the untied weights
    frozen: list[FrozenWeight]
    optimizer_kind: str
    optimizer: OptimizerState
    states: list[Any]  # what the model carries from batch to batch, on each rank


def encoded(checkpoint: Checkpoint) -> bytes:
    tensors = {f"param.{place}": x for place, x in checkpoint.params.items()} | checkpoint.optimizer.tensors

    def add_state(x: Array) -> str:
        name = f"state.{len(tensors)}"
        tensors[name] = x
        return name

    state, *other_states = map_state(add_state, checkpoint.states) or [None]
    facts = {
        "progress": asdict(checkpoint.progress),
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
    return FORMAT.encoded(on_host, {key: json.dumps(value) for key, value in facts.items()})


def read(path: Path) -> Checkpoint:
    tensors, facts = FORMAT.read(path)
    state_names = [json.loads(facts.get("state", "null")), *json.loads(facts.get("other_states", "[]"))]
    states = map_state(tensors.pop, state_names)
    param_names = [name for name in tensors if name.startswith("param.")]
    params = {int(name.removeprefix("param.")): tensors.pop(name) for name in param_names}
    optimizer = json.loads(facts["optimizer"])
    if facts["version"] == "1":
        frozen = []
        state = _first_optimizer_state(optimizer["iter"], tensors, len(params))
    else:
        frozen = [FrozenWeight(**weight) for weight in json.loads(facts["frozen"])]
        state = OptimizerState(optimizer["attributes"], tensors, optimizer["unsaved"])
    return Checkpoint(Progress(**json.loads(facts["progress"])), params, frozen, optimizer["kind"], state, states)


def _first_optimizer_state(updates: int | None, tensors: dict[str, Array], weights: int) -> OptimizerState:
    """Version 1 has a tensor such as `m.3` for each of the optimizer's lists and each weight."""
    layout: dict[str, Any] = {} if updates is None else {"iter": updates}
    for attribute in {name.partition(".")[0] for name in tensors}:
        layout[attribute] = {"list": [{"array": f"{attribute}.{i}"} for i in range(weights)]}
    return OptimizerState(layout, tensors, [])
