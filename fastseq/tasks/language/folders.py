"""Loads a language model and its tokenizer from a fastseq model folder or a checkpoint, and saves them."""

from pathlib import Path
from typing import Any, NamedTuple

from fastseq.files import StrPath
from fastseq.io import generation_config, hub
from fastseq.io.adapters import Adapter
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.bases.comparing import refuse_changed
from fastseq.models.registry import family_of
from fastseq.tasks.language.architectures import ARCHITECTURES, TASK, Model, batch_shape, build_model, model_settings
from fastseq.tasks.language.presets import ADDED
from fastseq.tasks.model_kinds import check_reads_text, is_encoder, is_text_to_text
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.checkpoints import WEIGHTS
from fastseq.training.folder import CANNOT_DESCRIBE, load_tokenizer, read_config, save_model, trusting_config
from fastseq.training.settings import Settings, with_added
from fastseq.weights.lora import merge_lora
from fastseq.weights.quantizing import Weights, is_quantized, with_weights

LONGEST_WINDOW = 2048  # the longest window in which a checkpoint is evaluated by default


class OpenedModel(NamedTuple):
    model: Model
    tokenizer: Tokenizer
    settings: Settings  # the [text] and [model] sections


def _open_checkpoint(files: hub.ModelFiles, weights: Weights | None) -> OpenedModel:
    checkpoint = Checkpoint(files, weights=weights)
    if is_encoder(files):
        kind = checkpoint.config["model_type"]
        raise ValueError(f"{files.name} is an encoder ({kind!r}), which cannot generate; use `fastseq classify`")
    if is_text_to_text(files):
        raise ValueError(f"{files.name} is an encoder-decoder; `generate`, `translate` and `Translator` run one")
    family = family_of(checkpoint)
    tokenizer = Tokenizer.from_pretrained(files)
    model: Any = family.from_pretrained(checkpoint)
    time_size = min(model.max_len or LONGEST_WINDOW, LONGEST_WINDOW)
    text = {"tokenizer": "pretrained", "vocab_size": model.vocab_size, "time_size": time_size}
    has_architecture = any(isinstance(model, arch.kind) for arch in ARCHITECTURES.values())
    return OpenedModel(model, tokenizer, {"text": text, "model": model_settings(model) if has_architecture else {}})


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
    with trusting_config(folder) as max_weights:
        model = build_model(config, config.get("vocab_size"), 0, max_weights, init_std=0)
        batch_shape(config["text"], model)
        restore_generation(model, config)
    model.load_params(folder / WEIGHTS)
    return OpenedModel(model, tokenizer, {"text": config["text"], "model": model_settings(model)})


def generation_of(model: Model) -> dict[str, Any]:
    """Returns the "generation" entry for a folder's config, or {} if the model has no generation options."""
    options = getattr(model, "generation", None)
    return {} if options is None else {"generation": generation_config.config_for(options, model.vocab_size)}


def restore_generation(model: Model, config: dict[str, Any]) -> None:
    if (saved := config.get("generation")) is not None:
        model.generation = generation_config.sampling_options(dict(saved), model.vocab_size, "generation")


def allow_sampling(model: Model, tokenizer: Tokenizer, ids: Any) -> None:
    """Sampling skips special tokens that the model has never seen. This allows those in the training `ids`."""
    options = dict(getattr(model, "generation", None) or {})
    if skipped := options.get("skip_ids", tokenizer._unseen_special_ids()):
        model.generation = options | {"skip_ids": [token for token in skipped if token not in ids]}


def save_folder(folder: StrPath, model: Model, tokenizer: Tokenizer, time_size: int) -> None:
    blank = build_model({"model": model_settings(model)}, model.vocab_size, 0, init_std=0)
    refuse_changed(model, blank, CANNOT_DESCRIBE)
    text = {"tokenizer": "given", "vocab_size": model.vocab_size, "batch_size": 1, "time_size": time_size}
    batch_shape(text, model)
    config = {"text": text, "model": model_settings(model), "vocab_size": model.vocab_size} | generation_of(model)
    save_model(Path(folder), TASK, config, model, tokenizer)
