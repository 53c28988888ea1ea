"""The Vision Transformer (Dosovitskiy et al., 2021): an encoder that reads a picture as a sequence of patches."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq
from fastseq import Checkpoint, EncoderBlock, EncoderStack, Fresh, PretrainedModel, Sequential, checks
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.labels import has_several_labels, labels_config, labels_in
from fastseq.models.bases.model import (
    ChainedModel,
    beside,
    block_weights,
    check_sizes,
    dropout_if,
    dropout_layer,
    plain_pooler,
    stack_options,
)
from fastseq.models.bases.views import joined_views, layer_views

Head = Literal["image", "none"]
CLASS_NAMES: dict[Head, str] = {"image": "ViTForImageClassification", "none": "ViTModel"}
CONFIG_KEYS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "num_channels": "n_channels",
    "hidden_size": "d_model",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "d_ff",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "hidden_act": "activation",
    "layer_norm_eps": "eps",
    "qkv_bias": "qkv_bias",
}
DEFAULTS: dict[str, Any] = {"image_size": 224, "patch_size": 16, "n_channels": 3, "qkv_bias": True}
DEFAULTS |= {"d_model": 768, "n_heads": 12, "n_layers": 12, "d_ff": 3072}
# A checkpoint's name for each part of a block, and ours.
BLOCK_PARTS = {
    "layernorm_before": "norms.0",
    "attention.output.dense": "attention.out_proj",
    "layernorm_after": "norms.1",
    "intermediate.dense": "feed_forward.up",
    "output.dense": "feed_forward.down",
}
RENAMED = {
    r"encoder\.layer\.": "layers.",
    r"attention\.attention\.([qkv])[a-z]+": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}
NEW_HEAD_STD = 0.01
UNNEEDED = r"(pooler|classifier|decoder)\..+|embeddings\.mask_token"


class ImagePass(NamedTuple):
    encoder: Sequential
    states: tuple[int, ...]  # the shape of its result
    head: Sequential | None  # None after `encode`


class ViT(ChainedModel, PretrainedModel):
    """Pre-norm blocks over a class token and the patches of square pictures. The defaults are ViT-Base's.

    With `n_classes` it has the head "image", which scores the class token's last state. Without, it can only `encode`.
    """

    input_kind = "image"
    renamed_on_loading = RENAMED
    labels: list[str] | None = None  # the names of the classes
    unused_pooler: Mapping[str, Array] = {}  # that transformers expects of a model with no head

    def __init__(
        self,
        n_classes: int | None = None,
        *,
        image_size: int = 224,
        patch_size: int = 16,
        n_channels: int = 3,
        d_model: int = 768,
        n_heads: int = 12,
        n_layers: int = 12,
        d_ff: int = 3072,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        activation: Activation = "gelu",
        eps: float = 1e-12,
        qkv_bias: bool = True,
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(image_size=image_size, patch_size=patch_size, n_channels=n_channels, n_layers=n_layers)
        if image_size % patch_size:
            raise ValueError(f"image_size is {image_size}, but must be a whole number of patches of {patch_size}")
        self.image_size = image_size
        self.n_channels = n_channels
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps=eps, dtype=dtype)

        def block() -> EncoderBlock:
            attention = fresh.attention(n_heads, False, attention_dropout)
            if not checks.flag("qkv_bias", qkv_bias):
                attention.qkv = fastseq.Affine(attention.qkv.params[0], None)
            feed_forward = fresh.feed_forward(d_ff, activation)
            return EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], dropout, pre_norm=True)

        W = fresh.matrix(n_channels * patch_size**2, d_model)
        self.patches = fastseq.Patches(W, np.zeros(d_model, W.dtype), patch_size)
        self.class_token = fastseq.ClassToken(fresh.matrix(1, d_model)[0].copy())
        self.positions = fastseq.LearnedPositions(fresh.matrix(1 + (image_size // patch_size) ** 2, d_model))
        self.input_dropout = dropout_layer("dropout", dropout)
        self.stack = EncoderStack([block() for _ in range(n_layers)], fresh.norm())
        self.output_layer: Any = None
        if n_classes is not None:
            self.output_layer = fresh.affine(d_model, checks.whole_number("n_classes", n_classes, 1))
        self.loss_layer = fastseq.TimeSoftmaxWithLoss()

    @property
    def head(self) -> Head:
        return "none" if self.output_layer is None else "image"

    def _embedding(self) -> list[Any]:
        return [self.patches, self.class_token, self.positions, self.input_dropout]

    def _encoder(self) -> Sequential:
        return self._chained(*self._embedding(), self.stack)

    def _head(self) -> Sequential:
        if self.output_layer is None:
            raise ValueError(f"this {type(self).__name__} has no head; use encode, or make it with n_classes")
        return self._chained(self.output_layer)

    def _states(self, encoder: Sequential, pixels: ArrayLike) -> Array:
        pixels = checks.floats("pixels", pixels, ("N", self.n_channels, self.image_size, self.image_size))
        self.save_for_backward(None)  # which frees the last pass's arrays
        return encoder.forward(beside(self.params[0], pixels), needs_dx=False)

    def encode(self, pixels: ArrayLike, train_flg: bool = False) -> Array:
        """pixels (N, C, H, W) -> the last states (N, 1 + patches, D), with the class token's first"""
        with dropout_if(train_flg, self):
            encoder = self._encoder()
            hs = self._states(encoder, pixels)
            self.save_for_backward(ImagePass(encoder, hs.shape, None))
        return hs

    def encode_backward(self, dhs: ArrayLike) -> None:
        """Fills `grads` from the gradient of `encode`'s result, for a loss of your own. The head's are zero."""
        step = self.saved_for_backward() if self.ran_at else None
        if step is None or step.head is not None:
            raise RuntimeError(f"{type(self).__name__}.encode_backward needs encode just before it")
        step.encoder.backward(checks.floats("dhs", dhs, step.states))
        for grad in self._chained(self.output_layer).grads:
            grad[...] = 0

    def predict(self, pixels: ArrayLike) -> Array:
        """pixels (N, C, H, W) -> the scores (N, classes), without dropout"""
        with fastseq.no_backward(), fastseq.no_dropout(self):
            head = self._head()
            if not _ends_plainly(self.stack):
                return head.forward(self._states(self._encoder(), pixels)[:, 0])
            # Only the class token is scored, so the last block needs no other query.
            *others, last = self.stack.blocks
            xs = self._states(self._chained(*self._embedding()), pixels)
            seq = fastseq.Sequences.of(xs)
            hs = seq.unpack(self._chained(*others).forward(seq.pack(xs), seq=seq))
            normed = last.norms[0].forward(hs)
            first = hs[:, :1] + last.attention.forward(normed[:, :1], normed)
            first += last.feed_forward.forward(last.norms[1].forward(first))
            return head.forward(self.stack.final_norm.forward(first)[:, 0])

    def forward(self, pixels: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """The mean loss of the labels ts (N,). A label of -1 is not scored."""
        ts = checks.integers("ts", ts, (*checks.array("pixels", pixels).shape[:1],))
        with dropout_if(train_flg, self):
            encoder = self._encoder()
            head = self._head()
            hs = self._states(encoder, pixels)
            loss = self.loss_layer.forward(head.forward(hs[:, :1]), ts[:, None])
            self.save_for_backward(ImagePass(encoder, hs.shape, head))
        return loss

    def backward(self, dout: float = 1) -> None:
        step: ImagePass = self.saved_for_backward()
        if step.head is None:
            raise RuntimeError(f"{type(self).__name__}.backward needs forward just before it, not encode")
        dfirst = step.head.backward(self.loss_layer.backward(checks.number("dout", dout)))
        dhs = np.zeros_like(dfirst, shape=step.states)
        dhs[:, :1] = dfirst
        step.encoder.backward(dhs)

    def architecture(self) -> dict[str, Any]:
        return stack_options(self.stack) | {
            "n_classes": None if self.output_layer is None else self.output_layer.params[0].shape[1],
            "image_size": self.image_size,
            "patch_size": self.patches.size,
            "n_channels": self.n_channels,
            "eps": self.stack.final_norm.eps,
            "qkv_bias": any(param.ndim == 1 for param in self.stack.blocks[0].attention.qkv.params),
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Head | None, n_classes: int | None) -> Self:
        checkpoint.model_type(["vit"])
        checkpoint.expect({}, prefix="vit.")
        options = checkpoint.options(CONFIG_KEYS, **DEFAULTS)
        patches = (options["image_size"] // options["patch_size"]) ** 2
        inputs = options["n_channels"] * options["patch_size"] ** 2
        checkpoint.check_size((patches + inputs) * options["d_model"] + block_weights(options))

        saved_classes = None
        if "classifier.bias" in checkpoint and not has_several_labels(checkpoint):
            saved_classes = (*checkpoint.shape("classifier.bias"), 1)[0]
        elif "classifier.bias" in checkpoint and head is None and n_classes is None:
            raise ValueError(f"{checkpoint.refusal('problem_type')}; head='none' loads the encoder without that head")
        if head is not None:
            checks.choice("head", head, get_args(Head))
        if head != "none" and n_classes is None:
            n_classes = saved_classes
        if head == ("image" if n_classes is None else "none"):
            raise ValueError(f"n_classes goes with the head 'image', but is {n_classes} for {head!r}")

        model = cls(n_classes, **options, init_std=0)
        if n_classes is None and "pooler.dense.weight" in checkpoint:
            model.unused_pooler = plain_pooler(options["d_model"])
        views = model.checkpoint_views(model.named_params()) | dict(model.unused_pooler)
        if n_classes == saved_classes:
            model.labels = labels_in(checkpoint, n_classes)
        elif n_classes is not None:
            model.output_layer = Fresh(1, NEW_HEAD_STD).affine(options["d_model"], n_classes)
            del views["classifier.weight"], views["classifier.bias"]
        checkpoint.fill(views, unneeded=UNNEEDED)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        options = self.architecture()
        config = {"model_type": "vit", "architectures": [CLASS_NAMES[self.head]]}
        return config | Checkpoint.config_for(CONFIG_KEYS, options) | labels_config(self.labels, options["n_classes"])

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        prefix = "" if self.head == "none" else "vit."
        W = arrays["patches.product.W"]
        size = self.patches.size
        views = {
            f"{prefix}embeddings.cls_token": arrays["class_token.token"][None, None],
            f"{prefix}embeddings.position_embeddings": arrays["positions.W"][None],
            f"{prefix}embeddings.patch_embeddings.projection.weight": W.T.reshape(W.shape[1], -1, size, size),
            f"{prefix}embeddings.patch_embeddings.projection.bias": arrays["patches.product.b"],
        }
        layers = {f"{prefix}layernorm": "stack.final_norm"}
        for i in range(len(self.stack.blocks)):
            block = f"{prefix}encoder.layer.{i}"
            layers |= {f"{block}.{theirs}": f"stack.blocks.{i}.{ours}" for theirs, ours in BLOCK_PARTS.items()}
            qkv = [f"{block}.attention.attention.{name}" for name in ("query", "key", "value")]
            views |= joined_views(arrays, f"stack.blocks.{i}.attention.qkv", qkv)
        if self.head == "image":
            layers["classifier"] = "output_layer"
        return views | layer_views(arrays, layers)

    def unused_tensors(self) -> Mapping[str, Array]:
        return (self.unused_pooler or plain_pooler(self.positions.W.shape[1])) if self.head == "none" else {}

    def __repr__(self) -> str:
        return self._describe(self.patches, self.stack, f"head={self.head!r}")


def _ends_plainly(stack: Any) -> bool:
    """Whether its last block is still of the kinds that `ViT` made it from."""

    def is_a(kind: type, *parts: Any) -> bool:
        return all(type(part) is kind and "forward" not in vars(part) for part in parts)

    if not (is_a(EncoderStack, stack) and is_a(EncoderBlock, last := stack.blocks[-1]) and last.pre_norm):
        return False
    attention = last.attention
    return (
        is_a(fastseq.LayerNorm, *last.norms, stack.final_norm)
        and is_a(fastseq.FeedForward, last.feed_forward)
        and is_a(fastseq.MultiHeadAttention, attention)
        and not (attention.causal or attention.rotary or attention.score_bias)
    )
