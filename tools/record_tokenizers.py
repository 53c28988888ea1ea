"""Writes the tiny tokenizers in tests/fixtures/tokenizers, and the ids that `AutoTokenizer` gives with them.

python -m tools.record_tokenizers
"""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers as lib
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.tokenizer.tokenizer_cases import FOLDER, theirs

TEXT = ["Hello world, the cat sat on the mat.", "Naïve café! It is  12 or 345.\n", "user system assistant <s>/ []"] * 3
CHATML = (
    "{% for message in messages %}\n"
    "{{ bos_token + message['role'] + '\\n' + message['content'] | trim + eos_token }}\n"
    "{% endfor %}\n"
    "{% if add_generation_prompt %}\n{{ bos_token }}assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }}"
    "{{ eos_token }}{% endgeneration %}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def trained(model: Any, trainer: Any, marks: list[Any], **parts: Any) -> lib.Tokenizer:
    tokenizer = lib.Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    options = {"unk_token": "<unk>"} if trainer is trainers.UnigramTrainer else {}
    tokenizer.train_from_iterator(TEXT, trainer(vocab_size=70, special_tokens=marks, show_progress=False, **options))
    return tokenizer


def byte_level(marks: list[Any], *first_cutters: Any) -> lib.Tokenizer:
    cutter = pre_tokenizers.Sequence([*first_cutters, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    return trained(models.BPE(), trainers.BpeTrainer, marks, pre_tokenizer=cutter, decoder=decoders.ByteLevel())


def write(name: str, model_type: str, config: dict[str, Any], tokenizer: lib.Tokenizer, whole: bool = True) -> Path:
    folder = FOLDER / name
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if whole:
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    else:
        tokenizer.model.save(str(folder))
    return folder


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    chatml = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.Digits(True))
    marks = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    write("smollm", "llama", marks | {"tokenizer_class": "GPT2Tokenizer", "chat_template": CHATML}, chatml)
    chatml.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", "<|im_start|> $A <|im_start|>:1 $B:1", [("<|im_start|>", 1)]
    )
    folder = write("llama3", "llama", marks | {"tokenizer_class": "PreTrainedTokenizerFast"}, chatml)
    (folder / "chat_template.jinja").write_text(CHATML)

    angled = byte_level(["<s>", "<pad>", "</s>", "<unk>", "<|endoftext|>", lib.AddedToken("<mask>", lstrip=True)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "add_bos_token": True}
    write("gpt2_with_other_marks", "gpt2", marks, angled, whole=False)
    write("roberta", "roberta", {}, angled)
    write("roberta_old", "roberta", {"add_prefix_space": True}, angled, whole=False)

    spaces = {"pre_tokenizer": pre_tokenizers.Metaspace(), "decoder": decoders.Metaspace()}
    marks = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    write("xlm_roberta", "xlm-roberta", {}, trained(models.Unigram(), trainers.UnigramTrainer, marks, **spaces))

    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces = trained(models.BPE(byte_fallback=True), trainers.BpeTrainer, ["<unk>", "<s>", "</s>"], normalizer=spaces)
    pieces.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "pad_token": "<unk>", "chat_template": INSTRUCT}
    write("llama2", "llama", config, pieces)

    parts = {
        "normalizer": normalizers.BertNormalizer(lowercase=False),
        "pre_tokenizer": pre_tokenizers.BertPreTokenizer(),
    }
    marks = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = trained(models.WordPiece(unk_token="[UNK]"), trainers.WordPieceTrainer, marks, **parts)
    write("bert_lowered_by_its_config", "bert", {"do_lower_case": True, "truncation_side": "left"}, words)
    write("distilbert_cased", "distilbert", {"do_lower_case": False}, words, whole=False)

    for folder in FOLDER.iterdir():
        results = theirs(transformers.AutoTokenizer.from_pretrained(folder))
        (folder / "results.json").write_text(json.dumps(results, separators=(",", ":")))


if __name__ == "__main__":
    main()
