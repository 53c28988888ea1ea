"""Writes a tokenizer to a GGUF file. llama.cpp has its own code to split text, so only some tokenizers carry over."""

import json
from typing import TYPE_CHECKING

from fastseq.extras import require
from fastseq.io.parsing import Json
from fastseq.tokenizer.pretrained import QWEN_PIECES
from fastseq.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

LLAMA3_PIECES = QWEN_PIECES.replace(r"\p{N}|", r"\p{N}{1,3}|")
GPT2_STEP = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
BYTES_STEP = GPT2_STEP | {"use_regex": False}


def _split_step(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# By llama.cpp's name: the steps of the pre-tokenizer, and whether a word that is a token skips the merges.
PRE_TOKENIZERS = {
    "gpt-2": ([GPT2_STEP], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, GPT2_STEP], False),
    "qwen2": ([_split_step(QWEN_PIECES), BYTES_STEP], False),
    "llama-bpe": ([_split_step(LLAMA3_PIECES), BYTES_STEP], True),
}


def pre_tokenizer_name(tokenizer: Tokenizer) -> str:
    """Refuses a tokenizer for which llama.cpp would give other ids."""
    whole = json.loads(tokenizer._inner.to_str())
    pre_tokenizer = whole["pre_tokenizer"] or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    steps = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in steps]
    splitting = steps, bool(whole["model"].get("ignore_merges"))
    is_plain_bpe = whole["model"]["type"] == "BPE" and whole["normalizer"] in (None, {"type": "NFC"})
    for name, known in PRE_TOKENIZERS.items():
        if is_plain_bpe and splitting == known and len(tokenizer._prompt_prefix_ids()) <= 1:
            return name
    raise ValueError(
        "GGUF export needs a byte-level BPE tokenizer like that of Llama 3, Qwen, SmolLM or GPT-2, since llama.cpp "
        "would give other token ids for this one"
    )


def add_vocabulary(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int, end_ids: list[int]) -> None:
    """A model may have more embeddings than its tokenizer has tokens. The extra ones get placeholder names."""
    kinds = require("gguf").TokenType
    inner = tokenizer._inner
    added = inner.get_added_tokens_decoder()
    tokens = [inner.id_to_token(i) for i in range(len(tokenizer))]
    types = [kinds.NORMAL] * len(tokens)
    for i, token in added.items():
        types[i] = kinds.CONTROL if token.special else kinds.USER_DEFINED
    extra = range(len(tokens), vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(tokenizer))
    writer.add_token_list(tokens + [f"[PAD{i}]" for i in extra])
    writer.add_token_types(types + [kinds.UNUSED] * len(extra))
    writer.add_token_merges([" ".join(pair) for pair in json.loads(inner.to_str())["model"]["merges"]])

    prefix = tokenizer._prompt_prefix_ids()
    writer.add_bos_token_id(prefix[0] if prefix else tokenizer.start_id)
    writer.add_add_bos_token(bool(prefix))
    writer.add_add_eos_token(False)
    others = [i for i in end_ids if i != tokenizer.end_id]
    if len(others) > 2:
        raise ValueError(f"the model has {len(others) + 1} EOS tokens, but a GGUF file can name only three")
    writer.add_eos_token_id(tokenizer.end_id)
    for add, end_id in zip([writer.add_eot_token_id, writer.add_eom_token_id], others, strict=False):
        add(end_id)
    if tokenizer.chat_template is not None:
        named = {"default": tokenizer.chat_template} | tokenizer._config.get("named_templates", {})
        writer.add_chat_template([{"name": name, "template": template} for name, template in named.items()])
