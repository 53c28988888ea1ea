"""`save_pretrained`. Where `transformers` is installed, it loads what was written."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open

import fastseq
from fastseq.models.bases import saving
from tests.helpers import FIXTURES, assert_close, assert_same_bits, lively, normal
from tests.layers.own_parts import Linear
from tests.models.catalog import FAMILIES, MIXED, SIZES, XS, V
from tests.models.test_pretrained import DECODERS, ENCODERS, OTHERS, SAVED

EXPORTED = [name for name, family in FAMILIES.items() if hasattr(family.make(), "save_pretrained")]


def tensor_names(folder):
    return {name for path in folder.glob("model*.safetensors") for name in safe_open(path, "numpy").keys()}  # noqa: SIM118


def inputs_for(model):
    """Those of predict."""
    if isinstance(model, fastseq.BartClassifier):  # each sequence has one EOS, at its end, and no padding
        return [np.column_stack([XS.clip(4)[:, 1:], np.full(len(XS), model.config.end_id)])]
    if isinstance(model, fastseq.Bart):
        return [XS.clip(1), XS.clip(1)]
    if model.input_kind == "text":
        return [XS]
    inputs = FAMILIES[type(model).__name__.lower()].batch().inputs
    return [inputs[0].astype(np.float32), *([XS] if model.input_kind == "audio" else [])]


def scores_of(model):
    if isinstance(model, fastseq.DETR):
        return model.predict(*inputs_for(model)).scores
    if isinstance(model, fastseq.T5):
        return model.predict(XS, XS.clip(1), XS >= 0)
    return (model.encode if getattr(model, "head", None) == "none" else model.predict)(*inputs_for(model))


def assert_transformers_agrees(model, folder):
    transformers = pytest.importorskip("transformers")
    import torch

    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    other, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    targets = {"decoder_input_ids": torch.from_numpy(XS.clip(1))} if isinstance(model, fastseq.T5) else {}
    sources, *others = map(torch.from_numpy, inputs_for(model))
    targets |= dict(zip(["decoder_input_ids"], others, strict=False))
    assert_close(other(sources, **targets)[0].detach().numpy(), scores_of(model))


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS, *OTHERS])
def test_a_checkpoint_goes_out_as_it_came_in(name, tmp_path):
    model = fastseq.from_pretrained(SAVED / name)
    model.save_pretrained(tmp_path)
    again = fastseq.from_pretrained(tmp_path)
    assert_same_bits(again.params, model.params)
    assert again.architecture() == model.architecture() and again.generation == model.generation
    assert tensor_names(tmp_path) == tensor_names(SAVED / name)
    assert_transformers_agrees(model, tmp_path)


@pytest.mark.parametrize("name", EXPORTED)
def test_so_does_a_model_that_was_made_here(name, tmp_path, compiled):
    model = FAMILIES[name].model()
    model.save_pretrained(tmp_path)
    again = fastseq.from_pretrained(tmp_path)
    if name == "whisper":  # whose keys' biases are left out
        assert_close(scores_of(again), scores_of(model))
    else:
        assert_same_bits([scores_of(again)], [scores_of(model)])
    assert getattr(again, "pad_id", None) == getattr(model, "pad_id", None)
    assert_transformers_agrees(model, tmp_path)


@pytest.mark.parametrize("head", ["masked", "sequence", "token", "none"])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_and_every_encoder_with_every_head(model_type, head, tmp_path, compiled):
    classes = 3 if head in ("sequence", "token") else None
    model = lively(fastseq.Bert(V, model_type=model_type, head=head, n_classes=classes, **SIZES))
    model.labels = classes and ["no", "perhaps", "はい"]
    model.save_pretrained(tmp_path)
    again = fastseq.from_pretrained(tmp_path)
    assert (again.head, again.labels) == (head, model.labels)
    assert_same_bits([scores_of(again)], [scores_of(model)])
    assert_transformers_agrees(model, tmp_path)


@pytest.mark.parametrize("head", ["masked", "sequence", "token", "none"])
@pytest.mark.parametrize("family", [fastseq.MPNet, fastseq.ModernBert])
def test_and_the_other_encoders(family, head, tmp_path, compiled):
    model = lively(family(V, head=head, n_classes=3 if head in ("sequence", "token") else None, **SIZES))
    model.save_pretrained(tmp_path)
    assert_same_bits([scores_of(fastseq.from_pretrained(tmp_path))], [scores_of(model)])
    assert_transformers_agrees(model, tmp_path)


@pytest.mark.parametrize("settings", [{}, {"model_type": "mistral", "layer_types": MIXED}])
def test_windows_that_transformers_would_ignore_are_refused(settings, tmp_path):
    with pytest.raises(ValueError, match="these sliding layers"):
        fastseq.Llama(V, window=2, **settings, **SIZES).save_pretrained(tmp_path)


def test_a_pooler_that_is_not_used_here_is_kept(tmp_path):
    fastseq.from_pretrained(SAVED / "sequence", head="none").save_pretrained(tmp_path)
    poolers = [fastseq.from_pretrained(folder, n_classes=2).head_layer for folder in (tmp_path, SAVED / "sequence")]
    assert_same_bits(poolers[0].params, poolers[1].params)


def test_a_large_model_goes_out_in_shards_and_leaves_no_stale_file(tmp_path, monkeypatch, compiled):
    FAMILIES["qwen3"].model(seed=1).save_pretrained(tmp_path)
    model = FAMILIES["qwen3"].model()
    with monkeypatch.context() as patch:
        patch.setattr(saving, "LARGEST_SHARD", 200)
        model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("model-*"))) > 1
    assert_same_bits([scores_of(fastseq.from_pretrained(tmp_path))], [scores_of(model)])
    model.save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "config.json",
        "fastseq_files.json",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda block: setattr(block.attention, "qkv", Linear(normal(4, 8), normal(8))), r"attention\.qkv;"),
        (lambda block: setattr(block.attention, "score_bias", fastseq.ALiBi(2)), "score_bias;"),
        (lambda block: setattr(block.attention, "scale", 1.0), r"another scale in stack\.blocks\.1\.attention"),
        (lambda block: setattr(block.attention, "rotary", fastseq.RotaryPositions(2, frequencies=[2])), "frequencies"),
        (lambda block: setattr(block.attention, "rotary", None), "rotary"),
        (lambda block: setattr(block.feed_forward, "activation", "relu"), "another activation in"),
        (lambda block: setattr(block.feed_forward, "up", fastseq.Affine(normal(4, 12), normal(12))), r"up\.b"),
        (lambda block: setattr(block.norms[0], "eps", 0.5), "another eps in"),
        (lambda block: setattr(block, "forward", print), r"blocks\.1;"),
    ],
)
def test_a_changed_part_is_refused_by_name(change, message, tmp_path):
    model = FAMILIES["llama"].model()
    change(model.stack.blocks[1])
    with pytest.raises(ValueError, match=f"cannot describe a Llama with .*{message}"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_one_of_fastseqs_folders_is_not_written_over(tmp_path):
    folder = shutil.copytree(FIXTURES / "language_model_v1", tmp_path / "run")
    for thing in FAMILIES["gpt"].model(), fastseq.Tokenizer.load(folder / "tokenizer.json"):
        with pytest.raises(FileExistsError, match="would be overwritten"):
            thing.save_pretrained(folder)


@pytest.mark.parametrize("name", ["gpt", "llama", "qwen3", "bert_masked", "bert_token"])
def test_a_grown_vocabulary_keeps_the_old_scores_trains_and_goes_out(name, tmp_path, compiled):
    model = FAMILIES[name].model()
    before = model.predict(XS)
    model.grow_vocabulary(V + 2)
    model.grow_vocabulary(V)
    after = model.predict(XS)
    assert model.vocab_size == V + 2
    assert_close(after[..., :V], before)
    if name != "bert_token":
        assert_close(after[..., -1], before.mean(axis=-1))
    model.forward(np.full((1, 2), V + 1), [[1, 2]])
    model.backward()
    assert model.table.grads[0][-1].any()
    model.save_pretrained(tmp_path)
    assert fastseq.from_pretrained(tmp_path).vocab_size == V + 2
