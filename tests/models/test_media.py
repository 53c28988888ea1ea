"""ViT, Whisper and DETR, against what `transformers` computed from tiny checkpoints (tools/record_media.py)."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import fastseq
from fastseq.models.detr import tables
from fastseq.models.detr.resnet import Design
from fastseq.optim.frozen import is_frozen
from tests.helpers import assert_close, assert_same_bits, lively, normal
from tests.layers.own_parts import RunningSum
from tests.models.test_pretrained import SAVED, assert_recorded_gradients, edited  # noqa: F401

NAMES = "vit", "whisper", "detr", "detr_basic"


def recorded(name):
    return load_file(SAVED / name / "results.safetensors")


def scores(model, name):
    r = recorded(name)
    if name == "whisper":
        return model.predict(r["features"], r["targets"])
    return model.predict(r["pixels"]) if name == "vit" else model.predict(r["pixels"], r["mask"]).scores


def test_vit_gives_the_recorded_scores_loss_and_gradients(either_backend):
    model = fastseq.from_pretrained(SAVED / "vit")
    r = recorded("vit")
    assert_close(model.predict(r["pixels"]), r["scores"])
    assert_close(model.forward(r["pixels"], r["labels"]), r["loss"])
    assert_recorded_gradients(model, r)


def test_so_does_whisper_which_decodes_alike_in_steps(either_backend):
    model = fastseq.from_pretrained(SAVED / "whisper")
    r = recorded("whisper")
    assert [name for name, grad in model.named_grads().items() if is_frozen(grad)] == ["source_positions.W"]
    model.unfreeze()
    fed = r["targets"][:, 1:] >= 0
    assert_close(scores(model, "whisper")[:, :-1][fed], r["scores"][fed])
    assert_close(model.forward(r["features"], r["targets"]), r["loss"])
    assert_recorded_gradients(model, r)
    decoding = model.start_decoding(r["features"])
    assert decoding.cache is not None
    assert_close(decoding.step(r["targets"][:, 0]), r["scores"][:, 0])
    decoding.select([0])
    assert_close(decoding.step(r["targets"][:1, 1:4]), r["scores"][:1, 3])


@pytest.mark.parametrize("name", ["detr", "detr_basic"])
def test_so_does_detr_on_pictures_of_two_sizes(name, either_backend):
    model = fastseq.from_pretrained(SAVED / name)
    r = recorded(name)
    assert model.backbone.is_frozen()
    guesses = model.predict(r["pixels"], r["mask"])
    assert_close(guesses.scores, r["scores"])
    assert_close(guesses.boxes, r["boxes"])
    model.unfreeze()
    assert_close(model.forward(r["pixels"], r["labels"], r["true boxes"], r["mask"], train_flg=False), r["loss"])
    model.backward()
    stored = load_file(SAVED / name / "model.safetensors")
    grads = model.checkpoint_views(model.named_grads())
    for key in (key.removeprefix("gradient of ") for key in r if key.startswith("gradient")):
        grad = grads.pop(key)
        if key.endswith("convolution.weight"):  # ours has been multiplied by its norm's scale
            norm = key.replace("convolution.weight", "normalization")
            scale = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
            grad = grad * scale[:, None, None, None]
        assert_close(grad, r[f"gradient of {key}"], 3e-5)
    assert all(key.endswith("normalization.bias") for key in grads)


def in_timms_names(tensors):
    def renamed(key):
        key = key.replace("embedder.embedder.convolution", "conv1").replace("embedder.embedder.normalization", "bn1")
        key = re.sub(r"encoder\.stages\.(\d)\.layers", lambda x: f"layer{int(x[1]) + 1}", key)
        key = re.sub(r"layer\.(\d)\.convolution", lambda x: f"conv{int(x[1]) + 1}", key)
        key = re.sub(r"layer\.(\d)\.normalization", lambda x: f"bn{int(x[1]) + 1}", key)
        return key.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")

    counter = {f"{tables.BACKBONE}.bn1.num_batches_tracked": np.array(7)}
    return {renamed(key): x for key, x in tensors.items()} | counter


@pytest.mark.parametrize("described", [None, {"model_type": "timm_backbone", "backbone": "resnet50"}])
def test_a_resnet_may_have_timms_names(described, edited, monkeypatch):  # noqa: F811
    monkeypatch.setitem(tables.TIMM_DESIGNS, "resnet50", Design(4, [4, 8], [1, 2], True))
    model = edited("detr", in_timms_names, backbone_config=described, backbone="resnet50")
    assert_same_bits(model.params, fastseq.from_pretrained(SAVED / "detr").params)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_goes_out_and_comes_back(name, tmp_path):
    model = fastseq.from_pretrained(SAVED / name)
    model.save_pretrained(tmp_path)
    again = fastseq.from_pretrained(tmp_path)
    assert_same_bits(again.params, model.params)
    assert (again.architecture(), again.preprocessing) == (model.architecture(), model.preprocessing)
    assert getattr(again.loss_layer, "overlap_weight", 3) == 3
    assert set(load_file(tmp_path / "model.safetensors")) == set(load_file(SAVED / name / "model.safetensors"))
    model.preprocessing = None
    model.save_pretrained(tmp_path)
    assert fastseq.from_pretrained(tmp_path).preprocessing is None


@pytest.mark.parametrize("name", NAMES[:3])
def test_int8_is_the_same_when_it_is_loaded_or_made_later(name, compiled):
    later = fastseq.from_pretrained(SAVED / name)
    exact = scores(later, name)
    fastseq.quantize(later, "int8")
    rounded = scores(fastseq.from_pretrained(SAVED / name, weights="int8"), name)
    assert_same_bits([rounded], [scores(later, name)])
    assert_close(rounded, exact, 0.05)
    assert (rounded != exact).any()


@pytest.mark.parametrize(("name", "inputs"), [("vit", ["pixels", "labels"]), ("whisper", ["features", "targets"])])
def test_lora_trains_and_its_adapter_loads(name, inputs, tmp_path, compiled):
    model = fastseq.from_pretrained(SAVED / name)
    batch = [recorded(name)[key] for key in inputs]
    fastseq.add_lora(model, 2)
    optimizer = fastseq.Adam(0.01)
    losses = []
    for _ in range(10):
        losses.append(model.forward(*batch))
        model.backward()
        optimizer.update(*model.trainable())
    assert losses[-1] < 0.8 * losses[0]
    fastseq.save_adapter(model, tmp_path)
    assert_close(scores(fastseq.from_pretrained(tmp_path), name), scores(model, name))


@pytest.mark.parametrize("name", NAMES[:3])
def test_peft_reads_an_adapter(name, tmp_path, compiled):
    peft = pytest.importorskip("peft")
    import torch
    import transformers

    model = fastseq.from_pretrained(SAVED / name)
    fastseq.add_lora(model, 2)
    for param in model.trainable().params:
        param += 0.1 * normal(*param.shape)
    fastseq.save_adapter(model, tmp_path)
    (kind,) = model.checkpoint_config()["architectures"]
    other = peft.PeftModel.from_pretrained(getattr(transformers, kind).from_pretrained(SAVED / name), tmp_path)
    r = recorded(name)
    inputs = (
        {"input_features": r["features"], "decoder_input_ids": r["targets"]}
        if name == "whisper"
        else {"pixel_values": r["pixels"]}
    )
    found = other(**{key: torch.from_numpy(x[:1]) for key, x in inputs.items()}).logits
    assert_close(found.detach().numpy(), scores(model, name)[:1])


def test_an_adapter_of_a_vit_may_have_a_checkpoints_names(tmp_path, compiled):
    model = fastseq.from_pretrained(SAVED / "vit")
    fastseq.add_lora(model, 2, targets=["query", "fc2"])
    lively(model.trainable())
    model.renamed_on_loading = {}
    fastseq.save_adapter(model, tmp_path / "old")
    del model.renamed_on_loading
    fastseq.save_adapter(model, tmp_path / "new")
    names = load_file(tmp_path / "new/adapter_model.safetensors")
    assert "base_model.model.vit.layers.1.attention.q_proj.lora_A.weight" in names and len(names) == 8 + 2  # the head
    old, new = (fastseq.from_pretrained(tmp_path / name) for name in ("old", "new"))
    assert_same_bits([scores(old, "vit")], [scores(new, "vit")])


@pytest.mark.parametrize("name", ["vit", "detr"])
def test_other_classes_get_a_new_head_which_an_adapter_keeps(name, tmp_path, compiled):
    model = fastseq.from_pretrained(SAVED / name, n_classes=6)
    assert model.labels is None and model.architecture()["n_classes"] == 6
    model.labels = list("abcdef")
    fastseq.add_lora(model, 2)
    fastseq.save_adapter(model, tmp_path)
    again = fastseq.from_pretrained(tmp_path)
    assert again.labels == model.labels and 0 < np.abs(scores(model, name)).max() < 0.5
    assert_close(scores(again, name), scores(model, name))


def test_a_vit_with_no_head_encodes_and_takes_a_gradient(tmp_path, compiled):
    whole = fastseq.from_pretrained(SAVED / "vit")
    fastseq.from_pretrained(SAVED / "vit", head="none").save_pretrained(tmp_path)
    model = fastseq.from_pretrained(tmp_path)
    r = recorded("vit")
    with pytest.raises(ValueError, match="has no head"):
        model.predict(r["pixels"])
    hs = model.encode(r["pixels"])
    loss = fastseq.SoftmaxWithLoss()
    assert_close(loss.forward(whole.output_layer.forward(hs[:, 0]), r["labels"]), r["loss"])
    dhs = np.zeros_like(hs)
    dhs[:, 0] = whole.output_layer.backward(loss.backward())
    model.encode_backward(dhs)
    for name, grad in model.checkpoint_views(model.named_grads()).items():
        assert_close(grad, r[f"gradient of vit.{name}"])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("vit", {"patch_size": 4}, "whole number of patches"),
        ("vit", {"problem_type": "multi_label_classification"}, "head='none'"),
        ("whisper", {"scale_embedding": True}, "scale_embedding"),
        ("whisper", {"decoder_attention_heads": 4}, "decoder_attention_heads"),
        ("whisper", {"decoder_layers": 10**9}, "decoder_layers"),
        ("detr", {"dilation": True}, "dilation"),
        ("detr", {"backbone_config": None, "backbone": "swin_tiny"}, "swin_tiny"),
        ("detr", {"backbone_config": {"model_type": "swin"}}, "swin"),
        ("detr", {"backbone_config": {"hidden_sizes": [10**6], "depths": [9]}}, "too large"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(name, config, message, edited):  # noqa: F811
    with pytest.raises(ValueError, match=message):
        edited(name, **config)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: None,
        lambda block: setattr(block, "pre_norm", False),
        lambda block: setattr(block.feed_forward, "activation", fastseq.OverTime(RunningSum())),
        lambda block: setattr(block.attention, "causal", True),
        lambda block: setattr(block.attention, "score_bias", fastseq.ALiBi(2)),
        lambda block: setattr(block, "feed_forward", fastseq.Fresh(8).attention(2)),
    ],
)
def test_vit_predicts_from_what_it_encodes_whatever_its_last_block(change, compiled):
    model = fastseq.from_pretrained(SAVED / "vit")
    change(model.stack.blocks[-1])
    pixels = recorded("vit")["pixels"]
    assert_close(model.predict(pixels), model.output_layer.forward(model.encode(pixels)[:, 0]))
