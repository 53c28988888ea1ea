"""Whisper, the encoder-decoder that transcribes speech (Radford et al., 2022)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.helpers import as_rows, derived
from fastseq.layers.modes import inferring
from fastseq.layers.sequential import InTurn
from fastseq.layers.tree import AnyLayer
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder_decoder import PositionedEncoderDecoder
from fastseq.models.bases.language_model import Tokens
from fastseq.models.bases.model import beside, plain_block, plain_decoder_block
from fastseq.models.bases.views import convolution_views, fairseq_stack_views, layer_views

WINDOW = 3  # frames, of both convolutions


def sinusoids(steps: int, width: int) -> Array:
    """Return (steps, width): sines and then cosines, whose frequencies fall from 1 to 1e-4."""
    angles = np.outer(np.arange(steps), np.geomspace(1, 1e-4, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


class Downsampler(InTurn):
    """Two convolutions from (N, n_mels, 2 T) to packed steps (N T, D). The second halves the number of frames."""

    def __init__(self, fresh: fs.Fresh, n_mels: int) -> None:
        D = fresh.d_model
        self.train_flg = True
        self.first = fs.Convolution1D(fresh.matrix(WINDOW * n_mels, D), np.zeros(D, fresh.dtype), WINDOW, 1, 1, "gelu")
        self.second = fs.Convolution1D(fresh.matrix(WINDOW * D, D), np.zeros(D, fresh.dtype), WINDOW, 2, 1, "gelu")

    def forward(self, features: Array) -> Array:
        hs, last = self._forward_in_turn([self.first, self.second], features.transpose(0, 2, 1), None, False)
        self.save_for_backward((last, hs.shape))
        return as_rows(hs)

    def backward(self, dout: Array) -> None:
        last, shape = self.saved_for_backward()
        self._backward_in_turn(last, dout.reshape(shape))


@dataclass(kw_only=True)
class WhisperConfig(ModelConfig):
    """The hyperparameters of a `Whisper`.

    The default sizes are those of whisper-tiny.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    n_mels : int, default 80
        The number of mel bands in the features.
    d_model : int, default 384
        The width of the hidden states, D. It must be even.
    n_heads : int, default 6
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 4
        The number of encoder blocks.
    n_decoder_layers : int, optional
        The number of decoder blocks. The default is `n_layers`.
    d_ff : int, default 1536
        The inner width of the feed-forward layers, F.
    n_positions : int, default 1500
        The number of encoder steps. The features have twice as many frames, and the default covers 30 seconds.
    max_len : int, default 448
        The maximum length of a target.
    dropout : float, default 0.0
        The dropout probability of the embeddings, and of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "gelu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    start_id : int, default 0
        The id that begins each target.
    """

    vocab_size: Size
    n_mels: Size = 80
    d_model: Size = 384
    n_heads: Size = 6
    n_layers: Size = 4
    n_decoder_layers: Size | None = None
    d_ff: Size = 1536
    n_positions: Size = 1500
    max_len: Size = 448
    dropout: Ratio = 0.0
    attention_dropout: Ratio = 0.0
    activation: Activation = "gelu"
    start_id: int = 0

    model_types = ("whisper",)
    class_name = "WhisperForConditionalGeneration"
    prefix = "model."
    keys = {
        "vocab_size": "vocab_size",
        "num_mel_bins": "n_mels",
        "d_model": "d_model",
        "encoder_attention_heads": "n_heads",
        "encoder_layers": "n_layers",
        "decoder_layers": "n_decoder_layers",
        "encoder_ffn_dim": "d_ff",
        "max_source_positions": "n_positions",
        "max_target_positions": "max_len",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation_function": "activation",
        "decoder_start_token_id": "start_id",
    }
    repeats = {"decoder_attention_heads": "n_heads", "decoder_ffn_dim": "d_ff"}
    defaults = {"vocab_size": 51865, "n_decoder_layers": 4, "start_id": 50257}
    supported = {
        "architectures": [[class_name], ["WhisperModel"]],
        "is_encoder_decoder": [True],
        "tie_word_embeddings": [True],
        "scale_embedding": [False],
        "activation_dropout": [0],
        "encoder_layerdrop": [0],
        "decoder_layerdrop": [0],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_decoder_layers = self.n_decoder_layers or self.n_layers
        self.start_id = checks.whole_number("start_id", self.start_id, 0, self.vocab_size - 1)
        if self.d_model % 2:
            raise ValueError(f"d_model is {self.d_model}, but must be even, to hold as many sines as cosines")

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"begin_suppress_tokens": None}

    def weight_count(self) -> int:
        rows = self.vocab_size + self.n_positions + self.max_len + WINDOW * self.n_mels
        return rows * self.d_model + block_weights(self.settings())


class Whisper(PositionedEncoderDecoder, fs.PretrainedModel):
    """An encoder-decoder from the log-mel features of speech to text (Radford et al., 2022).

    Two convolutions halve the number of frames, and a pre-norm Transformer does the rest. Without dropout::

        m = gelu(convolution(gelu(convolution(features)))) + sinusoids
        for each encoder block:
            m = m + attention(layer_norm(m))
            m = m + feed_forward(layer_norm(m))
        m = layer_norm(m)

        y = table(ts) + target_positions
        for each decoder block:
            y = y + causal_attention(layer_norm(y))
            y = y + cross_attention(layer_norm(y), m)
            y = y + feed_forward(layer_norm(y))
        logits = layer_norm(y) @ table.W.T

    It decodes as a `Transformer` does, with the features in place of the source ids. They always have `n_frames`
    frames, because shorter audio is padded with silence, so `lengths` is refused. Training applies no SpecAugment.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `WhisperConfig`.

    Attributes
    ----------
    config : WhisperConfig
        The hyperparameters.
    downsampler : Layer
        The two `Convolution1D` layers, ``first`` and ``second``.
    source_positions : LearnedPositions
        The encoder's positions. They start as sinusoids, and are frozen.
    encoder : EncoderStack
        The encoder blocks and their final norm.
    table : TokenTable
        The token embedding, which is also the output layer.
    target_positions : LearnedPositions
        The decoder's position embedding.
    decoder : DecoderStack
        The decoder blocks and their final norm.
    source_dropout, target_dropout : TimeDropout
        The dropout before each stack.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.
    preprocessing : dict or None
        The contents of the checkpoint's ``preprocessor_config.json``.

    See Also
    --------
    Transcriber : Run a Whisper on audio files.
    log_mel : Compute the features.
    """

    config_class = WhisperConfig
    input_kind = "audio"
    n_mels = setting("n_mels")
    start_id = setting("start_id")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = WhisperConfig(vocab_size=vocab_size, **settings)
        fresh = fs.Fresh(config.d_model, checks.number("init_std", init_std, 0), dtype=dtype)

        self.downsampler = Downsampler(fresh, config.n_mels)
        self.source_positions = fs.LearnedPositions(sinusoids(config.n_positions, config.d_model).astype(fresh.dtype))
        self.source_positions.freeze()
        self.source_dropout = fs.TimeDropout(config.dropout)
        blocks = [plain_block(fresh, config, causal=False, pre_norm=True) for _ in range(config.n_layers)]
        self.encoder = fs.EncoderStack(blocks, fresh.norm())
        self.table = fresh.table(vocab_size)
        self.target_positions = fs.LearnedPositions(fresh.matrix(config.max_len, config.d_model))
        self.target_dropout = fs.TimeDropout(config.dropout)
        decoder_blocks = [plain_decoder_block(fresh, config, True) for _ in range(config.n_decoder_layers or 0)]
        self.decoder = fs.DecoderStack(decoder_blocks, fresh.norm())
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    @derived
    def max_len(self) -> int | None:
        """The maximum number of tokens in a target."""
        return getattr(self.target_positions, "max_len", None)

    @property
    def n_frames(self) -> int:
        """The number of frames that the features must have, which is twice `n_positions`."""
        return 2 * self.source_positions.max_len

    def _sources(self, xs: ArrayLike, lengths: ArrayLike | None = None, mask: ArrayLike | None = None) -> Tokens:
        if lengths is not None:
            raise ValueError("lengths cannot be given for speech, which is padded with silence")
        features = checks.floats("features", xs, ("N", self.n_mels, self.n_frames))
        steps = self.n_frames // 2
        return Tokens(beside(self.params[0], features), fs.Sequences([steps] * len(features), steps))

    def _source_lookup(self) -> AnyLayer:
        return self.downsampler

    def forward(self, features: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """Return the mean cross-entropy loss of the target tokens.

        Parameters
        ----------
        features : array of shape (N, n_mels, n_frames)
            The log-mel features, as from `log_mel`.
        ts : int array of shape (N, T)
            The targets, padded with -1. Each begins with `start_id`, which is read but not predicted.
        train_flg : bool, default True
            If false, no dropout is applied.

        Returns
        -------
        float
        """
        return self._loss(self._sources(features), ts, train_flg)

    def predict(self, features: ArrayLike, ts: ArrayLike) -> Array:
        """Return the logits (N, T, V) of the token after each of `ts` (N, T), given `features` (N, n_mels, n_frames).

        No dropout is applied. The logits are zero at padding.
        """
        return self._logits(self._sources(features), ts)

    def _encoded(self, features: Array) -> Array:
        """Return the encoder's output (S, D) for one source (n_mels, n_frames). A batch would only take more memory."""
        with inferring(self):
            return self._encode(self.downsampler, self._sources(features[None])).rows

    def _cross_attention_weights(self, encoded: Array, ids: list[int], heads: list[tuple[int, int]]) -> Array:
        """Return the weights (heads, T, S) with which T target ids attend to one source's encoder output (S, D).

        A head is given by its block and its place there. This must not run inside `no_backward`.
        """
        seq = fs.Sequences([len(ids)], memory=fs.Memory(encoded, fs.Sequences([len(encoded)]), False))
        with fs.no_dropout(self):
            self.save_for_backward(None)
            self.decoder_forward(self.call(self.table, np.array(ids), seq=seq, needs_dx=False), seq, True)
            weights = {block: self.decoder.blocks[block].cross_attention.weights() for block in dict(heads)}
        return np.stack([to_cpu(weights[block][0, head]) for block, head in heads])

    def tied_tensors(self) -> Mapping[str, str]:
        return {"proj_out.weight": "model.decoder.embed_tokens.weight"}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return views of `arrays`, with the names and shapes that they have in a checkpoint.

        A checkpoint's keys have no bias, so that bias is left out. It adds the same amount to all of a query's
        attention scores, which has no effect.
        """
        embeddings = {
            "model.decoder.embed_tokens.weight": "table.W",
            "model.decoder.embed_positions.weight": "target_positions.W",
            "model.encoder.embed_positions.weight": "source_positions.W",
        }
        views = layer_views(arrays, embeddings)
        for theirs, ours in {"conv1": "first", "conv2": "second"}.items():
            views |= convolution_views(arrays, f"model.encoder.{theirs}", f"downsampler.{ours}.product", WINDOW)
        for side, count in ("encoder", self.config.n_layers), ("decoder", self.config.n_decoder_layers):
            views |= layer_views(arrays, {f"model.{side}.layer_norm": f"{side}.final_norm"})
            views |= fairseq_stack_views(arrays, f"model.{side}", side, count)
        return {name: view for name, view in views.items() if not name.endswith("k_proj.bias")}
