"""What a model remembers of the folder that it was opened from, in order to save itself whole."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fastseq.io import generation_config, layout
from fastseq.io.hub import ModelFiles
from fastseq.io.parsing import Json, check_keys
from fastseq.weights.comparing import Structure


class Origin(NamedTuple):
    """A model's base, as it was loaded. An adapter holds what has changed since."""

    files: ModelFiles
    structure: Structure
    checksums: dict[str, int]  # by the name of each weight
    settings: Json


@dataclass
class Source:
    config: Json = field(default_factory=dict)  # keys of config.json that the model's own config lacks
    generation: Json = field(default_factory=dict)  # keys of generation_config.json that `generation` lacks
    pooling: Json = field(default_factory=dict)  # the files for sentence-transformers, by name
    task: Json = field(default_factory=dict)  # the contents of fastseq_task.json


def source_of(model: object) -> Source:
    return vars(model).setdefault("_source", Source())


def check_generation(model: object, *honoured: str) -> None:
    """Refuses a model whose `generation_config.json` asks for a way of decoding that fastseq lacks."""
    asked = {key: x for key, x in source_of(model).generation.items() if key not in honoured}
    try:
        check_keys(asked, f"the model's {layout.GENERATION}", generation_config.UNSUPPORTED)
    except ValueError as error:
        raise ValueError(f"{error}; to do without it, export the model and delete that key") from None
