"""`Bert` and its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder import Head
from fastseq.models.bases.heads import check_head, tanh_head
from fastseq.models.bases.model import plain_block
from fastseq.models.bases.pretrained_encoder import HeadNames, PretrainedEncoder
from fastseq.models.bases.views import joined_views, layer_views
from fastseq.models.bert.dialects import DIALECTS

TABLE_NAMES = {"word": "table", "position": "positions", "token_type": "types"}
ROBERTAS = "roberta", "xlm-roberta"


@dataclass(kw_only=True)
class BertConfig(ModelConfig):
    """The hyperparameters of a `Bert`.

    The default sizes are those of BERT-Base.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model : int, default 768
        The width of the hidden states, D.
    n_heads : int, default 12
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 12
        The number of blocks.
    d_ff : int, default 3072
        The inner width of the feed-forward layers, F.
    max_len : int, default 512
        The maximum length of a sequence.
    n_types : int, default 2
        The number of segments that `type_ids` can tell apart.
    head : {"masked", "sequence", "token", "none"}, default "masked"
        What the model predicts: a word at each token, one class for each sequence, a class at each token, or nothing.
    n_classes : int, optional
        The number of classes. The ``"sequence"`` and ``"token"`` heads need it, and the other two refuse it.
    dropout : float, default 0.1
        The dropout probability of the embeddings, and of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    head_dropout : float, optional
        The dropout probability in a head with classes. The default is `dropout`.
    activation : str or Layer, default "gelu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    eps : float, default 1e-12
        The `eps` of each `LayerNorm`.
    model_type : {"bert", "roberta", "xlm-roberta", "distilbert"}, default "bert"
        The variant. The two RoBERTas number the positions from ``pad_id + 1``, and skip tokens that equal `pad_id`.
        DistilBERT has no segment embedding, so it ignores `type_ids`, and its ``"sequence"`` head uses ReLU for tanh.
    pad_id : int, default 1
        Used only to number the positions of the RoBERTas. It does not mark padding; a `mask` does that.
    """

    vocab_size: Size
    d_model: Size = 768
    n_heads: Size = 12
    n_layers: Size = 12
    d_ff: Size = 3072
    max_len: Size = 512
    n_types: Size = 2
    head: Head = "masked"
    n_classes: Size | None = None
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    head_dropout: Ratio | None = None
    activation: Activation = "gelu"
    eps: float = 1e-12
    model_type: Literal["bert", "roberta", "xlm-roberta", "distilbert"] = "bert"
    pad_id: int = 1

    model_types = tuple(DIALECTS)
    supported = {
        "position_embedding_type": ["absolute"],
        "tie_word_embeddings": [True],
        "is_decoder": [False],
        "is_causal": [False],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_head(self.head, self.n_classes)
        checks.choice("model_type", self.model_type, self.model_types)
        checks.whole_number("pad_id", self.pad_id, 0)
        if self.head_dropout is None and self.n_classes is not None:
            self.head_dropout = self.dropout

    @property
    def first_position(self) -> int:
        """The position of a sequence's first token: ``pad_id + 1`` for the RoBERTas, and otherwise 0.

        :meta private:
        """
        return self.pad_id + 1 if self.model_type in ROBERTAS else 0

    @property
    def head_names(self) -> HeadNames:
        """What the checkpoints of this variant call its heads.

        :meta private:
        """
        return DIALECTS[self.model_type].heads

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        model_type = checkpoint.model_type(cls.model_types)
        dialect = DIALECTS[model_type]
        checkpoint.expect(cls.supported, prefix=dialect.prefix)
        settings = checkpoint.options(dialect.config_keys | dialect.second_keys, **dialect.defaults)
        settings["max_len"] -= settings.get("pad_id", -1) + 1
        return settings | {"model_type": model_type}

    def to_json(self) -> dict[str, Any]:
        dialect = DIALECTS[self.model_type]
        if self.model_type == "distilbert" and self.eps != BertConfig.eps:
            raise ValueError(f"transformers has no class for a DistilBERT with an eps other than {BertConfig.eps}")
        settings = self.settings() | {"max_len": self.first_position + self.max_len}
        kind = {"model_type": self.model_type, "architectures": self.head_names.architectures(self.head)}
        return kind | {
            key: x for key, x in fs.Checkpoint.config_for(dialect.config_keys, settings).items() if x is not None
        }

    def weight_count(self) -> int:
        rows = self.vocab_size + self.first_position + self.max_len + self.n_types
        return rows * self.d_model + block_weights(self.settings())


class Bert(PretrainedEncoder):
    """The text encoder BERT (Devlin et al., 2019), and its relatives RoBERTa, XLM-RoBERTa and DistilBERT.

    It has post-norm blocks in which every token attends to every other, and one of three heads. Without dropout::

        x = layer_norm(table(ids) + positions + types(type_ids))
        for each block:
            x = layer_norm(x + attention(x))
            x = layer_norm(x + feed_forward(x))

        logits = layer_norm(activation(affine(x))) @ table.W.T + table.b    # head="masked"
        logits = output_layer(x)                                            # head="token"
        logits = output_layer(tanh(affine(x[first real token])))            # head="sequence"

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters, including `head` and `n_classes`. See `BertConfig`.

    Attributes
    ----------
    config : BertConfig
        The hyperparameters.
    table : TokenTable
        The token embedding, which is also the output layer of the ``"masked"`` head.
    positions : LearnedPositions
        The position embedding.
    types : TokenTable or None
        The segment embedding. DistilBERT has none.
    input_norm : LayerNorm
        The norm of the summed embeddings.
    input_dropout : TimeDropout
        The dropout after that norm.
    stack : EncoderStack
        The blocks.
    head_layer : Sequential or None
        The layers of the head before its output layer.
    output_layer : Affine or None
        The layer that gives the logits of the classes.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.
    labels : list of str or None
        The names of the classes.

    See Also
    --------
    mask_tokens : Make inputs and labels for the ``"masked"`` head.
    Classifier, Embedder : Run an encoder on text.

    Examples
    --------
    >>> model = fastseq.Bert(10, d_model=16, n_heads=2, n_layers=1, d_ff=32, head="sequence", n_classes=3)
    >>> ids, mask = [[1, 2, 3, 4], [5, 6, 0, 0]], [[1, 1, 1, 1], [1, 1, 0, 0]]
    >>> model.predict(ids, mask).shape
    (2, 3)
    >>> model.encode(ids, mask).shape
    (2, 4, 16)
    """

    config_class = BertConfig
    tokenwise = True
    model_type = setting("model_type")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = BertConfig(vocab_size=vocab_size, **settings)
        D = config.d_model
        fresh = fs.Fresh(D, checks.number("init_std", init_std, 0), eps=config.eps, dtype=dtype)
        self._skipped_pad_id = config.pad_id if config.model_type in ROBERTAS else None
        self.table = fresh.table(vocab_size, output_bias=config.head == "masked")
        self.positions = fs.LearnedPositions(fresh.matrix(config.first_position + config.max_len, D))
        self.types = None if config.model_type == "distilbert" else fresh.table(config.n_types)
        self.input_norm = fresh.norm()
        self.input_dropout = fs.TimeDropout(config.dropout)
        self.stack = fs.EncoderStack(
            [plain_block(fresh, config, causal=False, pre_norm=False) for _ in range(config.n_layers)]
        )
        if config.head == "masked":
            activation = fresh.activation("gelu" if config.model_type in ROBERTAS else config.activation)
            self.head_layer = fs.Sequential(fresh.affine(D, D), activation, fresh.norm())
        elif config.n_classes is not None:
            self.head_layer = self._before_classes(fresh, config.head_dropout or 0.0)
            self.output_layer = fresh.affine(D, config.n_classes)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def _before_classes(self, fresh: fs.Fresh, dropout: float) -> fs.Sequential:
        if self.head == "token":
            return fs.Sequential(fs.TimeDropout(dropout))
        if self.model_type in ROBERTAS:
            return tanh_head(fresh, dropout)
        activation = fs.ReLU() if self.model_type == "distilbert" else fs.Tanh()
        return fs.Sequential(fresh.affine(fresh.d_model, fresh.d_model), activation, fs.TimeDropout(dropout))

    def encoder_forward(self, x: Array, type_ids: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.positions, x, seq=seq)
        if self.types is not None:
            x = fs.add(x, self.call(self.types, type_ids, seq=seq))
        x = self.call(self.input_norm, x, seq=seq)
        x = self.call(self.input_dropout, x, seq=seq)
        needs_dx = needs_dx or fs.needs_backward(self.positions, self.types, self.input_norm, self.input_dropout)
        return self._call_last(self.stack, x, seq, needs_dx)

    def encoder_backward(self, dhs: Array) -> Array | None:
        dx = fs.backward_through(dhs, self.stack, self.input_dropout, self.input_norm)
        fs.backward_through(dx, self.types)
        return fs.backward_through(dx, self.positions)

    @classmethod
    def blank(cls, checkpoint: fs.Checkpoint, **settings: Any) -> Self:
        if checkpoint.config.get("model_type") == "distilbert" and settings.get("head") == "token":
            settings["head_dropout"] = None  # the checkpoint's is for the sequence head
        return super().blank(checkpoint, **settings)

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return views of `arrays`, with the names and shapes that they have in a checkpoint.

        The first view is the token embedding.
        """
        dialect = DIALECTS[self.model_type]
        prefix = "" if self.head == "none" else dialect.prefix
        tables = {f"{prefix}embeddings.{theirs}_embeddings.weight": f"{ours}.W" for theirs, ours in TABLE_NAMES.items()}
        views = layer_views(arrays, tables)
        names = {f"{prefix}embeddings.LayerNorm": "input_norm"}
        for i in range(self.config.n_layers):
            block = f"{prefix}{dialect.blocks}.{i}"
            names |= {f"{block}.{theirs}": f"stack.blocks.{i}.{ours}" for theirs, ours in dialect.block_parts.items()}
            views |= joined_views(arrays, f"stack.blocks.{i}.attention.qkv", [f"{block}.{x}" for x in dialect.qkv])
        return views | layer_views(arrays, names | dialect.heads.of(self.head))
