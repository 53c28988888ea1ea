"""Decoders in the style of Llama (Touvron et al., 2023), which Mistral, Qwen2, Qwen3 and SmolLM share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.attention.heads import checked_head_width
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.language_model import LanguageModel
from fastseq.models.bases.rope_scaling import rope_frequencies, rope_settings
from fastseq.models.bases.views import layer_views, llama_layer_views
from fastseq.models.bases.windows import SLIDING, checked_layer_types, window_settings

CLASS_NAMES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}  # by model type
# A checkpoint's name for each norm of a block, and ours.
NORM_NAMES = {"input_layernorm": "norms.0", "post_attention_layernorm": "norms.1"}


@dataclass(kw_only=True)
class LlamaConfig(ModelConfig):
    """The hyperparameters of a `Llama`.

    The default width and depth are those of the smallest SmolLM.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model : int, default 576
        The width of the hidden states, D.
    n_heads : int, default 9
        The number of query heads.
    n_kv_heads : int, optional
        The number of key and value heads, which must divide `n_heads`. The default is `n_heads`. Fewer give
        grouped-query attention and a smaller KV cache.
    head_width : int, optional
        The width of each head. The default is ``d_model / n_heads``.
    n_layers : int, default 30
        The number of blocks.
    d_ff : int, default 1536
        The inner width of the feed-forward layers, F.
    max_len : int, default 2048
        The maximum length of a sequence.
    dropout : float, default 0.0
        The dropout probability of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "swish"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    eps : float, default 1e-5
        The `eps` of each `RMSNorm`.
    rope_base : float, default 10000.0
        The base of the RoPE frequencies.
    rope_scaling : dict, optional
        Slows RoPE down for a longer context, as in `transformers`. Its ``rope_type`` is ``"linear"`` or ``"llama3"``.
        Both need a ``factor``. The second also needs ``low_freq_factor``, ``high_freq_factor`` and
        ``original_max_position_embeddings``.
    tied : bool, default True
        Whether the output layer shares the embedding matrix.
    attention_bias : bool, default False
        Whether the linear layers of attention have biases. It is ignored for ``"mistral"`` and ``"qwen2"``.
    mlp_bias : bool, default False
        Whether the feed-forward layers have biases. It is only for ``"llama"``.
    window : int, optional
        Gives sliding-window attention, in which each token sees the last `window` tokens, including itself.
    layer_types : list of str, optional
        ``"sliding_attention"`` for each block that has the window, and ``"full_attention"`` for any other. By default
        they all have it. `transformers` has windows only for Mistral and Qwen, and mixed types only for Qwen.
    model_type : {"llama", "mistral", "qwen2", "qwen3"}, default "llama"
        The variant. ``"qwen2"`` has a bias on the queries, keys and values, and nowhere else. ``"qwen3"`` applies an
        `RMSNorm` to each head of the queries and keys.
    """

    vocab_size: Size
    d_model: Size = 576
    n_heads: Size = 9
    n_kv_heads: Size | None = None
    head_width: Size | None = None
    n_layers: Size = 30
    d_ff: Size = 1536
    max_len: Size = 2048
    dropout: Ratio = 0.0
    attention_dropout: Ratio = 0.0
    activation: Activation = "swish"
    eps: float = 1e-5
    rope_base: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    tied: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    window: Size | None = None
    layer_types: Sequence[str] | None = None
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"

    model_types = tuple(CLASS_NAMES)
    prefix = "model."
    keys = {name: name for name in ("vocab_size", "attention_dropout", "attention_bias", "mlp_bias")}
    keys |= {"hidden_size": "d_model", "num_hidden_layers": "n_layers", "intermediate_size": "d_ff"}
    keys |= {"num_attention_heads": "n_heads", "num_key_value_heads": "n_kv_heads", "head_dim": "head_width"}
    keys |= {"max_position_embeddings": "max_len", "hidden_act": "activation", "rms_norm_eps": "eps"}
    keys |= {"tie_word_embeddings": "tied", "fastseq_dropout": "dropout"}  # transformers' Llama has no dropout
    defaults = {"vocab_size": 32000, "d_model": 4096, "n_heads": 32, "n_layers": 32, "d_ff": 11008}
    defaults |= {"eps": 1e-6, "tied": False}
    supported = {
        "is_causal": [True],
        "attention_chunk_size": [],
        "partial_rotary_factor": [1],
        "rope_interleaved": [False],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("model_type", self.model_type, self.model_types)
        self.n_kv_heads = self.n_kv_heads or self.n_heads
        self.head_width = checked_head_width(self.head_width, self.d_model, self.n_heads)
        self.mlp_bias &= self.model_type == "llama"  # transformers does not read these keys for the other types
        self.attention_bias &= self.model_type not in ("mistral", "qwen2")
        if self.layer_types is not None:
            kinds = checked_layer_types("layer_types", self.layer_types, self.n_layers)
            if SLIDING in kinds and self.window is None:
                raise ValueError("layer_types has a sliding layer, which needs a window")
            self.window = self.window if SLIDING in kinds else None
            self.layer_types = kinds if len(set(kinds)) > 1 else None

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint)
        model_type = settings["model_type"] = checkpoint.config["model_type"]
        classes = [[CLASS_NAMES[model_type] + kind] for kind in ("ForCausalLM", "Model")]
        checkpoint.expect({"architectures": classes}, prefix=cls.prefix)
        if checkpoint.config.get("max_position_embeddings") is None:
            settings["max_len"] = {"llama": 2048, "mistral": 131072}.get(model_type, 32768)
        if model_type == "mistral" and "num_key_value_heads" not in checkpoint.config:
            settings["n_kv_heads"] = 8
        if model_type == "qwen3":
            settings["head_width"] = settings["head_width"] or 128
        settings |= window_settings(checkpoint, settings["n_layers"])
        return settings | rope_settings(checkpoint, settings["max_len"])

    def to_json(self) -> dict[str, Any]:
        if self.model_type == "llama" and self.d_model % self.n_heads:
            raise ValueError("transformers has no class for a Llama whose n_heads does not divide its d_model")
        kind = {"model_type": self.model_type, "architectures": [f"{CLASS_NAMES[self.model_type]}ForCausalLM"]}
        rope = {"rope_theta": self.rope_base, "rope_scaling": self.rope_scaling and dict(self.rope_scaling)}
        windows: dict[str, Any] = {"sliding_window": self.window} if self.model_type != "llama" else {}
        if self.window is not None and self.model_type.startswith("qwen"):
            windows |= {"use_sliding_window": True, "max_window_layers": 0, "layer_types": self.layer_types}
        elif self.window is not None and (self.model_type == "llama" or self.layer_types):
            raise ValueError(f"transformers has no class for a {self.model_type} with these sliding layers")
        return super().to_json() | kind | rope | windows

    def weight_count(self) -> int:
        return self.vocab_size * self.d_model * (1 if self.tied else 2) + block_weights(self.settings(), matrices=3)


def llama_block(config: LlamaConfig, std: float, dtype: DTypeLike, index: int = 0) -> fs.EncoderBlock:
    """Return block `index`, which computes h = x + attention(norm(x)), and then h + feed_forward(norm(h))."""
    fresh = fs.Fresh(config.d_model, std, eps=config.eps, bias=config.mlp_bias, dtype=dtype)
    has_bias = config.attention_bias or config.model_type == "qwen2"
    attention = fs.Fresh(config.d_model, std, bias=has_bias, dtype=dtype).attention(
        config.n_heads, True, config.attention_dropout, n_kv_heads=config.n_kv_heads, head_width=config.head_width
    )
    if config.layer_types is None or config.layer_types[index] == SLIDING:
        attention.window = config.window
    width = attention.head_width
    attention.rotary = fs.RotaryPositions(
        width, frequencies=rope_frequencies(width, config.rope_base, config.rope_scaling)
    )
    if config.model_type == "qwen2":
        attention.out_proj = fs.Affine(attention.out_proj.params[0], None)
    if config.model_type == "qwen3":
        per_head = fs.Fresh(width, eps=config.eps, dtype=dtype)
        norms = fs.HeadNorms(per_head.rms_norm(), per_head.rms_norm(), config.n_heads, width)
        attention.rotary = fs.Sequential(norms, attention.rotary)
    feed_forward = fresh.gated_feed_forward(config.d_ff, config.activation)
    for last in (attention.out_proj, feed_forward.down) if std else ():
        last.params[0] /= math.sqrt(2 * config.n_layers)  # the sum of the branches must not grow with depth
    return fs.EncoderBlock(attention, feed_forward, [fresh.rms_norm(), fresh.rms_norm()], config.dropout, pre_norm=True)


class Llama(LanguageModel, fs.PretrainedModel):
    """The language model of Llama (Touvron et al., 2023), Mistral, Qwen2, Qwen3 and SmolLM.

    It is a decoder-only Transformer with RMSNorm, RoPE, grouped-query attention and gated feed-forward layers.
    Without dropout::

        x = table(xs)
        for each block:
            x = x + causal_attention(rms_norm(x))        # with RoPE on the queries and keys
            x = x + gated_feed_forward(rms_norm(x))
        logits = rms_norm(x) @ table.W.T                 # or output_layer(rms_norm(x)), if not tied

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
        The last matrix of each attention and feed-forward layer is also divided by ``sqrt(2 * n_layers)``.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `LlamaConfig`.

    Attributes
    ----------
    config : LlamaConfig
        The hyperparameters.
    table : TokenTable
        The token embedding.
    stack : EncoderStack
        The causal blocks and the final norm.
    output_layer : Affine or None
        The output layer, or None if it is tied to `table`.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.

    See Also
    --------
    sample : Generate text from a language model.

    Examples
    --------
    >>> model = fastseq.Llama(10, d_model=16, n_heads=4, n_kv_heads=2, n_layers=1, d_ff=32)
    >>> model.predict([[1, 2, 3]]).shape
    (1, 3, 10)
    >>> model.config.head_width
    4
    """

    config_class = LlamaConfig
    unneeded_tensors = r".*rotary_emb\.inv_freq"
    uses_cache = True
    replayable = True
    tokenwise = True
    max_len = setting("max_len")
    model_type = setting("model_type")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = LlamaConfig(vocab_size=vocab_size, **settings)
        std = checks.number("init_std", init_std, 0)
        fresh = fs.Fresh(config.d_model, std, eps=config.eps, dtype=dtype)
        self.table = fresh.table(vocab_size)
        self.stack = fs.EncoderStack(
            [llama_block(config, std, dtype, i) for i in range(config.n_layers)], fresh.rms_norm()
        )
        # Decoding reads each token's weights as one row, as it does in an embedding.
        self.output_layer = None if config.tied else fs.Affine(fresh.matrix(vocab_size, config.d_model).T, None)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def decoder_forward(self, x: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        return self._call_last(self.stack, x, seq, needs_dx)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return self.stack.backward(dhs)

    def tied_tensors(self) -> Mapping[str, str]:
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.config.tied else {}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        outer = {"model.embed_tokens.weight": "table.W", "model.norm": "stack.final_norm", "lm_head": "output_layer"}
        views = layer_views(arrays, outer)
        heads = [self.config.n_heads, self.config.n_kv_heads]
        for i in range(self.config.n_layers):
            theirs = f"model.layers.{i}"
            ours = f"stack.blocks.{i}"
            views |= layer_views(arrays, {f"{theirs}.{name}": f"{ours}.{norm}" for name, norm in NORM_NAMES.items()})
            views |= llama_layer_views(arrays, theirs, f"{ours}.attention", f"{ours}.feed_forward", *heads)
        return views
