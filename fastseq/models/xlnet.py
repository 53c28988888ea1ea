"""The encoder that is trained to predict tokens in any order (Yang et al., 2019)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq
from fastseq import Checkpoint, EncoderBlock, Fresh, PretrainedModel, Sequences, Sequential, TwoStreams, checks, to_cpu
from fastseq.models.bases.encoder import HEADS, EncoderModel, EncoderPass, Head, Tokens
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.labels import has_several_labels, labels_config, labels_in
from fastseq.models.bases.model import block_weights, check_sizes, dropout_layer, stack_options

SUPPORTED: dict[str, list[Any]] = {
    "attn_type": ["bi"],
    "bi_data": [False],
    "untie_r": [True],
    "tie_word_embeddings": [True],
}
FOR_SEQUENCES: dict[str, list[Any]] = {
    "summary_type": ["last"],
    "summary_use_proj": [True],
    "summary_activation": ["tanh"],
    "summary_proj_to_labels": [False],
}
CONFIG_KEYS = {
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
DEFAULTS = {"vocab_size": 32000, "d_model": 1024, "n_heads": 16, "n_layers": 24, "d_ff": 4096}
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


class XLNet(EncoderModel, PretrainedModel):
    """Post-norm blocks of `TwoWayAttention`. It is called as `Bert` is, and the defaults are its base model's.

    The "sequence" head reads the last real token. With the "masked" head, an `order` (N, T), as in `TwoStreams`, has
    each target predicted from the tokens of a lower order alone. With `mem_len`, each call also sees that many steps
    of the calls before it.
    """

    labels: list[str] | None = None  # the names of the classes
    max_len = 512  # as it was pretrained. The commands cut texts there, and the model itself has no limit.

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 768,
        n_heads: int = 12,
        n_layers: int = 12,
        d_ff: int = 3072,
        head: Head = "masked",
        n_classes: int | None = None,
        mem_len: int = 0,
        max_distance: int | None = None,
        dropout: float = 0.1,
        head_dropout: float = 0.1,
        activation: Activation = "gelu",
        eps: float = 1e-12,
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers)
        self.head = checks.choice("head", head, HEADS)
        if (n_classes is None) == (head in CLASS_LAYERS):
            raise ValueError(f"n_classes goes with the 'sequence' and 'token' heads, but is {n_classes} for {head!r}")
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps=eps, dtype=dtype)

        def block() -> EncoderBlock:
            attention = fresh.two_way_attention(n_heads, mem_len, dropout, max_distance=max_distance)
            return EncoderBlock(attention, fresh.feed_forward(d_ff, activation), [fresh.norm(), fresh.norm()], dropout)

        self.table = fresh.table(vocab_size, output_bias=head == "masked")
        self.query_start = fastseq.QueryStart(fresh.matrix(1, d_model)[0])
        self.input_dropout = dropout_layer("dropout", dropout)
        self.stack = fastseq.EncoderStack([block() for _ in range(n_layers)])
        self.output_dropout = dropout_layer("dropout", dropout)
        if n_classes is not None:
            self.head_layer = Sequential()
            if head == "sequence":
                summary = fresh.affine(d_model, d_model)
                self.head_layer.layers = [summary, fastseq.Tanh(), dropout_layer("head_dropout", head_dropout)]
            self.output_layer = fresh.affine(d_model, checks.whole_number("n_classes", n_classes, 1))
        self.loss_layer = fastseq.TimeSoftmaxWithLoss()

    def _tokens(
        self, ids: ArrayLike, mask: ArrayLike | None, type_ids: ArrayLike | None, order: ArrayLike | None = None
    ) -> Tokens:
        ids = to_cpu(checks.integers("ids", ids, ("N", "T")))
        if order is not None and self.head != "masked":
            raise ValueError(f"order is for the 'masked' head, but the head is {self.head!r}")
        mask = np.ones(ids.shape, bool) if mask is None else checks.array("mask", mask)
        checks.shape("mask", mask, ids.shape)
        seq = TwoStreams(mask, None if type_ids is None else checks.integers("type_ids", type_ids, ids.shape), order)
        return Tokens(checks.host_ids("ids", seq.pack(seq.spread(ids)), self.vocab_size), seq.pack(seq.segments), seq)

    def _encoder(self, lookup: Any, seq: Sequences) -> EncoderPass:
        blocks = self._chained(self.input_dropout, self.stack, self.output_dropout)
        return EncoderPass(self._chained(lookup, self.query_start), self._chained(), blocks, seq)

    def _summary_rows(self, seq: Sequences) -> Array:
        return seq.offsets[1:] - 1

    def predict(
        self,
        ids: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Array:
        """As `Bert`'s. With an `order`, (N, T, V) has the query stream's scores at targets, and else zeros."""
        if order is None:
            return super().predict(ids, mask, type_ids)
        tokens = self._tokens(ids, mask, type_ids, order)
        streams: Any = tokens.seq
        return Sequences.masked(streams.targets).unpack(self._scores(tokens, streams.is_query))

    def forward(
        self,
        ids: ArrayLike,
        ts: ArrayLike,
        mask: ArrayLike | None = None,
        type_ids: ArrayLike | None = None,
        train_flg: bool = True,
        order: ArrayLike | None = None,
    ) -> np.float64:
        """As `Bert`'s. With an `order`, it is the permutation loss: only targets' labels in ts (N, T) are scored."""
        tokens = self._tokens(ids, mask, type_ids, order)
        if order is not None:
            streams: Any = tokens.seq
            ts = streams.spread(checks.integers("ts", ts, streams.targets.shape)).astype(np.int64)
            ts[:, : streams.targets.shape[1]] = getattr(self.loss_layer, "ignore_label", -1)
        return self._loss(tokens, ts, train_flg)

    def _attentions(self) -> list[Any]:
        return [layer for layer in self.stack.named_layers().values() if hasattr(layer, "mem_len")]

    @property
    def mem_len(self) -> int:
        return max((layer.mem_len for layer in self._attentions()), default=0)

    @mem_len.setter
    def mem_len(self, steps: int) -> None:
        for layer in self._attentions():
            layer.mem_len = checks.whole_number("mem_len", steps, 0)

    @property
    def carries_state(self) -> bool:
        return self.mem_len > 0

    def get_state(self) -> list[Any]:
        return [layer.get_state() for layer in self._attentions()]

    def set_state(self, states: Sequence[Any]) -> None:
        layers = self._attentions()
        if len(states) != len(layers):
            raise ValueError(f"states has {len(states)} entries, but the model has {len(layers)} layers with a state")
        for layer, state in zip(layers, states, strict=True):
            layer.set_state(*state)

    def reset_state(self) -> None:
        for layer in self._attentions():
            layer.reset_state()

    def architecture(self) -> dict[str, Any]:
        block = self.stack.blocks[0]
        options = stack_options(self.stack) | {"vocab_size": self.vocab_size, "head": self.head}
        del options["attention_dropout"]
        return options | {
            "n_classes": self.output_layer and self.output_layer.params[0].shape[1],
            "mem_len": self.mem_len,
            "max_distance": block.attention.max_distance,
            "head_dropout": self.head_layer.layers[-1].dropout_ratio if self.head == "sequence" else 0.1,
            "eps": block.norms[0].eps,
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Head | None, n_classes: int | None) -> Self:
        checkpoint.model_type(["xlnet"])
        checkpoint.expect(SUPPORTED, prefix="transformer.")
        options = checkpoint.options({"n_token": "vocab_size"} | CONFIG_KEYS, **DEFAULTS)
        clamp = checks.whole_number(f"clamp_len of {checkpoint.name}", checkpoint.config.get("clamp_len") or -1)
        checkpoint.check_size(options["vocab_size"] * options["d_model"] + block_weights(options))

        classes = checkpoint.config.get("architectures") or [CLASS_NAMES["none"]]
        saved = next((kind for kind, name in CLASS_NAMES.items() if classes == [name]), None)
        saved = None if has_several_labels(checkpoint) else saved
        saved_classes = (*checkpoint.shape(f"{CLASS_LAYERS[saved]}.bias"), 1)[0] if saved in CLASS_LAYERS else None
        head = head or (saved if n_classes is None or saved_classes else "sequence")
        if head is None:
            key = "problem_type" if has_several_labels(checkpoint) else "architectures"
            raise ValueError(f"{checkpoint.refusal(key)}; head='none' loads the encoder without that head")
        if head == saved == "sequence":
            checkpoint.expect(FOR_SEQUENCES, prefix="transformer.")
        n_classes = saved_classes if n_classes is None and head == saved else n_classes
        model = cls(**options, head=head, n_classes=n_classes, max_distance=clamp if clamp > 0 else None, init_std=0)

        views = model.checkpoint_views(model.named_params())
        if head == saved and n_classes == saved_classes:
            model.labels = labels_in(checkpoint, n_classes)
        elif head != "none":
            fresh = Fresh(1, checkpoint.options({"initializer_range": "std"}, std=0.02)["std"])
            for name in [name for name in views if not name.startswith("transformer.")]:
                if (view := views.pop(name)).ndim == 2:
                    view.T[...] = fresh.matrix(*view.T.shape)
        checkpoint.fill(views, ties={"lm_loss.weight": next(iter(views))}, unneeded=ANY_HEAD)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        options = self.architecture()
        config = {"model_type": "xlnet", "architectures": [CLASS_NAMES[self.head]]}
        config |= Checkpoint.config_for(CONFIG_KEYS, options)
        reach = {"clamp_len": options["max_distance"] or -1, "mem_len": self.mem_len or None}
        return config | reach | labels_config(self.labels, options["n_classes"])

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Attention's weights have an axis for the heads there. The first view is the table."""
        prefix = "" if self.head == "none" else "transformer."
        views = {f"{prefix}word_embedding.weight": arrays["table.W"]}
        views[f"{prefix}mask_emb"] = arrays["query_start.w"][None, None]
        layers = {CLASS_LAYERS[self.head]: "output_layer"} if self.head in CLASS_LAYERS else {}
        layers |= {SUMMARY: "head_layer.layers.0"} if self.head == "sequence" else {}
        for i, block in enumerate(self.stack.blocks):
            own = f"stack.blocks.{i}"
            layers |= {f"{prefix}layer.{i}.{theirs}": f"{own}.{ours}" for theirs, ours in BLOCK_PARTS.items()}
            weights = dict(zip("qkv", np.split(arrays[f"{own}.attention.qkv.W"], 3, axis=1), strict=True))
            weights |= {"o": arrays[f"{own}.attention.out_proj.W"].T, "r": arrays[f"{own}.attention.distance.W"]}
            weights |= {theirs: arrays[f"{own}.attention.biases.{ours}"] for theirs, ours in BIAS_NAMES.items()}
            for name, x in weights.items():
                views[f"{prefix}layer.{i}.rel_attn.{name}"] = x.reshape(*x.shape[:-1], block.attention.n_heads, -1)
        for theirs, ours in layers.items():
            is_norm = f"{ours}.gamma" in arrays
            views[f"{theirs}.weight"] = arrays[f"{ours}.gamma"] if is_norm else arrays[f"{ours}.W"].T
            views[f"{theirs}.bias"] = arrays[f"{ours}.beta" if is_norm else f"{ours}.b"]
        if self.head == "masked":
            views["lm_loss.bias"] = arrays["table.b"]
        return views
