"""How a checkpoint describes and names DETR's parts. Its ResNet has timm's names, or transformers' own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastseq import Checkpoint, MatchingLoss
from fastseq.backends.contract import Array
from fastseq.models.bases.views import convolution_views, layer_views
from fastseq.models.detr.resnet import Design, ResNet

LOSS_KEYS = {
    "eos_coefficient": "no_object_weight",
    "bbox_loss_coefficient": "box_weight",
    "giou_loss_coefficient": "overlap_weight",
    "class_cost": "class_cost",
    "bbox_cost": "box_cost",
    "giou_cost": "overlap_cost",
}
TIMM_DESIGNS = {
    "resnet18": Design(64, [64, 128, 256, 512], [2, 2, 2, 2], False),
    "resnet34": Design(64, [64, 128, 256, 512], [3, 4, 6, 3], False),
    "resnet50": Design(64, [256, 512, 1024, 2048], [3, 4, 6, 3], True),
    "resnet101": Design(64, [256, 512, 1024, 2048], [3, 4, 23, 3], True),
    "resnet152": Design(64, [256, 512, 1024, 2048], [3, 8, 36, 3], True),
}
PLAIN_RESNET = {
    "model_type": "resnet",
    "num_channels": 3,
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
RENAMED: dict[str, str] = {r"\.conv_encoder\.": ".", r"\.out_proj": ".o_proj", r"\.fc([12])": r".mlp.fc\1"}
BACKBONE = "model.backbone.conv_encoder.model"
NORM_EPS = 1e-5


def design_in(checkpoint: Checkpoint) -> Design:
    config = checkpoint.config.get("backbone_config")
    if config is None:
        name = checkpoint.config.get("backbone") or "resnet50"
        if (design := TIMM_DESIGNS.get(str(name).removeprefix("microsoft/").replace("-", ""))) is None:
            raise checkpoint.refusal("backbone")
        return design
    if not isinstance(config, dict):
        raise checkpoint.refusal("backbone_config")
    if config.get("model_type") == "timm_backbone":
        if str(config.get("backbone")) not in TIMM_DESIGNS or config.get("output_stride") not in (None, 32):
            raise checkpoint.refusal("backbone_config")
        return TIMM_DESIGNS[config["backbone"]]
    usual = TIMM_DESIGNS["resnet50"]
    kind = config.get("layer_type", "bottleneck")
    if any(config.get(key, x) != x for key, x in PLAIN_RESNET.items()) or kind not in ("basic", "bottleneck"):
        raise checkpoint.refusal("backbone_config")
    stem_width = config.get("embedding_size", usual.stem_width)
    widths = config.get("hidden_sizes", usual.widths)
    design = Design.checked(stem_width, widths, config.get("depths", usual.depths), kind == "bottleneck")
    given_out = config.get("out_features") or [_last_stage(design)]
    if not isinstance(given_out, list) or given_out[-1] != _last_stage(design):
        raise checkpoint.refusal("backbone_config")
    return design


def _last_stage(design: Design) -> str:
    return f"stage{len(design.depths)}"


def design_config(design: Design) -> dict[str, Any]:
    backbone = PLAIN_RESNET | {
        "embedding_size": design.stem_width,
        "hidden_sizes": design.widths,
        "depths": design.depths,
        "layer_type": "bottleneck" if design.bottleneck else "basic",
        "out_features": [_last_stage(design)],
    }
    return {"backbone_config": backbone, "backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}


def loss_config(loss: MatchingLoss) -> dict[str, Any]:
    """Return the loss's keys. Whole numbers are written as integers, which transformers needs for most of them."""
    values = {key: getattr(loss, ours) for key, ours in LOSS_KEYS.items()}
    return {key: int(x) if x == int(x) and key != "eos_coefficient" else x for key, x in values.items()}


class Normed(NamedTuple):
    """A convolution and the batch norm after it, which are one layer of ours."""

    path: str
    size: int
    width: int
    convolution: str
    norm: str


def normed_convolutions(backbone: ResNet, timm: bool = False) -> list[Normed]:
    found = []

    def add(path: str, layer: Any, timm_convolution: str, timm_norm: str) -> None:
        own_name = "embedder.embedder" if path == "stem" else f"encoder.{path.replace('convolutions', 'layer')}"
        convolution = timm_convolution if timm else f"{own_name}.convolution"
        norm = timm_norm if timm else f"{own_name}.normalization"
        width = layer.params[0].shape[1]
        found.append(
            Normed(f"backbone.{path}.product", layer.size, width, f"{BACKBONE}.{convolution}", f"{BACKBONE}.{norm}")
        )

    add("stem", backbone.stem, "conv1", "bn1")
    for s, stage in enumerate(backbone.stages):
        for i, block in enumerate(stage.layers):
            path = f"stages.{s}.layers.{i}"
            name = f"layer{s + 1}.{i}"
            for j, layer in enumerate(block.convolutions):
                add(f"{path}.convolutions.{j}", layer, f"{name}.conv{j + 1}", f"{name}.bn{j + 1}")
            if block.shortcut is not None:
                add(f"{path}.shortcut", block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1")
    return found


def backbone_views(arrays: Mapping[str, Array], layers: list[Normed]) -> dict[str, Array]:
    views: dict[str, Array] = {}
    for layer in layers:
        views |= convolution_views(arrays, layer.convolution, layer.path, layer.size, layer.size)
        views[f"{layer.norm}.bias"] = views.pop(f"{layer.convolution}.bias")
    return views


def identity_norms(layers: list[Normed]) -> dict[str, Array]:
    """Return the tensors, other than the bias, of batch norms that do nothing but add their bias."""
    values = {"weight": 1, "running_mean": 0, "running_var": 1 - NORM_EPS}
    return {
        f"{layer.norm}.{name}": np.full(layer.width, value, np.float32)
        for layer in layers
        for name, value in values.items()
    }


def fold_norms(arrays: Mapping[str, Array], layers: list[Normed], norms: Mapping[str, Array]) -> None:
    for layer in layers:
        scale = norms[f"{layer.norm}.weight"] / np.sqrt(norms[f"{layer.norm}.running_var"] + NORM_EPS)
        arrays[f"{layer.path}.W"][...] *= scale
        arrays[f"{layer.path}.b"][...] -= scale * norms[f"{layer.norm}.running_mean"]


def transformer_views(arrays: Mapping[str, Array], n_layers: int, n_decoder_layers: int) -> dict[str, Array]:
    """Return the views of all the weights outside the backbone."""
    layers = {"model.decoder.layernorm": "decoder.final_norm", "class_labels_classifier": "output_layer"}
    layers |= {f"bbox_predictor.layers.{i}": f"box_layer.layers.{2 * i}" for i in range(3)}
    for side, count in {"encoder": n_layers, "decoder": n_decoder_layers}.items():
        attentions = {"self_attn": "attention"} | ({"encoder_attn": "cross_attention"} if side == "decoder" else {})
        parts = {"fc1": "feed_forward.up", "fc2": "feed_forward.down", "final_layer_norm": f"norms.{len(attentions)}"}
        for j, (theirs, ours) in enumerate(attentions.items()):
            parts |= {f"{theirs}.{x}_proj": f"{ours}.{x}_proj" for x in ("q", "k", "v", "out")}
            parts[f"{theirs}_layer_norm"] = f"norms.{j}"
        for i in range(count):
            layers |= {f"model.{side}.layers.{i}.{name}": f"{side}.blocks.{i}.{part}" for name, part in parts.items()}
    views = layer_views(arrays, layers) | convolution_views(arrays, "model.input_projection", "projection", 1, 1)
    return views | layer_views(arrays, {"model.query_position_embeddings.weight": "queries.W"})
