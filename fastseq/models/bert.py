"""The encoder-only Transformer (Devlin et al., 2019), and its relatives RoBERTa, XLM-RoBERTa and DistilBERT."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

import fastseq
from fastseq import Checkpoint, EncoderBlock, EncoderStack, Fresh, PretrainedModel, Sequences, Sequential, checks
from fastseq.models.bases.bert_tables import DIALECTS, Dialect
from fastseq.models.bases.encoder import HEADS, EncoderModel, Head
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.labels import has_several_labels, labels_config, labels_in
from fastseq.models.bases.model import (
    block_weights,
    check_sizes,
    derived,
    dropout_layer,
    plain_pooler,
    rows_of,
    stack_options,
)

SUPPORTED: dict[str, list[Any]] = {
    "position_embedding_type": ["absolute"],
    "tie_word_embeddings": [True],
    "is_decoder": [False],
    "is_causal": [False],
}
# How the name of a class of transformers ends, for each head.
CLASS_ENDINGS: dict[Head, str] = {
    "masked": "ForMaskedLM",
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "none": "Model",
}
TABLE_NAMES = {"word": "table", "position": "positions", "token_type": "types"}
COUNTERS = r"embeddings\.(position|token_type)_ids"  # which older files kept
KNOWN_HEADS = r"(pooler|(pre_)?classifier|cls\.(predictions|seq_relationship)|lm_head|vocab_\w+)\..+"
ANY_HEAD = r"(?!embeddings\.|encoder\.|transformer\.).+"
ROBERTAS = "roberta", "xlm-roberta"


class HeadChoice(NamedTuple):
    kind: Head | None  # None for one that fastseq lacks
    classes: int | None = None


class Bert(EncoderModel, PretrainedModel):
    """Post-norm blocks over the sum of token, position and type embeddings. The defaults are BERT's base model.

    The "masked" head scores the vocabulary at each token. "token" scores `n_classes` at each token, and "sequence"
    once, from the first. `mask` (N, T) is 1 or True at real tokens; the others cost no work and have no effect.

    The RoBERTas count positions from `pad_id` + 1. DistilBERT has no types.
    """

    labels: list[str] | None = None  # the names of the classes
    unused_pooler: Mapping[str, Array] = {}  # that transformers expects of a model with no head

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
        model_type: Literal["bert", "roberta", "xlm-roberta", "distilbert"] = "bert",
        pad_id: int = 1,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, max_len=max_len, n_types=n_types)
        self.head = checks.choice("head", head, HEADS)
        if (n_classes is None) == (head in ("sequence", "token")):
            raise ValueError(f"n_classes goes with the 'sequence' and 'token' heads, but is {n_classes} for {head!r}")
        self.model_type = checks.choice("model_type", model_type, list(DIALECTS))
        self._first_position = checks.whole_number("pad_id", pad_id, 0) + 1 if model_type in ROBERTAS else 0
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps=eps, dtype=dtype)

        def block() -> EncoderBlock:
            attention = fresh.attention(n_heads, False, attention_dropout)
            feed_forward = fresh.feed_forward(d_ff, activation)
            return EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], dropout)

        self.table = fresh.table(vocab_size, output_bias=head == "masked")
        self.positions = fastseq.LearnedPositions(fresh.matrix(self._first_position + max_len, d_model))
        self.types = None if model_type == "distilbert" else fresh.table(n_types)
        self.input_norm = fresh.norm()
        self.input_dropout = dropout_layer("dropout", dropout)
        self.stack = EncoderStack([block() for _ in range(n_layers)])
        if head == "masked":
            function = fresh.activation("gelu" if model_type in ROBERTAS else activation)
            self.head_layer = Sequential(fresh.affine(d_model, d_model), function, fresh.norm())
        elif n_classes is not None:
            self.head_layer = self._before_classes(fresh, dropout if head_dropout is None else head_dropout)
            self.output_layer = fresh.affine(d_model, checks.whole_number("n_classes", n_classes, 1))
        self.loss_layer = fastseq.TimeSoftmaxWithLoss()

    def _before_classes(self, fresh: Fresh, dropout: float) -> Sequential:
        layers: list[Any] = []
        if self.head == "sequence":
            if self.model_type in ROBERTAS:
                layers.append(dropout_layer("head_dropout", dropout))
            layers.append(fresh.affine(fresh.d_model, fresh.d_model))
            layers.append(fastseq.ReLU() if self.model_type == "distilbert" else fastseq.Tanh())
        return Sequential(*layers, dropout_layer("head_dropout", dropout))

    @derived
    def max_len(self) -> int | None:
        rows = getattr(self.positions, "max_len", None)
        return rows and rows - self._first_position

    def _positions_of(self, ids: Array, seq: Sequences) -> Array:
        if not self._first_position:
            return seq.positions
        pad_id = self._first_position - 1
        counted = ids != pad_id
        before = np.concatenate([[0], counted.cumsum()])  # how many count, of all the rows before each
        return pad_id + counted * (before[1:] - before[seq.offsets[:-1]].repeat(seq.lengths))

    def architecture(self) -> dict[str, Any]:
        options = stack_options(self.stack) | {
            "vocab_size": self.vocab_size,
            "max_len": self.max_len,
            "head": self.head,
        }
        options |= {"model_type": self.model_type, "head_dropout": None}
        if self.model_type != "distilbert":  # whose config cannot say these
            options |= {"n_types": rows_of(self.types), "eps": self.input_norm.eps}
        if self._first_position:
            options["pad_id"] = self._first_position - 1
        if self.output_layer is not None:
            options["n_classes"] = self.output_layer.params[0].shape[1]
            options["head_dropout"] = self.head_layer.layers[-1].dropout_ratio
        return options

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Head | None, n_classes: int | None) -> Self:
        head = head and checks.choice("head", head, HEADS)
        model_type = checkpoint.model_type(list(DIALECTS))
        dialect = DIALECTS[model_type]
        checkpoint.expect(SUPPORTED, prefix=dialect.prefix)
        options = checkpoint.options(dialect.config_keys | dialect.second_keys, **dialect.defaults)
        positions = options["max_len"]
        options["max_len"] -= options.get("pad_id", -1) + 1
        if model_type != "bert":  # which is all that a subclass may know of
            options["model_type"] = model_type
        rows = options["vocab_size"] + positions + options.get("n_types", 0)
        checkpoint.check_size(rows * options["d_model"] + block_weights(options))

        saved = _saved_head(checkpoint, dialect)
        head = head or (saved.kind if n_classes is None or saved.classes else "sequence")
        if head is None:
            key = "problem_type" if has_several_labels(checkpoint) else "architectures"
            raise ValueError(f"{checkpoint.refusal(key)}; head='none' loads the encoder without that head")
        n_classes = saved.classes if n_classes is None and head == saved.kind else n_classes
        if model_type == "distilbert" and head == "token":
            del options["head_dropout"]  # it is the sequence head's
        model = cls(**options, head=head, n_classes=n_classes, init_std=0)
        if head == "none" and "pooler.dense.weight" in checkpoint:
            model.unused_pooler = plain_pooler(options["d_model"])
        views = Bert.checkpoint_views(model, Bert.named_params(model)) | dict(model.unused_pooler)
        if HeadChoice(head, n_classes) == saved:
            model.labels = labels_in(checkpoint, n_classes)
        else:
            _draw_head(views, checkpoint, dialect, head)
        ties = {f"{dialect.word_output}.weight": next(iter(views)), f"{dialect.word_output}.bias": dialect.word_bias}
        if head != "masked":  # then the second names matter only if the first are absent
            ties = {second: name for second, name in ties.items() if name not in checkpoint}
        checkpoint.fill(views, ties=ties, unneeded=f"{COUNTERS}|{ANY_HEAD if saved.kind is None else KNOWN_HEADS}")
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        dialect = DIALECTS[self.model_type]
        options = self.architecture()
        options["max_len"] += self._first_position
        config = {"model_type": self.model_type, "architectures": [dialect.class_name + CLASS_ENDINGS[self.head]]}
        config |= {key: x for key, x in Checkpoint.config_for(dialect.config_keys, options).items() if x is not None}
        return config | labels_config(self.labels, options.get("n_classes"))

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """They keep every matrix as (outputs, inputs), the square ones too. The first view is the table."""
        dialect = DIALECTS[self.model_type]
        prefix = "" if self.head == "none" else dialect.prefix
        views = {}
        for theirs, ours in TABLE_NAMES.items():
            if f"{ours}.W" in arrays:
                views[f"{prefix}embeddings.{theirs}_embeddings.weight"] = arrays[f"{ours}.W"]
        layers = {f"{prefix}embeddings.LayerNorm": "input_norm"}
        for i in range(len(self.stack.blocks)):
            block = f"{prefix}{dialect.blocks}.{i}"
            layers |= {f"{block}.{theirs}": f"stack.blocks.{i}.{ours}" for theirs, ours in dialect.block_parts.items()}
            W = arrays[f"stack.blocks.{i}.attention.qkv.W"]
            b = arrays[f"stack.blocks.{i}.attention.qkv.b"]
            for part, name in enumerate(dialect.qkv):
                columns = slice(part * len(W), (part + 1) * len(W))
                views[f"{block}.{name}.weight"] = W[:, columns].T
                views[f"{block}.{name}.bias"] = b[columns]
        for theirs, ours in (layers | dialect.heads[self.head]).items():
            is_norm = f"{ours}.gamma" in arrays
            views[f"{theirs}.weight"] = arrays[f"{ours}.gamma"] if is_norm else arrays[f"{ours}.W"].T
            views[f"{theirs}.bias"] = arrays[f"{ours}.beta" if is_norm else f"{ours}.b"]
        if self.head == "masked":
            views[dialect.word_bias] = arrays["table.b"]
        return views

    def unused_tensors(self) -> Mapping[str, Array]:
        """With no head, transformers still expects a pooler: the checkpoint's, or else one that changes little."""
        has_pooler = self.head == "none" and DIALECTS[self.model_type].has_pooler
        return (self.unused_pooler or plain_pooler(self.table.W.shape[1])) if has_pooler else {}


def _saved_head(checkpoint: Checkpoint, dialect: Dialect) -> HeadChoice:
    # Checkpoints of one RoBERTa often name the other's class.
    names = [other.class_name for other in DIALECTS.values() if other.prefix == dialect.prefix]
    classes = checkpoint.config.get("architectures") or [f"{names[0]}Model"]
    for head, ending in *CLASS_ENDINGS.items(), ("masked", "ForPreTraining"):
        if classes not in [[name + ending] for name in names]:
            continue
        if head in ("masked", "none"):
            return HeadChoice("masked" if f"{next(iter(dialect.heads['masked']))}.weight" in checkpoint else "none")
        if not has_several_labels(checkpoint):
            return HeadChoice(head, (*checkpoint.shape(f"{next(iter(dialect.heads[head]))}.bias"), 1)[0])
    return HeadChoice(None)


def _draw_head(views: dict[str, Array], checkpoint: Checkpoint, dialect: Dialect, head: Head) -> None:
    """Gives the head fresh matrices, and takes it out of what is to be loaded. A saved pooler is kept."""
    fresh = Fresh(1, checkpoint.options({"initializer_range": "std"}, std=0.02)["std"])
    views.pop(dialect.word_bias, None)
    for theirs, ours in dialect.heads[head].items():
        if head != "sequence" or ours == "output_layer" or f"{theirs}.weight" not in checkpoint:
            del views[f"{theirs}.bias"]
            if (view := views.pop(f"{theirs}.weight")).ndim == 2:
                view.T[...] = fresh.matrix(*view.T.shape)
