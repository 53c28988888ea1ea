"""A user's files are never lost, and what is saved opens as the same model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import fastseq as fs
from fastseq.weights.lora import lora_layers
from tests.helpers import FIXTURES, assert_close, lively, normal
from tests.tasks.finetuning.conftest import SIZES, chat, workplace  # noqa: F401

IDS = [[3, 4, 5]]


def adapted(model):
    fs.add_lora(model, rank=2)
    for layer in lora_layers(model).values():
        layer.B[...] = 0.1 * normal(*layer.B.shape)
    return model


def edit(path, **changes):
    content = json.loads(Path(path).read_bytes()) if Path(path).exists() else {}
    Path(path).write_text(json.dumps(content | changes))


def as_peft_wrote_it(folder, more=(), without="nothing"):
    path = Path(folder, "adapter_model.safetensors")
    tensors = {name: x for name, x in load_file(path).items() if without not in name}
    save_file(tensors | {f"base_model.model.{name}": x for name, x in dict(more).items()}, path, {"format": "pt"})


@pytest.mark.parametrize("name", ["finetune.json", "log.jsonl", "fastseq_run.json", "config.json", "vocab.json"])
@pytest.mark.parametrize("flags", ["", "--resume"])
def test_training_data_in_the_output_folder_is_never_overwritten(name, flags, refusal):
    Path("project").mkdir()
    shutil.copy("chats.jsonl", f"project/{name}")
    assert name in refusal(f"finetune decoder --train project/{name} --out project {flags}")
    assert [path.read_bytes() for path in Path("project").iterdir()] == [Path("chats.jsonl").read_bytes()]


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "special_tokens_map.json"])
def test_no_save_replaces_or_deletes_a_users_file(name, refusal):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    for line in "export decoder", "quantize decoder --weights int8", "finetune decoder --train chats.jsonl":
        assert f"{name} would be lost" in refusal(f"{line} --out out")
    with pytest.raises(FileExistsError, match=name):
        fs.TextGenerator.load("decoder").save("out")
    assert [path.read_text() for path in Path("out").iterdir()] == ["{}"]


def test_a_second_save_replaces_the_first_unless_that_was_edited_or_is_of_another_kind(refusal):
    generator = fs.TextGenerator.load("decoder")
    generator.save("out")
    lively(generator.model)
    generator.save("out")
    assert "would be lost" in refusal("export decoder --out out")
    with pytest.raises(FileExistsError, match="holds a model for transformers"):
        fs.TextGenerator.load("out", weights="int8").save("out")
    with pytest.raises(FileExistsError, match="holds a model for transformers"):
        fs.save_adapter(adapted(fs.from_pretrained("out")), "out")
    edit("out/generation_config.json", top_k=3)
    with pytest.raises(FileExistsError, match=r"generation_config\.json"):
        generator.save("out")
    assert_close(fs.from_pretrained("out").predict(IDS), generator.model.predict(IDS))


@pytest.mark.parametrize("out", ["x.safetensors", "x.ONNX"])
def test_a_folder_does_not_take_the_name_of_a_file_format(out, refusal):
    assert "writes only a folder" in refusal(f"export decoder --out {out}") and not Path(out).exists()


@pytest.mark.parametrize("weights", [None, "int8"])
def test_an_adapter_is_refused_once_another_has_been_merged_into_its_base(weights, compiled):
    fs.save_adapter(adapted(fs.from_pretrained("decoder", weights=weights)), "adapter")
    for opened_in in None, "int8":
        merged = fs.from_pretrained("adapter", weights=opened_in)
    fs.from_pretrained("adapter").save_pretrained("decoder")
    assert merged.predict(IDS).any()
    for opened_in in None, "int8":
        with pytest.raises(ValueError, match="trained over other weights"):
            fs.from_pretrained("adapter", weights=opened_in)


def test_an_adapter_holds_or_refuses_every_other_change(compiled):
    model = fs.from_pretrained("decoder")
    model.stack.final_norm.params[0] *= 2
    fs.save_adapter(adapted(model), "adapter")
    assert_close(fs.from_pretrained("adapter").predict(IDS), model.predict(IDS))
    changes = {
        "changed model.layers.0.mlp.down_proj": lambda block: block.feed_forward.down.params[0].fill(1),
        "another eps in": lambda block: setattr(block.norms[0], "eps", 0.5),
        "another stack.blocks.0.feed_forward": lambda block: setattr(block, "feed_forward", fs.Tanh()),
    }
    for cause, change in changes.items():
        model = fs.from_pretrained("decoder")
        change(model.stack.blocks[0])
        with pytest.raises(ValueError, match=cause):
            fs.save_adapter(adapted(model), "other")
    model = fs.from_pretrained("decoder")
    changes["changed model.layers.0.mlp.down_proj"](model.stack.blocks[0])
    fs.quantize(model, "int8")
    fs.add_lora(model, targets=["q_proj"])
    with pytest.raises(ValueError, match=r"changed model\.layers\.0\.mlp\.down_proj"):
        fs.save_adapter(model, "other")


def test_an_adapter_cannot_hold_detrs_folded_backbone():
    model = adapted(fs.from_pretrained(FIXTURES / "pretrained/detr"))
    model.backbone.unfreeze()
    with pytest.raises(ValueError, match="call merge_lora"):
        fs.save_adapter(model, "adapter")


def test_a_project_opens_and_resumes_after_its_folder_is_renamed(command, tmp_path, monkeypatch):
    shutil.copytree("decoder", "project/base")
    assert command(f"finetune {tmp_path}/project/base --train chats.jsonl --max-steps 1 --out project/tuned")[0] == 0
    assert not any(str(tmp_path).encode() in x.read_bytes() for x in Path("project").rglob("*") if x.is_file())
    before = fs.from_pretrained("project/tuned").predict(IDS)
    Path("project").rename("renamed")
    monkeypatch.chdir("encoder")
    assert_close(fs.from_pretrained("../renamed/tuned").predict(IDS), before)
    line = "finetune ../renamed/base --train ../chats.jsonl --max-steps 2 --out ../renamed/tuned --resume"
    assert "resuming after step 1" in command(line)[2]


@pytest.mark.parametrize("names", [["config.json"], ["config.json", "model.safetensors"]])
def test_an_adapter_beside_a_config_is_applied(names, compiled):
    fs.save_adapter(model := adapted(fs.from_pretrained("decoder")), "adapter")
    for name in names:
        shutil.copy(f"decoder/{name}", "adapter")
    assert_close(fs.TextGenerator.load("adapter").model.predict(IDS), model.predict(IDS))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_peft_adapter_that_added_tokens_loads(tied, weights, compiled):
    fs.Llama(10, tied=tied, **SIZES).save_pretrained("base")
    fs.save_adapter(adapted(fs.from_pretrained("base")), "adapter")
    table = normal(12, 32)
    output = table if tied else normal(12, 32)
    as_peft_wrote_it("adapter", {"model.embed_tokens.weight": table, "lm_head.weight": output})
    model = fs.from_pretrained("adapter", weights=weights)
    assert_close(model.table.W, table, 0.01)
    assert tied or np.allclose(model.output_layer.params[0], output.T, atol=0.03)
    assert model.predict([[11]]).shape == (1, 1, 12)
    if tied:
        as_peft_wrote_it("adapter", {"lm_head.weight": table + 1})
        with pytest.raises(ValueError, match="tied to the output"):
            fs.from_pretrained("adapter")


def test_a_classifier_adapter_over_a_base_with_no_pooler_is_refused():
    fs.save_adapter(adapted(fs.from_pretrained("encoder", n_classes=2)), "adapter")
    as_peft_wrote_it("adapter", without="pooler")
    with pytest.raises(ValueError, match=r"base model has bert\.pooler\.dense\.weight"):
        fs.from_pretrained("adapter")


@pytest.mark.parametrize("key", ["use_dora", "velora_config", "a_later_method"])
def test_a_key_of_peft_that_is_not_known_to_be_harmless_is_refused(key):
    fs.save_adapter(adapted(fs.from_pretrained("decoder")), "adapter")
    edit("adapter/adapter_config.json", **{key: False})
    fs.from_pretrained("adapter")
    edit("adapter/adapter_config.json", **{key: True})
    with pytest.raises(ValueError, match=f"{key} = True"):
        fs.from_pretrained("adapter")


def test_another_models_weights_in_a_runs_folder_are_refused(command, refusal):
    line = "train lm --text chats.jsonl --preset fast --max-steps 1"
    assert command(f"{line} --out run")[0] == command(f"{line} --seed 1 --out other")[0] == 0
    shutil.copy("other/model.safetensors", "run")
    assert "is not the file that was saved" in refusal("generate run")
    assert "model.safetensors would be lost" in refusal(f"{line} --out run --resume")


def test_the_stored_formats_open_and_resume(command, compiled):
    """A run of `train translation`, and an adapter over it, from when each of these formats was new."""
    shutil.copytree(FIXTURES / "folders_v2", "stored")
    expected = json.loads(Path("stored/logits.json").read_bytes())
    for name in "run", "adapter":
        assert_close(fs.Translator.load(f"stored/{name}").model.predict([[3, 4]], [[0]])[0, 0], expected[name], 1e-4)
    line = "train translation --src stored/text --tgt stored/text --out stored/run --resume --max-steps 3"
    assert "resuming after step 2" in command(line)[2]


def test_an_adapter_and_a_run_are_refused_once_their_bases_config_has_changed(command):
    line = "finetune decoder --train chats.jsonl --out tuned"
    assert command(f"{line} --max-steps 1")[0] == 0
    edit("decoder/config.json", rms_norm_eps=0.5)
    for later in "generate tuned", f"{line} --max-steps 2 --resume":
        status, _, messages = command(later)
        assert status == 1 and "which is now 0.5" in messages


def test_a_resumed_run_keeps_its_own_chat_template(command):
    line = "finetune decoder --train chats.jsonl --out tuned"
    assert command(f"{line} --max-steps 1")[0] == 0
    template = fs.Tokenizer.from_pretrained("tuned").chat_template
    Path("decoder/chat_template.jinja").write_text("changed" + template)
    status, _, messages = command(f"{line} --max-steps 2 --resume")
    assert status == 0 and "changed" not in messages
    assert fs.Tokenizer.from_pretrained("tuned").chat_template == template


def test_an_export_keeps_the_tokenizers_own_settings_and_a_rerankers_activation(command):
    settings = {"clean_up_tokenization_spaces": True, "split_special_tokens": True}
    settings |= {"additional_special_tokens": ["<|im_start|>"], "extra_special_tokens": {"eot_token": "<|im_end|>"}}
    edit("decoder/tokenizer_config.json", begin_token="<|im_start|>", **settings)
    Path("decoder/chat_template.jinja").write_text("{{ begin_token }}{{ eot_token }}")
    Path("decoder/additional_chat_templates").mkdir()
    Path("decoder/additional_chat_templates/rag.jinja").write_text("documents")
    assert command("export decoder --out out")[0] == 0
    saved = json.loads(Path("out/tokenizer_config.json").read_bytes())
    settings["extra_special_tokens"]["begin_token"] = "<|im_start|>"
    assert saved == saved | settings and {"name": "rag", "template": "documents"} in saved["chat_template"]
    assert fs.Tokenizer.from_pretrained("out").format_chat(chat("a")) == "<|im_start|><|im_end|>"

    fs.Classifier(fs.from_pretrained("encoder", n_classes=2), fs.Tokenizer.from_pretrained("encoder")).save("ranker")
    edit("ranker/config.json", sbert_ce_default_activation_function="Identity")
    assert command("export ranker --out ranked")[0] == 0
    assert "Identity" in Path("ranked/config.json").read_text()


@pytest.mark.parametrize("name", ["roberta", "smollm"])
def test_a_saved_tagger_tells_other_libraries_to_put_a_space_before_each_word(name, tmp_path):
    tokenizer = fs.Tokenizer.from_pretrained(FIXTURES / "tokenizers" / name)
    model = fs.ModernBert(len(tokenizer), head="token", n_classes=2, d_model=8, n_heads=2, n_layers=1, d_ff=8)
    fs.Tagger(model, tokenizer).save(tmp_path / "tagger")
    words = ["the", "red", "cat"]
    (expected,) = tokenizer._texts([words], False, aligned=True)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tagger/tokenizer.json"))
    assert saved.encode(words, is_pretokenized=True, add_special_tokens=False).ids == expected.ids
    assert fs.Tagger.load(tmp_path / "tagger").tokenizer._texts([words], False, aligned=True)[0].ids == expected.ids
    assert tokenizer.encode("the") != tokenizer.encode(" the")


def test_an_embedder_keeps_the_whitespace_around_a_text(compiled):
    tokenizer = fs.Tokenizer.from_pretrained(FIXTURES / "tokenizers" / "roberta")
    model = fs.ModernBert(len(tokenizer), head="none", d_model=8, n_heads=2, n_layers=1, d_ff=8)
    plain, indented = fs.Embedder(model, tokenizer).embed(["the", "  the"])
    assert np.abs(plain - indented).max() > 1e-3
