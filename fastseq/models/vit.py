"""The Vision Transformer (Dosovitskiy et al., 2021): an encoder that reads an image as a sequence of patches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.declarations import fused_arguments
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.heads import has_several_labels, labels_in, plain_pooler, saved_classes
from fastseq.models.bases.model import beside, dropout_if, plain_block
from fastseq.models.bases.views import joined_views, layer_views

Head = Literal["image", "none"]
CLASS_NAMES: dict[Head, str] = {"image": "ViTForImageClassification", "none": "ViTModel"}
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


@dataclass(kw_only=True)
class ViTConfig(ModelConfig):
    """The hyperparameters of a `ViT`.

    The defaults are those of ViT-Base.

    Parameters
    ----------
    n_classes : int, optional
        The number of classes. Without it, the model has no head.
    image_size : int, default 224
        The height and width of an image, in pixels. It must be a multiple of `patch_size`.
    patch_size : int, default 16
        The height and width of a patch, in pixels.
    n_channels : int, default 3
        The number of colour channels, C.
    d_model : int, default 768
        The width of the hidden states, D.
    n_heads : int, default 12
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 12
        The number of blocks.
    d_ff : int, default 3072
        The inner width of the feed-forward layers, F.
    dropout : float, default 0.0
        The dropout probability of the embeddings, and of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "gelu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    eps : float, default 1e-12
        The `eps` of each `LayerNorm`.
    qkv_bias : bool, default True
        Whether the query, key and value projections have biases.
    """

    n_classes: Size | None = None
    image_size: Size = 224
    patch_size: Size = 16
    n_channels: Size = 3
    d_model: Size = 768
    n_heads: Size = 12
    n_layers: Size = 12
    d_ff: Size = 3072
    dropout: Ratio = 0.0
    attention_dropout: Ratio = 0.0
    activation: Activation = "gelu"
    eps: float = 1e-12
    qkv_bias: bool = True

    model_types = ("vit",)
    prefix = "vit."
    keys = {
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size % self.patch_size:
            raise ValueError(
                f"image_size is {self.image_size}, but must be a whole number of patches of {self.patch_size}"
            )

    @property
    def n_patches(self) -> int:
        """The number of patches in an image."""
        return (self.image_size // self.patch_size) ** 2

    def weight_count(self) -> int:
        return (self.n_patches + self.n_channels * self.patch_size**2) * self.d_model + block_weights(self.settings())


class ViT(fs.PretrainedModel):
    """The Vision Transformer, which reads a square image as a sequence of patches (Dosovitskiy et al., 2021).

    A learned class token goes before the patches, and the head reads its last hidden state. Without dropout::

        x = concatenate(class_token, patches(pixels)) + positions
        for each block:
            x = x + attention(layer_norm(x))
            x = x + feed_forward(layer_norm(x))
        logits = output_layer(layer_norm(x)[:, 0])

    Parameters
    ----------
    n_classes : int, optional
        The number of classes. Without it, the model has no head, and can only `encode`.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `ViTConfig`.

    Attributes
    ----------
    config : ViTConfig
        The hyperparameters.
    patches : Patches
        The linear embedding of each patch.
    class_token : ClassToken
        The learned first token.
    positions : LearnedPositions
        The position embedding.
    input_dropout : TimeDropout
        The dropout of the embeddings.
    stack : EncoderStack
        The blocks and the final norm.
    output_layer : Affine or None
        The head.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.
    labels : list of str or None
        The names of the classes.
    preprocessing : dict or None
        The contents of the checkpoint's ``preprocessor_config.json``.

    See Also
    --------
    ImageClassifier : Run a ViT on image files.

    Examples
    --------
    >>> model = fastseq.ViT(10, image_size=8, patch_size=4, d_model=16, n_heads=2, n_layers=1, d_ff=32)
    >>> pixels = np.zeros((2, 3, 8, 8), np.float32)
    >>> model.predict(pixels).shape
    (2, 10)
    >>> model.encode(pixels).shape  # the class token and four patches
    (2, 5, 16)
    """

    config_class = ViTConfig
    input_kind = "image"
    renamed_on_loading = RENAMED
    head_layers = ("output_layer",)
    unused_pooler: Mapping[str, Array] = {}  # which transformers expects in a model with no head
    image_size = setting("image_size")
    n_channels = setting("n_channels")

    def __init__(
        self, n_classes: int | None = None, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = ViTConfig(n_classes=n_classes, **settings)
        D = config.d_model
        fresh = fs.Fresh(D, checks.number("init_std", init_std, 0), eps=config.eps, dtype=dtype)
        W = fresh.matrix(config.n_channels * config.patch_size**2, D)
        self.patches = fs.Patches(W, np.zeros(D, W.dtype), config.patch_size)
        self.class_token = fs.ClassToken(fresh.matrix(1, D)[0].copy())
        self.positions = fs.LearnedPositions(fresh.matrix(1 + config.n_patches, D))
        self.input_dropout = fs.TimeDropout(config.dropout)
        blocks = [plain_block(fresh, config, causal=False, pre_norm=True) for _ in range(config.n_layers)]
        for block in () if config.qkv_bias else blocks:
            block.attention.qkv = fs.Affine(block.attention.qkv.params[0], None)
        self.stack = fs.EncoderStack(blocks, fresh.norm())
        self.output_layer: Any = None if n_classes is None else fresh.affine(D, n_classes)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    @property
    def head(self) -> Head:
        """The kind of head: ``"image"`` if the model has classes, and otherwise ``"none"``."""
        return "none" if self.output_layer is None else "image"

    def _check_head(self) -> None:
        if self.output_layer is None:
            raise ValueError(f"this {type(self).__name__} has no head; use encode, or make it with n_classes")

    def _embed(self, pixels: ArrayLike) -> Array:
        """Embed images (N, C, H, W) as (N, 1 + patches, D)."""
        pixels = checks.floats("pixels", pixels, ("N", self.n_channels, self.image_size, self.image_size))
        self.save_for_backward(None)  # which frees the last pass's arrays
        xs = self.call(self.patches, beside(self.params[0], pixels), needs_dx=False)
        xs = self.call(self.class_token, xs)
        xs = self.call(self.positions, xs)
        return self.call(self.input_dropout, xs)

    def _hidden_states(self, pixels: ArrayLike, class_token_only: bool = False) -> Array:
        """With `class_token_only`, the states of the other tokens are undefined."""
        needs_dx = fs.needs_backward(self.patches, self.class_token, self.positions, self.input_dropout)
        xs = self._embed(pixels)
        seq = fs.Sequences.of(xs)
        needed = seq.subset(seq.offsets[:-1]) if class_token_only else None
        options: dict[str, Any] = fused_arguments(self.stack, needed=needed)
        return self.call(self.stack, xs, needs_dx=needs_dx, **options)

    def _hidden_states_backward(self, dhs: Array) -> None:
        fs.backward_through(dhs, self.stack, self.input_dropout, self.positions, self.class_token, self.patches)

    def encode(self, pixels: ArrayLike, train_flg: bool = False) -> Array:
        """Return the last hidden states (N, 1 + patches, D) of `pixels` (N, C, height, width).

        The class token comes first. Dropout is applied only if `train_flg` is true.
        """
        with dropout_if(train_flg, self):
            hs = self._hidden_states(pixels)
            self.save_for_backward((hs.shape, None))
        return hs

    def encode_backward(self, dhs: ArrayLike) -> None:
        """Fill the encoder's `grads`, given the gradient `dhs` (N, 1 + patches, D) of the result of `encode`.

        Use it to train with a loss of your own.
        """
        shape, auxiliary = self.saved_for_backward() if self.ran_at else (None, None)
        if shape is None or auxiliary is not None:
            raise RuntimeError(f"{type(self).__name__}.encode_backward needs encode just before it")
        self._hidden_states_backward(checks.floats("dhs", dhs, shape))

    def predict(self, pixels: ArrayLike) -> Array:
        """Return the logits (N, n_classes) of `pixels` (N, C, height, width), without dropout."""
        self._check_head()
        with fs.no_backward(), fs.no_dropout(self):
            return self.call(self.output_layer, self._hidden_states(pixels, class_token_only=True)[:, 0])

    def forward(self, pixels: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """Return the mean cross-entropy loss of `pixels` (N, C, height, width) with the labels `ts` (N,).

        A label of -1 is ignored. If `train_flg` is false, no dropout is applied.
        """
        self._check_head()
        ts = checks.integers("ts", ts, (*checks.array("pixels", pixels).shape[:1],))
        with dropout_if(train_flg, self), fs.AuxiliaryLosses(train_flg) as auxiliary:
            hs = self._hidden_states(pixels, class_token_only=True)
            loss = self.loss_layer.forward(self.call(self.output_layer, hs[:, :1]), ts[:, None])
            self.save_for_backward((hs.shape, auxiliary))
        return loss + auxiliary.total

    def backward(self, dout: float = 1) -> None:
        """Fill `grads` with the gradient of the last `forward`'s loss, multiplied by `dout`."""
        shape, auxiliary = self.saved_for_backward()
        if auxiliary is None:
            raise RuntimeError(f"{type(self).__name__}.backward needs forward just before it, not encode")
        auxiliary.dout = checks.number("dout", dout)
        dfirst = fs.backward_through(dout, self.loss_layer, self.output_layer)
        dhs = np.zeros_like(dfirst, shape=shape)
        dhs[:, :1] = dfirst
        self._hidden_states_backward(dhs)

    @classmethod
    def from_checkpoint(cls, checkpoint: fs.Checkpoint, head: Head | None, n_classes: int | None) -> Self:
        ViTConfig.from_checkpoint(checkpoint)  # which refuses another architecture before its head is looked at
        saved = None
        if "classifier.bias" in checkpoint and not has_several_labels(checkpoint):
            saved = saved_classes(checkpoint, "classifier")
        elif "classifier.bias" in checkpoint and head is None and n_classes is None:
            raise ValueError(f"{checkpoint.refusal('problem_type')}; head='none' loads the encoder without that head")
        if head is not None:
            checks.choice("head", head, get_args(Head))
        if head != "none" and n_classes is None:
            n_classes = saved
        if head == ("image" if n_classes is None else "none"):
            raise ValueError(f"n_classes goes with the head 'image', but is {n_classes} for {head!r}")

        model = cls.blank(checkpoint, n_classes=n_classes)
        if n_classes is None and "pooler.dense.weight" in checkpoint:
            model.unused_pooler = plain_pooler(model.config.d_model)
        views = model.checkpoint_views(model.named_params()) | dict(model.unused_pooler)
        if n_classes == saved:
            model.labels = labels_in(checkpoint, n_classes)
        elif n_classes is not None:
            model.output_layer = fs.Fresh(1, NEW_HEAD_STD).affine(model.config.d_model, n_classes)
            del views["classifier.weight"], views["classifier.bias"]
        checkpoint.fill(views, unneeded=UNNEEDED)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        return super().checkpoint_config() | {"architectures": [CLASS_NAMES[self.head]]}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        prefix = "" if self.head == "none" else "vit."
        W = arrays["patches.product.W"]
        size = self.config.patch_size
        views = {
            f"{prefix}embeddings.cls_token": arrays["class_token.token"][None, None],
            f"{prefix}embeddings.position_embeddings": arrays["positions.W"][None],
            f"{prefix}embeddings.patch_embeddings.projection.weight": W.T.reshape(W.shape[1], -1, size, size),
            f"{prefix}embeddings.patch_embeddings.projection.bias": arrays["patches.product.b"],
        }
        names = {f"{prefix}layernorm": "stack.final_norm"}
        for i in range(self.config.n_layers):
            block = f"{prefix}encoder.layer.{i}"
            names |= {f"{block}.{theirs}": f"stack.blocks.{i}.{ours}" for theirs, ours in BLOCK_PARTS.items()}
            qkv = [f"{block}.attention.attention.{name}" for name in ("query", "key", "value")]
            views |= joined_views(arrays, f"stack.blocks.{i}.attention.qkv", qkv)
        return views | layer_views(arrays, names | {"classifier": "output_layer"})

    def unused_tensors(self) -> Mapping[str, Array]:
        return (self.unused_pooler or plain_pooler(self.config.d_model)) if self.head == "none" else {}
