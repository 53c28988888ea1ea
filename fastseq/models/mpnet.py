"""The text encoder MPNet (Song et al., 2020), on which the all-mpnet sentence embeddings are built."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights
from fastseq.models.bases.encoder import Head
from fastseq.models.bases.heads import check_head, tanh_head
from fastseq.models.bases.model import plain_block
from fastseq.models.bases.pretrained_encoder import HeadNames, PretrainedEncoder
from fastseq.models.bases.views import joined_views, layer_views

# transformers uses these whatever the config says.
PAD_ID = 1
BUCKETS = 32
FIRST_POSITION = PAD_ID + 1
# A checkpoint's name for each part of a block, and ours.
BLOCK_PARTS = {
    "attention.attn.o": "attention.out_proj",
    "attention.LayerNorm": "norms.0",
    "intermediate.dense": "feed_forward.up",
    "output.dense": "feed_forward.down",
    "output.LayerNorm": "norms.1",
}
HEAD_LAYERS = {
    "masked": {"lm_head.dense": "head_layer.layers.0", "lm_head.layer_norm": "head_layer.layers.2"},
    "sequence": {"classifier.out_proj": "output_layer", "classifier.dense": "head_layer.layers.1"},
    "token": {"classifier": "output_layer"},
    "none": {},
}


@dataclass(kw_only=True)
class MPNetConfig(ModelConfig):
    """The hyperparameters of an `MPNet`.

    The default sizes are those of all-mpnet-base-v2.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model, n_heads, n_layers, d_ff : int, default 768, 12, 12 and 3072
        The width D of the hidden states, the numbers of attention heads and of blocks, and the inner width F of the
        feed-forward layers.
    max_len : int, default 512
        The maximum length of a sequence.
    head : {"masked", "sequence", "token", "none"}, default "masked"
        What the model predicts, as in `BertConfig`.
    n_classes : int, optional
        The number of classes. The ``"sequence"`` and ``"token"`` heads need it, and the other two refuse it.
    dropout : float, default 0.1
        The dropout probability of the embeddings, of the output of each attention and feed-forward layer, and in a
        head with classes.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "gelu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    eps : float, default 1e-12
        The `eps` of each `LayerNorm`.
    """

    vocab_size: Size
    d_model: Size = 768
    n_heads: Size = 12
    n_layers: Size = 12
    d_ff: Size = 3072
    max_len: Size = 512
    head: Head = "masked"
    n_classes: Size | None = None
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    activation: Activation = "gelu"
    eps: float = 1e-12

    model_types = ("mpnet",)
    prefix = "mpnet."
    head_names = HeadNames(["MPNet"], HEAD_LAYERS, "lm_head.decoder", "lm_head.bias", has_pooler=True)
    keys = {
        "vocab_size": "vocab_size",
        "hidden_size": "d_model",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "intermediate_size": "d_ff",
        "max_position_embeddings": "max_len",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "hidden_act": "activation",
        "layer_norm_eps": "eps",
    }
    defaults = {"vocab_size": 30527, "attention_dropout": 0.1}
    supported = {"relative_attention_num_buckets": [BUCKETS], "tie_word_embeddings": [True], "is_causal": [False]}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_head(self.head, self.n_classes)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint)
        return settings | {"max_len": settings["max_len"] - FIRST_POSITION}

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "architectures": self.head_names.architectures(self.head),
            "max_position_embeddings": FIRST_POSITION + self.max_len,
        }

    def weight_count(self) -> int:
        return (self.vocab_size + self.max_len) * self.d_model + block_weights(self.settings())


class MPNet(PretrainedEncoder):
    """The text encoder MPNet (Song et al., 2020).

    It is a RoBERTa without segments, whose attention adds a learned bias for the distance between two tokens. Without
    dropout::

        x = layer_norm(table(ids) + positions)
        for each block:
            x = layer_norm(x + attention(x, distance_bias))
            x = layer_norm(x + feed_forward(x))

    Its heads are those of a `Bert`. It ignores `type_ids`, and a `mask` may leave out only the ends of a sequence.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters, including `head` and `n_classes`. See `MPNetConfig`.

    Attributes
    ----------
    config : MPNetConfig
        The hyperparameters.
    table : TokenTable
        The token embedding, which is also the output layer of the ``"masked"`` head.
    positions : LearnedPositions
        The position embedding. Positions are numbered from 2, and skip the id 1, which is padding.
    input_layer : Sequential
        The norm and the dropout of the summed embeddings.
    distance_bias : BucketBias
        The relative position bias, which all the blocks share.
    stack : EncoderStack
        The blocks.

    Examples
    --------
    >>> model = fastseq.MPNet(10, d_model=16, n_heads=2, n_layers=1, d_ff=32, head="none")
    >>> model.encode([[0, 5, 6, 2]]).shape
    (1, 4, 16)
    """

    config_class = MPNetConfig
    tokenwise = True
    _measures_distances = True
    _skipped_pad_id = PAD_ID

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = MPNetConfig(vocab_size=vocab_size, **settings)
        D = config.d_model
        fresh = fs.Fresh(D, checks.number("init_std", init_std, 0), eps=config.eps, dtype=dtype)
        self.table = fresh.table(vocab_size, output_bias=config.head == "masked")
        self.positions = fs.LearnedPositions(fresh.matrix(FIRST_POSITION + config.max_len, D))
        self.input_layer = fs.Sequential(fresh.norm(), fs.TimeDropout(config.dropout))
        self.distance_bias = fs.BucketBias(fresh.matrix(BUCKETS, config.n_heads))
        blocks = [plain_block(fresh, config, causal=False, pre_norm=False) for _ in range(config.n_layers)]
        for block in blocks:
            block.attention.score_bias = fs.Reuse(self.distance_bias)
        self.stack = fs.EncoderStack(blocks)
        if config.head == "masked":
            self.head_layer = fs.Sequential(fresh.affine(D, D), fresh.activation("gelu"), fresh.norm())
        elif config.n_classes is not None:
            is_pooled = config.head == "sequence"
            self.head_layer = tanh_head(fresh, config.dropout) if is_pooled else fs.TimeDropout(config.dropout)
            self.output_layer = fresh.affine(D, config.n_classes)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def encoder_forward(self, x: Array, type_ids: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.positions, x, seq=seq)
        x = self.call(self.input_layer, x, seq=seq)
        return self._call_last(self.stack, x, seq, needs_dx or fs.needs_backward(self.positions, self.input_layer))

    def encoder_backward(self, dhs: Array) -> Array | None:
        return fs.backward_through(dhs, self.stack, self.input_layer, self.positions)

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        prefix = "" if self.head == "none" else self.config.prefix
        outer = {
            f"{prefix}embeddings.word_embeddings.weight": "table.W",
            f"{prefix}embeddings.position_embeddings.weight": "positions.W",
            f"{prefix}embeddings.LayerNorm": "input_layer.layers.0",
            f"{prefix}encoder.relative_attention_bias.weight": "distance_bias.W",
        }
        views = layer_views(arrays, outer | self.config.head_names.of(self.head))
        for i in range(self.config.n_layers):
            theirs = f"{prefix}encoder.layer.{i}"
            ours = f"stack.blocks.{i}"
            views |= joined_views(arrays, f"{ours}.attention.qkv", [f"{theirs}.attention.attn.{x}" for x in "qkv"])
            views |= layer_views(arrays, {f"{theirs}.{name}": f"{ours}.{part}" for name, part in BLOCK_PARTS.items()})
        return views
