"""The tokenizers of Gemma and of the Japanese ModernBERTs, on a tiny vocabulary of their kind."""

import json

import pytest
import tokenizers

from fastseq import Tokenizer

PIECES = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a", "b", "▁a", "▁b", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize(
    ("model_type", "declared"),
    [("gemma3_text", "GemmaTokenizer"), ("gemma3_text", None), ("modernbert", "LlamaTokenizer")],
)
def test_no_space_is_put_before_the_text(model_type, declared, tmp_path):
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    merges = [("▁", "a"), ("▁", "b")]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    inner.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    inner.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": declared, "bos_token": "<bos>", "eos_token": "<eos>"} if declared else {}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer.from_pretrained(tmp_path)
    expected = [2, 6, 5, 9, 10, 11]
    assert tokenizer.encode_padded(["a  bé"])[0].tolist() == [expected] and tokenizer.end_id == 1
    assert pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)("a  bé").input_ids == expected
