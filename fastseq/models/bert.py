"""The encoder-only Transformer (Devlin et al., 2019)."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from fastseq import Checkpoint, EncoderBlock, EncoderStack, Fresh, LearnedPositions, checks
from fastseq.models.bases.encoder import HEADS, EncoderModel, Head
from fastseq.models.bases.hints import Activation, Array, StrPath
from fastseq.models.bases.model import check_sizes, dropout_layer

CLASSIFIERS: dict[str, Head] = {"BertForSequenceClassification": "sequence", "BertForTokenClassification": "token"}
SUPPORTED: dict[str, list[Any]] = {
    "architectures": [None, *([name] for name in ("BertModel", "BertForMaskedLM", "BertForPreTraining", *CLASSIFIERS))],
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
    "problem_type": [None, "single_label_classification", "regression"],
}
# Counters that older files kept, and the heads that were not asked for.
UNNEEDED = r"embeddings\.(position|token_type)_ids|(pooler\.dense|classifier|cls\.(predictions|seq_relationship))\..+"
# A checkpoint's name for each layer, and ours.
TABLE_NAMES = {"word": "table", "position": "positions", "token_type": "types"}
BLOCK_NAMES = {
    "attention.output.dense": "attention.out_proj",
    "attention.output.LayerNorm": "norms.0",
    "intermediate.dense": "feed_forward.up",
    "output.dense": "feed_forward.down",
    "output.LayerNorm": "norms.1",
}
HEAD_NAMES = {
    "masked": {
        "cls.predictions.transform.dense": "head_layer.layers.0",
        "cls.predictions.transform.LayerNorm": "head_layer.layers.2",
    },
    "sequence": {"classifier": "output_layer", "pooler.dense": "head_layer.layers.0"},
    "token": {"classifier": "output_layer"},
    "none": {},
}


class Bert(EncoderModel):
    """Post-norm blocks over the sum of token, position and type embeddings. The defaults are BERT's base model.

    The "masked" head scores the vocabulary at each token. "token" scores `n_classes` at each token, and "sequence"
    once, from the first. `mask` (N, T) is 1 or True at real tokens; the others cost no work and have no effect.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 768,
        n_heads: int = 12,
        n_layers: int = 12,
        d_ff: int = 3072,
        max_len: int = 512,
        n_types: int = 2,
        head: Head = "masked",
        n_classes: int | None = None,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        head_dropout: float | None = None,
        activation: Activation = "gelu",
        eps: float = 1e-12,
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, max_len=max_len, n_types=n_types)
        self.head = checks.choice("head", head, HEADS)
        if (n_classes is None) == (head in ("sequence", "token")):
            raise ValueError(f"n_classes goes with the 'sequence' and 'token' heads, but is {n_classes} for {head!r}")
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps=eps, dtype=dtype)

        def block() -> EncoderBlock:
            attention = fresh.attention(n_heads, False, attention_dropout)
            feed_forward = fresh.feed_forward(d_ff, activation)
            return EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], dropout)

        self.table = fresh.table(vocab_size, output_bias=head == "masked")
        self.positions = LearnedPositions(fresh.matrix(max_len, d_model))
        self.types = fresh.table(n_types)
        self.input_norm = fresh.norm()
        self.input_dropout = dropout_layer("dropout", dropout)
        self.stack = EncoderStack([block() for _ in range(n_layers)])
        self._add_head(fresh, n_classes, activation, dropout if head_dropout is None else head_dropout)

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath, head: Head | None = None, n_classes: int | None = None) -> Self:
        """A BERT checkpoint, by its Hugging Face name or from a folder in that layout.

        By default it has the checkpoint's head, if any. Another head, or another `n_classes`, gets fresh weights.
        """
        head = head and checks.choice("head", head, HEADS)
        checkpoint = Checkpoint(name_or_folder, "bert", SUPPORTED, prefix="bert.")
        options = _options_of(checkpoint)
        D = options["d_model"]
        with checkpoint:
            for table, rows in ("word", "vocab_size"), ("position", "max_len"), ("token_type", "n_types"):
                checkpoint.require(f"embeddings.{table}_embeddings.weight", (options[rows], D))
            checkpoint.require(f"encoder.layer.{options['n_layers'] - 1}.output.dense.weight", (D, options["d_ff"]))
            saved = _saved_head(checkpoint)
            head = head or (saved.kind if n_classes is None or saved.classes else "sequence")
            n_classes = saved.classes if n_classes is None and head == saved.kind else n_classes
            model = cls(**options, head=head, n_classes=n_classes, init_std=0)
            views = checkpoint_views(model, Bert.named_params(model))
            if HeadChoice(head, n_classes) != saved:
                _draw_head(views, checkpoint, Fresh(D, checkpoint.ratio("initializer_range", 0.02)))
            checkpoint.fill(views)
            if "cls.predictions.bias" in views:
                checkpoint.check_tie("cls.predictions.decoder.weight", model.table.W)
                checkpoint.check_tie("cls.predictions.decoder.bias", views["cls.predictions.bias"])
            checkpoint.finish(UNNEEDED)
        return model


class HeadChoice(NamedTuple):
    kind: Head
    classes: int | None


def _options_of(config: Checkpoint) -> dict[str, Any]:
    dropout = config.ratio("hidden_dropout_prob", 0.1)
    return {
        "vocab_size": config.size("vocab_size", 30522),
        "d_model": config.size("hidden_size", 768),
        "n_heads": config.size("num_attention_heads", 12),
        "n_layers": config.layer_count("num_hidden_layers", 12),
        "d_ff": config.size("intermediate_size", 3072),
        "max_len": config.size("max_position_embeddings", 512),
        "n_types": config.size("type_vocab_size", 2),
        "dropout": dropout,
        "attention_dropout": config.ratio("attention_probs_dropout_prob", 0.1),
        "head_dropout": config.ratio("classifier_dropout", dropout),
        "activation": config.activation("hidden_act", "gelu"),
        "eps": config.ratio("layer_norm_eps", 1e-12),
    }


def _saved_head(checkpoint: Checkpoint) -> HeadChoice:
    if kind := CLASSIFIERS.get(checkpoint.get("architectures", [""])[0]):
        return HeadChoice(kind, (*checkpoint.shape("classifier.bias"), 1)[0])
    return HeadChoice("masked" if "cls.predictions.transform.dense.weight" in checkpoint else "none", None)


def _draw_head(views: dict[str, Array], checkpoint: Checkpoint, fresh: Fresh) -> None:
    """Gives the head fresh matrices, and takes it out of what is to be loaded. A saved pooler serves any classifier."""
    new = ("cls.", "classifier.", *([] if "pooler.dense.weight" in checkpoint else ["pooler."]))
    for name in [name for name in views if name.startswith(new)]:
        view = views.pop(name)
        if view.ndim == 2:
            view.T[...] = fresh.matrix(*view.T.shape)


def checkpoint_views(model: Bert, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The model's `named_params` or `named_grads`, under the names and in the shapes of a checkpoint.

    BERT keeps every matrix as (outputs, inputs), the square ones too, and Q, K and V apart.
    """
    views = {f"embeddings.{theirs}_embeddings.weight": arrays[f"{ours}.W"] for theirs, ours in TABLE_NAMES.items()}
    layers = {"embeddings.LayerNorm": "input_norm"}
    for i in range(len(model.stack.blocks)):
        block = f"encoder.layer.{i}"
        layers |= {f"{block}.{theirs}": f"stack.blocks.{i}.{ours}" for theirs, ours in BLOCK_NAMES.items()}
        W = arrays[f"stack.blocks.{i}.attention.qkv.W"]
        b = arrays[f"stack.blocks.{i}.attention.qkv.b"]
        for part, name in enumerate(["query", "key", "value"]):
            columns = slice(part * len(W), (part + 1) * len(W))
            views[f"{block}.attention.self.{name}.weight"] = W[:, columns].T
            views[f"{block}.attention.self.{name}.bias"] = b[columns]
    for theirs, ours in (layers | HEAD_NAMES[model.head]).items():
        is_norm = theirs.endswith("LayerNorm")
        views[f"{theirs}.weight"] = arrays[f"{ours}.gamma"] if is_norm else arrays[f"{ours}.W"].T
        views[f"{theirs}.bias"] = arrays[f"{ours}.beta" if is_norm else f"{ours}.b"]
    if model.head == "masked":
        views["cls.predictions.bias"] = arrays["table.b"]
    return views
