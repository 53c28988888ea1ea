"""The encoder-decoder BART (Lewis et al., 2020), which writes summaries or classifies pairs of texts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.shared_prefixes import Gather
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder import EncoderModel
from fastseq.models.bases.encoder_decoder import PositionedEncoderDecoder
from fastseq.models.bases.heads import HeadChoice, chosen_head, initialise, labels_in, saved_classes, tanh_head
from fastseq.models.bases.model import plain_block, plain_decoder_block, with_dropout
from fastseq.models.bases.views import fairseq_stack_views, layer_views

FIRST_POSITION = 2  # the rows before it are never used
CLASSIFIER = "BartForSequenceClassification"
HEAD = {"classification_head.out_proj": "output_layer", "classification_head.dense": "head_layer.layers.1"}
EMBEDDING = "model.shared.weight"
TIES = dict.fromkeys(["model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"], EMBEDDING)
VERSIONS = r"(en|de)coder\.version"


@dataclass(kw_only=True)
class BartConfig(ModelConfig):
    """The hyperparameters of a `Bart` or a `BartClassifier`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model, n_heads, d_ff : int, default 1024, 16 and 4096
        The width of the hidden states, the number of attention heads, and the feed-forward layers' inner width.
    n_layers, n_decoder_layers : int, default 12 and `n_layers`
        The numbers of encoder and of decoder blocks.
    max_len : int, default 1024
        The maximum length of a source, and of a target.
    n_classes : int, optional
        The number of classes of a `BartClassifier`.
    dropout : float, default 0.1
        The dropout probability of the embeddings, and of the output of each attention and feed-forward layer.
    attention_dropout, activation_dropout, head_dropout : float, default 0.0
        Those of the attention weights, of the feed-forward layers' activations, and in a classifier's head.
    activation : str or Layer, default "gelu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    scaled : bool, default False
        Whether the token embeddings are multiplied by ``sqrt(d_model)``.
    start_id, end_id, pad_id : int, default 2, 2 and 1
        The id that begins each target, EOS, and the id of padding.
    """

    vocab_size: Size
    d_model: Size = 1024
    n_heads: Size = 16
    d_ff: Size = 4096
    n_layers: Size = 12
    n_decoder_layers: Size | None = None
    max_len: Size = 1024
    n_classes: Size | None = None
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    activation_dropout: Ratio = 0.0
    head_dropout: Ratio = 0.0
    activation: Activation = "gelu"
    scaled: bool = False
    start_id: int = 2
    end_id: int = 2
    pad_id: int = 1

    model_types = ("bart",)
    prefix = "model."
    keys = {name: name for name in ("vocab_size", "d_model", "dropout", "attention_dropout", "activation_dropout")}
    keys |= {"encoder_attention_heads": "n_heads", "encoder_ffn_dim": "d_ff", "max_position_embeddings": "max_len"}
    keys |= {"encoder_layers": "n_layers", "decoder_layers": "n_decoder_layers", "classifier_dropout": "head_dropout"}
    keys |= {"activation_function": "activation", "scale_embedding": "scaled"}
    keys |= {"decoder_start_token_id": "start_id", "eos_token_id": "end_id", "pad_token_id": "pad_id"}
    aliases = {"hidden_size": "d_model", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    repeats = {"decoder_attention_heads": "n_heads", "decoder_ffn_dim": "d_ff"}
    defaults = {"vocab_size": 50265, "n_decoder_layers": 12}
    supported = {
        "architectures": [["BartForConditionalGeneration"], ["BartModel"], [CLASSIFIER]],
        **dict.fromkeys(["is_encoder_decoder", "tie_word_embeddings", "normalize_embedding"], (True,)),
        **dict.fromkeys(["normalize_before", "add_final_layer_norm", "static_position_embeddings"], (False,)),
        **dict.fromkeys(["encoder_layerdrop", "decoder_layerdrop"], (0,)),
        "is_causal": [],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_decoder_layers = self.n_decoder_layers or self.n_layers
        for name, lowest in ("start_id", 0), ("end_id", 0), ("pad_id", -1):
            setattr(self, name, checks.whole_number(name, getattr(self, name), lowest, self.vocab_size - 1))

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        has_padding = checkpoint.config.get("pad_token_id", 1) is not None
        return super().settings_in(checkpoint) | ({} if has_padding else {"pad_id": -1})

    def to_json(self) -> dict[str, Any]:
        name = CLASSIFIER if self.n_classes else "BartForConditionalGeneration"
        return super().to_json() | {"architectures": [name], "pad_token_id": self.pad_id if self.pad_id >= 0 else None}

    def weight_count(self) -> int:
        cross_attention = 4 * self.d_model * (self.n_decoder_layers or 0)
        return (self.vocab_size + 2 * self.max_len + cross_attention) * self.d_model + block_weights(self.settings())


def _side(fresh: fs.Fresh, config: BartConfig, is_decoder: bool) -> tuple[fs.Layer, fs.Layer, fs.Layer]:
    """Return the encoder's or the decoder's positions with their norm, its dropout, and its stack of blocks."""
    positions = fs.LearnedPositions(fresh.matrix(FIRST_POSITION + config.max_len, config.d_model), FIRST_POSITION)
    stack: fs.EncoderStack | fs.DecoderStack
    if is_decoder:
        stack = fs.DecoderStack(
            [plain_decoder_block(fresh, config, False) for _ in range(config.n_decoder_layers or 0)]
        )
    else:
        stack = fs.EncoderStack([plain_block(fresh, config, False, False) for _ in range(config.n_layers)])
    for block in stack.blocks:
        block.feed_forward.activation = with_dropout(block.feed_forward.activation, config.activation_dropout)
    return fs.Sequential(positions, fresh.norm()), fs.TimeDropout(config.dropout), stack


def _views(arrays: Mapping[str, Array], config: BartConfig, path: str) -> dict[str, Array]:
    """Return the views of the embedding, and of the two sides, whose names in the model begin with `path`."""
    views = layer_views(arrays, {EMBEDDING: "table.W"})
    for side, role, count in ("encoder", "source", config.n_layers), ("decoder", "target", config.n_decoder_layers):
        names = {"embed_positions.weight": "layers.0.W", "layernorm_embedding": "layers.1"}
        views |= layer_views(arrays, {f"model.{side}.{x}": f"{path}{role}_positions.{names[x]}" for x in names})
        views |= fairseq_stack_views(arrays, f"model.{side}", path + side, count or 0)
    return views


class Rereader(fs.Layer):
    """An encoder, and a decoder that reads the same embeddings (R, D) one step late, beginning with the last."""

    def __init__(self, fresh: fs.Fresh, config: BartConfig) -> None:
        self.source_positions, self.source_dropout, self.encoder = _side(fresh, config, is_decoder=False)
        self.target_positions, self.target_dropout, self.decoder = _side(fresh, config, is_decoder=True)

    def forward(self, x: Array, *, seq: fs.Sequences) -> Array:
        earlier = np.arange(seq.rows) - 1
        earlier[seq.offsets[:-1]] = seq.offsets[1:] - 1
        shift = Gather(earlier, seq.rows)
        y = shift.forward(x)
        sources = fs.Sequences(seq.lengths)
        for layer in self.source_positions, self.source_dropout, self.encoder:
            x = self.call(layer, x, seq=sources)
        targets = fs.Sequences(seq.lengths, memory=fs.Memory(x, sources))
        for layer in self.target_positions, self.target_dropout, self.decoder:
            y = self.call(layer, y, seq=targets)
        self.save_for_backward((shift, targets.memory))
        return y

    def backward(self, dout: Array) -> Array:
        shift, memory = self.saved_for_backward()
        memory.clear_gradient()  # a backward that failed may have left one
        dy = fs.backward_through(dout, self.decoder, self.target_dropout, self.target_positions)
        dx = fs.backward_through(memory.take_gradient(), self.encoder, self.source_dropout, self.source_positions)
        return fs.add(dx, shift.backward(dy))


class BartClassifier(EncoderModel, fs.PretrainedModel):
    """A `Bart` that gives each sequence a class, such as facebook/bart-large-mnli.

    The encoder and the decoder both read the sequence, which must end with `end_id`. The head reads the decoder's last
    hidden state. The methods are those of an `EncoderModel` with the ``"sequence"`` head, and ignore `type_ids`.

    Parameters
    ----------
    vocab_size, init_std, dtype, **settings
        As for `Bart`. The settings must include `n_classes`.
    """

    config_class = BartConfig
    head = "sequence"
    max_len = setting("max_len")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = BartConfig(vocab_size=vocab_size, **settings)
        if config.start_id != config.end_id:
            raise ValueError("a BartClassifier's start_id (decoder_start_token_id) must equal its end_id")
        fresh = fs.Fresh(config.d_model, checks.number("init_std", init_std, 0), dtype=dtype)
        self.table = fresh.table(vocab_size, scale=config.d_model**0.5 if config.scaled else 1.0)
        self.body = Rereader(fresh, config)
        self.head_layer = tanh_head(fresh, config.head_dropout)
        self.output_layer = fresh.affine(config.d_model, checks.whole_number("n_classes", config.n_classes, 1))
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def _positions_of(self, ids: Array, seq: fs.Sequences) -> Array:
        if not seq.lengths.all() or (ids[seq.offsets[1:] - 1] != self.config.end_id).any():
            raise ValueError(f"each sequence must end with the id {self.config.end_id}, by which BART classifies it")
        return fs.Sequences(seq.lengths).positions

    def _summary_rows(self, seq: fs.Sequences) -> Array:
        return seq.offsets[1:] - 1

    def encoder_forward(self, x: Array, type_ids: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        return self.call(self.body, x, seq=seq)

    def encoder_backward(self, dhs: Array) -> Array | None:
        return self.body.backward(dhs)

    @classmethod
    def from_checkpoint(cls, checkpoint: fs.Checkpoint, head: str | None, n_classes: int | None) -> Self:
        BartConfig.from_checkpoint(checkpoint)  # which refuses another architecture before its head is looked at
        has_head = checkpoint.config.get("architectures") == [CLASSIFIER]
        saved = HeadChoice("sequence", saved_classes(checkpoint, next(iter(HEAD))) if has_head else None)
        chosen = chosen_head(checkpoint, saved, checks.choice("a BART's head", head or cls.head, [cls.head]), n_classes)
        model = cls.blank(checkpoint, n_classes=chosen.classes)
        views = model.checkpoint_views(model.named_params())
        if chosen == saved:
            model.labels = labels_in(checkpoint, chosen.classes)
        else:  # the layer before the classes is kept, if there is one
            new = tuple(HEAD)[: 1 if has_head else 2]
            initialise(views, [name for name in views if name.startswith(new)], checkpoint)
        checkpoint.fill(views, ties=TIES, unneeded=rf"{VERSIONS}|final_logits_bias|(lm|classification)_head\..+")
        return model

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return _views(arrays, self.config, "body.") | layer_views(arrays, HEAD)


class Bart(PositionedEncoderDecoder, fs.PretrainedModel):
    """The encoder-decoder BART (Lewis et al., 2020), such as facebook/bart-large-cnn.

    It is a post-norm `Transformer` with learned positions and a norm on each side's embeddings. Its layers have the
    same names, and its methods take the same arguments. A target is `start_id`, BOS, the text and EOS. ::

        memory = encoder(layer_norm(table(xs) + source_positions))
        logits = decoder(layer_norm(table(ts) + target_positions), memory) @ table.W.T + table.b

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `BartConfig`.
    """

    config_class = BartConfig
    classifier_class = BartClassifier
    unneeded_tensors = VERSIONS
    optional_tensors = "final_logits_bias"
    begins_with_bos = True
    max_len = setting("max_len")
    start_id = setting("start_id")
    pad_id = setting("pad_id")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = BartConfig(vocab_size=vocab_size, **settings)
        if config.n_classes is not None:
            raise ValueError("n_classes is for a BartClassifier")
        fresh = fs.Fresh(config.d_model, checks.number("init_std", init_std, 0), dtype=dtype)
        self.table = fresh.table(vocab_size, scale=config.d_model**0.5 if config.scaled else 1.0, output_bias=True)
        self.source_positions, self.source_dropout, self.encoder = _side(fresh, config, is_decoder=False)
        self.target_positions, self.target_dropout, self.decoder = _side(fresh, config, is_decoder=True)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def tied_tensors(self) -> Mapping[str, str]:
        return TIES | {"lm_head.weight": EMBEDDING}

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        bias = {name: view[None] for name, view in layer_views(arrays, {"final_logits_bias": "table.b"}).items()}
        return _views(arrays, self.config, "") | bias
