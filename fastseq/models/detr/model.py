"""From a picture to a set of guesses at its objects."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq
from fastseq import Checkpoint, Fresh, MatchingLoss, Memory, PretrainedModel, ReLU, Sequences, Sequential, checks
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.labels import labels_config, labels_in
from fastseq.models.bases.model import (
    ChainedModel,
    beside,
    block_weights,
    check_sizes,
    dropout_if,
    dropout_layer,
    stack_options,
)
from fastseq.models.detr import tables
from fastseq.models.detr.attention import Placed, PlacedAttention, grid_waves
from fastseq.models.detr.resnet import Design, ResNet


class Guesses(NamedTuple):
    scores: Array  # (N, Q, classes + 1), of which the last is "no object"
    boxes: Array  # (N, Q, 4): the centre's x and y, the width and the height, as shares of the picture's


class DetectionPass(NamedTuple):
    looking: Sequential
    features: tuple[int, ...]  # the shape of its result
    encoder: Sequential
    memory: Memory
    decoder: Sequential
    queries: Placed
    guesses: Guesses


class DETR(ChainedModel, PretrainedModel):
    """A ResNet `backbone`, and post-norm blocks in which `n_queries` learned queries each guess at one object.

    The defaults are detr-resnet-50's. Pictures of unlike sizes are padded below and to the right; `mask` (N, H, W) is
    then True at real pixels. A checkpoint's backbone starts frozen.
    """

    input_kind = "image"
    head = "detection"
    renamed_on_loading = tables.RENAMED
    labels: list[str] | None = None  # the names of the classes

    def __init__(
        self,
        n_classes: int,
        *,
        n_queries: int = 100,
        d_model: int = 256,
        n_heads: int = 8,
        n_layers: int = 6,
        n_decoder_layers: int | None = None,
        d_ff: int = 2048,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: Activation = "relu",
        stem_width: int = 64,
        widths: Sequence[int] = (256, 512, 1024, 2048),
        depths: Sequence[int] = (3, 4, 6, 3),
        bottleneck: bool = True,
        init_std: float | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        """`widths` and `depths` have the channels and the blocks of each stage. `init_std` is as in `Fresh`."""
        n_decoder_layers = n_layers if n_decoder_layers is None else n_decoder_layers
        check_sizes(n_classes=n_classes, n_queries=n_queries, d_model=d_model)
        check_sizes(n_layers=n_layers, n_decoder_layers=n_decoder_layers)
        if d_model % 4:
            raise ValueError(f"d_model is {d_model}, but must be a multiple of 4: sines and cosines, for two axes")
        design = Design.checked(stem_width, widths, depths, bottleneck)
        fresh = Fresh(d_model, init_std, dtype=dtype)

        def block(kind: Any, n_attentions: int) -> Any:
            attentions = [PlacedAttention(fresh, n_heads, attention_dropout) for _ in range(n_attentions)]
            norms = [fresh.norm() for _ in range(n_attentions + 1)]
            return kind(*attentions, fresh.feed_forward(d_ff, activation), norms, dropout)

        self.backbone = ResNet(design, init_std != 0, dtype)
        self.projection = fresh.affine(design.widths[-1], d_model)
        self.input_dropout = dropout_layer("dropout", dropout)
        self.encoder = fastseq.EncoderStack([block(fastseq.EncoderBlock, 1) for _ in range(n_layers)])
        far_apart = Fresh(d_model, 0 if init_std == 0 else 1, dtype=dtype)
        self.queries = fastseq.LearnedPositions(far_apart.matrix(n_queries, d_model))
        blocks = [block(fastseq.DecoderBlock, 2) for _ in range(n_decoder_layers)]
        self.decoder = fastseq.DecoderStack(blocks, fresh.norm())
        self.output_layer = fresh.affine(d_model, n_classes + 1)
        hidden = [fresh.affine(d_model, d_model), ReLU(), fresh.affine(d_model, d_model), ReLU()]
        self.box_layer = Sequential(*hidden, fresh.affine(d_model, 4), fastseq.Sigmoid())
        self.loss_layer = MatchingLoss()

    def _cells(self, features: Array, real: Array | None) -> Placed:
        """A cell is real if its first pixel is."""
        N, H, W, D = features.shape
        if real is None:
            real = np.ones((N, H, W), bool)
        else:
            real = real[:, _first_pixels(real.shape[1], H)][:, :, _first_pixels(real.shape[2], W)]
        waves = grid_waves(real, D).astype(features.dtype).reshape(N, H * W, D)
        return Placed.at(real.reshape(N, H * W), beside(features, waves), learned=False)

    def _guess(self, pixels: ArrayLike, mask: ArrayLike | None) -> DetectionPass:
        pixels = checks.floats("pixels", pixels, ("N", 3, "H", "W"))
        real = None if mask is None else _checked_mask(mask, pixels)
        self.save_for_backward(None)  # which frees the last pass's arrays
        looking = self._chained(self.backbone, self.projection)
        features = looking.forward(beside(self.params[0], pixels).transpose(0, 2, 3, 1), needs_dx=False)
        N, H, W, D = features.shape
        cells = self._cells(features, real)
        encoder = self._chained(self.input_dropout, self.encoder)
        memory = Memory(encoder.forward(cells.pack(features.reshape(N, H * W, D)), seq=cells), cells)

        nothing = np.zeros_like(features, shape=(N, self.queries.max_len, D))  # so only the queries tell rows apart
        queries = Placed.at(np.ones(nothing.shape[:2], bool), self.queries.forward(nothing), learned=True)
        queries.memory = memory
        decoder = self._chained(self.decoder)
        hs = queries.unpack(decoder.forward(queries.pack(nothing), seq=queries))
        guesses = Guesses(self.output_layer.forward(hs), self.box_layer.forward(hs))
        return DetectionPass(looking, features.shape, encoder, memory, decoder, queries, guesses)

    def predict(self, pixels: ArrayLike, mask: ArrayLike | None = None) -> Guesses:
        """pixels (N, 3, H, W) -> scores and boxes, without dropout"""
        with fastseq.no_backward(), fastseq.no_dropout(self):
            return self._guess(pixels, mask).guesses

    def forward(
        self,
        pixels: ArrayLike,
        labels: ArrayLike,
        boxes: ArrayLike,
        mask: ArrayLike | None = None,
        train_flg: bool = True,
    ) -> np.float64:
        """The `MatchingLoss` of the true objects: labels (N, K), with -1 for padding, and boxes (N, K, 4)."""
        with dropout_if(train_flg, self):
            step = self._guess(pixels, mask)
            loss = self.loss_layer.forward(*step.guesses, labels, boxes)
            self.save_for_backward(step)
        return loss

    def backward(self, dout: float = 1) -> None:
        step: DetectionPass = self.saved_for_backward()
        dscores, dboxes = self.loss_layer.backward(checks.number("dout", dout))
        dhs = self.output_layer.backward(dscores) + self.box_layer.backward(dboxes)
        step.memory.clear_gradient()  # of whatever a backward that failed had left
        step.queries.places.clear_gradient()
        step.decoder.backward(step.queries.pack(dhs))
        self.queries.backward(step.queries.unpack(step.queries.places.take_gradient()))
        dcells = step.encoder.backward(step.memory.take_gradient())
        step.looking.backward(step.memory.seq.unpack(dcells).reshape(step.features))

    def architecture(self) -> dict[str, Any]:
        return {
            **stack_options(self.encoder),
            **self.backbone.design._asdict(),
            "n_classes": self.output_layer.params[0].shape[1] - 1,
            "n_queries": self.queries.max_len,
            "n_decoder_layers": len(self.decoder.blocks),
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        checkpoint.model_type(["detr"])
        checks.choice("head", head or cls.head, [cls.head])
        checkpoint.expect(tables.SUPPORTED)
        options = checkpoint.options(tables.CONFIG_KEYS, **tables.DEFAULTS)
        checkpoint.expect({key: [options[option]] for key, option in tables.DECODER_KEYS.items()})
        design = tables.design_in(checkpoint)
        layers = options["n_layers"] + options["n_decoder_layers"]
        rows = options["n_queries"] + design.widths[-1]
        checkpoint.check_size(
            design.weights() + rows * options["d_model"] + block_weights(options | {"n_layers": layers})
        )

        saved_classes = (*checkpoint.shape("class_labels_classifier.bias"), 1)[0] - 1
        n_classes = saved_classes if n_classes is None else n_classes
        model = cls(n_classes, **options, **design._asdict(), init_std=0)
        given = {ours: checkpoint.config.get(key) for key, ours in tables.LOSS_KEYS.items()}
        model.loss_layer = MatchingLoss(**{name: value for name, value in given.items() if value is not None})
        arrays = model.named_params()
        normed = tables.normed_convolutions(model.backbone, timm=f"{tables.BACKBONE}.conv1.weight" in checkpoint)
        norms = tables.idle_norms(normed)
        views = (
            tables.backbone_views(arrays, normed)
            | norms
            | tables.transformer_views(arrays, model.encoder, model.decoder)
        )
        if n_classes == saved_classes:
            model.labels = labels_in(checkpoint, n_classes)
        else:
            model.output_layer = Fresh(1, 0.01).affine(options["d_model"], n_classes + 1)
            del views["class_labels_classifier.weight"], views["class_labels_classifier.bias"]
        unneeded = r".+\.num_batches_tracked|class_labels_classifier\..+"
        checkpoint.fill(views, unneeded=unneeded, at_once=f"{re.escape(tables.BACKBONE)}.+")
        tables.fold_norms(arrays, normed, norms)
        model.backbone.freeze()
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        options = self.architecture()
        config = {"model_type": "detr", "architectures": [tables.CLASS_NAME]}
        config |= Checkpoint.config_for(tables.CONFIG_KEYS | tables.DECODER_KEYS, options)
        if isinstance(self.loss_layer, MatchingLoss):
            config |= tables.loss_config(self.loss_layer)
        return config | tables.design_config(self.backbone.design) | labels_config(self.labels, options["n_classes"])

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The backbone goes out under transformers' own names, which need no timm."""
        normed = tables.normed_convolutions(self.backbone)
        return tables.backbone_views(arrays, normed) | tables.transformer_views(arrays, self.encoder, self.decoder)

    def unused_tensors(self) -> Mapping[str, Array]:
        return tables.idle_norms(tables.normed_convolutions(self.backbone))

    def __repr__(self) -> str:
        return self._describe(self.backbone, self.encoder, self.decoder)


def _first_pixels(pixels: int, cells: int) -> Array:
    """In float32, to round as the models were trained."""
    return (np.arange(cells, dtype=np.float32) * np.float32(pixels / cells)).astype(np.int64)


def _checked_mask(mask: ArrayLike, pixels: Array) -> Array:
    real = fastseq.to_cpu(checks.array("mask", mask))
    N, _, H, W = pixels.shape
    checks.shape("mask", real, (N, H, W))
    Sequences.masked(real.reshape(N, H * W))  # which checks its values
    return real.astype(bool)
