"""Writes tiny random checkpoints of ViT, Whisper and DETR, and what `transformers` computes from them and from files.

python tools/record_media.py
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "pretrained"
VIT = {"image_size": 6, "patch_size": 2, "num_labels": 3}
VIT |= {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
TWO_SIDES = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 12, "decoder_ffn_dim": 12}
TWO_SIDES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
WHISPER = TWO_SIDES | {"vocab_size": 11, "num_mel_bins": 5, "max_source_positions": 4, "max_target_positions": 7}
WHISPER |= {"pad_token_id": 9, "bos_token_id": 9, "eos_token_id": 9, "decoder_start_token_id": 10}
WHISPER |= {"begin_suppress_tokens": None}
TARGETS = torch.tensor([[10, 5, 3, 8, 2, 9], [10, 6, 9, -1, -1, -1]])
LABELS = torch.tensor([[2, 0, 2], [1, -1, -1]])


def randomised(kind: Any, **settings: Any) -> Any:
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor += 0.3 * torch.randn_like(tensor)
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # with which a row would not get its gradient
    return model.requires_grad_()


def record(name: str, model: Any, out: Any, results: dict[str, Any], processor: Any = None) -> None:
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    model.save_pretrained(FOLDER / name)
    if processor is not None:
        processor.save_pretrained(FOLDER / name)
        picture = np.random.default_rng(0).integers(0, 256, (17, 9, 3), np.uint8)
        results["picture"] = torch.from_numpy(picture)
        results["its pixels"] = processor(Image.fromarray(picture), return_tensors="pt").pixel_values[0]
    results |= {"scores": out.logits.detach().clone(), "loss": out.loss}
    out.loss.backward()
    for tensor in model.buffers():
        tensor.data = torch.full_like(tensor, torch.nan)
    for param in model.parameters():
        param.data = torch.zeros_like(param) if param.grad is None else param.grad
    with tempfile.TemporaryDirectory() as scratch:  # saving gives them the names that they have in a file
        model.save_pretrained(scratch)
        grads = load_file(Path(scratch) / "model.safetensors")
        results |= {f"gradient of {key}": grad for key, grad in grads.items() if not grad.isnan().any()}
        plain = {key: x.detach().clone().contiguous() for key, x in results.items()}
    save_file(plain, FOLDER / name / "results.safetensors")


def record_vit() -> None:
    model = randomised(transformers.ViTForImageClassification, **VIT)
    pixels = torch.randn(2, 3, 6, 6)
    labels = torch.tensor([2, 0])
    processor = transformers.ViTImageProcessorPil(
        size={"height": 6, "width": 6}, image_mean=[0.4, 0.5, 0.6], resample=3
    )
    record("vit", model, model(pixels, labels=labels), {"pixels": pixels, "labels": labels}, processor)


def record_whisper() -> None:
    model = randomised(transformers.WhisperForConditionalGeneration, **WHISPER)
    features = torch.randn(2, 5, 8)
    out = model(features, labels=TARGETS.masked_fill(TARGETS < 0, -100)[:, 1:].contiguous())
    samples = np.sin(np.arange(2000) ** 2 / 1500).astype(np.float32)
    heard = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt").input_features
    results = {"samples": torch.from_numpy(samples), "their first features": heard[0, :, :16]}
    record("whisper", model, out, results | {"features": features, "targets": TARGETS})


def record_detr(name: str, layer_type: str, depths: list[int]) -> None:
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": depths}
    backbone = transformers.ResNetConfig(**sizes, layer_type=layer_type, out_features=["stage2"])
    settings = TWO_SIDES | {"backbone_config": backbone, "num_queries": 5, "num_labels": 3, "giou_loss_coefficient": 3}
    model = randomised(transformers.DetrForObjectDetection, **settings)
    pixels = torch.randn(2, 3, 21, 30)
    mask = torch.ones(2, 21, 30, dtype=torch.long)
    mask[1, 12:] = mask[1, :, 17:] = 0
    boxes = 0.2 + 0.4 * torch.rand(2, 3, 4)
    truth = [{"class_labels": x[x >= 0], "boxes": own[x >= 0]} for x, own in zip(LABELS, boxes, strict=True)]
    out = model(pixels, mask, labels=truth)
    results = {"pixels": pixels, "mask": mask, "labels": LABELS, "true boxes": boxes, "boxes": out.pred_boxes}
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 12, "longest_edge": 20})
    record(name, model, out, results, processor)


if __name__ == "__main__":
    record_vit()
    record_whisper()
    record_detr("detr", "bottleneck", [1, 2])
    record_detr("detr_basic", "basic", [1, 1])
