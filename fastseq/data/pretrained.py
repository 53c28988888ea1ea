"""The tokenizers of GPT-2 and BERT checkpoints. Older ones have vocabulary files in place of `tokenizer.json`."""

from typing import Any

from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.weights import hub

SUPPORTED = None, "BertTokenizer", "BertTokenizerFast", "GPT2Tokenizer", "GPT2TokenizerFast"


def from_vocabulary_files(model: StrPath) -> Any:
    lib, path = require("tokenizers"), hub.find(model, "tokenizer_config.json")
    config = {} if path is None else hub.read_json(path)
    if config.get("tokenizer_class") not in SUPPORTED:
        raise ValueError(f"{model} has the tokenizer {config['tokenizer_class']!r}, which fastseq does not support")
    words, merges = hub.find(model, "vocab.txt"), hub.find(model, "merges.txt")
    if words is None and merges is None:
        raise FileNotFoundError(f"{model} has no tokenizer.json, vocab.txt or merges.txt")
    vocabulary, added = words or hub.get(model, "vocab.json"), hub.find(model, "added_tokens.json")
    extra = {} if added is None else hub.read_json(added)
    try:
        if words is None:
            built = lib.ByteLevelBPETokenizer(str(vocabulary), str(merges), config.get("add_prefix_space", False))
            built.add_special_tokens(["<|endoftext|>"])
        else:
            built = lib.BertWordPieceTokenizer(
                str(vocabulary),
                lowercase=config.get("do_lower_case", True),
                strip_accents=config.get("strip_accents"),
                handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            )
        built.add_tokens(sorted(extra, key=extra.__getitem__))
        return lib.Tokenizer.from_str(built.to_str())
    except Exception as error:  # the package raises the base class
        raise ValueError(f"{vocabulary} cannot be loaded as a vocabulary: {error}") from None
