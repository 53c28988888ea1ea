"""`ModelConfig`, the base of each family's dataclass of settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Self

from fastseq import checks
from fastseq.checks import Checked
from fastseq.checks import Ratio as Ratio
from fastseq.checks import Size as Size
from fastseq.io.checkpoint import MOST_LAYERS, Checkpoint
from fastseq.layers.fresh import seeded
from fastseq.layers.helpers import delegated

MAX_WEIGHTS = 3_000_000_000  # of a model that is trained from the start
# By class, the name in a model folder of each family that transformers lacks.
OWN_FAMILIES = {"Transformer": "transformer", "TransformerXL": "xl", "BetterRnnlm": "lstm"}


@dataclass(kw_only=True)
class ModelConfig(Checked):
    """A family's sizes and settings, as fields. The class variables say how `config.json` spells them."""

    model_types: ClassVar[Sequence[str]] = ()
    class_name: ClassVar[str | None] = None  # of the model in transformers
    keys: ClassVar[Mapping[str, str]] = {}  # from the keys of config.json to the fields
    aliases: ClassVar[Mapping[str, str]] = {}  # more such keys, which are read in preference but never written
    repeats: ClassVar[Mapping[str, str]] = {}  # more such keys, which are written, and must agree with `keys` if given
    defaults: ClassVar[Mapping[str, Any]] = {}  # by field: what an absent key means, if not the field's own default
    supported: ClassVar[Mapping[str, Sequence[Any]]] = {}  # other keys, and the only values that they may have
    prefix: ClassVar[str] = ""  # which the names of the tensors may have or lack

    def settings(self) -> dict[str, Any]:
        """Its fields, which are also the keywords of the model's constructor."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def settings_in(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Reads `config.json`, and refuses a model that this family cannot run."""
        checkpoint.model_type(cls.model_types)
        checkpoint.expect(cls.supported, prefix=cls.prefix)
        own_defaults = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
        settings = checkpoint.options({**cls.keys, **cls.aliases}, **own_defaults | dict(cls.defaults))
        checkpoint.expect({key: [settings[name]] for key, name in cls.repeats.items()}, prefix=cls.prefix)
        return settings

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **settings: Any) -> Self:
        """The checkpoint's config, with these settings in place of its own. It refuses a model that is too large."""
        config = cls(**cls.settings_in(checkpoint) | settings)
        checkpoint.check_size(config.weight_count())
        return config

    def to_json(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        if type(self).to_json is ModelConfig.to_json:  # so nothing else writes the fields that `keys` lacks
            for field in fields(self):
                is_saved = field.name in (*self.keys.values(), "n_classes")  # which the tensors' shapes give
                if not is_saved and getattr(self, field.name) != self.defaults.get(field.name, field.default):
                    raise ValueError(f"{field.name} would be lost, since {type(self).__name__}.keys has no key for it")
        kind = {"model_type": self.model_types[0], "architectures": self.class_name and [self.class_name]}
        return kind | Checkpoint.config_for({**self.keys, **self.repeats}, self.settings())

    def weight_count(self) -> int:
        """An estimate, by which a checkpoint that is too large for memory is refused before the model is built."""
        return 0


def block_weights(settings: Mapping[str, Any], matrices: int = 2) -> int:
    """Estimates the weights of a Transformer's blocks, whose feed-forward layers have that many matrices."""
    D, heads = settings["d_model"], settings["n_heads"]
    key_heads = settings.get("n_kv_heads") or heads
    width = settings.get("head_width") or max(D // heads, 1)
    layers = sum(checks.whole_number(x, settings.get(x) or 0, 0, MOST_LAYERS) for x in ("n_layers", "n_decoder_layers"))
    return layers * D * (2 * (heads + key_heads) * width + matrices * settings["d_ff"])


def build(family: Any, settings: Mapping[str, Any], room: float = math.inf, blank: bool = True) -> Any:
    """Builds a model, unless it would have over `room` weights. Those of a `blank` one are about to be loaded."""
    if hasattr(family, "config_class"):
        weights = family.config_class(**settings).weight_count()
    else:  # the book's LSTM
        V, H = (checks.whole_number(name, settings.get(name), 1) for name in ("vocab_size", "hidden_size"))
        weights = V * H + 16 * H * H
    if weights > room:
        raise ValueError(f"the model would have over {weights:,} weights, but there is room for {room:,}")
    if not blank:
        return family(**settings)
    with seeded(0):  # these two have no init_std, and must not use up the caller's random numbers
        return family(**settings, **({} if family.__name__ in ("Transformer", "BetterRnnlm") else {"init_std": 0}))


def setting(name: str) -> Any:
    """An attribute of a model that is stored in its `config`."""
    return delegated("config", name)
