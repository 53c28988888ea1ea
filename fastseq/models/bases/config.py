"""`ModelConfig`, the base of each family's dataclass of settings."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Any, ClassVar, Self

from fastseq import checks
from fastseq.io.checkpoint import Checkpoint

Size = Annotated[int, "at least 1"]
Ratio = Annotated[float, "from 0 to below 1"]


@dataclass(kw_only=True)
class ModelConfig:
    """A family's sizes and settings, as fields. The class variables say how `config.json` spells them."""

    model_types: ClassVar[Sequence[str]] = ()
    class_name: ClassVar[str | None] = None  # of the model in transformers
    keys: ClassVar[Mapping[str, str]] = {}  # from the keys of config.json to the fields
    aliases: ClassVar[Mapping[str, str]] = {}  # more such keys, which are read in preference but never written
    defaults: ClassVar[Mapping[str, Any]] = {}  # by field: what an absent key means, if not the field's own default
    supported: ClassVar[Mapping[str, Sequence[Any]]] = {}  # other keys, and the only values that they may have
    prefix: ClassVar[str] = ""  # which the names of the tensors may have or lack

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == Size or (field.type == Size | None and value is not None):
                setattr(self, field.name, checks.whole_number(field.name, value, 1))
            elif field.type == Ratio or (field.type == Ratio | None and value is not None):
                setattr(self, field.name, checks.number(field.name, value, 0, 1, below_high=True))
            elif field.type is bool:
                setattr(self, field.name, checks.flag(field.name, value))

    def settings(self) -> dict[str, Any]:
        """Its fields, which are also the keywords of the model's constructor."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def settings_in(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Reads `config.json`, and refuses a model that this family cannot run."""
        checkpoint.model_type(cls.model_types)
        checkpoint.expect(cls.supported, prefix=cls.prefix)
        own_defaults = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
        return checkpoint.options({**cls.keys, **cls.aliases}, **own_defaults | dict(cls.defaults))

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
        return kind | Checkpoint.config_for(self.keys, self.settings())

    def weight_count(self) -> int:
        """An estimate, by which a checkpoint that is too large for memory is refused before the model is built."""
        return 0


def block_weights(settings: Mapping[str, Any], matrices: int = 2) -> int:
    """Estimates the weights of a Transformer's blocks, whose feed-forward layers have that many matrices."""
    D, heads, F = (checks.whole_number(name, settings[name], 1) for name in ("d_model", "n_heads", "d_ff"))
    key_heads = checks.whole_number("n_kv_heads", settings.get("n_kv_heads") or heads, 1)
    width = checks.whole_number("head_width", settings.get("head_width") or max(D // heads, 1), 1)
    layers = checks.whole_number("n_layers", settings["n_layers"], 1) + (settings.get("n_decoder_layers") or 0)
    return layers * D * (2 * (heads + key_heads) * width + matrices * F)


def setting(name: str) -> Any:
    """An attribute of a model that is stored in its `config`."""
    return property(lambda model: getattr(model.config, name), lambda model, value: setattr(model.config, name, value))
