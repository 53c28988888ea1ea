"""The names of the files in a model folder, which docs/folders.md describes."""

from collections.abc import Collection, Iterable
from pathlib import Path

CONFIG, WEIGHTS, GENERATION = "config.json", "model.safetensors", "generation_config.json"
PREPROCESSING, PROCESSOR = "preprocessor_config.json", "processor_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
NAMED_TEMPLATES, SPELLINGS = "additional_chat_templates/*.jinja", "normalizer.json"  # the second is Whisper's
PROCESSOR_TEMPLATE = "chat_template.json"  # an older form of CHAT_TEMPLATE, for a model that reads images
MODULES, TRANSFORMER, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
TASK, MANIFEST, RUN = "fastseq_task.json", "fastseq_files.json", "fastseq_run.json"
LOG, CHECKPOINTS = "log.jsonl", "checkpoints"
OWN_MODEL_TYPE = "fastseq"  # the model_type of a folder that transformers has no class for

VOCABULARIES = TOKENIZER, "vocab.txt", "vocab.json"
TOKENIZER_FILES: tuple[str, ...] = *VOCABULARIES, TOKENIZER_CONFIG, CHAT_TEMPLATE, "merges.txt", "added_tokens.json"
TOKENIZER_FILES += "special_tokens_map.json", NAMED_TEMPLATES, PROCESSOR_TEMPLATE, SPELLINGS
MODEL_FILES: tuple[str, ...] = CONFIG, WEIGHTS, f"{WEIGHTS}.index.json", "model-?????-of-?????.safetensors"
MODEL_FILES += ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREPROCESSING, PROCESSOR, MODULES, TRANSFORMER, PROMPTS
MODEL_FILES += GENERATION, TASK, f"[0-9]_*/{CONFIG}"


def found_in(folder: Path, patterns: Iterable[str]) -> list[str]:
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)]


def parts_replaced_by(names: Collection[str], folder: Path) -> list[str]:
    """A new model or tokenizer replaces all the files of the old one, since any that stayed would change it."""
    models = found_in(folder, MODEL_FILES) if CONFIG in names or ADAPTER_CONFIG in names else []
    return models + (found_in(folder, TOKENIZER_FILES) if any(name in names for name in VOCABULARIES) else [])


def holds_a_run(folder: Path) -> bool:
    return (folder / RUN).exists() or ((folder / CHECKPOINTS).is_dir() and (folder / LOG).exists())
