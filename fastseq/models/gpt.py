"""The decoder-only Transformer, as GPT-2 has it (Radford et al., 2019)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.helpers import derived
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights
from fastseq.models.bases.language_model import LanguageModel
from fastseq.models.bases.model import plain_block
from fastseq.models.bases.views import layer_views

# A checkpoint's name for each layer of a block, and ours for its weight and its bias. GPT-2 keeps its matrices as
# (inputs, outputs), with Q, K and V side by side, just as we do.
BLOCK_NAMES = {
    "ln_1": ["norms.0.gamma", "norms.0.beta"],
    "attn.c_attn": ["attention.qkv.W", "attention.qkv.b"],
    "attn.c_proj": ["attention.out_proj.W", "attention.out_proj.b"],
    "ln_2": ["norms.1.gamma", "norms.1.beta"],
    "mlp.c_fc": ["feed_forward.up.W", "feed_forward.up.b"],
    "mlp.c_proj": ["feed_forward.down.W", "feed_forward.down.b"],
}


@dataclass(kw_only=True)
class GPTConfig(ModelConfig):
    """The hyperparameters of a `GPT`.

    The default sizes are those of the smallest GPT-2.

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
    max_len : int, default 1024
        The number of learned positions, which is the maximum length of a sequence.
    dropout : float, default 0.1
        The dropout probability of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    embedding_dropout : float, optional
        The dropout probability of the embeddings. The default is `dropout`.
    activation : str or Layer, default "gelu_tanh"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    eps : float, default 1e-5
        The `eps` of each `LayerNorm`.
    """

    vocab_size: Size
    d_model: Size = 768
    n_heads: Size = 12
    n_layers: Size = 12
    d_ff: Size = 3072
    max_len: Size = 1024
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    embedding_dropout: Ratio | None = None
    activation: Activation = "gelu_tanh"
    eps: float = 1e-5

    model_types = ("gpt2",)
    class_name = "GPT2LMHeadModel"
    prefix = "transformer."
    keys = {
        "vocab_size": "vocab_size",
        "n_embd": "d_model",
        "n_head": "n_heads",
        "n_layer": "n_layers",
        "n_inner": "d_ff",
        "n_positions": "max_len",
        "resid_pdrop": "dropout",
        "attn_pdrop": "attention_dropout",
        "embd_pdrop": "embedding_dropout",
        "activation_function": "activation",
        "layer_norm_epsilon": "eps",
    }
    aliases = {
        "hidden_size": "d_model",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "max_position_embeddings": "max_len",
    }
    defaults = {"vocab_size": 50257, "d_ff": None, "attention_dropout": 0.1, "embedding_dropout": 0.1}
    supported = {
        "architectures": [["GPT2LMHeadModel"], ["GPT2Model"]],
        "tie_word_embeddings": [True],
        "is_causal": [True],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedding_dropout is None:
            self.embedding_dropout = self.dropout

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint)
        return settings | {"d_ff": settings["d_ff"] or 4 * settings["d_model"]}

    def weight_count(self) -> int:
        return (self.vocab_size + self.max_len) * self.d_model + block_weights(self.settings())


class GPT(LanguageModel, fs.PretrainedModel):
    """The decoder-only Transformer language model of GPT-2 (Radford et al., 2019).

    It has learned positions, pre-norm blocks, and an output layer that is tied to the embedding. Without dropout::

        x = table(xs) + positions
        for each block:
            x = x + causal_attention(layer_norm(x))
            x = x + feed_forward(layer_norm(x))
        logits = layer_norm(x) @ table.W.T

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
        The other hyperparameters. See `GPTConfig`.

    Attributes
    ----------
    config : GPTConfig
        The hyperparameters.
    table : TokenTable
        The token embedding, which is also the output layer.
    positions : LearnedPositions
        The position embedding.
    input_dropout : TimeDropout
        The dropout of the embeddings.
    stack : EncoderStack
        The causal blocks and the final norm.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.

    See Also
    --------
    Llama : A more recent design of the same kind of model.
    sample : Generate text from a language model.

    Examples
    --------
    >>> model = fastseq.GPT(10, d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=8)
    >>> loss = model.forward([[1, 2, 3]], [[2, 3, 4]])
    >>> model.backward()
    >>> model.predict([[1, 2, 3]]).shape
    (1, 3, 10)
    """

    config_class = GPTConfig
    unneeded_tensors = r"h\.\d+\.attn\.(masked_)?bias"  # causal masks
    uses_cache = True
    replayable = True
    tokenwise = True

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = GPTConfig(vocab_size=vocab_size, **settings)
        fresh = fs.Fresh(config.d_model, checks.number("init_std", init_std, 0), eps=config.eps, dtype=dtype)
        self.table = fresh.table(vocab_size)
        self.positions = fs.LearnedPositions(fresh.matrix(config.max_len, config.d_model))
        blocks = [plain_block(fresh, config, causal=True, pre_norm=True) for _ in range(config.n_layers)]
        for block in blocks if init_std else ():
            for last in block.attention.out_proj, block.feed_forward.down:
                last.params[0] /= math.sqrt(2 * config.n_layers)  # the sum of the branches must not grow with depth
        self.stack = fs.EncoderStack(blocks, fresh.norm())
        self.input_dropout = fs.TimeDropout(config.embedding_dropout or 0.0)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def decoder_forward(self, x: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.positions, x, seq=seq)
        x = self.call(self.input_dropout, x, seq=seq)
        needs_dx = needs_dx or fs.needs_backward(self.positions, self.input_dropout)
        return self._call_last(self.stack, x, seq, needs_dx)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return fs.backward_through(dhs, self.stack, self.input_dropout, self.positions)

    @derived
    def max_len(self) -> int | None:
        """The maximum number of tokens in a sequence, which is the number of learned positions."""
        return getattr(self.positions, "max_len", None)

    def tied_tensors(self) -> Mapping[str, str]:
        return {"lm_head.weight": "transformer.wte.weight"}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        names = {"wte.weight": "table.W", "wpe.weight": "positions.W", "ln_f": "stack.final_norm"}
        for i in range(self.config.n_layers):
            for theirs, (weight, bias) in BLOCK_NAMES.items():
                names[f"h.{i}.{theirs}.weight"] = f"stack.blocks.{i}.{weight}"
                names[f"h.{i}.{theirs}.bias"] = f"stack.blocks.{i}.{bias}"
        return layer_views(arrays, {f"transformer.{theirs}": ours for theirs, ours in names.items()})
