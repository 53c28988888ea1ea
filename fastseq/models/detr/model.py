"""`DETR` and its config: from an image to a set of predicted objects."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.tree import AnyLayer
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights
from fastseq.models.bases.heads import labels_in, saved_classes
from fastseq.models.bases.model import beside, dropout_if
from fastseq.models.detr import tables
from fastseq.models.detr.attention import Positioned, PositionedAttention, grid_sinusoids
from fastseq.models.detr.resnet import Design, ResNet


class Guesses(NamedTuple):
    scores: Array  # the logits (N, Q, classes + 1), of which the last is "no object"
    boxes: Array  # (N, Q, 4): the centre's x and y, the width and the height, as fractions of the image's


class DetectionPass(NamedTuple):
    features: tuple[int, ...]  # the shape of the backbone's projected result
    memory: fs.Memory
    queries: Positioned
    predictions: Guesses


@dataclass(kw_only=True)
class DETRConfig(ModelConfig):
    """The hyperparameters of a `DETR`.

    The defaults are those of detr-resnet-50.

    Parameters
    ----------
    n_classes : int
        The number of classes, not counting "no object".
    n_queries : int, default 100
        The number of predictions for each image, Q.
    d_model : int, default 256
        The width of the hidden states, D. It must be a multiple of 4.
    n_heads : int, default 8
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 6
        The number of encoder blocks.
    n_decoder_layers : int, optional
        The number of decoder blocks. The default is `n_layers`.
    d_ff : int, default 2048
        The inner width of the feed-forward layers, F.
    dropout : float, default 0.1
        The dropout probability of the encoder's input, and of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "relu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    stem_width : int, default 64
        The number of channels of the ResNet's first convolution.
    widths : sequence of int, default (256, 512, 1024, 2048)
        The number of output channels of each stage of the ResNet. There may be up to 10 stages.
    depths : sequence of int, default (3, 4, 6, 3)
        The number of residual blocks in each stage.
    bottleneck : bool, default True
        If true, a residual block has three convolutions with a narrow middle, as in ResNet-50. If false, it has two,
        as in ResNet-18.
    """

    n_classes: Size
    n_queries: Size = 100
    d_model: Size = 256
    n_heads: Size = 8
    n_layers: Size = 6
    n_decoder_layers: Size | None = None
    d_ff: Size = 2048
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    activation: Activation = "relu"
    stem_width: int = 64
    widths: Sequence[int] = (256, 512, 1024, 2048)
    depths: Sequence[int] = (3, 4, 6, 3)
    bottleneck: bool = True

    model_types = ("detr",)
    class_name = "DetrForObjectDetection"
    keys = {
        "num_queries": "n_queries",
        "d_model": "d_model",
        "encoder_attention_heads": "n_heads",
        "encoder_layers": "n_layers",
        "decoder_layers": "n_decoder_layers",
        "encoder_ffn_dim": "d_ff",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation_function": "activation",
    }
    repeats = {"decoder_attention_heads": "n_heads", "decoder_ffn_dim": "d_ff"}
    defaults = {"n_decoder_layers": 6}
    supported = {
        "architectures": [[class_name]],
        "position_embedding_type": ["sine"],
        "num_channels": [3],
        "dilation": [False],
        "auxiliary_loss": [False],
        "scale_embedding": [False],
        "activation_dropout": [0],
        "encoder_layerdrop": [0],
        "decoder_layerdrop": [0],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_decoder_layers = self.n_decoder_layers or self.n_layers
        self.stem_width, self.widths, self.depths, _ = self.design
        if self.d_model % 4:
            raise ValueError(f"d_model is {self.d_model}, but must be a multiple of 4: sines and cosines, for two axes")

    @property
    def design(self) -> Design:
        """The sizes of the ResNet.

        :meta private:
        """
        return Design.checked(self.stem_width, self.widths, self.depths, self.bottleneck)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        return super().settings_in(checkpoint) | tables.design_in(checkpoint)._asdict()

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | tables.design_config(self.design)

    def weight_count(self) -> int:
        return (
            self.design.weights() + (self.n_queries + self.widths[-1]) * self.d_model + block_weights(self.settings())
        )


class DETR(fs.PretrainedModel):
    """The detection Transformer, which predicts the class and the box of each object (Carion et al., 2020).

    A ResNet turns the image into a grid of features, and a post-norm Transformer reads the grid. Each of the decoder's
    learned queries then predicts one object, or "no object". Without dropout::

        m      = encoder(projection(backbone(pixels)))      # with sinusoids of each cell's row and column
        hs     = decoder(zeros, m)                          # with the learned queries as its positions
        scores = output_layer(hs)
        boxes  = box_layer(hs)

    Every attention layer adds the positions to its queries and keys, but not to its values.

    Parameters
    ----------
    n_classes : int
        The number of classes, not counting "no object".
    init_std : float, optional
        The standard deviation of the initial weights of the linear layers. By default they are Glorot-uniform.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `DETRConfig`.

    Attributes
    ----------
    config : DETRConfig
        The hyperparameters.
    backbone : Layer
        The ResNet. It is frozen in a model that was loaded from a checkpoint.
    projection : Affine
        Maps the backbone's channels to `d_model`.
    input_dropout : TimeDropout
        The dropout before the encoder.
    encoder : EncoderStack
        The encoder blocks.
    queries : LearnedPositions
        The learned object queries.
    decoder : DecoderStack
        The decoder blocks and their final norm.
    output_layer : Affine
        The layer that gives the logits of the classes.
    box_layer : Sequential
        Three linear layers, with ReLU between them and a sigmoid at the end.
    loss_layer : MatchingLoss
        The loss. It is applied to the output of the last decoder block only.
    labels : list of str or None
        The names of the classes.
    preprocessing : dict or None
        The contents of the checkpoint's ``preprocessor_config.json``.

    See Also
    --------
    Detector : Run a DETR on image files.

    Notes
    -----
    The backbone has no batch norms. Those of a checkpoint are frozen, so loading folds them into the convolutions.
    After ``model.backbone.unfreeze()``, the folded weights train. `save_adapter` then refuses them, because PEFT would
    apply the norms a second time.
    """

    config_class = DETRConfig
    input_kind = "image"
    head = "detection"
    renamed_on_loading = tables.RENAMED
    head_layers = "output_layer", "box_layer"
    kept_layers = ("projection",)

    def __init__(
        self, n_classes: int, *, init_std: float | None = None, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = DETRConfig(n_classes=n_classes, **settings)
        D = config.d_model
        fresh = fs.Fresh(D, init_std, dtype=dtype)

        def block(kind: Any, n_attentions: int) -> AnyLayer:
            attentions = [
                PositionedAttention(fresh, config.n_heads, config.attention_dropout) for _ in range(n_attentions)
            ]
            norms = [fresh.norm() for _ in range(n_attentions + 1)]
            return kind(*attentions, fresh.feed_forward(config.d_ff, config.activation), norms, config.dropout)

        self.backbone = ResNet(config.design, init_std != 0, dtype)
        self.projection = fresh.affine(config.widths[-1], D)
        self.input_dropout = fs.TimeDropout(config.dropout)
        self.encoder = fs.EncoderStack([block(fs.EncoderBlock, 1) for _ in range(config.n_layers)])
        far_apart = fs.Fresh(D, 0 if init_std == 0 else 1, dtype=dtype)
        self.queries = fs.LearnedPositions(far_apart.matrix(config.n_queries, D))
        self.decoder = fs.DecoderStack(
            [block(fs.DecoderBlock, 2) for _ in range(config.n_decoder_layers or 0)], fresh.norm()
        )
        self.output_layer = fresh.affine(D, n_classes + 1)
        hidden = [fresh.affine(D, D), fs.ReLU(), fresh.affine(D, D), fs.ReLU()]
        self.box_layer = fs.Sequential(*hidden, fresh.affine(D, 4), fs.Sigmoid())
        self.loss_layer = fs.MatchingLoss()

    def _cells(self, features: Array, real: Array | None) -> Positioned:
        """Return the grid of features as sequences. A cell is real if its first pixel is."""
        N, H, W, D = features.shape
        if real is None:
            real = np.ones((N, H, W), bool)
        else:
            real = real[:, _first_pixels(real.shape[1], H)][:, :, _first_pixels(real.shape[2], W)]
        waves = grid_sinusoids(real, D).astype(features.dtype).reshape(N, H * W, D)
        return Positioned.at(real.reshape(N, H * W), beside(features, waves), learned=False)

    def _detect(self, pixels: ArrayLike, mask: ArrayLike | None) -> DetectionPass:
        pixels = checks.floats("pixels", pixels, ("N", 3, "H", "W"))
        real = None if mask is None else _checked_mask(mask, pixels)
        self.save_for_backward(None)  # which frees the last pass's arrays
        features = self.call(self.backbone, beside(self.params[0], pixels).transpose(0, 2, 3, 1), needs_dx=False)
        features = self.call(self.projection, features)
        N, H, W, D = features.shape
        cells = self._cells(features, real)
        x = self.call(self.input_dropout, cells.pack(features.reshape(N, H * W, D)), seq=cells)
        memory = fs.Memory(self.call(self.encoder, x, seq=cells), cells)

        nothing = np.zeros_like(features, shape=(N, self.queries.max_len, D))  # only the queries tell the steps apart
        queries = Positioned.at(np.ones(nothing.shape[:2], bool), self.queries.forward(nothing), learned=True)
        queries.memory = memory
        hs = queries.unpack(self.call(self.decoder, queries.pack(nothing), seq=queries))
        predictions = Guesses(self.call(self.output_layer, hs), self.call(self.box_layer, hs))
        return DetectionPass(features.shape, memory, queries, predictions)

    def predict(self, pixels: ArrayLike, mask: ArrayLike | None = None) -> Guesses:
        """Return Q predictions for each image, without dropout.

        Parameters
        ----------
        pixels : array of shape (N, 3, height, width)
            The images. Pad those of different sizes at the bottom and on the right.
        mask : array of shape (N, height, width), optional
            True at real pixels, and false at padding.

        Returns
        -------
        scores : array of shape (N, Q, n_classes + 1)
            The logits. The last class is "no object". The two results are the fields of a named tuple.
        boxes : array of shape (N, Q, 4)
            The x and y of each box's centre, its width and its height, all as fractions of the image's size.
        """
        with fs.no_backward(), fs.no_dropout(self):
            return self._detect(pixels, mask).predictions

    def forward(
        self,
        pixels: ArrayLike,
        labels: ArrayLike,
        boxes: ArrayLike,
        mask: ArrayLike | None = None,
        train_flg: bool = True,
    ) -> np.float64:
        """Return the `MatchingLoss` of the predictions, given up to K true objects in each image.

        Parameters
        ----------
        pixels : array of shape (N, 3, height, width)
        labels : int array of shape (N, K)
            The classes of the true objects, padded with -1.
        boxes : array of shape (N, K, 4)
            Their boxes, in the form that `predict` returns.
        mask : array of shape (N, height, width), optional
            True at real pixels, and false at padding.
        train_flg : bool, default True
            If false, no dropout is applied.

        Returns
        -------
        float
        """
        with dropout_if(train_flg, self), fs.AuxiliaryLosses(train_flg) as auxiliary:
            step = self._detect(pixels, mask)
            loss = self.loss_layer.forward(*step.predictions, labels, boxes)
            self.save_for_backward((step, auxiliary))
        return loss + auxiliary.total

    def backward(self, dout: float = 1) -> None:
        """Fill `grads` with the gradient of the last `forward`'s loss, multiplied by `dout`."""
        step, auxiliary = self.saved_for_backward()
        auxiliary.dout = checks.number("dout", dout)
        dlogits, dboxes = self.loss_layer.backward(dout)
        dhs = self.output_layer.backward(dlogits) + self.box_layer.backward(dboxes)
        step.memory.clear_gradient()  # a backward that failed may have left one
        step.queries.embeddings.clear_gradient()
        self.decoder.backward(step.queries.pack(dhs))
        self.queries.backward(step.queries.unpack(step.queries.embeddings.take_gradient()))
        dcells = fs.backward_through(step.memory.take_gradient(), self.encoder, self.input_dropout)
        fs.backward_through(step.memory.seq.unpack(dcells).reshape(step.features), self.projection, self.backbone)

    @classmethod
    def from_checkpoint(cls, checkpoint: fs.Checkpoint, head: Any, n_classes: int | None) -> Self:
        DETRConfig.from_checkpoint(checkpoint, n_classes=1)  # which refuses another architecture first
        saved = saved_classes(checkpoint, "class_labels_classifier") - 1
        checks.choice("head", head or cls.head, [cls.head])
        n_classes = saved if n_classes is None else n_classes
        model = cls.blank(checkpoint, n_classes=n_classes)
        given = {ours: checkpoint.config.get(key) for key, ours in tables.LOSS_KEYS.items()}
        model.loss_layer = fs.MatchingLoss(**{name: value for name, value in given.items() if value is not None})
        arrays = model.named_params()
        normed = tables.normed_convolutions(model.backbone, timm=f"{tables.BACKBONE}.conv1.weight" in checkpoint)
        norms = tables.identity_norms(normed)
        blocks = tables.transformer_views(arrays, model.config.n_layers, model.config.n_decoder_layers)
        views = tables.backbone_views(arrays, normed) | norms | blocks
        if n_classes == saved:
            model.labels = labels_in(checkpoint, n_classes)
        else:
            model.output_layer = fs.Fresh(1, 0.01).affine(model.config.d_model, n_classes + 1)
            del views["class_labels_classifier.weight"], views["class_labels_classifier.bias"]
        unneeded = r".+\.num_batches_tracked|class_labels_classifier\..+"
        checkpoint.fill(views, unneeded=unneeded, at_once=f"{re.escape(tables.BACKBONE)}.+")
        tables.fold_norms(arrays, normed, norms)
        model.backbone.freeze()
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        loss = tables.loss_config(self.loss_layer) if isinstance(self.loss_layer, fs.MatchingLoss) else {}
        return super().checkpoint_config() | loss

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return views of `arrays`, with the names and shapes that they have in a checkpoint.

        The backbone gets the names that `transformers` itself uses, so loading it there does not need timm.
        """
        normed = tables.normed_convolutions(self.backbone)
        blocks = tables.transformer_views(arrays, self.config.n_layers, self.config.n_decoder_layers)
        return tables.backbone_views(arrays, normed) | blocks

    def unused_tensors(self) -> Mapping[str, Array]:
        return tables.identity_norms(tables.normed_convolutions(self.backbone))


def _first_pixels(pixels: int, cells: int) -> Array:
    """Return the first pixel of each cell. It is computed in float32, to round as in the models' training."""
    return (np.arange(cells, dtype=np.float32) * np.float32(pixels / cells)).astype(np.int64)


def _checked_mask(mask: ArrayLike, pixels: Array) -> Array:
    real = fs.to_cpu(checks.array("mask", mask))
    N, _, H, W = pixels.shape
    checks.shape("mask", real, (N, H, W))
    fs.Sequences.masked(real.reshape(N, H * W))  # which checks its values
    return real.astype(bool)
