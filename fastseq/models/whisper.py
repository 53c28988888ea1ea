"""The encoder-decoder from speech to text of Radford et al. (2022)."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq
from fastseq import Checkpoint, Convolution1D, Fresh, LearnedPositions, PretrainedModel, Sequences, Sequential, checks
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.language_model import Tokens, refuse_heads
from fastseq.models.bases.model import beside, block_weights, check_sizes, derived, dropout_layer, stack_options
from fastseq.models.bases.views import joined_views, kernel_view, layer_views

CLASS_NAME = "WhisperForConditionalGeneration"
SUPPORTED: dict[str, list[Any]] = {
    "architectures": [[CLASS_NAME], ["WhisperModel"]],
    "is_encoder_decoder": [True],
    "tie_word_embeddings": [True],
    "scale_embedding": [False],
    "activation_dropout": [0],
    "encoder_layerdrop": [0],
    "decoder_layerdrop": [0],
}
CONFIG_KEYS = {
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
DECODER_KEYS = {"decoder_attention_heads": "n_heads", "decoder_ffn_dim": "d_ff"}  # which must be the encoder's
DEFAULTS: dict[str, Any] = {"vocab_size": 51865, "n_mels": 80, "d_model": 384, "n_heads": 6, "d_ff": 1536}
DEFAULTS |= {"n_layers": 4, "n_decoder_layers": 4, "n_positions": 1500, "max_len": 448, "start_id": 50257}
ATTENTIONS = {"self_attn": "attention", "encoder_attn": "cross_attention"}  # a checkpoint's names, and ours
WINDOW = 3  # frames, of both convolutions


def waves(steps: int, width: int) -> Array:
    """(steps, width): sines and then cosines, whose rates fall from 1 to 1e-4."""
    angles = np.outer(np.arange(steps), np.geomspace(1, 1e-4, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


class Listening(fastseq.Layer):
    """Two convolutions, of which the second halves the frames. (N, n_mels, 2 T) -> rows (N T, D)"""

    def __init__(self, fresh: Fresh, n_mels: int) -> None:
        super().__init__()
        D = fresh.d_model
        self.first = Convolution1D(fresh.matrix(WINDOW * n_mels, D), np.zeros(D, fresh.dtype), WINDOW, 1, 1, "gelu")
        self.second = Convolution1D(fresh.matrix(WINDOW * D, D), np.zeros(D, fresh.dtype), WINDOW, 2, 1, "gelu")

    def forward(self, features: Array, *, seq: Sequences) -> Array:
        hs = self.second.forward(self.first.forward(features.transpose(0, 2, 1)))
        self.save_for_backward(seq)
        return seq.pack(hs)

    def backward(self, drows: Array) -> Array:
        seq: Sequences = self.saved_for_backward()
        return self.first.backward(self.second.backward(seq.unpack(drows))).transpose(0, 2, 1)


class Whisper(EncoderDecoderModel, PretrainedModel):
    """Pre-norm blocks from log-mel features (N, n_mels, 2 n_positions) to ids. The defaults are whisper-tiny's.

    A target begins with `start_id`, and -1 pads it. The encoder's positions are fixed waves, and start frozen.
    """

    input_kind = "audio"
    pad_id = -1
    source_table = None

    def __init__(
        self,
        vocab_size: int,
        *,
        n_mels: int = 80,
        d_model: int = 384,
        n_heads: int = 6,
        n_layers: int = 4,
        n_decoder_layers: int | None = None,
        d_ff: int = 1536,
        n_positions: int = 1500,
        max_len: int = 448,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        activation: Activation = "gelu",
        start_id: int = 0,
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        n_decoder_layers = n_layers if n_decoder_layers is None else n_decoder_layers
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, n_decoder_layers=n_decoder_layers)
        check_sizes(n_mels=n_mels, n_positions=n_positions, max_len=max_len)
        if d_model % 2:
            raise ValueError(f"d_model is {d_model}, but must be even, to hold as many sines as cosines")
        self.n_mels = n_mels
        self.start_id = checks.whole_number("start_id", start_id, 0, vocab_size - 1)
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), dtype=dtype)

        def encoder_block() -> Any:
            attention = fresh.attention(n_heads, False, attention_dropout)
            norms = [fresh.norm() for _ in range(2)]
            return fastseq.EncoderBlock(attention, fresh.feed_forward(d_ff, activation), norms, dropout, True)

        def decoder_block() -> Any:
            attention = fresh.attention(n_heads, True, attention_dropout)
            cross_attention = fresh.attention(n_heads, False, attention_dropout)
            feed_forward = fresh.feed_forward(d_ff, activation)
            norms = [fresh.norm() for _ in range(3)]
            return fastseq.DecoderBlock(attention, cross_attention, feed_forward, norms, dropout, True)

        self.listening = Listening(fresh, n_mels)
        self.source_positions = LearnedPositions(waves(n_positions, d_model).astype(fresh.dtype))
        self.source_positions.freeze()
        self.source_dropout = dropout_layer("dropout", dropout)
        self.encoder = fastseq.EncoderStack([encoder_block() for _ in range(n_layers)], fresh.norm())
        self.table = fresh.table(vocab_size)
        self.target_positions = LearnedPositions(fresh.matrix(max_len, d_model))
        self.target_dropout = dropout_layer("dropout", dropout)
        self.decoder = fastseq.DecoderStack([decoder_block() for _ in range(n_decoder_layers)], fresh.norm())
        self.loss_layer = fastseq.TimeSoftmaxWithLoss()

    @derived
    def max_len(self) -> int | None:
        return getattr(self.target_positions, "max_len", None)

    @property
    def n_frames(self) -> int:
        return 2 * self.source_positions.max_len

    def _sources(self, xs: ArrayLike, lengths: ArrayLike | None = None, mask: ArrayLike | None = None) -> Tokens:
        if lengths is not None:
            raise ValueError("lengths cannot be given for speech, which is padded with silence")
        features = checks.floats("features", xs, ("N", self.n_mels, self.n_frames))
        steps = self.n_frames // 2
        return Tokens(beside(self.params[0], features), Sequences([steps] * len(features), steps))

    def _source_reader(self) -> Sequential:
        return self._chained(self.listening, self.source_positions, self.source_dropout, self.encoder)

    def _decoder_layers(self) -> list[Any]:
        return [self.target_positions, self.target_dropout, self.decoder]

    def forward(self, features: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """features (N, n_mels, n_frames) and ts (N, T) -> the mean loss of the targets, but for their start ids"""
        return self._loss(self._sources(features), ts, train_flg)

    def predict(self, features: ArrayLike, ts: ArrayLike) -> Array:
        """The scores (N, T, V) of the token that follows each of ts, without dropout. Padding gets zeros."""
        return self._scores(self._sources(features), ts)

    def architecture(self) -> dict[str, Any]:
        return stack_options(self.encoder) | {
            "vocab_size": self.vocab_size,
            "n_mels": self.n_mels,
            "n_decoder_layers": len(self.decoder.blocks),
            "n_positions": self.n_frames // 2,
            "max_len": self.max_len,
            "start_id": self.start_id,
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        checkpoint.model_type(["whisper"])
        refuse_heads(checkpoint, head, n_classes)
        checkpoint.expect(SUPPORTED, prefix="model.")
        options = checkpoint.options(CONFIG_KEYS, **DEFAULTS)
        checkpoint.expect({key: [options[option]] for key, option in DECODER_KEYS.items()}, prefix="model.")
        rows = options["vocab_size"] + options["n_positions"] + options["max_len"] + WINDOW * options["n_mels"]
        layers = options["n_layers"] + options["n_decoder_layers"]
        checkpoint.check_size(rows * options["d_model"] + block_weights(options | {"n_layers": layers}))
        model = cls(**options, init_std=0)
        ties = {"proj_out.weight": "model.decoder.embed_tokens.weight"}
        checkpoint.fill(model.checkpoint_views(model.named_params()), ties=ties)
        model.generation = checkpoint.generation(model.vocab_size)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        config = Checkpoint.config_for(CONFIG_KEYS | DECODER_KEYS, self.architecture())
        return config | {"model_type": "whisper", "architectures": [CLASS_NAME], "begin_suppress_tokens": None}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Their keys have no bias. Ours is left out: it adds the same to all of a query's scores, to no effect."""
        views = {
            "model.decoder.embed_tokens.weight": arrays["table.W"],
            "model.decoder.embed_positions.weight": arrays["target_positions.W"],
            "model.encoder.embed_positions.weight": arrays["source_positions.W"],
        }
        for theirs, ours in {"conv1": "first", "conv2": "second"}.items():
            views[f"model.encoder.{theirs}.weight"] = kernel_view(arrays[f"listening.{ours}.product.W"], WINDOW)
            views[f"model.encoder.{theirs}.bias"] = arrays[f"listening.{ours}.product.b"]
        for side, stack in {"encoder": self.encoder, "decoder": self.decoder}.items():
            views |= layer_views(arrays, {f"model.{side}.layer_norm": f"{side}.final_norm"})
            attentions = list(ATTENTIONS) if side == "decoder" else ["self_attn"]
            for i in range(len(stack.blocks)):
                views |= _block_views(arrays, f"model.{side}.layers.{i}", f"{side}.blocks.{i}", attentions)
        return views

    def __repr__(self) -> str:
        return self._describe(self.encoder, self.decoder)


def _block_views(arrays: Mapping[str, Array], theirs: str, ours: str, attentions: list[str]) -> dict[str, Array]:
    views: dict[str, Array] = {}
    parts = {"fc1": "feed_forward.up", "fc2": "feed_forward.down", "final_layer_norm": f"norms.{len(attentions)}"}
    for i, name in enumerate(attentions):
        parts |= {f"{name}.out_proj": f"{ATTENTIONS[name]}.out_proj", f"{name}_layer_norm": f"norms.{i}"}
        views |= joined_views(arrays, f"{ours}.{ATTENTIONS[name]}.qkv", [f"{theirs}.{name}.{x}_proj" for x in "qkv"])
        del views[f"{theirs}.{name}.k_proj.bias"]
    return views | layer_views(arrays, {f"{theirs}.{name}": f"{ours}.{part}" for name, part in parts.items()})
