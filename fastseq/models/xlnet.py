"""The encoder that is trained to predict tokens in any order (Yang et al., 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.state import HasMemory
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder import EncoderModel, Head, Tokens
from fastseq.models.bases.heads import (
    HeadChoice,
    check_head,
    chosen_head,
    initialise,
    labels_in,
    saved_classes,
)
from fastseq.models.bases.views import layer_views

FOR_SEQUENCES: dict[str, list[Any]] = {
    "summary_type": ["last"],
    "summary_use_proj": [True],
    "summary_activation": ["tanh"],
    "summary_proj_to_labels": [False],
}
CLASS_NAMES: dict[Head, str] = {
    "masked": "XLNetLMHeadModel",
    "sequence": "XLNetForSequenceClassification",
    "token": "XLNetForTokenClassification",
    "none": "XLNetModel",
}
# A checkpoint's name for each layer with a weight and a bias, and ours.
CLASS_LAYERS = {"sequence": "logits_proj", "token": "classifier"}
SUMMARY = "sequence_summary.summary"
BLOCK_PARTS = {
    "rel_attn.layer_norm": "norms.0",
    "ff.layer_norm": "norms.1",
    "ff.layer_1": "feed_forward.up",
    "ff.layer_2": "feed_forward.down",
}
BIAS_NAMES = {"r_w_bias": "u", "r_r_bias": "v", "r_s_bias": "s", "seg_embed": "segments"}
ANY_HEAD = r"(?!word_embedding\.|mask_emb|layer\.).+"


@dataclass(kw_only=True)
class XLNetConfig(ModelConfig):
    """The hyperparameters of an `XLNet`.

    The default sizes are those of XLNet-Base.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model : int, default 768
        The width of the hidden states, D. It must be even.
    n_heads : int, default 12
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 12
        The number of blocks.
    d_ff : int, default 3072
        The inner width of the feed-forward layers, F.
    head : {"masked", "sequence", "token", "none"}, default "masked"
        What the model predicts: a word at each token, one class for each sequence, a class at each token, or nothing.
    n_classes : int, optional
        The number of classes. The ``"sequence"`` and ``"token"`` heads need it, and the other two refuse it.
    mem_len : int, default 0
        The number of steps from earlier calls that each block remembers. ``model.mem_len`` may be changed at any time.
        It is 0 in a model that was loaded from a `transformers` checkpoint, whatever that config says.
    max_distance : int, optional
        Tokens that are further apart than this are treated as being at this distance.
    dropout : float, default 0.1
        The dropout probability of the embeddings, the attention weights, the output of each attention and feed-forward
        layer, and the last hidden states.
    head_dropout : float, default 0.1
        The dropout probability in the ``"sequence"`` head.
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
    head: Head = "masked"
    n_classes: Size | None = None
    mem_len: int = 0
    max_distance: Size | None = None
    dropout: Ratio = 0.1
    head_dropout: Ratio = 0.1
    activation: Activation = "gelu"
    eps: float = 1e-12

    model_types = ("xlnet",)
    prefix = "transformer."
    keys = {
        "vocab_size": "vocab_size",
        "d_model": "d_model",
        "n_head": "n_heads",
        "n_layer": "n_layers",
        "d_inner": "d_ff",
        "dropout": "dropout",
        "summary_last_dropout": "head_dropout",
        "ff_activation": "activation",
        "layer_norm_eps": "eps",
    }
    defaults = {"vocab_size": 32000, "d_model": 1024, "n_heads": 16, "n_layers": 24, "d_ff": 4096}
    supported = {
        "attn_type": ["bi"],
        "bi_data": [False],
        "untie_r": [True],
        "tie_word_embeddings": [True],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_head(self.head, self.n_classes)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint) | checkpoint.options({"n_token": "vocab_size", **cls.keys})
        clamp = checks.whole_number(f"clamp_len of {checkpoint.name}", checkpoint.config.get("clamp_len") or -1)
        return settings | {"max_distance": clamp if clamp > 0 else None}

    def to_json(self) -> dict[str, Any]:
        reach = {"clamp_len": self.max_distance or -1, "mem_len": self.mem_len or None}
        return super().to_json() | {"architectures": [CLASS_NAMES[self.head]]} | reach

    def weight_count(self) -> int:
        return self.vocab_size * self.d_model + block_weights(self.settings())


class XLNet(EncoderModel, HasMemory, fs.PretrainedModel):
    """A text encoder that is trained to predict tokens in any order (Yang et al., 2019).

    It has post-norm blocks of `TwoWayAttention`, which supplies the relative positions and segments. Without dropout::

        x = table(ids)
        for each block:
            x = layer_norm(x + two_way_attention(x, memory))
            x = layer_norm(x + feed_forward(x))

        logits = x @ table.W.T + table.b                          # head="masked"
        logits = output_layer(x)                                  # head="token"
        logits = output_layer(tanh(affine(x[last real token])))   # head="sequence"

    It has the methods of `Bert`, and padding may be on either side. With the ``"masked"`` head, `forward` and `predict`
    also take an `order`, for permutation language modelling. If `mem_len` is above 0, each call also attends to that
    many steps of the earlier calls, until `reset_state`. See :doc:`/docs/t5_and_xlnet`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `XLNetConfig`.

    Attributes
    ----------
    config : XLNetConfig
        The hyperparameters.
    table : TokenTable
        The token embedding, which is also the output layer of the ``"masked"`` head.
    query_start : QueryStart
        The learned vector that the query stream starts from, in place of a target's embedding.
    input_dropout, output_dropout : TimeDropout
        The dropout before and after the blocks.
    stack : EncoderStack
        The blocks.
    head_layer : Sequential or None
        The layers before `output_layer`, in a model with classes.
    output_layer : Affine or None
        The layer that gives the logits of the classes.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.
    labels : list of str or None
        The names of the classes.
    max_len : int
        512, the length at which the commands and task classes truncate a text. The model itself accepts longer ones,
        but its memory use grows with the square of the length.
    """

    config_class = XLNetConfig
    padding_side = "left"  # for transformers, whose classifier reads the last position
    head = setting("head")
    max_len = 512  # the length that it was pretrained on

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = XLNetConfig(vocab_size=vocab_size, **settings)
        D = config.d_model
        fresh = fs.Fresh(D, checks.number("init_std", init_std, 0), eps=config.eps, dtype=dtype)

        def block() -> fs.EncoderBlock:
            attention = fresh.two_way_attention(
                config.n_heads, config.mem_len, config.dropout, max_distance=config.max_distance
            )
            feed_forward = fresh.feed_forward(config.d_ff, config.activation)
            return fs.EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], config.dropout)

        self.table = fresh.table(vocab_size, output_bias=config.head == "masked")
        self.query_start = fs.QueryStart(fresh.matrix(1, D)[0])
        self.input_dropout = fs.TimeDropout(config.dropout)
        self.stack = fs.EncoderStack([block() for _ in range(config.n_layers)])
        self.output_dropout = fs.TimeDropout(config.dropout)
        if config.n_classes is not None:
            summary = (
                [fresh.affine(D, D), fs.Tanh(), fs.TimeDropout(config.head_dropout)]
                if config.head == "sequence"
                else []
            )
            self.head_layer = fs.Sequential(*summary)
            self.output_layer = fresh.affine(D, config.n_classes)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def encoder_forward(self, x: Array, type_ids: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        """Return the last hidden states (R, D) of the packed embeddings `x` (R, D).

        The attention layers read the segments from `seq`, a `TwoStreams`, so `type_ids` is not used.
        """
        x = self.call(self.query_start, x, seq=seq)
        x = self.call(self.input_dropout, x, seq=seq)
        x = self.call(
            self.stack, x, seq=seq, needs_dx=needs_dx or fs.needs_backward(self.query_start, self.input_dropout)
        )
        return self.call(self.output_dropout, x, seq=seq)

    def encoder_backward(self, dhs: Array) -> Array | None:
        return fs.backward_through(dhs, self.output_dropout, self.stack, self.input_dropout, self.query_start)

    def _tokens(
        self, ids: ArrayLike, mask: ArrayLike | None, type_ids: ArrayLike | None, order: ArrayLike | None = None
    ) -> Tokens:
        ids = fs.to_cpu(checks.integers("ids", ids, ("N", "T")))
        if order is not None and self.head != "masked":
            raise ValueError(f"order is for the 'masked' head, but the head is {self.head!r}")
        mask = np.ones(ids.shape, bool) if mask is None else checks.array("mask", mask)
        checks.shape("mask", mask, ids.shape)
        seq = fs.TwoStreams(mask, None if type_ids is None else checks.integers("type_ids", type_ids, ids.shape), order)
        return Tokens(checks.host_ids("ids", seq.pack(seq.spread(ids)), self.vocab_size), seq.pack(seq.segments), seq)

    def _summary_rows(self, seq: fs.Sequences) -> Array:
        return seq.offsets[1:] - 1

    def predict(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Array:
        """Return the head's logits, without dropout.

        Without an `order`, this is the same as `Bert.predict`. With an `order` (N, T), as in `forward`, the result is
        (N, T, V). It has the query stream's logits at the targets, and zeros elsewhere.
        """
        if order is None:
            return super().predict(ids, mask, type_ids)
        tokens = self._tokens(ids, mask, type_ids, order)
        streams: Any = tokens.seq
        return fs.Sequences.masked(streams.targets).unpack(self._logits(tokens, streams.is_query))

    def forward(
        self,
        ids: ArrayLike,
        ts: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        train_flg: bool = True,
        order: ArrayLike | None = None,
    ) -> np.float64:
        """Return the mean cross-entropy loss of the head's predictions.

        Parameters
        ----------
        ids : int array of shape (N, T)
        ts : int array of shape (N, T), or (N,) for the "sequence" head
            The labels. A label of -1 is ignored.
        mask : array of shape (N, T), optional
            True or 1 at real tokens, and false or 0 at padding. Padding costs no computation and has no effect.
        type_ids : int array of shape (N, T), optional
            The segment of each token, such as 0 in the first text of a pair and 1 in the second. The default is 0.
        train_flg : bool, default True
            If false, no dropout is applied.
        order : int array of shape (N, T), optional
            For the ``"masked"`` head only. It is 0 at the context, and numbers the targets from 1. Each target is
            predicted from the tokens of a lower order, and never sees its own. Only the targets' labels count.

        Returns
        -------
        float
        """
        tokens = self._tokens(ids, mask, type_ids, order)
        if order is not None:
            streams: Any = tokens.seq
            ts = streams.spread(checks.integers("ts", ts, streams.targets.shape)).astype(np.int64)
            ts[:, : streams.targets.shape[1]] = getattr(self.loss_layer, "ignore_label", -1)
        return self._loss(tokens, ts, train_flg)

    @property
    def carries_state(self) -> bool:
        """Whether the model carries a memory from one call to the next, which it does if `mem_len` is above 0."""
        return self.mem_len > 0

    @classmethod
    def from_checkpoint(cls, checkpoint: fs.Checkpoint, head: Head | None, n_classes: int | None) -> Self:
        XLNetConfig.from_checkpoint(checkpoint)  # which refuses another architecture before its head is looked at
        classes = checkpoint.config.get("architectures") or [CLASS_NAMES["none"]]
        kind = next((kind for kind, name in CLASS_NAMES.items() if classes == [name]), None)
        saved = HeadChoice(kind, saved_classes(checkpoint, CLASS_LAYERS[kind]) if kind in CLASS_LAYERS else None)
        chosen = chosen_head(checkpoint, saved, head, n_classes)
        if chosen.kind == saved.kind == "sequence":
            checkpoint.expect(FOR_SEQUENCES, prefix=XLNetConfig.prefix)
        model = cls.blank(checkpoint, head=chosen.kind, n_classes=chosen.classes)
        views = model.checkpoint_views(model.named_params())
        if chosen == saved:
            model.labels = labels_in(checkpoint, chosen.classes)
        elif chosen.kind != "none":
            initialise(views, [name for name in views if not name.startswith(XLNetConfig.prefix)], checkpoint)
        checkpoint.fill(views, ties={"lm_loss.weight": next(iter(views))}, unneeded=ANY_HEAD)
        return model

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return views of `arrays`, with the names and shapes that they have in a checkpoint.

        The attention weights get an axis for the heads. The first view is the token embedding.
        """
        prefix = "" if self.head == "none" else "transformer."
        views = layer_views(arrays, {f"{prefix}word_embedding.weight": "table.W"})
        views[f"{prefix}mask_emb"] = arrays["query_start.w"][None, None]
        names = {CLASS_LAYERS[self.head]: "output_layer"} if self.head in CLASS_LAYERS else {}
        names |= {SUMMARY: "head_layer.layers.0"} if self.head == "sequence" else {}
        for i in range(self.config.n_layers):
            own = f"stack.blocks.{i}"
            names |= {f"{prefix}layer.{i}.{theirs}": f"{own}.{ours}" for theirs, ours in BLOCK_PARTS.items()}
            if f"{own}.attention.biases.u" not in arrays:  # the user has replaced this attention
                continue
            weights = dict(zip("qkv", np.split(arrays[f"{own}.attention.qkv.W"], 3, axis=1), strict=True))
            weights |= {"o": arrays[f"{own}.attention.out_proj.W"].T, "r": arrays[f"{own}.attention.distance.W"]}
            weights |= {theirs: arrays[f"{own}.attention.biases.{ours}"] for theirs, ours in BIAS_NAMES.items()}
            for name, x in weights.items():
                views[f"{prefix}layer.{i}.rel_attn.{name}"] = x.reshape(*x.shape[:-1], self.config.n_heads, -1)
        return views | layer_views(arrays, names | {"lm_loss.bias": "table.b"})
