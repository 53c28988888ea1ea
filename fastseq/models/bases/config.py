"""`ModelConfig`, the base of each family's dataclass of hyperparameters."""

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
    """The base class of the dataclasses that hold a model's hyperparameters.

    A model builds its config from its constructor's keywords, and keeps it as ``model.config``. The config is what
    gets saved with the weights. Changing it afterwards does not change the layers.

    In a subclass, the fields are the hyperparameters. The class variables below say how they are stored in a
    checkpoint's ``config.json``. :doc:`/docs/pretrained` has a complete example.

    Attributes
    ----------
    model_types : sequence of str
        The values of ``model_type`` that this family opens. The first is the one that is written.
    class_name : str or None
        The name of the model's class in `transformers`, which is written to ``architectures``.
    keys : dict
        Maps each key of ``config.json`` to a field. The values are checked as in `Checkpoint.options`.
    aliases : dict
        More such keys, which are read in preference to those in `keys`, but never written.
    repeats : dict
        More such keys, which are written too. If a checkpoint has one, it must agree with the key in `keys`.
    defaults : dict
        Maps a field to its value when the key is absent, if that is not the field's own default.
    supported : dict
        Maps any other key that would change the result to the list of values that are accepted. A key that is listed
        nowhere is ignored, apart from the few that `Checkpoint.expect` always checks.
    prefix : str
        A prefix, such as ``"model."``, that the names of the checkpoint's tensors may have or lack.
    """

    model_types: ClassVar[Sequence[str]] = ()
    class_name: ClassVar[str | None] = None
    keys: ClassVar[Mapping[str, str]] = {}
    aliases: ClassVar[Mapping[str, str]] = {}
    repeats: ClassVar[Mapping[str, str]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {}
    supported: ClassVar[Mapping[str, Sequence[Any]]] = {}
    prefix: ClassVar[str] = ""

    def settings(self) -> dict[str, Any]:
        """Return the fields as a dict. They are also keywords of the model's constructor."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def settings_in(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Read the fields from a `Checkpoint`, and return them as a dict.

        It raises `ValueError` for a model that this family cannot run. Extend it to read what `keys` cannot express.
        """
        checkpoint.model_type(cls.model_types)
        checkpoint.expect(cls.supported, prefix=cls.prefix)
        own_defaults = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
        settings = checkpoint.options({**cls.keys, **cls.aliases}, **own_defaults | dict(cls.defaults))
        checkpoint.expect({key: [settings[name]] for key, name in cls.repeats.items()}, prefix=cls.prefix)
        return settings

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **settings: Any) -> Self:
        """Return the config of a `Checkpoint`, with any fields in `settings` overridden.

        It raises `ValueError` if the model would not fit in memory.
        """
        config = cls(**cls.settings_in(checkpoint) | settings)
        checkpoint.check_size(config.weight_count())
        return config

    def to_json(self) -> dict[str, Any]:
        """Return the contents of ``config.json`` as a dict. Extend it to write what `keys` cannot express."""
        if type(self).to_json is ModelConfig.to_json:  # so nothing else writes the fields that `keys` lacks
            for field in fields(self):
                is_saved = field.name in (*self.keys.values(), "n_classes")  # which the tensors' shapes give
                if not is_saved and getattr(self, field.name) != self.defaults.get(field.name, field.default):
                    raise ValueError(f"{field.name} would be lost, since {type(self).__name__}.keys has no key for it")
        kind = {"model_type": self.model_types[0], "architectures": self.class_name and [self.class_name]}
        return kind | Checkpoint.config_for({**self.keys, **self.repeats}, self.settings())

    def weight_count(self) -> int:
        """Estimate the number of weights, so that too large a checkpoint is refused before the model is built.

        The estimate is 0 unless the subclass defines this method.
        """
        return 0


def block_weights(settings: Mapping[str, Any], matrices: int = 2) -> int:
    """Estimate the number of weights in a Transformer's blocks. Each feed-forward layer has `matrices` matrices."""
    D, heads = settings["d_model"], settings["n_heads"]
    key_heads = settings.get("n_kv_heads") or heads
    width = settings.get("head_width") or max(D // heads, 1)
    layers = sum(checks.whole_number(x, settings.get(x) or 0, 0, MOST_LAYERS) for x in ("n_layers", "n_decoder_layers"))
    return layers * D * (2 * (heads + key_heads) * width + matrices * settings["d_ff"])


def build(family: Any, settings: Mapping[str, Any], room: float = math.inf, blank: bool = True) -> Any:
    """Build a model, unless it would have over `room` weights. If `blank`, its weights are about to be loaded."""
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
    """Return a property of a model that reads and writes the field `name` of its `config`."""
    return delegated("config", name)
