"""The language model Gemma 3 (Gemma Team, 2025), without its vision encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.language_model import LanguageModel
from fastseq.models.bases.rope_scaling import rope_frequencies, rope_settings, unscaled_rope_base
from fastseq.models.bases.views import layer_views, llama_layer_views
from fastseq.models.bases.windows import FULL, SLIDING, checked_layer_types, layer_types_in, layer_types_of

# A checkpoint's name for each norm of a block, and ours.
NORM_NAMES = {
    "input_layernorm": "norms.0",
    "post_attention_layernorm": "attention.layers.1",
    "pre_feedforward_layernorm": "norms.1",
    "post_feedforward_layernorm": "feed_forward.layers.1",
}


def _every(period: int, n_layers: int) -> tuple[str, ...]:
    """Return layer types in which the last of each `period` layers has full attention."""
    return layer_types_of((i + 1) % period for i in range(n_layers))


@dataclass(kw_only=True)
class Gemma3Config(ModelConfig):
    """The hyperparameters of a `Gemma3`.

    The default sizes are those of the smallest model, which has 270 million weights.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model, n_layers, d_ff : int, default 640, 18 and 2048
        The width D of the hidden states, the number of blocks, and the inner width F of the feed-forward layers.
    n_heads, n_kv_heads, head_width : int, default 4, 1 and 256
        The numbers of query heads and of key and value heads, and the width of each.
    max_len : int, default 32768
        The maximum length of a sequence.
    layer_types : list of str, optional
        ``"full_attention"`` or ``"sliding_attention"`` for each block. By default every sixth is full.
    window : int, default 512
        In a sliding layer, each token sees the last `window` tokens, including itself.
    query_scalar : int, optional
        The attention scores are divided by its square root. The default is `head_width`.
    rope_base, local_rope_base : float, default 1000000.0 and 10000.0
        The bases of the RoPE frequencies, in the full layers and in the sliding ones.
    rope_scaling : dict, optional
        As in `LlamaConfig`. It applies only to the full layers.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "gelu_tanh"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    eps : float, default 1e-6
        The `eps` of each `RMSNorm`.
    tied : bool, default True
        Whether the output layer shares the embedding matrix.
    attention_bias : bool, default False
        Whether the linear layers of attention have biases.
    """

    vocab_size: Size
    d_model: Size = 640
    n_layers: Size = 18
    d_ff: Size = 2048
    n_heads: Size = 4
    n_kv_heads: Size = 1
    head_width: Size = 256
    max_len: Size = 32768
    layer_types: Sequence[str] | None = None
    window: Size = 512
    query_scalar: Size | None = None
    rope_base: float = 1000000.0
    local_rope_base: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    attention_dropout: Ratio = 0.0
    activation: Activation = "gelu_tanh"
    eps: float = 1e-6
    tied: bool = True
    attention_bias: bool = False

    model_types = ("gemma3_text",)
    class_name = "Gemma3ForCausalLM"
    prefix = "model."
    keys = {name: name for name in ("vocab_size", "attention_dropout", "attention_bias")}
    keys |= {"hidden_size": "d_model", "num_hidden_layers": "n_layers", "intermediate_size": "d_ff"}
    keys |= {"num_attention_heads": "n_heads", "num_key_value_heads": "n_kv_heads", "head_dim": "head_width"}
    keys |= {"max_position_embeddings": "max_len", "sliding_window": "window", "query_pre_attn_scalar": "query_scalar"}
    keys |= {"hidden_activation": "activation", "rms_norm_eps": "eps", "tie_word_embeddings": "tied"}
    defaults = {"vocab_size": 262208, "d_model": 2304, "n_layers": 26, "d_ff": 9216, "n_heads": 8, "n_kv_heads": 4}
    defaults |= {"max_len": 131072, "window": 4096, "query_scalar": 256}
    supported = {
        "architectures": [[class_name], ["Gemma3TextModel"]],
        "attn_logit_softcapping": [],
        "final_logit_softcapping": [],
        "use_bidirectional_attention": [False],
        "is_causal": [True],
        "attention_chunk_size": [],
        "partial_rotary_factor": [1],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.query_scalar = self.query_scalar or self.head_width
        usual = _every(6, self.n_layers)
        self.layer_types = checked_layer_types("layer_types", self.layer_types or usual, self.n_layers)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint)
        period = checkpoint.options({"sliding_window_pattern": "period"}, period=6)["period"]
        settings["layer_types"] = layer_types_in(checkpoint, _every(period, settings["n_layers"]))
        settings["local_rope_base"] = unscaled_rope_base(
            checkpoint, SLIDING, "rope_local_base_freq", cls.local_rope_base, shares_scaling=False
        )
        return settings | rope_settings(checkpoint, settings["max_len"], FULL, usual_base=cls.rope_base)

    def to_json(self) -> dict[str, Any]:
        if self.d_model % self.n_heads:
            raise ValueError("transformers has no class for a Gemma3 whose n_heads does not divide its d_model")
        return super().to_json() | {
            "layer_types": self.layer_types,
            "rope_theta": self.rope_base,
            "rope_local_base_freq": self.local_rope_base,
            "rope_scaling": self.rope_scaling and dict(self.rope_scaling),
        }

    def weight_count(self) -> int:
        return self.vocab_size * self.d_model * (1 if self.tied else 2) + block_weights(self.settings(), matrices=3)


class Gemma3(LanguageModel, fs.PretrainedModel):
    """The language model Gemma 3 (Gemma Team, 2025), for text.

    It is like a Qwen3 (see `Llama`) with a norm after each branch as well as before it, and most of its blocks attend
    only to a sliding window. Each norm multiplies by ``1 + gamma``. Without dropout::

        x = table(xs) * sqrt(d_model)
        for each block:
            x = x + rms_norm(causal_attention(rms_norm(x)))     # with QK-norm and RoPE
            x = x + rms_norm(gated_feed_forward(rms_norm(x)))
        logits = rms_norm(x) @ table.W.T

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `Gemma3Config`.

    Attributes
    ----------
    config : Gemma3Config
        The hyperparameters.
    body : EncoderStack
        The causal blocks and the final norm. A block's `attention` and `feed_forward` are each a `Sequential` of that
        layer and the norm after it.

    Examples
    --------
    >>> model = fastseq.Gemma3(10, d_model=16, head_width=8, n_layers=2, d_ff=32, window=2)
    >>> model.predict([[1, 2, 3]]).shape
    (1, 3, 10)
    """

    config_class = Gemma3Config
    max_len = setting("max_len")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = Gemma3Config(vocab_size=vocab_size, **settings)
        D = config.d_model
        width = config.head_width
        fresh = fs.Fresh(D, checks.number("init_std", init_std, 0), bias=False, dtype=dtype)

        def norm(size: int = D) -> fs.RMSNorm:
            return fs.RMSNorm(np.zeros(size, fresh.dtype), config.eps, offset=1.0)

        def block(layer_type: str) -> fs.EncoderBlock:
            if layer_type == SLIDING:
                frequencies = rope_frequencies(width, config.local_rope_base, None)
            else:
                frequencies = rope_frequencies(width, config.rope_base, config.rope_scaling)
            head_norms = fs.HeadNorms(norm(width), norm(width), config.n_heads, width)
            attention = fs.Fresh(D, fresh.std, bias=config.attention_bias, dtype=dtype).attention(
                config.n_heads,
                True,
                config.attention_dropout,
                n_kv_heads=config.n_kv_heads,
                head_width=width,
                scale=(config.query_scalar or width) ** -0.5,
                rotary=fs.Sequential(head_norms, fs.RotaryPositions(width, frequencies=frequencies)),
                window=config.window if layer_type == SLIDING else None,
            )
            feed_forward = fresh.gated_feed_forward(config.d_ff, config.activation)
            branches = fs.Sequential(attention, norm()), fs.Sequential(feed_forward, norm())
            return fs.EncoderBlock(*branches, [norm(), norm()], pre_norm=True)

        table = fresh.table(vocab_size, scale=D**0.5)
        body = fs.EncoderStack([block(layer_type) for layer_type in config.layer_types or ()], norm())
        super().__init__(table, body, None if config.tied else fs.Affine(fresh.matrix(vocab_size, D).T, None))

    def tied_tensors(self) -> Mapping[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.config.tied else {}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        outer = {"model.embed_tokens.weight": "table.W", "model.norm": "body.final_norm", "lm_head": "output_layer"}
        views = layer_views(arrays, outer)
        for i in range(self.config.n_layers):
            theirs = f"model.layers.{i}"
            ours = f"body.blocks.{i}"
            views |= layer_views(arrays, {f"{theirs}.{name}": f"{ours}.{norm}" for name, norm in NORM_NAMES.items()})
            branches = f"{ours}.attention.layers.0", f"{ours}.feed_forward.layers.0"
            views |= llama_layer_views(arrays, theirs, *branches, self.config.n_heads, self.config.n_kv_heads)
        return views
