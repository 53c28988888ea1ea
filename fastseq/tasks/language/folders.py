"""Opens a language model with its tokenizer, from one of fastseq's folders or a checkpoint, and saves one."""

from pathlib import Path
from typing import Any, NamedTuple

from fastseq.files import StrPath
from fastseq.io import generation_config, hub
from fastseq.io.adapters import Adapter
from fastseq.io.checkpoint import Checkpoint
from fastseq.layers.protocol.comparing import stock_options
from fastseq.models.registry import FAMILIES
from fastseq.tasks.language.architectures import ARCHITECTURES, TASK, Model, batch_shape, build_model, model_settings
from fastseq.tasks.language.presets import ADDED
from fastseq.tasks.opening import check_reads_text, is_encoder, is_text_to_text
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import CANNOT_DESCRIBE, load_tokenizer, read_config, save_model, trusting_config
from fastseq.training.settings import Settings, with_added
from fastseq.weights.lora import merge_lora
from fastseq.weights.quantizing import Weights, is_quantized, with_weights

LONGEST_WINDOW = 2048  # in which a checkpoint is scored by default


class OpenedModel(NamedTuple):
    model: Model
    tokenizer: Tokenizer
    settings: Settings  # [text] and [model]


def _open_checkpoint(files: hub.ModelFiles, weights: Weights | None) -> OpenedModel:
    checkpoint = Checkpoint(files, weights=weights)
    kinds = [arch.kind for arch in ARCHITECTURES.values()]
    if is_encoder(files):
        kind = checkpoint.config["model_type"]
        raise ValueError(f"{files.name} is an encoder ({kind!r}), which writes no text; `fastseq classify` runs one")
    if is_text_to_text(files):
        raise ValueError(f"{files.name} is an encoder-decoder; `generate`, `translate` and `Translator` run one")
    family = FAMILIES[checkpoint.model_type([name for name, family in FAMILIES.items() if family in kinds])]
    tokenizer = Tokenizer.from_pretrained(files)
    model: Any = family.from_pretrained(checkpoint)
    text = {"tokenizer": "pretrained", "vocab_size": model.vocab_size, "time_size": min(model.max_len, LONGEST_WINDOW)}
    return OpenedModel(model, tokenizer, {"text": text, "model": model_settings(model)})


def open_model(
    name: StrPath | hub.ModelFiles, revision: str | None = None, weights: Weights | None = None
) -> OpenedModel:
    files = hub.files_of(name, revision)
    adapter = Adapter.in_place_of_model(files)
    base = files if adapter is None else adapter.base_files()
    if "format" not in hub.read_json(base.get(hub.CONFIG)):
        check_reads_text(base)
        return _open_checkpoint(files, weights)
    opened = _open_folder(Path(base.name))
    if adapter is None:
        opened.model._origin = files.origin()
    else:
        adapter.add_to(opened.model, is_its_base=True)
        if not is_quantized(opened.model):
            merge_lora(opened.model)
        restore_generation(opened.model, {"generation": files.json(generation_config.FILE) or None})
    with_weights(opened.model, weights, base.name)
    return opened


def _open_folder(folder: Path) -> OpenedModel:
    config = with_added(read_config(folder, TASK), ADDED)
    tokenizer = load_tokenizer(folder, config)
    with trusting_config(folder) as most_weights:
        model = build_model(config, config.get("vocab_size"), 0, most_weights, init_std=0)
        batch_shape(config["text"], model)
        restore_generation(model, config)
    model.load_params(folder / WEIGHTS)
    return OpenedModel(model, tokenizer, {"text": config["text"], "model": model_settings(model)})


def generation_of(model: Model) -> dict[str, Any]:
    """What a folder's config says of it."""
    options = getattr(model, "generation", None)
    return {} if options is None else {"generation": generation_config.config_for(options, model.vocab_size)}


def restore_generation(model: Model, config: dict[str, Any]) -> None:
    if (saved := config.get("generation")) is not None:
        model.generation = generation_config.sampling_options(dict(saved), model.vocab_size, "generation")


def allow_drawing(model: Model, tokenizer: Tokenizer, ids: Any) -> None:
    """A mark that it has never seen is skipped in drawing, until it is trained on `ids` that hold it."""
    options = dict(getattr(model, "generation", None) or {})
    if skipped := options.get("skip_ids", tokenizer._unused_marks()):
        model.generation = options | {"skip_ids": [mark for mark in skipped if mark not in ids]}


def save_folder(folder: StrPath, model: Model, tokenizer: Tokenizer, time_size: int) -> None:
    def described(**_: Any) -> Model:
        return build_model({"model": model_settings(model)}, model.vocab_size, 0, init_std=0)

    if not hasattr(model, "architecture"):
        model_settings(model)  # which refuses it
    stock_options(model, described, CANNOT_DESCRIBE)
    text = {"tokenizer": "given", "vocab_size": model.vocab_size, "batch_size": 1, "time_size": time_size}
    batch_shape(text, model)
    config = {"text": text, "model": model_settings(model), "vocab_size": model.vocab_size} | generation_of(model)
    save_model(Path(folder), TASK, config, model, tokenizer)
