"""SmolVLM (Marafioti et al., 2025): a Llama that reads images through a Vision Transformer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.models.bases.config import ModelConfig, Size, setting
from fastseq.models.bases.model import plain_block
from fastseq.models.bases.views import joined_views, layer_views

CLASS_NAMES = {"idefics3": "Idefics3ForConditionalGeneration", "smolvlm": "SmolVLMForConditionalGeneration"}
# A checkpoint's name for each part of a vision block, and ours.
BLOCK_PARTS = {
    "layer_norm1": "norms.0",
    "self_attn.out_proj": "attention.out_proj",
    "layer_norm2": "norms.1",
    "mlp.fc1": "feed_forward.up",
    "mlp.fc2": "feed_forward.down",
}
VISION_KEYS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "num_channels": "n_channels",
    "hidden_size": "d_model",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "d_ff",
    "attention_dropout": "attention_dropout",
    "hidden_act": "activation",
    "layer_norm_eps": "eps",
}
VISION_DEFAULTS = {"image_size": 512, "activation": "gelu_tanh", "eps": 1e-6}  # where SmolVLM's differs from ViT-Base
SAVED_VISION_DEFAULTS = VISION_DEFAULTS | {"image_size": 224, "patch_size": 32, "d_model": 1152, "n_heads": 16}


def section_of(checkpoint: fs.Checkpoint, key: str) -> fs.Checkpoint:
    """Return the checkpoint with one section of its config in place of the whole."""
    if not isinstance(checkpoint.config.get(key), dict):
        raise ValueError(f"the config of {checkpoint.name} has no {key}")
    section = copy.copy(checkpoint)
    section.config = dict(checkpoint.config[key])
    section.config.pop("architectures", None)  # transformers goes by the section's model_type
    return section


@dataclass(kw_only=True)
class SmolVLMConfig(fs.LlamaConfig):
    """The hyperparameters of a `SmolVLM`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    image_token_id : int
        The token that holds the place of each of an image's embeddings.
    vision : dict, optional
        Fields of `ViTConfig` for the image encoder, apart from `n_classes`, `dropout` and `qkv_bias`. The default is a
        ViT-Base for tiles of 512 pixels, with ``"gelu_tanh"`` and an `eps` of 1e-6.
    merge_size : int, default 4
        The side of the square of patches that becomes one token.
    checkpoint_type : {"idefics3", "smolvlm"}, default "idefics3"
        The ``model_type`` of a saved checkpoint. Both have the same layers.
    d_model, n_heads, n_kv_heads, head_width, n_layers, d_ff, max_len, window, layer_types
        The sizes of the language model, as in `LlamaConfig`.
    dropout, attention_dropout, activation, eps, rope_base, rope_scaling, tied, attention_bias, mlp_bias, model_type
        Its other settings, also as in `LlamaConfig`.
    """

    image_token_id: int
    vision: Mapping[str, Any] = field(default_factory=dict)
    merge_size: Size = 4
    checkpoint_type: str = "idefics3"

    model_types = tuple(CLASS_NAMES)

    def __post_init__(self) -> None:
        vars(self).update(self.text_config().settings())
        ModelConfig.__post_init__(self)
        self.image_token_id = checks.whole_number("image_token_id", self.image_token_id, 0, self.vocab_size - 1)
        checks.choice("checkpoint_type", self.checkpoint_type, self.model_types)
        for name in self.vision:
            checks.choice("a key of vision", name, list(VISION_KEYS.values()))
        vision = self.vision_config()
        if vision.image_size // vision.patch_size % self.merge_size:
            raise ValueError(f"merge_size is {self.merge_size}, which does not divide the patches along a tile's side")

    def text_config(self) -> fs.LlamaConfig:
        """Return the hyperparameters of the language model."""
        return fs.LlamaConfig(**{own.name: getattr(self, own.name) for own in fields(fs.LlamaConfig)})

    def vision_config(self) -> fs.ViTConfig:
        """Return the hyperparameters of the image encoder."""
        settings: dict[str, Any] = VISION_DEFAULTS | dict(self.vision)
        return fs.ViTConfig(**settings)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        checkpoint_type = checkpoint.model_type(cls.model_types)
        checkpoint.expect({"architectures": [[CLASS_NAMES[checkpoint_type]]]}, prefix="model.")
        text = section_of(checkpoint, "text_config")
        text.config.setdefault("model_type", "llama")
        keys = {"image_token_id": "image_token_id", "scale_factor": "merge_size", "tie_word_embeddings": "tied"}
        own = checkpoint.options(keys, image_token_id=128257, merge_size=2, tied=False)

        section = section_of(checkpoint, "vision_config")
        section.expect({})
        defaults = {name: getattr(fs.ViTConfig, name) for name in VISION_KEYS.values()} | SAVED_VISION_DEFAULTS
        vision = section.options(VISION_KEYS, **defaults)
        return fs.LlamaConfig.settings_in(text) | own | {"vision": vision, "checkpoint_type": checkpoint_type}

    def to_json(self) -> dict[str, Any]:
        return {
            "model_type": self.checkpoint_type,
            "architectures": [CLASS_NAMES[self.checkpoint_type]],
            "image_token_id": self.image_token_id,
            "scale_factor": self.merge_size,
            "tie_word_embeddings": self.tied,
            "text_config": self.text_config().to_json(),
            "vision_config": fs.Checkpoint.config_for(VISION_KEYS, self.vision_config().settings()),
        }

    def weight_count(self) -> int:
        vision = self.vision_config()
        return super().weight_count() + vision.weight_count() + vision.d_model * self.merge_size**2 * self.d_model


def image_encoder(config: SmolVLMConfig, std: float, dtype: DTypeLike) -> fs.Sequential:
    """Return the layers from tiles (M, C, size, size) to their embeddings (M, K, D)."""
    vision = config.vision_config()
    fresh = fs.Fresh(vision.d_model, std, eps=vision.eps, dtype=dtype)
    W = fresh.matrix(vision.n_channels * vision.patch_size**2, vision.d_model)
    blocks = [plain_block(fresh, vision, causal=False, pre_norm=True) for _ in range(vision.n_layers)]
    return fs.Sequential(
        fs.Patches(W, np.zeros(vision.d_model, W.dtype), vision.patch_size),
        fs.LearnedPositions(fresh.matrix(vision.n_patches, vision.d_model)),
        fs.EncoderStack(blocks, fresh.norm()),
        fs.PatchMerging(fresh.matrix(config.merge_size**2 * vision.d_model, config.d_model), None, config.merge_size),
    )


class SmolVLM(fs.Llama):
    """The vision-language model of SmolVLM and Idefics3 (Marafioti et al., 2025).

    An image is cut into square tiles. The layers of a `ViT`, without its class token, turn each tile into K embeddings,
    which take the places of K image tokens in the text. The rest is a `Llama`::

        embeddings = merge_patches(vit(tiles))               # (M, K, D)
        x = table(xs)
        x[xs == image_token_id] = embeddings
        logits = llama(x)

    `forward`, `predict` and `Engine.add` take the tiles as `images`. `TextGenerator` and `Chat` take image files, and
    make the tiles and their tokens. See :doc:`/docs/vision_language`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, as in `Llama`.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters, which must include `image_token_id`. See `SmolVLMConfig`.

    Attributes
    ----------
    config : SmolVLMConfig
        The hyperparameters.
    image_encoder : Sequential
        The patch embedding, the positions, the blocks, and `PatchMerging` into the language model's width.
    preprocessing : dict or None
        The contents of the checkpoint's ``preprocessor_config.json``.

    Examples
    --------
    >>> sizes = {"d_model": 16, "n_heads": 2, "n_layers": 1, "d_ff": 32}
    >>> vision = sizes | {"image_size": 8, "patch_size": 2}
    >>> model = fastseq.SmolVLM(10, image_token_id=9, vision=vision, merge_size=2, **sizes)
    >>> model.tokens_per_tile
    4
    >>> model.predict([[1, 9, 9, 9, 9, 2]], images=np.zeros((1, 3, 8, 8), np.float32)).shape
    (1, 6, 10)
    """

    config_class = SmolVLMConfig
    image_token_id = setting("image_token_id")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        config = SmolVLMConfig(vocab_size=vocab_size, **settings)
        super().__init__(**config.text_config().settings(), init_std=init_std, dtype=dtype)
        self.config: SmolVLMConfig = config
        self.image_encoder = image_encoder(config, init_std, dtype)

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        """The shape (C, size, size) of a tile."""
        vision = self.config.vision_config()
        return vision.n_channels, vision.image_size, vision.image_size

    @property
    def tokens_per_tile(self) -> int:
        """The number of image tokens, K, that a tile fills."""
        return self.config.vision_config().n_patches // self.config.merge_size**2

    def tied_tensors(self) -> Mapping[str, str]:
        return {"lm_head.weight": "model.text_model.embed_tokens.weight"} if self.config.tied else {}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        text = super().checkpoint_views(arrays)
        views = {name.replace("model.", "model.text_model.", 1): view for name, view in text.items()}
        vision = self.config.vision_config()
        theirs = "model.vision_model"
        ours = "image_encoder.layers"
        names = {
            f"{theirs}.embeddings.patch_embedding": f"{ours}.0.product",
            f"{theirs}.embeddings.position_embedding.weight": f"{ours}.1.W",
            f"{theirs}.post_layernorm": f"{ours}.2.final_norm",
            "model.connector.modality_projection.proj": f"{ours}.3.projection",
        }
        for i in range(vision.n_layers):
            their_block = f"{theirs}.encoder.layers.{i}"
            our_block = f"{ours}.2.blocks.{i}"
            names |= {f"{their_block}.{name}": f"{our_block}.{part}" for name, part in BLOCK_PARTS.items()}
            qkv = [f"{their_block}.self_attn.{x}_proj" for x in "qkv"]
            views |= joined_views(arrays, f"{our_block}.attention.qkv", qkv)
        views |= layer_views(arrays, names)
        kernel = f"{theirs}.embeddings.patch_embedding.weight"  # a convolution's, (D, C, size, size)
        if kernel in views:
            views[kernel] = views[kernel].reshape(vision.d_model, -1, vision.patch_size, vision.patch_size)
        return views
