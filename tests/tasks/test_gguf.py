"""GGUF export. The tests that run the file need llama-cpp-python, from `make peers`."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers

import fastseq
from fastseq.tasks.gguf.vocabulary import LLAMA3_PIECES, pre_tokenizer_name
from fastseq.tokenizer.pretrained import QWEN_PIECES
from tests.helpers import assert_close, lively
from tests.tasks.language.talker import HELLO, TEMPLATE, talker

SCALED = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
VARIANTS = {
    "llama": {"n_heads": 4, "n_kv_heads": 2},
    "biases": {"attention_bias": True, "mlp_bias": True, "tied": False},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4}},
    "llama3": {"rope_scaling": SCALED | {"original_max_position_embeddings": 32}, "rope_base": 500.0},
    "mistral": {"model_type": "mistral"},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_width": 32},
}
TEXT = "Hello  12345 cats,\n\n don't 猫 <tool_call>!"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(**settings):
    generator = talker(**settings)
    lively(generator.model, 0.3)
    generator.save("model")
    return generator


@pytest.mark.parametrize(
    ("weights", "kind", "tolerance"),
    [("float32", "F32", 0), ("", "F16", 1e-3), ("int8", "Q8_0", 0.01), ("int4", "Q4_0", 0.15)],
)
def test_the_file_has_the_weights_the_tokenizer_and_the_template(weights, kind, tolerance, command):
    generator = saved(d_ff=48)
    assert command(f"export model --out m.gguf {weights and '--weights'} {weights}")[0] == 0
    reader = gguf.GGUFReader("m.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert fields["tokenizer.chat_template"] == TEMPLATE and fields["tokenizer.ggml.pre"] == "gpt-2"
    assert fields["tokenizer.ggml.eos_token_id"] == generator.tokenizer.end_id
    assert len(fields["tokenizer.ggml.tokens"]) == generator.model.vocab_size == fields["llama.vocab_size"]
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert len(tensors) == 2 + 2 * 9 and tensors["blk.1.attn_q.weight"].tensor_type.name == kind
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == ("F32" if kind == "F32" else "F16")  # rows of 48
    queries = generator.model.stack.blocks[1].attention.qkv.params[0].T[:32]
    paired = [head + half + i for head in (0, 16) for i in range(8) for half in (0, 8)]
    found = gguf.dequantize(tensors["blk.1.attn_q.weight"].data, tensors["blk.1.attn_q.weight"].tensor_type)
    assert np.abs(found - queries[paired]).max() <= tolerance * np.abs(queries).max()


def test_what_llama_cpp_would_run_differently_is_refused(refusal):
    saved(activation="gelu")
    assert "activation" in refusal("export model --out m.gguf")
    for model_type in "mistral", "qwen3":
        saved(model_type=model_type, window=4)
        assert "sliding window of 4" in refusal("export model --out m.gguf")
    generator = saved()
    generator.model.params[0][0, 0] = 1e5
    generator.save("model")
    assert "too large" in refusal("export model --out m.gguf")
    tokenizer = fastseq.Tokenizer.train(["a b"], "char")
    for kind, cause in (fastseq.Llama, "other token ids"), (fastseq.GPT, "is a GPT"), (fastseq.Gemma3, "is a Gemma3"):
        fastseq.TextGenerator(kind(len(tokenizer), d_model=8, n_heads=1, n_layers=1), tokenizer).save("model")
        assert cause in refusal("export model --out m.gguf")
    assert "ends in .gguf" in refusal("export model --out folder --weights int8")
    assert [path.name for path in Path().iterdir()] == ["model"]
    Path("m.gguf").write_text("mine")
    assert "already exists" in refusal("export model --out m.gguf") and Path("m.gguf").read_text() == "mine"


def test_a_mistral_without_a_window_is_written_as_a_llama(command):
    for model_type in "llama", "mistral":
        np.random.seed(0)
        saved(model_type=model_type)
        assert command(f"export model --out {model_type}/m.gguf")[0] == 0
    assert Path("mistral/m.gguf").read_bytes() == Path("llama/m.gguf").read_bytes()


def with_pre_tokenizer(name):
    generator, steps = talker(), tokenizers.pre_tokenizers
    inner = generator.tokenizer._inner
    if name == "smollm":
        inner.pre_tokenizer = steps.Sequence([steps.Digits(True), inner.pre_tokenizer])
    elif name != "gpt-2":
        split = steps.Split(tokenizers.Regex(QWEN_PIECES if name == "qwen2" else LLAMA3_PIECES), "isolated")
        inner.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(False, use_regex=False)])
        inner.model.ignore_merges = name == "llama-bpe"
    return generator


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_llama_cpp_gives_the_same_token_ids(name, command):
    generator = with_pre_tokenizer(name)
    assert pre_tokenizer_name(generator.tokenizer) == name
    llama_cpp = pytest.importorskip("llama_cpp")
    generator.save("model")
    assert command("export model --out m.gguf")[0] == 0
    theirs = llama_cpp.Llama("m.gguf", vocab_only=True, verbose=False)
    chat = generator.tokenizer.format_chat(HELLO)
    assert theirs.tokenize(TEXT.encode()) == generator.tokenizer.encode(TEXT)
    assert theirs.tokenize(chat.encode(), special=True) == generator.tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_the_same_logits(variant, command, compiled):
    generator = saved(**VARIANTS[variant])
    assert command("export model --out m.gguf --weights float32")[0] == 0
    architecture = gguf.GGUFReader("m.gguf").fields["general.architecture"].contents()
    assert architecture == generator.model.model_type.replace("mistral", "llama")
    ids = generator.tokenizer.encode(TEXT)
    expected = generator.model.predict([ids])[0]
    llama_cpp = pytest.importorskip("llama_cpp")
    theirs = llama_cpp.Llama("m.gguf", logits_all=True, type_k=0, type_v=0, n_threads=1, verbose=False)
    theirs.eval(ids)
    assert_close(theirs.scores[: len(ids)], expected, 1e-3)
